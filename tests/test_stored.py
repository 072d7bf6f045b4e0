"""Files that a release wrote must open in every later one. Add to tests/stored, and never rewrite it."""

import functools
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from commands import ROOT, invoke

import cl_theory as cl

STORED = Path(__file__).parent / "stored" / "v1"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))


def run(command):
    result = invoke(*command.split())
    assert result.exit_code == 0, result.output
    return result.stdout


def keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    if isinstance(value, dict):
        return {prefix} | {key for name, item in value.items() for key in keys(item, f"{prefix}.{name}")}
    return {prefix}


def stored_keys(name):
    return keys(json.loads((STORED / name).read_bytes()))


@pytest.mark.parametrize("name", ["regression", "classifier"])
def test_a_stored_model_predicts_as_it_did(name):
    run(f"predict {name}.json table.csv --out now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(f"{name}.csv"), rtol=1e-4)


def test_a_stored_model_continues_and_a_study_keeps_its_keys():
    run("update regression.json table.csv --out next.json")
    before, after = (cl.Model.load(name) for name in ("regression.json", "next.json"))
    assert len(after.stages) == len(before.stages) + 1
    study = run("compare table.csv --label sales --stage week --exclude size --seeds 4 --json")
    assert stored_keys("study.json") <= keys(json.loads(study))


def test_a_stored_sweep_opens_and_its_file_extends_it():
    (chunk,) = Path("store/chunks").iterdir()
    before = cl.open_sweep("store").load()
    with xr.open_dataset(chunk) as raw:
        np.testing.assert_array_equal(raw["error"].values.reshape(2, 2, 4, 2), before["error"])
    summary = json.loads(run("show store --json"))
    assert stored_keys("store.json") <= keys(summary)
    means = [point["error"]["mean"] for point in json.loads(Path("store.json").read_bytes())["points"]]
    assert [point["error"]["mean"] for point in summary["points"]] == pytest.approx(means)

    run("sweep sweep.toml --store store --seeds 6")
    after = cl.open_sweep("store")
    assert after.sizes["seed"] == 6
    xr.testing.assert_equal(after.isel(seed=slice(4)), before)
    # A seed must still mean the same draws, or old and new seeds would not belong together.
    run("sweep sweep.toml --store anew --seeds 6")
    xr.testing.assert_allclose(cl.open_sweep("anew")["risk"], after["risk"], atol=1e-2)


def test_stored_checkpoints_are_scored_again_without_training(real_data):
    real_data("mnist")
    for score in Path("adversarial/checkpoints").glob("budget-*/**/*.json"):
        score.unlink()
    settings = {
        "steps": 6,
        "budgets": [0.1],
        "mus": [0.1],
        "short_runs": 0,
        "train_images": 200,
        "queries": 0,
    }
    model = functools.partial(cl.models.MLP, [784, 2, 10])
    cl.experiments.adversarial_mnist("smoke", out="adversarial", model=model, **settings)
    assert not any(Path("adversarial/checkpoints").rglob("*.npz"))
    for name in ("runs.csv", "anchor_distance.csv"):
        now, then = (pd.read_csv(root / "adversarial" / name) for root in (Path(), STORED))
        pd.testing.assert_frame_equal(now[then.columns], then, rtol=1e-4)
    assert stored_keys("adversarial/report.json") <= keys(
        json.loads(Path("adversarial/report.json").read_bytes())
    )


@pytest.mark.slow
def test_a_benchmarks_file_keeps_its_keys(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks/run.py", "import_time", "--quick", "--out", tmp_path],
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    then, now = (
        json.loads((f / "benchmarks.json").read_bytes())
        for f in (STORED.with_name("v1-benchmarks"), tmp_path)
    )
    # Which packages are installed, and what a device tells of itself, is the machine's affair.
    assert {key for key in keys(then) if key.count(".") < 3 or "measurements" in key} <= keys(now)


@pytest.fixture
def second(tmp_path, monkeypatch):
    """The formats that followed: models and stores of version 2, and the first checkpoints of `train`."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("v2"), tmp_path / "v2"))


def test_a_stored_network_predicts_as_it_did_and_continues(second):
    run("predict network.json table.csv --out now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv("network.csv"), rtol=1e-4)
    run("update network.json table.csv --out next.json")
    assert len(cl.Model.load("next.json").stages) == 4


def test_a_stored_model_with_conditions_predicts_as_it_did_and_keeps_them(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("v3-model"), tmp_path / "v3-model"))
    run("predict model.json table.csv --out now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv("model.csv"), rtol=1e-4)
    assert (
        "by the model's --where site=A"
        in invoke("update", "model.json", "table.csv", "--out", "next.json").stderr
    )
    assert cl.Model.load("next.json").updates == 2


def test_a_stored_model_that_may_have_been_updated_is_not_replaced():
    line = "compare table.csv --label sales --stage week --exclude size --model regression.json"
    assert "--force" in invoke(*line.split()).stderr


def test_a_stored_text_model_names_its_encoder(second):
    assert cl.Model.load("text.json").feature_names[-1] == "review[383]"


def test_a_stored_sweep_with_curves_extends(second):
    before = cl.open_sweep("store").load()
    run("sweep sweep.toml --store store --seeds 3")
    xr.testing.assert_equal(cl.open_sweep("store").isel(seed=slice(2)), before)
    run("sweep sweep.toml --store anew --seeds 2")
    xr.testing.assert_allclose(cl.open_sweep("anew")["curve"], before["curve"], atol=1e-3)


def test_stored_checkpoints_of_train_resume(second):
    train, steps = runpy.run_path("train.py")["train"], []
    resumed = train(store="checkpoints", callback=lambda progress: steps.append(progress.step))
    assert steps == [40]
    xr.testing.assert_allclose(resumed.curves, train().curves, atol=1e-3)


@pytest.mark.parametrize("name", ["exact", "descent"])
def test_the_releases_stores_of_controls_resume_as_the_changelog_says(name, tmp_path, monkeypatch):
    """Release 51bd789 wrote them. Its controls made one stage's updates, and a pool had another digest."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("v2-controls"), tmp_path / "controls"))
    before, file = cl.open_sweep(name).load(), Path(f"{name}.toml")
    if name == "descent":
        assert "another experiment" in invoke("sweep", file, "--store", name).stderr
        file.write_text("equal_steps = false\n" + file.read_text())
    run(f"sweep {file} --store {name} --seeds 3")
    xr.testing.assert_equal(cl.open_sweep(name).isel(seed=slice(2)), before)
    file.write_text(file.read_text().replace("mu = 0.1", "mu = 0.2"))
    assert "another experiment" in invoke("sweep", file, "--store", name, "--seeds", 4).stderr


@pytest.fixture
def third(tmp_path, monkeypatch):
    """Stores of version 3, and the checkpoints of version 2."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("v3-engine"), tmp_path / "v3"))
    return runpy.run_path("runs.py")


def test_a_stored_sweep_of_a_mixture_extends(third):
    before = cl.open_sweep("store").load()
    assert {"drawn", "curve_half", "diverged"} <= before.variables.keys()
    xr.testing.assert_allclose(third["sweep"](3, store="store"), third["sweep"](3), atol=1e-4)


def test_stored_checkpoints_of_a_mixture_resume(third):
    steps = []
    resumed = third["train"](store="checkpoints", callback=lambda progress: steps.append(progress.step))
    assert steps == [20]
    xr.testing.assert_allclose(resumed.curves, third["train"]().curves, atol=1e-4)
