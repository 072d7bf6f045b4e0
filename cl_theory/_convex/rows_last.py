"""A smooth problem, laid out for a loop that is run many times."""

import dataclasses
from typing import cast

import jax.numpy as jnp
from jax import Array

from cl_theory._convex.problem import Problem
from cl_theory._core.losses import SmoothLoss, softmax
from cl_theory._core.numerics import matmul
from cl_theory._core.pytree import pytree


@pytree
class RowsLast(Problem):
    """Labels, predictions and slopes have shape (k, n), and with several outputs X has shape (d, n).

    A few classes do not fill a vector register, but the rows do.
    """

    def mean(self, terms: Array) -> Array:
        return jnp.sum(matmul(self.weights * terms, jnp.ones_like(self.weights, shape=terms.shape[-1])))

    def predict(self, w: Array) -> Array:
        return matmul(self.x, w) if w.ndim == 1 else matmul(w.T, self.x)

    def pull(self, slopes: Array) -> Array:
        weighted = self.weights * slopes
        return matmul(weighted, self.x) if slopes.ndim == 1 else matmul(self.x, weighted.T)

    def slopes(self, p: Array) -> Array:
        return cast(SmoothLoss, self.loss).slope(p, self.y)


def rows_last(problem: Problem) -> RowsLast:
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    if problem.y.ndim == 2:
        fields |= {"x": problem.x.T, "y": problem.y.T}
    if problem.loss.labels == "classes":
        fields["loss"] = softmax(axis=0)
    return RowsLast(**fields)
