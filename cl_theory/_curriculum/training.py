"""The step of `cl.run` and `cl.train`, for a driver of the user's own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cl_theory._core import checks
from cl_theory._core.numerics import at_index, select
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import assign, pytree, static
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.draws import Group, first_anchor, threefry
from cl_theory._curriculum.feed import Settled
from cl_theory._curriculum.prepare import Sharing, prepare
from cl_theory._curriculum.step import Inputs, Memory, Step
from cl_theory._solvers import base, descent
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._solvers.problem import Problem
from cl_theory._solvers.sources import SourceState


class State(NamedTuple):
    """Where a stage's descent has got to. `loss` is that of the latest batch, without the penalty."""

    params: Params
    optimizer_state: optax.OptState
    best: descent.Best | None
    source_state: SourceState
    settled: Settled
    anchor: Params
    mu: Array
    step: Array
    loss: Array

    @property
    def solution(self) -> Params:
        """What the stage would give if it ended now."""
        return select(self.mu == jnp.inf, self.anchor, descent.State(*self[:3]).solution)


@pytree
class Training:
    """One stage of a run with `cl.Descent`, to be taken a step at a time. It is a pytree, with pure methods.

    A state has the fields `params`, `optimizer_state`, `anchor`, `mu`, `step` and `loss`, and `solution`,
    which is what the stage would give if it ended there.

    Args:
        curriculum: All the stages.
        position: Which of them to train.
        key: As in `cl.run`, whose draws these are.
        solver: As in `cl.run`.

    Attributes:
        steps: The number of updates that `cl.run` makes in this stage.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> solver = cl.Descent(optax.adam, steps=10, batch_size=8, learning_rate=0.1)
        >>> key, state = jax.random.key(0), None
        >>> for position in range(2):
        ...     training = cl.Training(curriculum, position, key, solver)
        ...     state = training.init(state)
        ...     for _ in range(training.steps):
        ...         state = jax.jit(cl.Training.step)(training, state)
        >>> print(jnp.allclose(state.solution, cl.run(curriculum, key, solver).params, atol=1e-5))
        True
    """

    _stage: Step
    _sample: tuple[Group, ...]
    _key: Array
    steps: int = static()

    def __init__(
        self, curriculum: Curriculum, position: int, key: Array, solver: AnySolver | None = None
    ) -> None:
        curriculum, key = check_curriculum(curriculum), threefry(checks.key(key))
        position = checks.whole("position", position, 0, len(curriculum) - 1)
        stage = prepare([curriculum.stages], solver, Sharing(1.0, None))[0][position]
        if not isinstance(stage.trainer, descent.Descent) or stage.trainer.restarts:
            cause = "is skipped" if stage.trainer is None else "is not trained by one descent"
            raise ValueError(f"Stage {position} {cause}, so it has no steps. Use cl.Descent, and n > 0.")
        assign(self, _stage=stage, _sample=jax.jit(Step.draw)(stage, key), _key=key, steps=stage.updates)

    def init(self, previous: State | Params | None = None) -> State:
        """The first state, after the stage before's last state, or given parameters, or the task's own."""
        memory = Memory()
        if isinstance(previous, State):
            memory, previous = Memory(None, previous.optimizer_state, previous.anchor), previous.solution
        start = jax.tree.map(jnp.asarray, first_anchor(self._stage.task, previous, self._key))
        inputs = Inputs(self._sample, start, memory, self._key)
        stacked = self._stage.begin(inputs)
        (running, mu, scale), settled = at_index(stacked[:3], 0), stacked.settled
        anchor = self._stage.problem(inputs, settled, mu, scale).anchor
        return State(*running.trainer, running.source, settled, anchor, mu, jnp.int32(0), running.loss)  # type: ignore[call-arg]

    def step(self, state: State) -> State:
        """The state after one more update."""
        assert self._stage.trainer is not None
        running = base.Running(descent.State(*state[:3]), state.source_state, state.loss)
        trainer, source, loss = base.step(self._stage.trainer, self._problem(state), running, state.step)
        return state._replace(**trainer._asdict(), source_state=source, step=state.step + 1, loss=loss)

    def _problem(self, state: State) -> Problem:
        inputs = Inputs(self._sample, state.anchor, Memory(), self._key)
        return self._stage.problem(inputs, state.settled, state.mu, None)
