"""Bringing logged runs to one step, at which they are judged. No run's own best step is ever picked."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from cl_theory._compare.logs.log import Log, Wanted
from cl_theory._compare.runs import Arm

_SLACK = 0.02  # Lengths this close are the same plan, cut at the end of an epoch or of an episode.
_MAX_POINTS = 1000


class _Run(NamedTuple):
    steps: np.ndarray
    scores: np.ndarray
    planned: float

    @property
    def last(self) -> float:
        return float(self.steps.max(initial=-math.inf))

    def at(self, steps: np.ndarray) -> np.ndarray:
        """Straight between the logged steps, and NaN beyond them."""
        if not len(self.steps):
            return np.full(len(steps), np.nan)
        return np.interp(steps, self.steps, self.scores, left=np.nan, right=np.nan)


class Aligned(NamedTuple):
    """`step` is None for a log without steps. `unequal` says why the two arms cannot be compared."""

    arms: dict[str, Arm]
    step: float | None
    unequal: str


def align(points: pd.DataFrame, log: Log, wanted: Wanted, at: float | None) -> Aligned:
    pair, stepped = (wanted.curriculum, wanted.baseline), bool(points["step"].notna().any())
    arms = _by_arm(points.assign(step=points["step"].fillna(0)), pair)
    if not any(len(run.steps) for name in pair for run in arms[name].values()):
        raise ValueError(f"Neither arm has any score for {wanted.metric!r}. Check --metric.")
    if not stepped:
        if at is not None:
            raise ValueError("--at needs the steps. Name their column with --step.")
        log.notes.append("The log has no steps, so it cannot show that the arms made as many updates.")
        return Aligned({name: _arm(runs, np.zeros(1)) for name, runs in arms.items()}, None, "")

    # Most runs of an arm reach its end. If some runs of both arms go further, then the rest fell short.
    lasts = {
        name: np.array([run.last for run in runs.values() if run.steps.size]) for name, runs in arms.items()
    }
    scored = [lasts[name] for name in pair if lasts[name].size]
    goal = max(*map(_usual, scored), min(each.max() for each in scored))
    ends = {name: _end(each, goal) if each.size else math.nan for name, each in lasts.items()}
    step = min(ends[name] for name in pair if math.isfinite(ends[name])) if at is None else at
    if not any(np.isfinite(run.at(np.array([step]))) for name in pair for run in arms[name].values()):
        raise ValueError(f"No run has a score at {step:,.10g} {log.unit}. Give --at a step that they reach.")

    lengths = {name: _planned(runs) or ends[name] for name, runs in arms.items()}
    unequal, ours = "", lengths[pair[0]]
    if _differ(ours, base := lengths[pair[1]]):
        said = f"The arm {pair[0]} trained for {ours:,.10g} {log.unit}, but {pair[1]} for {base:,.10g}."
        if at is None:
            unequal = (
                f"{said} Unless the shorter one diverged, length alone can decide this, and so can a "
                "learning rate that has decayed sooner. "
                f"Train them equally, or if the rate was constant, pass --at {step:.10g}."
            )
        else:
            log.warnings.append(
                f"{said} One step is fair to both only if their learning rates were constant."
            )
    if odd := [name for name in arms if name not in pair and at is None and _differ(lengths[name], ours)]:
        log.warnings.append(f"Left out these arms, which trained for another length: {', '.join(odd)}.")
    grid = _grid([arms[name] for name in pair], step)
    if len(grid) > 1:
        log.notes.append(f"Every run is judged after {step:,.10g} {log.unit}, and none at its own best step.")
    return Aligned({name: _arm(runs, grid) for name, runs in arms.items() if name not in odd}, step, unequal)


def _by_arm(points: pd.DataFrame, first: tuple[str, str]) -> dict[str, dict[Hashable, _Run]]:
    arms: dict[str, dict[Hashable, _Run]] = {name: {} for name in first}
    points = points.sort_values("step", kind="stable")
    steps, scores, planned = (points[name].to_numpy(float) for name in ("step", "score", "planned"))
    for (arm, seed), rows in sorted(points.groupby(["arm", "seed"]).indices.items(), key=_order):
        scored = rows[np.isfinite(scores[rows])]
        runs = arms.setdefault(arm, {})
        runs[int(seed) if seed.isdecimal() else seed] = _Run(steps[scored], scores[scored], planned[rows[0]])
    return arms


def _order(item: tuple[tuple[str, str], np.ndarray]) -> tuple[str, int, str]:
    (arm, seed), _ = item
    return arm, len(seed), seed


def _usual(values: np.ndarray) -> float:
    return float(np.sort(values)[len(values) // 2])


def _end(ends: np.ndarray, goal: float) -> float:
    """The step that an arm's finished runs all reach."""
    end = _usual(near) if len(near := ends[ends >= goal - _SLACK * abs(goal)]) else _usual(ends)
    # Where runs end at one exact step, a run that stops just short of it has crashed.
    return end if 2 * np.sum(ends == end) > len(ends) else float(ends[ends >= end - _SLACK * abs(end)].min())


def _planned(runs: dict[Hashable, _Run]) -> float | None:
    planned = np.array([run.planned for run in runs.values()])
    return _usual(planned) if (planned > 0).all() else None


def _differ(one: float, other: float) -> bool:
    return math.isfinite(one + other) and abs(one - other) > _SLACK * max(one, other)


def _grid(arms: list[dict[Hashable, _Run]], step: float) -> np.ndarray:
    """The steps of a usual run of the arm that was scored less often, up to the one that is judged."""
    usual = []
    for runs in arms:
        logged = sorted((run.steps[run.steps < step] for run in runs.values() if run.last >= step), key=len)
        usual += logged[len(logged) // 2 :][:1]
    grid = np.append(min(usual, key=len), step)
    return grid[:: -math.ceil(len(grid) / _MAX_POINTS)][::-1]


def _arm(runs: dict[Hashable, _Run], grid: np.ndarray) -> Arm:
    curves = np.array([run.at(grid) for run in runs.values()])
    if len(grid) == 1:
        return Arm("", list(runs), curves[:, -1])
    return Arm("", list(runs), curves[:, -1], steps=grid, curves=curves)
