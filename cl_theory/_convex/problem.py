"""One anchored stage as the algorithms see it, and what they return."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core.losses import Loss
from cl_theory._core.numerics import count_of, matmul, per_row, totals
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

    Example:
        >>> params, gap, converged, steps = cl.solve([[1.0], [2.0]], [1.0, 2.0], loss="squared", mu=2.5)
        >>> print(params, gap <= 1e-5)
        [0.5] True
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


class Method(NamedTuple):
    """An algorithm, set up for one problem. `solve(state, mu, wanted)` gives a solution, and a warm start."""

    state: Any
    solve: Callable[[Any, Array, Array], tuple[Any, Solution]]


class QuadraticPenalty(NamedTuple):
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
    quadratic: Any = None  # A `QuadraticPenalty`, or a `hessian.FactoredPenalty`.

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.x.dtype).eps)

    @property
    def row_square(self) -> Array:
        """The mean of ‖x‖²."""
        return matmul(self.column_size, self.column_size)

    def means(self, *terms: Array) -> tuple[Array, ...]:
        """For each array, the weighted mean over the rows, summed over any outputs."""
        return totals(*(per_row(self.weights, term) * term for term in terms))

    def mean(self, terms: Array) -> Array:
        return jnp.sum(per_row(self.weights, terms) * terms)

    def predict(self, w: Array) -> Array:
        return matmul(self.x, w)

    def gradient(self, slopes: Array) -> Array:
        """Xᵀ(sβ): the gradient of the mean loss, if β are its slopes."""
        return matmul((per_row(self.weights, slopes) * slopes).T, self.x).T

    def penalty(self, w: Array, mu: Array) -> Array:
        plain = mu / 2 * jnp.sum((w - self.anchor) ** 2)
        if self.quadratic is None:
            return plain
        return (
            plain + jnp.sum((w - self.quadratic.centre) * self.quadratic.times(w - self.quadratic.centre)) / 2
        )

    def penalty_gradient(self, w: Array, mu: Array) -> Array:
        """The penalty's gradient."""
        plain = mu * (w - self.anchor)
        return plain if self.quadratic is None else plain + self.quadratic.times(w - self.quadratic.centre)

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
    given = jnp.ones(len(x), x.dtype) if weights is None else weights
    if weights is None:
        weights = given / len(x)
    else:
        # The sum of large weights could overflow. The barrier keeps XLA from merging the two divisions.
        scaled = lax.optimization_barrier(weights / lax.stop_gradient(jnp.max(weights)))
        weights = scaled / totals(scaled)[0]
    column_size = jnp.sqrt(lax.stop_gradient(matmul(weights, x * x)))
    faults = [~(given >= 0), ~jnp.isfinite(column_size), ~jnp.isfinite(anchor)]
    faults += [~jnp.isfinite(y)] * (loss.labels == "real")
    counts = (count_of(*faults, rows) for rows in loss.misfits(y, given > 0, anchor.shape[-1]))
    valid = functools.reduce(jnp.minimum, counts) == 0
    return Problem(loss, x, loss.encode(y, anchor), weights, anchor, tol, column_size), valid
