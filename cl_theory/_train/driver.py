"""One stage, driven from the host: in pieces short enough for a progress bar and for Ctrl-C."""

import functools
import time
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params, float_type
from cl_theory._core.programs import program
from cl_theory._curriculum.choose import Choice
from cl_theory._curriculum.step import Inputs, Memory, StageState, Step, Trained, run_stage
from cl_theory._runtime.behaviour import retraced

if TYPE_CHECKING:
    from cl_theory._runtime.checkpoints import Checkpoints

_PIECE_SECONDS = 0.25
_TRAINING_A_SAVE = 20  # A checkpoint waits until training has taken this many times as long as the last did.
first = functools.partial(at_index, index=0)


class Saving(NamedTuple):
    """Checkpoints under `name`, `every` so many updates or else by the clock. They hold `log` too."""

    store: "Checkpoints"
    name: str
    every: int | None = None
    log: np.ndarray | None = None


@functools.lru_cache(maxsize=256)
def compiled(function: Callable[..., Any], code: Hashable = "", **options: Any) -> Callable[..., Any]:
    return functools.partial(program(functools.partial(retraced(function, code), **options)), tuned=False)


def drive(
    step: Step,
    inputs: Inputs,
    advance: Callable[[int], None],
    saving: Saving | None = None,
    pauses: Any = (),
    visit: Callable[[int, StageState], bool] = lambda done, stage_state: False,
    code: Hashable = "",
    may_collapse: bool = False,
) -> tuple[Trained, Memory]:
    """`advance` hears of the updates made. `visit` is called at each of `pauses`, and may end the stage."""

    def call(method: Any, *more: Any) -> Any:
        options = {"may_collapse": may_collapse} if method is Step.finish else {}
        return compiled(method, code, **options)(step, inputs, *more)

    def descend(begin: Callable[..., StageState]) -> StageState:
        done, stage_state = _restored(step, inputs, begin, saving)
        marks, length, stopped, due = [*pauses, step.updates + 1], 1, False, time.monotonic()
        while done < step.updates and not stopped:
            mark, began = marks[np.searchsorted(marks, done, side="right")], time.monotonic()
            regular = (done // saving.every + 1) * saving.every if saving and saving.every else mark
            until = int(min(done + length, mark, regular, step.updates))
            stage_state = jax.block_until_ready(call(Step.advance, stage_state, done, until))
            length = int(
                np.clip((until - done) * _PIECE_SECONDS / (time.monotonic() - began + 1e-9), 1, 64 * length)
            )
            stopped, taken, done = until == mark and visit(until, stage_state), until - done, until
            if saving and (
                stopped
                or done == step.updates
                or (done == regular if saving.every else time.monotonic() > due)
            ):
                began = time.monotonic()
                saving.store.save(saving.name, done, _kept(step, jax.device_get(stage_state), saving.log))
                due = began + _TRAINING_A_SAVE * (time.monotonic() - began)
            advance(taken)
        return stage_state

    return first(jax.device_get(run_stage(step, call, descend)))


def untuned(step: Step, previous: Params) -> Choice | None:
    """What stands in for a choice by folds, which takes long. None if the stage makes none."""
    return None if isinstance(step.mu, float) else Choice(*np.ones((3, 1, 1), float_type(previous)))


def _kept(step: Step, stage_state: StageState, log: np.ndarray | None) -> dict[str, Any]:
    """What cannot be made again. Its names are part of the stored format."""
    state, scale = first(stage_state)
    kept = state._replace(rows=None, anchor=None, mu=None, step=None, loss=None)._asdict()
    chosen = None if untuned(step, state.anchor) is None else np.array([state.mu, scale, 1])
    return kept | {"chosen": chosen, "log": log if log is not None and log.size else None}


def _restored(
    step: Step, inputs: Inputs, begin: Callable[..., StageState], saving: Saving | None
) -> tuple[int, Any]:
    if saving is None or not saving.store.last_step(saving.name):
        return 0, begin()
    stage_state = jax.device_get(begin(untuned(step, inputs.previous)))
    done, found = saving.store.latest(saving.name, _kept(step, stage_state, saving.log))
    if (chosen := found.pop("chosen")) is not None:
        stage_state = begin(Choice(*chosen.reshape(3, 1, 1).astype(stage_state.scale.dtype)))
    if (log := found.pop("log")) is not None and saving.log is not None:
        saving.log[...] = log
    restored = jax.tree.map(lambda leaf: leaf[None], found | {"step": np.int32(done)})
    return done, stage_state._replace(
        state=stage_state.state._replace(**{n: v for n, v in restored.items() if v is not None})
    )
