"""`cl-theory samplers` and `cl-theory self-training`, at sizes that only show that they run and resume."""

import json

import pandas as pd
import pytest
from commands import invoke

from cl_theory.experiments import _self_training


@pytest.mark.slow
@pytest.mark.optimised
def test_every_sampler_is_reported_beside_its_controls(real_data, tmp_path):
    real_data("mnist")
    result = invoke("samplers", "--steps", 60, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    errors = pd.read_csv(tmp_path / "error.csv").set_index(["arm", "labels"])["mean"]
    assert len(errors) == 14 * 3
    assert errors["uniform", "clean"] < errors["uniform", "noisy"] < 60
    assert {"curves.png", "chosen_rows.png"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.slow
@pytest.mark.optimised
def test_self_training_runs_on_a_short_drift_and_resumes(real_data, tmp_path, monkeypatch):
    real_data("mnist")
    for name, rows in {"SOURCE": 1000, "DRIFT": 4000, "TARGET": 300}.items():
        monkeypatch.setattr(_self_training, name, rows)
    flags = "self-training", "--seeds", 1, "--epochs", 1, "--out", tmp_path, "--arm", "gradual"
    assert invoke(*flags).exit_code == 0
    chunks, first = set(tmp_path.rglob("*.nc")), pd.read_csv(tmp_path / "runs.csv")
    assert invoke(*flags, "--arm", "source model").exit_code == 0
    assert chunks < set(tmp_path.rglob("*.nc"))
    assert pd.read_csv(tmp_path / "runs.csv").iloc[1].tolist() == first.iloc[0].tolist()
    assert list(json.loads((tmp_path / "report.json").read_text())["settings"]["arms"]) == [
        "source model",
        "gradual",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("samplers --preset slow", "quick, full"),
        ("samplers --seeds 1", "from 2"),
        ("self-training --arm gradaul", "Unknown arm"),
        ("self-training --epochs 0", "from 1"),
    ],
)
def test_bad_flags_get_a_message_before_any_work(flags, message, tmp_path, compilations):
    assert message in invoke(*flags.split(), "--out", tmp_path).stderr
    assert not compilations
