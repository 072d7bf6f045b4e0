"""A smooth problem, laid out for a loop that is run many times."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jax import Array

from cl_theory._convex.problem import Problem
from cl_theory._core.losses import SmoothLoss, softmax
from cl_theory._core.numerics import matmul, total
from cl_theory._core.pytree import pytree

_FEW_OUTPUTS = 16


@pytree
class RowsLast(Problem):
    """Labels, predictions and slopes have shape (k, n), and with several outputs X has shape (d, n).

    A few classes do not fill a vector register, but the rows do.
    """

    def mean(self, terms: Array) -> Array:
        return total(self.weights * (terms if terms.ndim == 1 else _sum_outputs(lambda term: term, terms)))

    def predict(self, w: Array) -> Array:
        return matmul(self.x, w) if w.ndim == 1 else matmul(w.T, self.x)

    def pull(self, slopes: Array) -> Array:
        weighted = self.weights * slopes
        return matmul(weighted, self.x) if slopes.ndim == 1 else matmul(self.x, weighted.T)

    def slopes(self, p: Array) -> Array:
        return cast(SmoothLoss, self.loss).slope(p, self.y)

    def bend(self, p: Array, slopes: Array, q: Array) -> Array:
        """The mean loss's second derivative along q."""
        curvature = cast(SmoothLoss, self.loss).curvature(p, slopes, self.y)
        if self.loss.labels != "classes":
            return self.mean(curvature * q * q)
        centre = _sum_outputs(jnp.multiply, curvature, q)
        return self.mean(_sum_outputs(lambda chance, move: chance * (move - centre) ** 2, curvature, q))


def _sum_outputs(term: Callable[..., Array], *arrays: Array) -> Array:
    """The sum of `term` over the first axis. Written out, it fuses into one pass that stores no terms."""
    if len(arrays[0]) > _FEW_OUTPUTS:
        return jnp.sum(term(*arrays), axis=0)
    return functools.reduce(jnp.add, map(term, *arrays))


def rows_last(problem: Problem) -> RowsLast:
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    if problem.y.ndim == 2:
        fields |= {"x": problem.x.T, "y": problem.y.T}
    if problem.loss.labels == "classes":
        fields["loss"] = softmax(axis=0)
    return RowsLast(**fields)
