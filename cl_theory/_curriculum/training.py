"""The step of `cl.run` and `cl.train`, for a driver of the user's own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._core import checks
from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import assign, pytree, static
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.draws import first_anchor, threefry
from cl_theory._curriculum.prepare import Sharing, prepare
from cl_theory._curriculum.step import Inputs, Memory, Step
from cl_theory._solvers.base import Solver
from cl_theory._solvers.descent import is_stepwise
from cl_theory._solvers.descent_steps import State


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
    _sample: Any
    _key: Array
    _position: Any
    steps: int = static()

    def __init__(
        self, curriculum: Curriculum, position: int, key: Array, solver: Solver | None = None
    ) -> None:
        curriculum, key = check_curriculum(curriculum), threefry(checks.key(key))
        position = checks.whole("position", position, 0, len(curriculum) - 1)
        stage = prepare([curriculum.stages], solver, Sharing(1.0, None))[0][position]
        if not is_stepwise(stage.solver):
            cause = "is skipped" if stage.solver is None else "is trained in one piece"
            raise ValueError(f"Stage {position} {cause}, so it has no steps. Use cl.Descent, and n > 0.")
        sample = jax.jit(Step.draw)(stage, key, position)
        assign(self, _stage=stage, _sample=sample, _key=key, _position=position, steps=stage.updates)

    def init(self, previous: State | Params | None = None) -> State:
        """The first state, after the stage before's last state, or given parameters, or the task's own."""
        memory = Memory(optimizer_state=previous.optimizer_state) if isinstance(previous, State) else Memory()
        anchor = previous.solution if isinstance(previous, State) else previous
        anchor = jax.tree.map(jnp.asarray, first_anchor(self._stage.task, anchor, self._key))
        return at_index(self._stage.begin(self._inputs(anchor, memory)).state, 0)

    def step(self, state: State) -> State:
        """The state after one more update."""
        return self._stage.descending(self._inputs(state.anchor, Memory()), state.rows).step(
            state, state.step
        )

    def _inputs(self, anchor: Params, memory: Memory) -> Inputs:
        return Inputs(self._sample, anchor, memory, self._key, self._position)
