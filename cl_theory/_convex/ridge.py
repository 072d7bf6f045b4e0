"""The squared loss in closed form. One decomposition serves every μ, every anchor and every row left out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cl_theory._core import linalg
from cl_theory._core.numerics import matmul


class Ridge(NamedTuple):
    """root · X = basis · diag(singular) · axes, where root² are the rows' weights, which sum to 1.

    A `residual` is y − X·anchor, of shape (n, k).
    """

    root: Array
    basis: Array
    singular: Array
    axes: Array

    def step(self, residual: Array, mu: Array) -> Array:
        """The way from the anchor to the solution."""
        inside = matmul(self.basis.T, self.root * residual)
        return matmul(self.axes.T * (self.singular / (self.singular**2 + mu)), inside)

    def left_out(self, residual: Array, mus: Array) -> Array:
        """root times each row's residual, had it been left out while the others kept their weights.

        The shape is (n, k, len(mus)).
        """
        residual = self.root * residual
        inside = matmul(self.basis.T, residual)
        # What no μ can fit. It is zero for a row of full leverage, where rounding would swamp a small μ.
        spare = 1 - jnp.sum(self.basis**2, axis=1)
        spare = jnp.where(spare > 100 * jnp.finfo(spare.dtype).eps, spare, 0)
        outside = jnp.where(spare[:, None] > 0, residual - matmul(self.basis, inside), 0)
        left = 1 / (1 + self.singular[:, None] ** 2 / mus)
        unfitted = matmul(self.basis, (inside[:, :, None] * left[:, None]).reshape(len(left), -1))
        unfitted = outside[:, :, None] + unfitted.reshape(*residual.shape, -1)
        return unfitted / (spare[:, None] + matmul(self.basis**2, left))[:, None]


def decompose(x: Array, weights: Array, standardised: bool = False) -> Ridge:
    """Tall, standardised features go through XᵀX, which is far faster but squares the condition number."""
    root = jnp.sqrt(weights / jnp.sum(weights))[:, None]
    rows = root * x
    if not standardised or len(x) <= 2 * x.shape[1]:
        return Ridge(root, *linalg.svd(rows))
    values, vectors = linalg.eigh(matmul(rows.T, rows))
    kept = values > 4 * jnp.finfo(x.dtype).eps * values[-1]
    singular = jnp.sqrt(jnp.where(kept, values, 1))
    return Ridge(root, matmul(rows, vectors * kept / singular), kept * singular, vectors.T)
