"""One anchored stage as the algorithms see it, and what they return."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core.losses import Loss
from cl_theory._core.numerics import matmul, per_row
from cl_theory._core.pytree import pytree, static

DEFAULT_TOL = 1e-5
# The default tolerance is at least this many roundings of the objective.
_RESOLUTION = 16


class Fit(NamedTuple):
    """The outcome of one stage.

    Attributes:
        params: The solution, of shape (d,), or (d, k) for softmax and several outputs.
        gap: An upper bound on the objective's distance from its minimum. NaN if the input was invalid.
        converged: Whether the gap met the tolerance.
        steps: The iterations taken.
    """

    params: Any
    gap: Array
    converged: Array
    steps: Array


class Solution(NamedTuple):
    """A fit, and what its derivative needs to know.

    Attributes:
        fit: What the user gets.
        multiplier: The μ for which the fit is the unconstrained solution.
        on_boundary: Whether a ball holds the fit back.
        slopes: For a kinked loss, each row's slope.
        at_kink: For a kinked loss, the rows that sit at their kink.
    """

    fit: Fit
    multiplier: Array
    on_boundary: Array | None = None
    slopes: Array | None = None
    at_kink: Array | None = None


class Bowl(NamedTuple):
    """A further penalty ½ (w − centre)ᵀ matrix (w − centre), for a smooth loss with no ball."""

    matrix: Array
    centre: Array

    def times(self, v: Array) -> Array:
        return matmul(self.matrix, v.reshape(len(self.matrix), -1)).reshape(v.shape)


@pytree
class Problem:
    """Everything but μ: encoded labels, weights that sum to 1, and each column's root mean square."""

    loss: Loss = static()
    x: Array
    y: Array
    weights: Array
    anchor: Array
    tol: Array | None
    column_size: Array
    bowl: Bowl | None = None

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.x.dtype).eps)

    def mean(self, terms: Array) -> Array:
        return jnp.sum(per_row(self.weights, terms) * terms)

    def predict(self, w: Array) -> Array:
        return matmul(self.x, w)

    def pull(self, slopes: Array) -> Array:
        """Xᵀ(sβ): the gradient of the mean loss, if β are its slopes."""
        return matmul((per_row(self.weights, slopes) * slopes).T, self.x).T

    def penalty(self, w: Array, mu: Array) -> Array:
        plain = mu / 2 * jnp.sum((w - self.anchor) ** 2)
        if self.bowl is None:
            return plain
        return plain + jnp.sum((w - self.bowl.centre) * self.bowl.times(w - self.bowl.centre)) / 2

    def spring(self, w: Array, mu: Array) -> Array:
        """The penalty's gradient."""
        plain = mu * (w - self.anchor)
        return plain if self.bowl is None else plain + self.bowl.times(w - self.bowl.centre)

    def resistance(self, direction: Array, mu: Array) -> Array:
        """The penalty's Hessian times a direction."""
        return mu * direction if self.bowl is None else mu * direction + self.bowl.times(direction)

    def objective(self, w: Array, p: Array, mu: Array) -> Array:
        return self.mean(self.loss.terms(p, self.y)) + self.penalty(w, mu)

    def tolerance(self, objective: Array | float) -> Array:
        if self.tol is not None:
            return self.tol
        return jnp.maximum(DEFAULT_TOL, _RESOLUTION * self.eps * objective)


def make_problem(
    loss: Loss, x: Array, y: Array, weights: Array | None, anchor: Array, tol: Array | None
) -> tuple[Problem, Array]:
    """Build a problem from arrays of checked shapes, and say whether their values are valid."""
    if weights is None:
        weights, counted, valid = (
            jnp.full(len(x), 1 / len(x), x.dtype),
            jnp.ones(len(x), bool),
            jnp.bool_(True),
        )
        squares = jnp.mean(x * x, axis=0)
    else:
        counted, valid = weights > 0, jnp.all(weights >= 0)
        # The sum of large weights could overflow. The barrier keeps XLA from merging the two divisions.
        scaled = lax.optimization_barrier(weights / lax.stop_gradient(jnp.max(weights)))
        weights = scaled / jnp.sum(scaled)
        squares = jnp.sum(weights[:, None] * x * x, axis=0)
    valid &= loss.accepts(y, counted, anchor.shape[-1])
    column_size = jnp.sqrt(lax.stop_gradient(squares))
    y = loss.encode(y, anchor)
    for array in (column_size, y, anchor):
        valid &= jnp.all(jnp.isfinite(array))
    return Problem(loss, x, y, weights, anchor, tol, column_size), valid
