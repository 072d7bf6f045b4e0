"""`train`: `run`'s own steps, driven from the host."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.parameters import Params, float_type
from cl_theory._core.programs import is_eager
from cl_theory._core.pytree import identity, unchecked
from cl_theory._curriculum import curves
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.host import drive
from cl_theory._curriculum.lending import in_effect
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._curriculum.result import Result
from cl_theory._curriculum.run import check_run
from cl_theory._curriculum.step import Memory, Step, Trained
from cl_theory._runtime import sharding
from cl_theory._runtime.sharding import Devices
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._train import probes
from cl_theory._train.saving import Saving, StageParams
from cl_theory._train.stage_run import StageRun, started
from cl_theory.tasks._base import frozen_in

if TYPE_CHECKING:
    import xarray as xr

    from cl_theory._runtime.checkpoints import Checkpoints

FORMAT_VERSION = 1


class Progress(NamedTuple):
    """What a callback of `cl.train` is given.

    Attributes:
        step: The updates so far, across the stages.
        stage: The position of the stage under way.
        loss: The mean loss of the latest batch, or NaN if the stage is trained in one piece.
        error: One for each stage's task.
        risk: The same.
        params: What the stage would give if it ended now, which is what is scored.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> solver = cl.Descent(optax.adam, 25, learning_rate=0.1)
        >>> show = lambda progress: print(progress.step, progress.stage, progress.error.shape)
        >>> history = cl.train(curriculum, jax.random.key(0), solver, every=25, callback=show)
        25 0 (2,)
        50 1 (2,)
    """

    step: int
    stage: int
    loss: float
    error: np.ndarray
    risk: np.ndarray
    params: Params


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """What `cl.train` gives.

    Attributes:
        result: As from `cl.run`. After a stop, the stages that were not begun count as skipped.
        curves: `error` and `risk`, over `step` and `task`: each stage's task, scored along the way.
        stopped: Whether the callback ended the run.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> solver = cl.Descent(optax.adam, 25, learning_rate=0.1)
        >>> history = cl.train(curriculum, jax.random.key(0), solver, every=20, callback=lambda _: True)
        >>> print(history.stopped, history.curves["step"].values)
        True [20]
    """

    result: Result
    curves: "xr.Dataset"
    stopped: bool

    def __repr__(self) -> str:
        ending = ", stopped early" if self.stopped else ""
        return f"{self.result!r}\nCurves of {self.curves.sizes['step']:,} points{ending}"


def train(
    curriculum: Curriculum,
    key: Array,
    solver: AnySolver | None = None,
    *,
    every: int | None = 100,
    init: Params | None = None,
    callback: Callable[[Progress], object] | None = None,
    store: str | os.PathLike[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> History:
    """Take `cl.run`'s steps from the host, with learning curves, a progress bar and checkpoints.

    Args:
        curriculum: The stages. One that is solved in one piece counts as a single update.
        key: As in `cl.run`.
        solver: As in `cl.run`.
        every: Score every stage's task after each so many updates, and after the last. None draws no curves.
        init: As in `cl.run`.
        callback: Called with a `cl.Progress` at each of those points. If it returns True, training stops.
        store: A folder for checkpoints. The same call again goes on from the last one, to the very same
            result, and another run's folder is refused. Large `stage_params` then stay on the disk.
        devices: Each batch is split over these. None is all the local ones. If the weights are sharded, they
            stay so, and XLA places the batch.
        progress: Whether to draw a progress bar. None does so for long work in a terminal or notebook.

    Returns:
        A `History`: the result that `cl.run` gives for this key, and the learning curves.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> solver = cl.Descent(optax.adam, 25, learning_rate=0.1)
        >>> history = cl.train(curriculum, jax.random.key(0), solver, every=20)
        >>> print(history.curves["step"].values, history.curves["error"].shape)
        [20 40 50] (3, 2)
    """
    from cl_theory._runtime.progress import progress_bar  # It loads Rich.

    if not is_eager():
        raise ValueError("train runs on the host and cannot be traced. Under jit or vmap, use cl.run.")
    key, init = check_run(curriculum, key, init)
    if callback is not None and (not callable(callback) or every is None):
        raise ValueError("callback must be a function of one cl.Progress, and needs every= to say how often.")
    if devices is not None:
        sharding.by_rows(devices := tuple(devices))
    steps = prepare([curriculum.stages], solver, FOR_SHORT_RUNS)[0]
    ends = curves.ends_of(steps)
    marks = curves.marks_for(ends[-1:], every)

    with contextlib.ExitStack() as stack:
        run = _Run(steps, marks, key, init, callback, store is not None)
        if store is not None:
            parts: dict[str, object] = {
                "the stages": unchecked(
                    curriculum, stages=tuple(in_effect(curriculum.stages, solver or Exact()))
                ),
                "the solver": solver,
                "the key": key,
                "init": jax.tree.leaves(init),
                "every": every,
            }
            opened = probes.opened(checks.folder("store", store), parts, run.programs, run.probe)
            run.store = stack.enter_context(opened)
        result = run.all(
            stack.enter_context(progress_bar("Training", int(ends[-1]) - run.saved(), progress)), devices
        )
    return History(result, _curves(run.log[: run.scored], marks[: run.scored], ends), run.stopped)


class _Run:
    def __init__(
        self,
        steps: list[Step],
        marks: np.ndarray,
        key: Array,
        init: Params | None,
        callback: Callable[[Progress], object] | None,
        stored: bool,
    ) -> None:
        self.steps, self.marks, self.key, self.init, self.callback = steps, marks, key, init, callback
        self.programs = probes.programs(steps) if stored else ""
        self.code: Hashable = object() if self.programs is None else self.programs
        self.store: Checkpoints | None = None
        self.log, self.scored, self.stopped = np.zeros(0), 0, False
        # Stages may share a task, which is then scored once.
        tasks = {identity(step.scored_task): step.scored_task for step in steps}
        self.tasks, self.columns = (
            list(tasks.values()),
            [list(tasks).index(identity(s.scored_task)) for s in steps],
        )

    def probe(self) -> dict[str, list[ArrayLike]]:
        return probes.probe(self.steps, self._start(), self.key, self.code)

    def saved(self) -> int:
        return sum(self.store.last_step(f"stage-{i}") for i in range(len(self.steps))) if self.store else 0

    def all(self, advance: Callable[[float], None], devices: Devices | None) -> Result:
        params, memory, start, outcomes = self._start(), Memory(), 0, []
        sharding.return_freed_memory(params)
        self.log = np.full((len(self.marks), 2, len(self.steps)), np.nan, float_type(params))
        # Weights that are sharded decide for themselves where a batch goes.
        spread = sharding.is_spread((params, frozen_in(self.steps)))
        split = None if spread else sharding.by_rows(sharding.local_devices() if devices is None else devices)
        width = max(step.width for step in self.steps)
        kept = StageParams(params, len(self.steps), self.store.folder if self.store else None)
        for position, step in enumerate(self.steps):
            step = Step(step.scored_task) if self.stopped else dataclasses.replace(step, sharding=split)
            run = StageRun(step, params, memory, self.key, self.code)
            del memory  # The stage lets go of a carried state once it has begun.
            trained, memory = self._stage(run, position, start, advance)
            scores = jax.device_get(run.score(step.scored_task, trained.params))
            outcomes.append(step.outcome(jax.device_get(trained._replace(params=None)), scores, width))
            params, start = trained.params, start + step.updates
            del run, trained
            kept.add(params)
            sharding.return_freed_memory(params)
        del memory
        stacked = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *outcomes))
        # The first anchor is made again, which spares holding it through all the stages.
        return Result(
            **stacked._asdict() | {"params": params}, stage_params=kept.stacked(), init=self._start()
        )

    def _stage(
        self, run: StageRun, position: int, start: int, advance: Callable[[float], None]
    ) -> tuple[Trained, Memory]:
        span = curves.within(self.marks, start, run.step.updates)

        def visit(done: int, params: Params, loss: Array | float) -> bool:
            index = int(np.searchsorted(self.marks, start + done))
            scores = jax.device_get([run.evaluate(task, params)[:2] for task in self.tasks])
            self.log[index], self.scored = np.transpose(scores)[:, self.columns], index + 1
            if self.callback is not None:
                error, risk = self.log[index].copy()
                answer = self.callback(Progress(start + done, position, float(loss), error, risk, params))
                self.stopped = isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array) and bool(answer)
            return self.stopped

        own = slice(span.start, span.stop)
        saving = Saving(self.store, f"stage-{position}", run.step, log=self.log[own]) if self.store else None
        found = drive(run.step, run, self.marks[own] - start, visit, advance, saving)
        self.scored = self.scored if self.stopped else span.stop
        return found

    def _start(self) -> Params:
        return started(self.steps[0].scored_task, self.key, self.code) if self.init is None else self.init


def _curves(log: np.ndarray, marks: np.ndarray, ends: np.ndarray) -> "xr.Dataset":
    import xarray as xr

    coords = {
        "step": marks,
        "task": np.arange(len(ends)),
        "stage_start": ("step", curves.stage_starts(ends, marks)),
    }
    variables = {name: (("step", "task"), log[:, row]) for row, name in enumerate(("error", "risk"))}
    return xr.Dataset(variables, coords, {"format_version": FORMAT_VERSION})
