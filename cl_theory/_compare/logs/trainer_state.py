"""The `trainer_state.json` that transformers' Trainer leaves in its output folder and its checkpoints."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cl_theory._compare.logs.log import Log, no_metric, points, words
from cl_theory._tables.format import check_size

NAME = "trainer_state.json"


class _State(NamedTuple):
    history: list[dict[str, object]]
    planned: float
    batch_size: float
    keeps_best: bool


def latest(files: Iterable[Path]) -> dict[Path, Path]:
    """For each run's folder, the state that has come furthest. Each state holds all the history before it."""
    found: dict[Path, list[Path]] = {}
    for file in files:
        checkpoint = re.fullmatch(r"checkpoint-\d+", file.parent.name)
        found.setdefault(file.parent.parent if checkpoint else file.parent, []).append(file)

    def furthest(folder: Path, files: list[Path]) -> Path:
        steps = {file: int(file.parent.name.split("-")[1]) for file in files if file.parent != folder}
        candidates = [folder / NAME] * (folder / NAME in files) + sorted(steps, key=steps.__getitem__)[-1:]
        return max(candidates, key=lambda file: _number(_read(file).history[-1].get("step")))

    return {folder: furthest(folder, files) for folder, files in found.items()}


def read_states(files: dict[str, Path], metric: str) -> Log:
    """`files` holds each run's state, by the run's name."""
    states = {run: _read(file) for run, file in files.items()}
    logged = {key for state in states.values() for entry in state.history for key in entry}
    alike = [metric] if metric in logged else sorted(key for key in logged if words(key) == words(metric))
    if not alike:
        raise no_metric(metric, logged - {"step", "epoch"})
    parts = []
    for run, state in states.items():
        scores = _scores(state, alike[0]) or {0.0: math.nan}
        parts.append(points(run=run, step=list(scores), score=list(scores.values()), planned=state.planned))
    log = Log(pd.concat(parts, ignore_index=True), "updates")
    if len(sizes := sorted({state.batch_size for state in states.values() if state.batch_size > 0})) > 1:
        log.warnings.append(
            f"The runs have different batch sizes ({', '.join(f'{size:g}' for size in sizes)}), so as many "
            "updates may not mean as many rows."
        )
    return log


def _scores(state: _State, metric: str) -> dict[float, float]:
    scores: dict[float, float] = {}
    for entry in state.history:
        # With load_best_model_at_end, a score after training is the best checkpoint's, under the last step.
        if "train_runtime" in entry and state.keeps_best and scores:
            break
        if metric in entry:
            score = _number(entry[metric])
            scores.setdefault(_number(entry.get("step")), score if math.isfinite(score) else math.nan)
    return scores


def _read(file: Path) -> _State:
    check_size(size=file.stat().st_size)
    try:
        state = json.loads(file.read_bytes())
        history = [dict(entry) for entry in state["log_history"]] or [{"step": 0}]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(
            f"{file} is damaged, or is not a Trainer's state. Copy it again, or remove it to leave it out."
        ) from None
    planned, batch_size = _number(state.get("max_steps")), _number(state.get("train_batch_size"))
    return _State(history, planned, batch_size, bool(state.get("best_model_checkpoint")))


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) else math.nan
