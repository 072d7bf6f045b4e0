"""What a task must offer."""

from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory._losses import SmoothLoss, get_loss

MAX_DIM = 10_000_000


class Score(NamedTuple):
    """How good some parameters are on a task. What the task cannot know is NaN.

    Attributes:
        error: The fraction misclassified, or the root mean squared error.
        risk: The expected loss.
        excess_risk: The risk less the least that any parameters reach.
    """

    error: Array
    risk: Array
    excess_risk: Array


@runtime_checkable
class Task(Protocol):
    """A pytree with these members. Its leaves are the numbers that can change without compiling anew.

    The model is linear unless the task also has `predict(params, x)`. For `cl.bounds` it may have the
    attributes `lipschitz`, `smoothness` and `optimal_loss`.
    """

    @property
    def loss(self) -> str:
        """The name of one of `cl.solve`'s losses."""

    def init(self, key: Array) -> Array:
        """The first stage's anchor, which also gives the parameters' shape."""

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """n examples (x, y). With the same key, a smaller n must give a prefix of a larger one's."""

    def evaluate(self, params: Array) -> Score:
        """Score parameters on examples that were not trained on, or exactly."""


def is_linear(task: Task) -> bool:
    return not hasattr(task, "predict")


class Constants:
    """The constants of the theory, which follow from a task's loss and the size of its inputs."""

    if TYPE_CHECKING:

        @property
        def loss(self) -> str: ...

    def _input_squares(self) -> tuple[ArrayLike, ArrayLike]:
        """The mean of ‖x‖², and its largest possible value."""
        raise NotImplementedError

    @property
    def lipschitz(self) -> Array:
        """ρ, the root mean square of the examples' Lipschitz constants. Infinite if they have none."""
        steepness = get_loss(self.loss).steepness
        return (
            jnp.asarray(steepness) if steepness == jnp.inf else steepness * jnp.sqrt(self._input_squares()[0])
        )

    @property
    def smoothness(self) -> Array:
        """H, the most curvature of any example's loss. Infinite if there is no such bound."""
        loss = get_loss(self.loss)
        return jnp.asarray(
            loss.smoothness * self._input_squares()[1] if isinstance(loss, SmoothLoss) else jnp.inf
        )


def normal_rows(key: Array, n: int, width: int) -> Array:
    """Standard normal draws. Each row has its own key, so that it does not depend on n."""
    return jax.vmap(lambda row: jax.random.normal(jax.random.fold_in(key, row), (width,)))(jnp.arange(n))
