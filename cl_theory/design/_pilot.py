"""Choosing μ by pilot runs, which use neither the seeds nor the rows that a result is reported on."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.pytree import assign
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.base import Solver
from cl_theory._sweep.api import labelled
from cl_theory._sweep.experiment import compute, make_experiment
from cl_theory.tasks import Dataset, FromLoss
from cl_theory.tasks._base import innermost, with_innermost
from cl_theory.tasks._dataset import split_rows
from cl_theory.tasks._rows import count_rows, subset, take

_FIRST_SEED = 3 << 30  # Far from the seeds 0, 1, … that a sweep uses by default.
_PASSES = 2
_VALIDATION = 0.3


def pilot_sweep(
    build: Any, grid: Any, seeds: int, keep_params: bool = False, solver: Solver | None = None
) -> Any:
    """A short sweep, which pads freely to compile little. Uncertified runs count like any other."""
    chosen = _FIRST_SEED + np.arange(checks.whole("seeds", seeds, 1, 1_000_000))
    experiment = make_experiment(build, grid, solver, None, keep_params, FOR_SHORT_RUNS)
    return labelled(experiment, chosen, compute(experiment, chosen, chunk_size=None, progress=None))


def for_validation(curriculum: Curriculum) -> Curriculum:
    """Score a target that holds a Dataset on a part of its training rows, and leave its test rows unseen.

    Every stage that draws from the same table, as those of a ramp do, loses that part.
    """
    target = innermost(curriculum.stages[-1].task)
    if not isinstance(target, Dataset | FromLoss):
        return curriculum
    rows = target.x if isinstance(target, Dataset) else target.train
    kept, held = split_rows(
        count_rows("train", rows) if checks.is_traced(target.rows) else target.rows, _VALIDATION, 0
    )
    kept = np.sort(kept)  # Paced stages rely on the order.
    if isinstance(target, Dataset):
        arrays: dict[str, Any] = {
            "x": target.x[kept],
            "y": target.y[kept],
            "x_test": target.x[held],
            "y_test": target.y[held],
        }
        arrays["test_rows"] = len(held)
    else:
        arrays = {"train": subset(rows, kept), "test": take(rows, jax.numpy.asarray(held))}

    def without_held(stage: Stage) -> Stage:
        table: Any = innermost(stage.task)
        replay = tuple(map(without_held, stage.replay))
        if table is not target and not (isinstance(table, Dataset) and table.x is rows):
            return dataclasses.replace(stage, replay=replay)
        count = len(kept) if checks.is_traced(table.rows) else max(int(np.sum(kept < table.rows)), 1)
        table = copy.copy(table)
        assign(table, **arrays, rows=count)
        sampler = jax.tree.map(
            lambda leaf: leaf[kept] if np.shape(leaf)[:1] == (count_rows("train", rows),) else leaf,
            stage.sampler,
        )
        task = with_innermost(stage.task, table)
        return dataclasses.replace(stage, task=task, n=min(stage.n, count), replay=replay, sampler=sampler)

    return Curriculum(map(without_held, curriculum))


def with_mus(curriculum: Curriculum, mus: Any) -> Curriculum:
    return Curriculum(dataclasses.replace(stage, mu=mu) for stage, mu in zip(curriculum, mus, strict=True))


def input_square(task: Any) -> float:
    """The mean square of one feature, which sets the scale of a sensible μ."""
    if isinstance(task, FromLoss):
        return 1.0
    return float(np.mean(np.square(task.sample(jax.random.key(_FIRST_SEED), 256)[0]))) or 1.0


def choose_mu(
    curriculum: Curriculum,
    candidates: ArrayLike | None = None,
    *,
    seeds: int = 64,
    solver: Solver | None = None,
) -> Curriculum:
    """The same curriculum with the values of μ that give the minimum final risk in pilot runs.

    It finds the best μ for all stages alike, then improves one stage at a time, twice over. The pilot runs
    use seeds far from the default ones. A `Dataset` target is scored on 30% of its training rows.

    Args:
        curriculum: Its own values of μ are ignored.
        candidates: The values to try. None takes 13, from 0.001 to 1,000 times a feature's mean square.
        seeds: Pilot runs for each candidate.
        solver: As in `cl.run`.

    Returns:
        The curriculum with the chosen μ in each stage.

    Example:
        >>> task = cl.tasks.LinearRegression(jnp.array([1.0, 0.0]))
        >>> chosen = cl.design.choose_mu(cl.Curriculum([cl.Stage(task, n=30)]), [0.01, 100.0], seeds=8)
        >>> chosen.stages[0].mu
        0.01
    """
    return tune_each([check_curriculum(curriculum)], candidates, seeds, solver)[0][0]


def tune_each(
    curricula: Sequence[Curriculum], candidates: Any, seeds: int, solver: Solver | None = None
) -> tuple[list[Curriculum], np.ndarray]:
    """`choose_mu` for several curricula with one target, and the pilot risk of each."""
    if candidates is None:
        candidates = input_square(curricula[0].stages[-1].task) * np.logspace(-3, 3, 13)
    values = np.unique(np.asarray(checks.non_negative("mu", candidates), float))
    pilots = [for_validation(curriculum) for curriculum in curricula]
    mus = [np.full(len(curriculum), np.nan) for curriculum in curricula]
    risks = np.full(len(curricula), np.inf)

    def improve(stages: slice) -> None:
        def build(index: int, mu: float) -> Curriculum:
            trial = mus[index].copy()
            trial[stages] = mu
            return with_mus(pilots[index], trial)

        results = pilot_sweep(build, {"index": range(len(pilots)), "mu": values}, seeds, solver=solver)
        means = np.nan_to_num(results["risk"].values[..., -1].mean(axis=-1), nan=np.inf)
        for index, row in enumerate(means):
            mus[index][stages], risks[index] = values[row.argmin()], row.min()

    improve(slice(None))
    depth = max(map(len, curricula))
    for _ in range(_PASSES if depth > 1 else 0):
        for stage in reversed(range(depth)):
            improve(slice(stage, stage + 1))
    return [with_mus(*pair) for pair in zip(curricula, mus, strict=True)], risks
