"""Logs that are tables: long ones, wide ones, and the files of single runs."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from cl_theory._compare.data.stages import Where, matching, read_conditions
from cl_theory._compare.logs.log import Log, Wanted, no_metric, points, words
from cl_theory._core.text import did_you_mean
from cl_theory._tables import Table

_USUAL = {
    "arm": ("arm", "params.arm", "config.arm"),
    "seed": ("seed", "params.seed", "config.seed", "random_seed"),
    "step": (
        *("global_step", "train/global_step", "trainer/global_step", "step", "steps", "_step"),
        *("update", "updates", "iteration", "iter", "epoch"),
    ),
}
_RUNS = ("run", "run_name", "name", "tags.mlflow.runName", "dir_name", "run_id")
_KEYS, _STATES, _CLOCKS = ("key", "tag", "metric"), ("state", "status"), ("wall_time", "timestamp", "runtime")
_UNFINISHED = ("crashed", "failed", "killed", "running", "preempted", "diverged", "error", "oom", "timeout")
_NO_SCORE = ("inf", "-inf", "+inf", "infinity", "-infinity", *_UNFINISHED)


def read_log(table: Table, wanted: Wanted, where: Where, name: str = "") -> Log:
    """`name` is the file's, which stands for the run where no column does."""
    notes: list[str] = []
    rows = matching(table, read_conditions(table, where), notes)
    arm, seed, step = (_column(table, role, getattr(wanted, role)) for role in _USUAL)
    run, key, state = (_first(table, names) for names in (_RUNS, _KEYS, _STATES))
    shared: dict[str, object] = {
        "seed": _levels(table, seed) if seed else "",
        "step": table.numbers(step) if step else np.nan,
    }
    metric = _first(table, [wanted.metric, f"metrics.{wanted.metric}"])
    if not metric and (metric := _first(table, ["value"])) and key:
        rows = rows[_rows_of(wanted.metric, np.array(table.text(key), object))[rows]]
    if metric or arm:
        scores = _scores(table, metric or table.find(wanted.metric))
        if state:
            scores = np.where(np.isin(np.char.lower(table.text(state)), _UNFINISHED), np.nan, scores)
        arms = table.text(arm) if arm else ""
        found = points(run=table.text(run) if run else name, arm=arms, score=scores, **shared)
        if not (arm or run or name):
            table.find(wanted.arm)
        parts = [found]
    else:
        columns = _run_columns(table, wanted, [seed, step, *(_first(table, [each]) for each in _CLOCKS)])
        step = step or _axis(table, columns)
        shared["step"] = table.numbers(step) if step else np.nan
        parts = [points(run=run, score=_scores(table, column), **shared) for column, run in columns.items()]
    unit = "steps" if not step or "step" in step.lower() else step.removesuffix("s") + "s"
    frame = pd.concat([part.assign(row=table.rows).iloc[rows] for part in parts], ignore_index=True)
    return Log(frame, unit, [*table.notes, *notes])


def _first(table: Table, names: Iterable[str]) -> str | None:
    for name in names:
        if name in table:
            return table.find(name)
        if alike := [each for each in table.names if words(each) == words(name)]:
            return alike[0]
    return None


def _column(table: Table, role: str, name: str | None) -> str | None:
    """A column that the user named must be there. The default name stands for any usual one, or none."""
    if name == role and name not in table:
        return _first(table, _USUAL[role])
    return table.find(name) if name else None


def _levels(table: Table, column: str) -> np.ndarray:
    found = table.categories(column)
    return np.array([*found.levels, ""], object)[found.codes]


def _scores(table: Table, column: str) -> np.ndarray:
    table.blank(column, _NO_SCORE)
    if table.kind(column) == "date":
        raise ValueError(f"Column {column!r} holds dates, where scores are needed. Check --metric.")
    return table.numbers(column)


def _rows_of(metric: str, keys: np.ndarray) -> np.ndarray:
    logged = pd.unique(keys).tolist()
    alike = [metric] if metric in logged else [key for key in logged if words(key) == words(metric)]
    if not alike:
        raise no_metric(metric, logged)
    return keys == alike[0]


def _run_columns(table: Table, wanted: Wanted, others: list[str | None]) -> dict[str, str]:
    """The columns of a wide table that hold the metric, each with its run's name."""
    names = [name for name in table.names if name not in others and not name.endswith(("__MIN", "__MAX"))]
    metric = r"[\W_]+".join(map(re.escape, words(wanted.metric)))
    # Weights & Biases writes "run - metric". Then the whole of the second part must match, or "loss" would
    # stand for both train/loss and eval/loss.
    tracked = {name: name.rpartition(" - ") for name in names if " - " in name}
    found = {name: run for name, (run, _, own) in tracked.items() if words(own) == words(wanted.metric)}
    if any(": " in run and _spread(table, name) for name, run in found.items()):
        raise ValueError(
            "Each column is the mean of a group of runs, which hides how the runs vary. Turn grouping off in "
            "the chart, and export it again."
        )
    if found:
        return found
    if tracked and not any(re.search(r"\d$", own) for *_, own in tracked.values()):  # Not "ours - seed 1".
        raise no_metric(wanted.metric, (own for *_, own in tracked.values()))
    affix = re.compile(rf"(?i)^{metric}[\W_]+|[\W_]+{metric}$")
    found = {name: affix.sub("", name, count=1) for name in names if affix.search(name)}
    found = found or {name: name for name in names if table.kind(name) == "number"}
    if not any(wanted.curriculum.casefold() in run.casefold() for run in found.values()):
        raise ValueError(
            f"The table has no column {wanted.metric!r}, and no column for a run of {wanted.curriculum!r}."
            f"{did_you_mean(wanted.metric, names)} Its columns are {', '.join(table.names[:12])}"
            f"{', …' * (len(table.names) > 12)}. Check --metric and --curriculum."
        )
    return found


def _spread(table: Table, column: str) -> bool:
    least = f"{column}__MIN"
    return least in table and bool((_scores(table, least) < _scores(table, column)).any())


def _axis(table: Table, columns: dict[str, str]) -> str | None:
    """A chart's export starts with its horizontal axis, whatever that is called."""
    first = table.names[0]
    return first if first not in columns and all(" - " in name for name in columns) else None
