"""Solve with μI + Xᵀ diag(c) X, in the smaller of n and d."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from cl_theory._numerics import any_lane, matmul

_MAX_RETRIES = 5


class RowSpace(NamedTuple):
    """X = rows·basisᵀ. A solution differs from its anchor only along the basis. None is the identity."""

    rows: Array
    basis: Array | None


def row_space(x: Array) -> RowSpace:
    if x.shape[0] >= x.shape[1]:
        return RowSpace(x, None)
    # With the large columns first, the reflections keep the small ones' digits.
    order = jnp.argsort(-jnp.max(jnp.abs(x), axis=0))
    basis, triangle = jnp.linalg.qr(x.T[order])
    return RowSpace(triangle.T, basis[jnp.argsort(order)])


def factor(space: RowSpace, curvature: Array, mu: Array, wanted: Array) -> Array:
    """A Cholesky factor of the matrix, with as little extra weight on the diagonal as makes one exist."""
    scaled = space.rows * jnp.sqrt(curvature)[:, None]
    gram = matmul(scaled.T, scaled)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    # Unwanted lanes may hold NaN. They get the identity, so that they cause no retries.
    matrix = jnp.where(wanted, gram + mu * identity, identity)
    eps = float(jnp.finfo(gram.dtype).eps)

    def failed(state: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(state[0][-1, -1])

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, tries = state
        padded = matrix * (1 + eps * 8.0**tries * identity)
        again = lax.linalg.cholesky(padded, symmetrize_input=False)
        return jnp.where(failed(state), again, lower), tries + 1

    start = jnp.full_like(matrix, jnp.nan), jnp.zeros((), gram.dtype)
    return lax.while_loop(lambda s: any_lane(failed(s)) & (s[1] < _MAX_RETRIES), retry, start)[0]


def apply_inverse(space: RowSpace, lower: Array, vector: Array) -> Array:
    if space.basis is None:
        return cho_solve((lower, True), vector)
    return matmul(space.basis, cho_solve((lower, True), matmul(space.basis.T, vector)))
