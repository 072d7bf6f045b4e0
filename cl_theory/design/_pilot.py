"""Choosing μ by pilot runs, which use neither the seeds nor the rows that a result is reported on."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.holdout import VALIDATION, split_rows
from cl_theory._core.losses import get_loss
from cl_theory._core.pytree import identity, unchecked
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.leaks import CopiedRowsWarning, copied_test_rows, without_all, without_rows
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._sweep.api import labelled
from cl_theory._sweep.experiment import compute, make_experiment
from cl_theory.tasks import Dataset, FromLoss, Mixture, Task, Text
from cl_theory.tasks._base import Wrapper, innermost, params_like, with_innermost
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import Rows
from cl_theory.tasks._rows import HostRows, all_on_device, take
from cl_theory.tasks._scoring import is_scored_by_row
from cl_theory.tasks._tables import available_rows, subset, table_of, training_rows, with_rows
from cl_theory.tasks._text.packing import with_whole_documents

if TYPE_CHECKING:
    import xarray as xr

FIRST_SEED = 3 << 30  # Far from the seeds 0, 1, … that a sweep uses by default.
_PASSES = 2
_DRAWN_ROWS = 4096


def pilot_sweep(
    build: Callable[..., Curriculum],
    grid: Mapping[str, Iterable[object]],
    seeds: int,
    keep_params: bool = False,
    solver: AnySolver | None = None,
) -> "xr.Dataset":
    """A short sweep, which pads freely to compile little. Uncertified runs count like any other."""
    chosen = FIRST_SEED + np.arange(checks.whole("seeds", seeds, 1, 1_000_000))
    experiment = make_experiment(build, grid, solver, None, keep_params, FOR_SHORT_RUNS)
    return labelled(experiment, chosen, compute(experiment, chosen, chunk_size=None, progress=None))


def for_validation(curriculum: Curriculum, turn: int = 0, most: int | None = None) -> Curriculum:
    """Score a target that has a table on a part of its training rows, and leave its test rows unseen.

    Every stage that draws from the same table, as those of a ramp do, loses that part. So does any copy of
    it. Each `turn` takes the next part.
    """
    *_, scored = members(curriculum.stages[-1].task)
    if (target := table_of(scored)) is None:
        return curriculum
    rows, made = training_rows(target), dict[Hashable, Rows]()
    # A Text has shuffled its documents, and each one's rows lie together.
    seed = None if isinstance(target, Text) else 0
    held = split_rows(available_rows(target) or 0, VALIDATION, seed, turn, most)[1]
    test = subset(rows, held)
    test = take(test, jnp.arange(len(held))) if isinstance(test, HostRows) else test
    if isinstance(target, Text):
        after = take(rows, jnp.array([(held[-1] + 1) % target.rows]))
        test = all_on_device(with_whole_documents(test, np.asarray(after["flags"])[0]))

    def is_shared(task: Task) -> bool:
        return (table := table_of(task)) is not None and identity(training_rows(table)) == identity(rows)

    def rescored(task: Task) -> Task:
        table = table_of(task)
        assert table is not None
        return with_innermost(task, with_rows(table, training_rows(table), table.rows, test))

    def without_held(stage: Stage) -> Stage:
        shared = list(map(is_shared, members(stage.task)))
        stage = without_rows(stage, [held if each else None for each in shared], made)
        tasks = tuple(
            rescored(task) if each else task for task, each in zip(members(stage.task), shared, strict=True)
        )
        return unchecked(
            stage, task=unchecked(stage.task, tasks=tasks) if isinstance(stage.task, Mixture) else tasks[0]
        )

    with warnings.catch_warnings(action="ignore", category=CopiedRowsWarning):
        whole = None if isinstance(rows, HostRows) else with_rows(target, rows, target.rows, rows)
        stages = tuple(map(without_held, curriculum))
        return unchecked(
            curriculum, stages=without_all(stages, copied_test_rows(stages, whole)), _dropped=None
        )


def validation_task(reduced: Curriculum) -> Task:
    """What scores a curriculum from `for_validation`. A task that is scored on a fixed draw gets another."""
    *_, target = members(reduced.stages[-1].task)
    if table_of(target) is not None or not isinstance(target, Wrapper) or not is_scored_by_row(target):
        return target
    law = innermost(target)
    x, y = law.sample(jax.random.key(FIRST_SEED), _DRAWN_ROWS)
    classes = params_like(law).shape[1] if get_loss(law.loss).labels == "classes" else None
    return with_innermost(target, Dataset(x[:1], y[:1], x, y, loss=law.loss, classes=classes))


def with_mus(curriculum: Curriculum, mus: Iterable[ArrayLike]) -> Curriculum:
    return Curriculum(dataclasses.replace(stage, mu=mu) for stage, mu in zip(curriculum, mus, strict=True))


def input_square(task: Task) -> float:
    """The mean square of one feature, which sets the scale of a sensible μ."""
    if isinstance(task := members(task)[-1], FromLoss):
        return 1.0
    return float(np.mean(np.square(task.sample(jax.random.key(FIRST_SEED), 256)[0], dtype=float))) or 1.0


def choose_mu(
    curriculum: Curriculum,
    candidates: ArrayLike | None = None,
    *,
    seeds: int = 64,
    solver: AnySolver | None = None,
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
    curricula: Sequence[Curriculum], candidates: ArrayLike | None, seeds: int, solver: AnySolver | None = None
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
