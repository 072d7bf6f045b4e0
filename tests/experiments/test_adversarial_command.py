import functools
import subprocess
import sys
import time

import filelock
import jax
import numpy as np
import pandas as pd
import pytest
from commands import COMMAND, invoke

import cl_theory as cl
from cl_theory._runtime.checkpoints import Checkpoints

SMOKE = ["adversarial-mnist", "--preset", "smoke"]
TINY_MODEL = functools.partial(cl.models.MLP, [784, 4, 10])
TINY = {"steps": 6, "budgets": [0.3], "mus": [0.1], "short_steps": 2, "train_images": 200, "queries": 0}


def checkpoints(folder):
    found = sorted(folder.glob("checkpoints/budget-0.3/seed-0/*/*.npz"))
    return {str(path.relative_to(folder)): dict(np.load(path)) for path in found}


@pytest.mark.slow
@pytest.mark.optimised
def test_smoke_runs_and_a_killed_run_resumes_to_the_same_weights(tmp_path, real_data):
    real_data("mnist")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command = [sys.executable, "-c", COMMAND, *SMOKE, "--budget", "0.3"]
    with subprocess.Popen([*command, "--short-runs", "0", "--out", broken]) as process:
        # The direct arm saves after 20, 40 and 60 steps, so this lands inside a stage.
        while process.poll() is None and not any(broken.glob("checkpoints/*/*/direct-1/*.npz")):
            time.sleep(0.002)
        process.kill()
    assert Checkpoints(broken / "checkpoints").last_step("budget-0.3/seed-0/direct-1") in (20, 40)

    result = invoke(*SMOKE, "--out", whole)
    assert result.exit_code == 0, result.output
    assert "left" in result.stderr
    assert "95.63" in result.stdout
    table = pd.read_csv(whole / "accuracy.csv", index_col=["budget", "arm"])
    assert len(table) == 9
    assert table.loc[0.1, "natural"].min() > 60
    assert (table["pgd"] <= table["natural"]).all()
    assert (table["pgd"] < table["natural"] - 10)[0.1].all()
    assert len(pd.read_csv(whole / "short_runs.csv")) == 18
    tried = pd.read_csv(whole / "candidates.csv", index_col=["budget", "mu"])["pgd"]
    chosen = pd.read_csv(whole / "runs.csv").query("arm == 'anchored'")
    assert list(zip(chosen["budget"], chosen["mu"], strict=True)) == tried.groupby("budget").idxmax().tolist()

    assert invoke(*SMOKE, "--budget", 0.3, "--short-runs", 0, "--out", broken).exit_code == 0
    expected, found = checkpoints(whole), checkpoints(broken)
    assert len(expected) == 8
    if jax.default_backend() == "cpu":  # A GPU's sums are not repeatable by default.
        jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.optimised
@pytest.mark.slow
def test_the_smoke_preset_learns_and_is_attacked(tmp_path, real_data):
    real_data("mnist")
    result = invoke(*SMOKE, "--budget", 0.1, "--short-runs", 0, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    table = pd.read_csv(tmp_path / "accuracy.csv")
    assert len(table) == 3
    assert table["natural"].min() > 60
    assert (table["pgd"] < table["natural"] - 10).all()


def test_failed_runs_are_flagged_and_other_settings_are_refused_on_fashion_mnist(
    tmp_path, real_data, capsys, monkeypatch
):
    real_data("fashion-mnist")
    monkeypatch.setattr(cl.data, "load", functools.cache(cl.data.load))

    def experiment(name, model=TINY_MODEL, **changes):
        return cl.experiments.adversarial_mnist(
            "smoke", "fashion-mnist", out=tmp_path / name, model=model, **TINY | changes
        )

    blown = experiment("blown", learning_rate=1e30)
    assert (blown.tables["accuracy"]["flags"] == "diverged").all()
    assert any("1 collapsed or diverged" in finding for finding in blown.findings)
    assert (blown.tables["collapse"]["diverged"] == 2).all()
    # At this rate the four hidden units die, and the model predicts one class.
    dead = experiment("dead", learning_rate=0.2, seeds=2)
    dead.show()
    assert (dead.tables["runs"]["status"] == "collapsed").any()
    assert "95% interval" in dead.findings[1]
    shown = capsys.readouterr().out
    assert "collapsed" in shown
    assert "slides" not in shown

    before = {path: path.read_bytes() for path in (tmp_path / "dead").rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=r"other settings: learning_rate was 0\.2, not 0\.1\. Go back"):
        experiment("dead", learning_rate=0.1)
    with pytest.raises(ValueError, match="the model was another one"):
        experiment("dead", functools.partial(TINY_MODEL, dropout=0.5), learning_rate=0.2)
    with (
        filelock.FileLock(tmp_path / "dead/checkpoints/.lock"),
        pytest.raises(ValueError, match="Another process"),
    ):
        experiment("dead", learning_rate=0.2)
    assert all(path.read_bytes() == content for path, content in before.items() if path.name != ".lock")
    (tmp_path / "dead/checkpoints/settings.json").write_text(
        '{"format_version": 3, "settings": {}, "probe": []}'
    )
    with pytest.raises(ValueError, match="Upgrade cl-theory"):
        experiment("dead", learning_rate=0.2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget", "-0.1"], "must not be negative"),
        (["--budget", "8"], "Pixels run from 0 to 1"),
        (["--preset", "gpu"], "Choose one of: smoke, cpu, full"),
        (["--seeds", "0"], "seeds is 0"),
        (["--dataset", "cifar"], "fashion-mnist"),
    ],
)
def test_bad_flags_get_a_message_before_any_work(flags, message, tmp_path, compilations):
    result = invoke(*SMOKE, *flags, "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert message in result.stderr
    assert compilations == []
