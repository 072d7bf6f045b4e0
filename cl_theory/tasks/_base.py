"""What a task must offer."""

from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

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
    """A pytree with these members. Its leaves are the numbers that can change without compiling anew."""

    @property
    def loss(self) -> str:
        """The name of one of `cl.solve`'s losses."""

    def init(self, key: Array) -> Array:
        """The first stage's anchor, which also gives the parameters' shape."""

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """n examples (x, y). With the same key, a smaller n must give a prefix of a larger one's."""

    def evaluate(self, params: Array) -> Score:
        """Score parameters on examples that were not trained on, or exactly."""


def normal_rows(key: Array, n: int, width: int) -> Array:
    """Standard normal draws. Each row has its own key, so that it does not depend on n."""
    return jax.vmap(lambda row: jax.random.normal(jax.random.fold_in(key, row), (width,)))(jnp.arange(n))
