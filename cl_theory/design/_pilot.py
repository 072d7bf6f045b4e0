"""Choosing μ by pilot runs, which use neither the seeds nor the rows that a result is reported on."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from cl_theory import _checks
from cl_theory._curriculum.stage import Curriculum, check_curriculum
from cl_theory._solve.api import check_mu
from cl_theory._sweep.api import run_sweep
from cl_theory.tasks import Dataset

_FIRST_SEED = 3 << 30  # Far from the seeds 0, 1, … that a sweep uses by default.
_PASSES = 2


def pilot_sweep(build: Any, grid: Any, seeds: int, keep_params: bool = False) -> Any:
    """A short sweep, which pads freely to compile little. Uncertified runs count like any other."""
    chosen = range(_FIRST_SEED, _FIRST_SEED + _checks.whole("seeds", seeds, 1, 1_000_000))
    return run_sweep(build, grid, chosen, None, None, keep_params, chunk_size=None, progress=None, waste=8.0)[
        0
    ]


def for_validation(curriculum: Curriculum) -> Curriculum:
    """If the target is a Dataset, score it on a part of its training rows, and leave its test rows unseen."""
    *sources, last = curriculum
    task = last.task
    if not isinstance(task, Dataset):
        return curriculum
    inner = Dataset(task.x, task.y, loss=task.loss, classes=task.classes)
    return Curriculum([*sources, dataclasses.replace(last, task=inner, n=min(last.n, inner.rows))])


def with_mus(curriculum: Curriculum, mus: Any) -> Curriculum:
    return Curriculum(dataclasses.replace(stage, mu=mu) for stage, mu in zip(curriculum, mus, strict=True))


def input_square(task: Any) -> float:
    """The mean square of one feature, which sets the scale of a sensible μ."""
    return float(np.mean(np.square(task.sample(jax.random.key(_FIRST_SEED), 256)[0]))) or 1.0


def choose_mu(curriculum: Curriculum, candidates: ArrayLike | None = None, *, seeds: int = 64) -> Curriculum:
    """The same curriculum with the values of μ that give the least final risk in pilot runs.

    It finds the best μ for all stages alike, then improves one stage at a time, twice over. The pilot runs
    use seeds far from the default ones. A `Dataset` target is scored on 30% of its training rows.

    Args:
        curriculum: Its own values of μ are ignored.
        candidates: The values to try. None takes 13, from 0.001 to 1,000 times a feature's mean square.
        seeds: Pilot runs for each candidate.
    """
    return tune_each([check_curriculum(curriculum)], candidates, seeds)[0][0]


def tune_each(
    curricula: Sequence[Curriculum], candidates: Any, seeds: int
) -> tuple[list[Curriculum], np.ndarray]:
    """`choose_mu` for several curricula with one target, and the pilot risk of each."""
    if candidates is None:
        candidates = input_square(curricula[0].stages[-1].task) * np.logspace(-3, 3, 13)
    values = np.unique(np.asarray(check_mu(candidates), float))
    pilots = [for_validation(curriculum) for curriculum in curricula]
    mus = [np.full(len(curriculum), np.nan) for curriculum in curricula]
    risks = np.full(len(curricula), np.inf)

    def improve(stages: slice) -> None:
        def build(index: int, mu: float) -> Curriculum:
            trial = mus[index].copy()
            trial[stages] = mu
            return with_mus(pilots[index], trial)

        results = pilot_sweep(build, {"index": range(len(pilots)), "mu": values}, seeds)
        means = np.nan_to_num(results["risk"].values[..., -1].mean(axis=-1), nan=np.inf)
        for index, row in enumerate(means):
            mus[index][stages], risks[index] = values[row.argmin()], row.min()

    improve(slice(None))
    depth = max(map(len, curricula))
    for _ in range(_PASSES if depth > 1 else 0):
        for stage in reversed(range(depth)):
            improve(slice(stage, stage + 1))
    return [with_mus(*pair) for pair in zip(curricula, mus, strict=True)], risks
