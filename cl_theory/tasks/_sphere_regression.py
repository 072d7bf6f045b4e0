"""Two families of tasks that meet the (r, α) condition at every w."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.numerics import matmul, norm
from cl_theory._core.pytree import as_leaf, assign, pytree, static
from cl_theory.tasks._base import Constants, FromNormals, Score
from cl_theory.tasks._linear_regression import check_optimum


@pytree
class SphereRegression(Constants, FromNormals):
    """x is uniform on the sphere of radius `scale`, and y = ⟨optimum, x⟩ + noise·g. Risks are exact.

    The absolute loss is Lipschitz, with ρ = scale, and the squared loss is smooth, with H = scale².
    If ρ or H shrinks by α from one task to the next, the (r, α) condition holds everywhere, and r is the
    distance between the optima.

    That condition is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b). These
    families are ours.

    Attributes:
        optimum: The true parameters, (d,).
        scale: The length of every input.
        noise: The deviation of the noise in y. It must be zero for the absolute loss.
        loss: "squared" or "absolute".

    Example:
        >>> task = cl.tasks.SphereRegression(jnp.array([1.0, 0.0]), scale=2.0)
        >>> print(task.smoothness, task.evaluate(jnp.zeros(2)).excess_risk)
        4.0 1.0
    """

    optimum: Any
    scale: Any = 1.0
    noise: Any = 0.0
    loss: str = static(default="squared")

    def __post_init__(self) -> None:
        if self.loss not in ("squared", "absolute"):
            raise ValueError(f"There is no exact risk for loss={self.loss!r}. Use 'squared' or 'absolute'.")
        scale, noise = (as_leaf(checks.size(name, getattr(self, name))) for name in ("scale", "noise"))
        if self.loss == "absolute" and not checks.is_traced(noise) and noise > 0:
            raise ValueError("The absolute loss has an exact risk only without noise. Use noise=0.")
        assign(self, optimum=check_optimum(self.optimum), scale=scale, noise=noise)

    @property
    def optimal_loss(self) -> Array:
        """L*, the minimum risk."""
        if self.loss == "absolute":
            return jnp.where(self.noise == 0, 0.0, jnp.nan)
        return jnp.asarray(self.noise**2 / 2)

    def _input_squares(self) -> tuple[ArrayLike, ArrayLike]:
        return self.scale**2, self.scale**2

    def init(self, key: Array) -> Array:
        """Zeros, shaped like `optimum`."""
        return jnp.zeros_like(self.optimum)

    @property
    def _normals(self) -> int:
        return int(self.optimum.size + 1)

    def _examples(self, draws: Array) -> tuple[Array, Array]:
        x = self.scale * draws[:, :-1] / jnp.linalg.norm(draws[:, :-1], axis=1, keepdims=True)
        return x, matmul(x, self.optimum) + self.noise * draws[:, -1]

    def evaluate(self, params: Array) -> Score:
        """The exact scores, which depend only on the distance from `optimum`."""
        dim, offset = self.optimum.size, params - self.optimum
        mean_square = self.scale**2 * jnp.sum(offset**2) / dim
        excess = (
            mean_square / 2 if self.loss == "squared" else self.scale * mean_coordinate(dim) * norm(offset)
        )
        return Score(jnp.sqrt(mean_square + self.noise**2), excess + self.optimal_loss, excess)


def mean_coordinate(dim: int) -> float:
    """E|u₁| for u uniform on the unit sphere."""
    return math.exp(math.lgamma(dim / 2) - math.lgamma((dim + 1) / 2)) / math.sqrt(math.pi)
