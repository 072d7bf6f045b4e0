"""`train`: `run`'s own steps, driven from the host."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.parameters import Params, float_type
from cl_theory._core.programs import is_eager
from cl_theory._core.pytree import identity
from cl_theory._curriculum import curves
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.draws import first_anchor
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._curriculum.result import Result
from cl_theory._curriculum.run import check_run
from cl_theory._curriculum.step import Inputs, Outcome, StageState, Step, blank_memory, outcome, score
from cl_theory._runtime import sharding
from cl_theory._solvers.base import Solver
from cl_theory._solvers.descent import is_stepwise
from cl_theory._store.fingerprint import fingerprint
from cl_theory._train import identity as run_identity
from cl_theory._train.driver import Saving, compiled, drive, first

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
    solver: Solver | None = None,
    *,
    every: int | None = 100,
    init: Params | None = None,
    callback: Callable[[Progress], Any] | None = None,
    store: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool | None = None,
) -> History:
    """Take `cl.run`'s steps from the host, with learning curves, a progress bar and checkpoints.

    Args:
        curriculum: The stages. One whose solver is no `cl.Descent` counts as a single update.
        key: As in `cl.run`.
        solver: As in `cl.run`.
        every: Score every stage's task after each so many updates, and after the last. None draws no curves.
        init: As in `cl.run`.
        callback: Called with a `cl.Progress` at each of those points. If it returns True, training stops.
        store: A folder for checkpoints. The same call again goes on from the last one, to the very same
            result, and another run's folder is refused.
        devices: Each batch is split over these. None is all the local ones.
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
    split = sharding.by_rows(sharding.local_devices() if devices is None else tuple(devices))
    steps = [
        dataclasses.replace(s, sharding=split)
        for s in prepare([curriculum.stages], solver, FOR_SHORT_RUNS)[0]
    ]
    ends = curves.ends_of(steps)
    marks = curves.marks_for(ends[-1:], every)

    with contextlib.ExitStack() as stack:
        run = _Run(steps, marks, key, init, callback, store is not None)
        if store is not None:
            parts: dict[str, Any] = {
                "the stages": curriculum,
                "the solver": solver,
                "the key": key,
                "init": jax.tree.leaves(init),
            }
            parts |= {"every": every, "the precision": jax.dtypes.canonicalize_dtype(float)}
            run.store = stack.enter_context(run.opened(checks.folder("store", store), fingerprint(parts)))
        result = run.all(stack.enter_context(progress_bar("Training", int(ends[-1]) - run.saved(), progress)))
    return History(result, _curves(run.log[: run.scored], marks[: run.scored], ends), run.stopped)


class _Run:
    def __init__(
        self,
        steps: list[Step],
        marks: np.ndarray,
        key: Array,
        init: Params | None,
        callback: Any,
        stored: bool,
    ) -> None:
        self.steps, self.marks, self.key, self.init, self.callback = steps, marks, key, init, callback
        self.programs = run_identity.programs(steps) if stored else ""
        self.code: Hashable = object() if self.programs is None else self.programs
        self.store: Checkpoints | None = None
        self.log, self.scored, self.stopped = np.zeros(0), 0, False

    def opened(self, folder: Path, digests: dict[str, str]) -> Any:
        from cl_theory._runtime.checkpoints import open_checkpoints  # It loads Orbax.

        def probe() -> dict[str, list[Any]]:
            return run_identity.probe(self.steps, self._first_inputs(), self.code)

        return open_checkpoints(folder, {"digests": digests}, self.programs, probe)

    def saved(self) -> int:
        return sum(self.store.last_step(f"stage-{i}") for i in range(len(self.steps))) if self.store else 0

    def all(self, advance: Callable[[float], None]) -> Result:
        inputs, start, outcomes = self._first_inputs(), 0, []
        anchor = inputs.previous
        self.log = np.full((len(self.marks), 2, len(self.steps)), np.nan, float_type(anchor))
        for position, step in enumerate(self.steps):
            step = Step(step.task) if self.stopped else step
            inputs = inputs._replace(
                sample=compiled(Step.draw, self.code)(step, self.key, position), position=position
            )
            done, memory = self._stage(step, inputs, start, advance)
            outcomes.append(done)
            inputs, start = inputs._replace(previous=done.params, memory=memory), start + step.updates
        stacked = jax.tree.map(_stacked, *outcomes)
        fields = stacked._asdict() | {
            "params": inputs.previous,
            "stage_params": stacked.params,
            "init": anchor,
        }
        return jax.device_put(Result(**fields))

    def _stage(self, step: Step, inputs: Inputs, start: int, advance: Any) -> tuple[Outcome, Any]:
        position, span = int(inputs.position), curves.within(self.marks, start, step.updates)  # type: ignore[arg-type]

        def visit(done: int, stage_state: StageState) -> bool:
            params, loss = compiled(_so_far)(stage_state)
            return self._record(start + done, position, float(loss), params)

        log = self.log[span.start : span.stop]
        saving = None if self.store is None else Saving(self.store, f"stage-{position}", log=log)
        trained, memory = drive(step, inputs, advance, saving, self.marks[span] - start, visit, self.code)
        if not is_stepwise(step.solver):
            advance(step.updates)
            if span:
                self._record(start + 1, position, np.nan, trained.params)
        self.scored = self.scored if self.stopped else span.stop
        return outcome(
            trained, jax.device_get(self._score(step.task, trained.params, inputs.previous))
        ), memory

    def _record(self, step: int, position: int, loss: float, params: Params) -> bool:
        tasks, index = {identity(s.task): s.task for s in self.steps}, int(np.searchsorted(self.marks, step))
        scores = jax.device_get(
            {name: self._score(task, params, params)[:2] for name, task in enumerate(tasks.values())}
        )
        places = {name: number for number, name in enumerate(tasks)}
        self.log[index] = np.transpose([scores[places[identity(s.task)]] for s in self.steps])
        self.scored = index + 1
        if self.callback is not None:
            error, risk = self.log[index].copy()
            answer = self.callback(Progress(step, position, loss, error, risk, params))
            self.stopped = isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array) and bool(answer)
        return self.stopped

    def _score(self, task: Any, params: Params, previous: Params) -> Any:
        return compiled(score, self.code)(task, params, previous)

    def _first_inputs(self) -> Inputs:
        anchor = compiled(first_anchor, self.code)(self.steps[0].task, self.init, self.key)
        memory = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), blank_memory(self.steps, anchor))
        return Inputs(None, anchor, memory, self.key, 0)


def _so_far(stage_state: StageState) -> tuple[Params, Array]:
    state = first(stage_state.state)
    return state.solution, state.loss


def _stacked(*leaves: Any) -> Any:
    return np.stack(leaves) if isinstance(leaves[0].dtype, np.dtype) else jnp.stack(leaves)


def _curves(log: np.ndarray, marks: np.ndarray, ends: np.ndarray) -> "xr.Dataset":
    import xarray as xr

    coords = {
        "step": marks,
        "task": np.arange(len(ends)),
        "stage_start": ("step", curves.stage_starts(ends, marks)),
    }
    variables = {name: (("step", "task"), log[:, row]) for row, name in enumerate(("error", "risk"))}
    return xr.Dataset(variables, coords, {"format_version": FORMAT_VERSION})
