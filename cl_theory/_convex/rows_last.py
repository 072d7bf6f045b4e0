"""A smooth problem, laid out for a loop that is run many times."""

from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.problem import Problem
from cl_theory._core.losses import SmoothLoss, softmax
from cl_theory._core.numerics import matmul, totals


class RowsLast:
    """With several outputs, parameters have shape (k, d), and predictions and slopes (k, n).

    A few classes do not fill a vector register, but the rows do.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.y, self.anchor = problem, problem.y.T, problem.anchor.T
        self.loss = softmax(axis=0) if problem.loss.labels == "classes" else cast(SmoothLoss, problem.loss)
        # XLA's matrix product is two to four times as fast when it need not transpose its larger side.
        self._columns = problem.x.T if problem.y.ndim == 2 else None

    def predict(self, w: Array) -> Array:
        return matmul(self.problem.x, w) if self._columns is None else matmul(w, self._columns)

    def gradient(self, slopes: Array) -> Array:
        """That of the mean loss."""
        return matmul(self.problem.weights * slopes, self.problem.x)

    def slopes(self, p: Array) -> Array:
        if self.loss.labels != "classes":
            return self.loss.slope(p, self.y)
        # `jax.nn.softmax` takes twice as long on a CPU, mostly for a maximum that looks out for NaN.
        largest = lax.reduce(p, -jnp.inf, lambda a, b: jnp.where(a > b, a, b), (0,))
        unnormalised = jnp.exp(p - largest)
        return unnormalised * (1 / matmul(jnp.ones(len(p), p.dtype), unnormalised)) - self.y

    def along(self, p: Array, slopes: Array, q: Array, *terms: Array) -> tuple[Array, ...]:
        """The mean loss's second derivative along q, and the weighted means of any further terms."""
        curved = self.loss.curvature(p, slopes, self.y) * q
        rows = [curved * q, *terms]
        if q.ndim == 2:
            centre, *rows = _sum_outputs(curved, *rows)
            if self.loss.labels == "classes":
                rows[0] = jnp.maximum(rows[0] - centre**2, 0)
        return totals(*(self.problem.weights * row for row in rows))


def _sum_outputs(*terms: Array) -> tuple[Array, ...]:
    """Sums over the first axis, in one pass that stores no terms."""
    zeros = tuple(jnp.zeros((), term.dtype) for term in terms)
    return lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), (0,))
