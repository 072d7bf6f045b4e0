import json

import pandas as pd
import pytest
from commands import finish, invoke, start

pytestmark = pytest.mark.optimised


@pytest.mark.slow
def test_gaussian_reproduces_the_independent_table(tmp_path):
    result = invoke("gaussian", "--seeds", 128, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert "beats 'hard task alone'" in result.stdout
    means = pd.read_csv(tmp_path / "error_by_mu.csv", index_col=["arm", "mu"])["mean"]
    # Measured by a separate implementation, at mu = 0.1, 1 and 10.
    for arm, expected in {
        "hard task alone": [26.0, 24.4, 24.1],
        "curriculum": [20.8, 16.7, 16.3],
        "curriculum, turned 90°": [28.1, 38.2, 48.2],
        "easy task alone": [16.3] * 3,
        "best possible": [15.87] * 3,
    }.items():
        assert means[arm].tolist() == pytest.approx(expected, abs=0.5)
    assert {path.stem for path in tmp_path.glob("*.png")} == {"overview", "hard_tasks", "benefit"}
    assert json.loads((tmp_path / "report.json").read_text())["format_version"] == 1


@pytest.mark.slow
def test_the_curriculum_wins_on_rotated_mnist(tmp_path, real_data):
    real_data("mnist")
    result = invoke("rotated-mnist", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    gains = pd.read_csv(tmp_path / "paired.csv", index_col="arm")["mean"]
    assert gains["target only"] >= 6
    assert gains["pooled"] >= 6
    assert gains["sources only"] >= 2


@pytest.mark.parametrize("command", ["gaussian", "rotated-mnist"])
def test_a_bad_folder_is_refused_before_any_work(command, tmp_path, compilations):
    (tmp_path / "[file]").write_text("mine")
    for out in (tmp_path / "[file]", tmp_path / "[file]" / "below"):
        result = invoke(command, "--out", out)
        assert result.exit_code == 1
        assert f"Cannot write to the folder {out}" in result.stderr
    assert compilations == []
    assert (tmp_path / "[file]").read_text() == "mine"


def test_a_damaged_data_file_gets_a_message(tmp_path, monkeypatch):
    (tmp_path / "mnist").mkdir()
    (tmp_path / "mnist" / "train-labels-idx1-ubyte.gz").write_bytes(b"\x1f\x8b")
    monkeypatch.setenv("CL_THEORY_DATA", str(tmp_path))
    result = invoke("rotated-mnist", "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert "is damaged" in result.stderr


def test_importing_is_light_and_changes_nothing():
    code = """
import sys, jax, optax
before = dict(jax.config.values)
import cl_theory
cl_theory.solve, cl_theory.run
assert "rich" not in sys.modules
cl_theory.sweep, cl_theory.design, cl_theory.enable_compile_cache
assert jax.config.values == before
assert not {"flax", "pandas", "xarray", "matplotlib", "typer", "scipy.special"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
assert len(jax.devices("cpu")) == 3
"""
    finish(start(code))


def test_help_the_version_and_a_mistyped_flag_do_not_import_jax():
    code = """
import sys
from typer.testing import CliRunner
from cl_theory._cli import app
lines = ["--help", "--version", "compare --help", "gaussian --sedes 3", "sweep", "adversarial-mnist --help"]
print([CliRunner().invoke(app, line).exit_code for line in lines], "jax" in sys.modules)
"""
    assert finish(start(code))[0] == "[0, 0, 0, 2, 2, 0] False\n"
