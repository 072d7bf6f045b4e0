"""Two Gaussian classes, scored exactly."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.bracket import bisect
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import norm
from cl_theory._core.pytree import as_leaf, assign, pytree, static
from cl_theory.tasks._base import MAX_DIM, Constants, FromNormals, Score
from cl_theory.tasks._normal_risk import NORMAL_RISKS, normal_cdf

TINY = 1e-9  # Keeps ratios finite when there is no noise or the parameters are zero.


@pytree
class GaussianMixture(Constants, FromNormals):
    """y is uniform on ±1, and x = y·margin·u + noise·g for a unit vector u and standard normal g.

    Errors and risks are exact, so no test set is drawn.

    It is the synthetic task of [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b), as
    we read it.

    Attributes:
        dim: The number of features.
        margin: γ, the distance of each class's mean from the origin.
        noise: σ, the deviation of each feature.
        angle: Turns u from the first axis towards the second, in degrees.
        loss: Any of `cl.solve`'s losses but softmax.

    Example:
        >>> task = cl.tasks.GaussianMixture(dim=100, margin=1.0, noise=1.0)
        >>> print(f"{task.best_error:.4f}")
        0.1587
    """

    dim: int = static()
    margin: Any = 1.0
    noise: Any = 1.0
    angle: float | Array = 0.0
    loss: str = static(default="logistic")

    def __post_init__(self) -> None:
        if get_loss(self.loss).name not in NORMAL_RISKS:
            raise ValueError("A Gaussian mixture has two classes. Use loss='logistic' in place of softmax.")
        assign(
            self,
            dim=checks.whole("dim", self.dim, 1, MAX_DIM),
            margin=as_leaf(checks.size("margin", self.margin)),
            noise=as_leaf(checks.size("noise", self.noise)),
            angle=as_leaf(checks.finite("angle", checks.scalar("angle", self.angle))),
        )
        if self.dim == 1 and not checks.is_traced(self.angle) and self.angle % 180:
            raise ValueError(f"One dimension has no room to turn by {self.angle}°. Use dim=2 or more.")

    @property
    def direction(self) -> Array:
        """u, the unit vector from the origin to the positive class's mean."""
        turn, axis = jnp.deg2rad(self.angle), jnp.arange(self.dim)
        return (jnp.cos(turn) * (axis == 0) + jnp.sin(turn) * (axis == 1)).astype(float)

    @property
    def best_error(self) -> Array:
        """The minimum error of any classifier."""
        return normal_cdf(-self.margin / jnp.maximum(self.noise, TINY))

    @property
    def optimum(self) -> Array:
        """The parameters of minimum risk."""
        return self._best_length() * self.direction

    @property
    def optimal_loss(self) -> Array:
        """L*, the minimum risk."""
        best = lax.stop_gradient(self._best_length())
        return self._risk(best, best)

    def _input_squares(self) -> tuple[ArrayLike, ArrayLike]:
        return self.margin**2 + self.dim * self.noise**2, jnp.where(self.noise > 0, jnp.inf, self.margin**2)

    def init(self, key: Array) -> Array:
        """Zeros, of shape (dim,)."""
        return jnp.zeros(self.dim)

    @property
    def _normals(self) -> int:
        return self.dim + 1

    def _examples(self, draws: Array) -> tuple[Array, Array]:
        y = jnp.where(draws[:, -1] > 0, 1, -1).astype(draws.dtype)
        return y[:, None] * (self.margin * self.direction) + self.noise * draws[:, :-1], y

    def evaluate(self, params: Array) -> Score:
        """The exact scores. The error is Φ(−γ⟨w, u⟩/(σ‖w‖))."""
        along, length = jnp.sum(params * self.direction), norm(params)
        risk = self._risk(along, length)
        error = normal_cdf(-self.margin * along / jnp.maximum(self.noise * length, TINY * length + TINY**2))
        return Score(error, risk, risk - self.optimal_loss)

    def _risk(self, along: Array, length: Array) -> Array:
        return NORMAL_RISKS[self.loss](self.margin * along, jnp.maximum(self.noise * length, TINY))

    def _best_length(self) -> Array:
        if self.loss == "logistic":
            return (2 * self.margin / jnp.maximum(self.noise, TINY) ** 2).astype(float)
        power = jnp.maximum(self.margin**2 + self.noise**2, TINY**2).astype(float)
        if self.loss == "squared":
            return self.margin / power

        slope = jax.grad(lambda length: self._risk(length, length))
        # The risk is convex along u, and these losses all change form at a margin of 1 or 2.
        return jnp.mean(bisect(lambda length: slope(length) > 0, jnp.array([0, 8]) / jnp.sqrt(power), 56))
