"""What a trainer must offer, and the one loop that runs any of them."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array

from cl_theory._core import loops
from cl_theory._core.numerics import Count, select
from cl_theory._core.parameters import Params, float_type
from cl_theory._solvers.judging import Ending, judge
from cl_theory._solvers.problem import Pass, Problem, Update
from cl_theory._solvers.sources import SamplerSource, SourceState, Turn, Turns

TrainerState = Any  # A pytree of arrays.
CHECKPOINT_LEVELS = 2


@runtime_checkable
class Trainer(Protocol):
    """A pytree with these pure methods, which trains a stage update by update.

    The engine makes the updates, so a trainer gets learning curves, checkpoints, samplers, mixtures and
    gradients through training with no code of its own. With an attribute `batch_size` it gets batches of
    that size, and otherwise all the rows. It may have `check(stage)`, which raises `ValueError` for a stage
    that it cannot train.

    Example:
        >>> print(isinstance(cl.Exact(), cl.Trainer), isinstance(cl.Descent(optax.sgd(0.1)), cl.Trainer))
        True True
    """

    @property
    def steps(self) -> int:
        """The number of updates in a stage."""

    def init(self, problem: Problem) -> TrainerState:
        """The first state, a pytree of arrays."""

    def advance(
        self, problem: Problem, state: TrainerState, update: Update
    ) -> tuple[TrainerState, Pass | None]:
        """The state after one update, and the second value of `update.objective`, or None if unused."""

    def solution(self, problem: Problem, state: TrainerState) -> Params:
        """The parameters that the stage would give if it ended now."""


class Running(NamedTuple):
    """Where a stage has got to. `loss` is that of the latest batch."""

    trainer: TrainerState
    source: SourceState
    loss: Array


def begin(trainer: Trainer, problem: Problem) -> Running:
    nan = jnp.full((), jnp.nan, float_type(problem.anchor))
    return Running(trainer.init(problem), problem._source.init(problem.steps), nan)


def step(trainer: Trainer, problem: Problem, running: Running, number: Array) -> Running:
    def update(turn: Turn) -> tuple[tuple[TrainerState, Array], SourceState]:
        state, seen = trainer.advance(problem, running.trainer, Update(number, problem, turn))
        if seen is None:
            return (state, running.loss), turn.state
        return (state, seen.loss.astype(running.loss.dtype)), seen.source_state

    if isinstance(source := problem._source, Turns):
        (state, loss), after = source.take_turn(running.source, number, update)
    else:
        (state, loss), after = update(
            Turn(source, problem._table, running.source, number, problem._batch_size)
        )
    return Running(state, after, loss)


def advance(trainer: Trainer, problem: Problem, running: Running, first: Count, last: Count) -> Running:
    """An update's draws depend only on its number, so it makes no difference where a driver pauses.

    Only a number of updates that is known when it is traced has a reverse derivative.
    """

    def one(number: Array, running: Running) -> Running:
        return step(trainer, problem, running, number)

    if isinstance(first, int) and isinstance(last, int):
        levels = getattr(trainer, "checkpoint_levels", CHECKPOINT_LEVELS)
        return loops.replayed(one, running, first, last - first, levels)
    return loops.fori_loop(jnp.int32(first), jnp.int32(last), one, running)


def solution(trainer: Trainer, problem: Problem, running: Running) -> Params:
    return select(problem.mu == jnp.inf, problem.anchor, trainer.solution(problem, running.trainer))


def finish(trainer: Trainer, problem: Problem, running: Running) -> Ending:
    """Our own trainers know more of how they did than can be seen from outside, and tell it in `_finish`."""
    if hasattr(trainer, "_finish"):
        ending: Ending = trainer._finish(problem, running.trainer)
    else:
        ending = judge(problem, trainer.solution(problem, running.trainer))
    if isinstance(problem._source, SamplerSource):
        active = (2 * running.source.idle <= problem.steps) | (problem.mu == jnp.inf)
        return ending._replace(converged=ending.converged & active)
    return ending


def train(trainer: Trainer, problem: Problem) -> Running:
    return advance(trainer, problem, begin(trainer, problem), 0, problem.steps)
