"""From a curriculum to the finished runs of all its arms."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from cl_theory._compare.curricula.arms import Arms
from cl_theory._compare.curricula.running import Runner
from cl_theory._compare.curricula.trials import Trials
from cl_theory._compare.runs import Runs
from cl_theory._core import checks
from cl_theory._core.holdout import VALIDATION
from cl_theory._core.parameters import Params
from cl_theory._curriculum import curves
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._curriculum.run import check_run
from cl_theory._curriculum.step import Step
from cl_theory._runtime.pool import Workers
from cl_theory._runtime.progress import progress_bar
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._train import tuning
from cl_theory._train.jobs import open_jobs
from cl_theory.tasks import Task
from cl_theory.tasks._mixture import members
from cl_theory.tasks._tables import available_rows, scored_rows

if TYPE_CHECKING:
    import xarray as xr

SEEDS = 8
_MARKS, _FEWEST_MARKS = 20, 3
_FREE_WORK = 1 << 30  # Scoring so many rows times bytes of weights takes no time to speak of.
_MIN_TARGET_ROWS = 10


def run_arms(
    curriculum: Curriculum,
    solver: AnySolver | None,
    seeds: int | Iterable[int] | None,
    level: float,
    init: Params | None,
    store: str | os.PathLike[str] | None,
    callback: "Callable[[xr.DataArray], object] | None",
    progress: bool | None,
    names: Sequence[str] = (),
) -> Runs:
    checks.coverage(level)
    chosen = checks.study_seeds(SEEDS if seeds is None else seeds).tolist()
    if callback is not None and not callable(callback):
        raise ValueError("callback must be a function of one run's curve.")
    _, init = check_run(curriculum, jax.random.key(0), init)
    solver, target = Exact() if solver is None else solver, members(curriculum.stages[-1].task)[-1]
    if (available_rows(target) or _MIN_TARGET_ROWS) < _MIN_TARGET_ROWS:
        raise ValueError(
            f"Tuning needs validation rows, so give the target at least {_MIN_TARGET_ROWS} to train on."
        )
    arms, steps = (
        Arms(curriculum, solver, init is not None),
        prepare([curriculum.stages], solver, FOR_SHORT_RUNS)[0],
    )
    trained = sum(
        step.updates * (step.feed.batch_sizes[-1] or stage.examples)
        for step, stage in zip(steps, curriculum, strict=True)
        if step.feed is not None
    )
    parts = {"the stages": curriculum, "the solver": solver, "the kind": "study"}
    with contextlib.ExitStack() as stack:
        jobs = stack.enter_context(open_jobs(steps, init, store, parts))
        marks = _marks(steps, target, trained, jobs.workers) if arms.stepwise else np.zeros(0, int)
        runner = Runner(solver, init, marks, jobs.code)
        trials = Trials(curriculum, arms, runner, jobs, chosen, tuning.most_held(trained), callback, names)
        scouts = chosen[: tuning.scout_count(len(chosen), trials.held)]
        total = tuning.planned_runs(trials.variants, len(chosen), len(scouts), trials.tunable)
        total += len(chosen) * len(trials.variants)
        trials.advance = stack.enter_context(progress_bar("Comparing", total, progress))
        tuned = tuning.tune(trials.variants, chosen, scouts, trials.validate, trials.tunable)
        records = trials.test(tuned)
    return trials.runs(tuned, records, steps, level)


def _marks(steps: Sequence[Step], target: Task, trained: int, workers: Workers) -> np.ndarray:
    """So few that scoring costs less than training. A row costs a third as much to score."""
    ends, held = curves.ends_of(steps), VALIDATION * (available_rows(target) or 0)
    scored = max(scored_rows(target), min(held, tuning.most_held(trained)), 1)
    count = int(
        np.clip(max(2 * trained, _FREE_WORK // workers.weight_bytes) // scored, _FEWEST_MARKS, _MARKS)
    )
    count -= count % len(ends) * (len(ends) < count < _MARKS)  # Equal stages then end at marks.
    marks = np.linspace(0, ends[-1], count + 1).round().astype(int)
    marks = np.union1d(marks, ends) if len(ends) <= _MARKS else marks
    return np.unique(marks[marks > 0])
