"""The one host loop: a stage in pieces, with pauses for curves, a progress bar, Ctrl-C and checkpoints."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from cl_theory._core.parameters import Params
from cl_theory._curriculum.step import Memory, StageState, Step, Trained

_PIECE_SECONDS = 0.25
NO_PAUSES = np.zeros(0, int)

# Applies a method of `Step` to the stage and its inputs, for one run or for many. It takes the method, any
# state, and any further arguments that all the runs share.
Call = Callable[..., Any]


class Saver(Protocol):
    def restored(self, call: Call) -> tuple[int, StageState]:
        """The updates that are saved, and the state after them."""

    def next_due(self, done: int) -> int:
        """An update at which a piece must end."""

    def offer(self, done: int, state: StageState, must: bool) -> None: ...


def drive(
    step: Step,
    call: Call,
    pauses: np.ndarray = NO_PAUSES,
    visit: Callable[[int, Params, Array | float], bool] = lambda done, params, loss: False,
    advance: Callable[[int], None] | None = None,
    saver: Saver | None = None,
) -> tuple[Trained, Memory]:
    """`advance` hears of the updates made. `visit` is called at each of `pauses`, and may end the stage."""
    updates = int(step.updates)
    if updates <= 1 or not (len(pauses) or advance or saver):
        trained, memory = call(Step.train)
        if advance:
            advance(updates)
        if len(pauses):
            visit(updates, trained.params, np.nan)
        return trained, memory

    done, state = saver.restored(call) if saver else (0, call(Step.begin))
    marks, length, stopped = np.append(pauses, updates + 1), 1 if advance else updates, False
    while done < updates and not stopped:
        mark, began = marks[np.searchsorted(marks, done, side="right")], time.monotonic()
        until = int(min(done + length, mark, saver.next_due(done) if saver else mark, updates))
        state = call(Step.advance, state, done, until)
        if advance:
            jax.block_until_ready(state)
            rate = (until - done) / (time.monotonic() - began + 1e-9)
            length = int(np.clip(rate * _PIECE_SECONDS, 1, min(64 * length, updates)))
        stopped, taken, done = until == mark and visit(until, *call(Step.current, state)), until - done, until
        if saver:
            saver.offer(done, state, must=stopped or done == updates)
        if advance:
            advance(taken)
    return call(Step.finish, state)
