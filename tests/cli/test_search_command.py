"""`cl-theory search`, on a tiny pretrained model and on one of bytes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from commands import invoke

import cl_theory as cl
from cl_theory._compare.curricula.running import Runner
from cl_theory.design._search.trials import Trials

TINY = ["--context", "8", "--batch-size", "4", "--steps", "3", "--stages", "2"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)

    def words(letters, count):
        return ["".join(rng.choice(list(letters), rng.integers(4, 20))) for _ in range(count)]

    (tmp_path / "far.txt").write_text("\n".join(words("WXYZ", 100)))
    (tmp_path / "near.txt").write_text("\n".join(words("abcd", 100)))
    (tmp_path / "own.jsonl").write_text("\n".join(json.dumps({"answer": each}) for each in words("abcd", 40)))
    return ["far.txt", "near.txt", "own.jsonl", "--field", "answer"]


def test_it_searches_saves_judges_and_resumes(files, tmp_path, monkeypatch, compilations):
    base = cl.models.byte_model(16)
    base.save(jax.jit(base.init)(jax.random.key(0)), "base")
    command = [
        "search",
        *files,
        *TINY,
        "--model",
        "base",
        "--lora",
        "2",
        "--learning-rate",
        "0.03",
        "--budget",
        "20",
    ]
    first = invoke(*command, "--no-judge", "--json")
    assert first.exit_code == 0, first.output
    found = json.loads(first.stdout)
    assert found["model"]["loss"] < found["model"]["loss_before"]
    assert found["search"]["method"] == "gradients"
    assert (np.diff(found["search"]["worth"])[:, 0] > 0).all()
    np.testing.assert_allclose(cl.Schedule.load("found/schedule.json").shares, found["shares"])
    assert "GB of memory" in first.stderr
    assert (tmp_path / "found/model/adapter/adapter_model.safetensors").exists()

    monkeypatch.setattr(Trials, "_run", lambda *_: pytest.fail("It searched again."))
    second = json.loads(invoke(*command, "--seeds", "2", "--json").stdout)
    assert (second["shares"], second["model"]) == (found["shares"], found["model"])
    assert compilations.count("jit(through)") == 1  # For every stage, whether tuned or judged.
    assert second["bits_per_byte"]["curriculum"]["mean"] == pytest.approx(
        second["arms"]["curriculum"]["mean"] * found["model"]["bits_per_byte"] / found["model"]["loss"]
    )
    assert invoke(*command, "--no-judge").exit_code == 0
    assert "from other files or settings" in invoke(*command, "--mu", "0.1").stderr
    assert "own.jsonl" in (tmp_path / "found/report.html").read_text("utf-8")


@pytest.mark.slow
def test_easy_first_is_judged_with_no_model_and_no_search(files, monkeypatch):
    command = [
        "search",
        *files[2:],
        *TINY[:-2],
        "--difficulty",
        "length",
        "--levels",
        "2",
        "--order",
        "--seeds",
        "2",
        "--json",
    ]
    study = json.loads(invoke(*command).stdout)
    assert (study["shares"], study["files"][0]) == (np.eye(3).tolist(), "own.jsonl, level 1")
    assert list(study["arms"]) == ["curriculum", "target_only", "mixed", "replay", "reversed"]
    monkeypatch.setattr(Runner, "run", lambda *_: pytest.fail("It trained again."))
    assert json.loads(invoke(*command).stdout) == study
    assert json.loads(invoke(*command, "--no-judge").stdout)["model"] == study["model"]
    assert invoke(*command, "--no-judge", "--learning-rate", "0.001", "--force").exit_code == 0
    assert not Path("found/report.html").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["gone.txt"], "no file 'gone.txt'"),
        (["far.txt"], "given twice"),
        (["--field", "anser"], "own.jsonl. Record 1: It has no field 'anser'"),
        (["--lora", "8"], "Add --model"),
        (["--model", "./nowhere/at/all"], "Cannot load the model"),
        (["--steps", "0"], "--steps is 0"),
        (["--mu", "big"], "--mu is 'big'"),
        (["--order", "--budget", "9"], "no search"),
        (["--out", "."], "report.html already exists"),
    ],
)
def test_bad_input_names_its_cause_and_loses_nothing(files, tmp_path, more, message):
    (tmp_path / "report.html").write_text("mine")
    result = invoke("search", *files, *more)
    assert (result.exit_code, (tmp_path / "report.html").read_text()) == (1, "mine")
    assert message in result.stderr
