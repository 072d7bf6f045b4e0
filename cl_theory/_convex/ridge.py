"""The squared loss in closed form. One decomposition serves every μ, every anchor and every row left out."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core import linalg, loops
from cl_theory._core.numerics import any_lane, matmul, row_sums

T = TypeVar("T")
_BLOCK, _FEWEST_BLOCKS = 2048, 8


class Ridge(NamedTuple):
    """root · X = basis · diag(singular) · axes, where root² are the rows' weights over their `total`.

    `inside` is basisᵀ · root · residual, where the residual is y − X·anchor. A tall X keeps no `basis`.
    """

    total: Array
    singular: Array
    axes: Array
    inside: Array
    basis: Array | None = None

    def step(self, mu: Array) -> Array:
        """The way from the anchor to the solution."""
        return matmul(self.axes.T * (self.singular / (self.singular**2 + mu)), self.inside)

    def left_out(self, x: Array, weights: Array, residual: Array, mus: Array) -> Array:
        """root times each row's residual, had it been left out while the others kept their weights.

        The shape is (n, k, len(mus)). Without a `basis`, these may be any of the rows.
        """
        root = jnp.sqrt(weights / self.total)[:, None]
        basis = matmul(root * x, _whitening(self.singular, self.axes)) if self.basis is None else self.basis
        # What no μ can fit. It is zero for a row of full leverage, where rounding would swamp a small μ.
        spare = 1 - row_sums(basis**2)
        spare = jnp.where(spare > 100 * jnp.finfo(spare.dtype).eps, spare, 0)
        outside = jnp.where(spare[:, None] > 0, root * residual - matmul(basis, self.inside), 0)
        left = 1 / (1 + self.singular[:, None] ** 2 / mus)
        unfitted = matmul(basis, (self.inside[:, :, None] * left[:, None]).reshape(len(left), -1))
        unfitted = outside[:, :, None] + unfitted.reshape(*residual.shape, -1)
        return unfitted / (spare[:, None] + matmul(basis**2, left))[:, None]


def decompose(x: Array, weights: Array, residual: Array, standardised: bool = False) -> Ridge:
    """Tall, standardised features go through XᵀX, which is far faster but squares the condition number."""
    total = jnp.sum(weights)
    if not standardised or len(x) <= 2 * x.shape[1]:
        root = jnp.sqrt(weights / total)[:, None]
        basis, singular, axes = linalg.svd(root * x)
        return Ridge(total, singular, axes, matmul(basis.T, root * residual), basis)
    gram, moment = moments(x, weights / total, residual)
    values, vectors = linalg.eigh(gram)
    singular = jnp.sqrt(jnp.where(values > 4 * jnp.finfo(x.dtype).eps * values[-1], values, 0))
    return Ridge(total, singular, vectors.T, matmul(_whitening(singular, vectors.T).T, moment))


def moments(x: Array, weights: Array, y: Array) -> tuple[Array, Array]:
    """XᵀWX and XᵀWy."""

    def of_block(weights: Array, x: Array, y: Array) -> tuple[Array, Array]:
        # On a CPU a product is several times as fast with its narrow side first.
        return matmul(x.T * weights, x), matmul(lax.optimization_barrier(y.T * weights), x)

    gram, moment = sum_by_blocks(of_block, weights, x, y)
    return gram, moment.T


def sum_by_blocks(function: Callable[..., T], weights: Array, *arrays: Array) -> T:
    """Of a sum over weighted rows. Many rows go a block at a time, and blocks of no weight are skipped.

    An intermediate of the size of X would take longer to be given its memory than to be computed.
    """
    arrays, (blocks, rest) = (weights, *arrays), divmod(len(weights), _BLOCK)
    if rest or blocks < _FEWEST_BLOCKS or jax.default_backend() != "cpu":
        return function(*arrays)

    def block(number: int | Array) -> list[Array]:
        return [lax.dynamic_slice_in_dim(each, number * _BLOCK, _BLOCK) for each in arrays]

    def add(number: Array, sums: T) -> T:
        def added() -> T:
            return jax.tree.map(jnp.add, sums, function(*block(number)))

        return loops.cond(any_lane(block(number)[0] != 0), added, lambda: sums)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: function(*block(0))))
    return loops.fori_loop(0, blocks, add, zeros)


def _whitening(singular: Array, axes: Array) -> Array:
    return axes.T * jnp.where(singular > 0, 1 / singular, 0)
