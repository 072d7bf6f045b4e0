"""Factorisations that are safe under vmap on a CPU. They carry no derivatives.

jaxlib spreads a batch of LAPACK calls over XLA's threads, and blocks the calling thread until they end.
If as many batches run at once as there are threads, none can end. So on a CPU a batch runs as a loop.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jax.custom_batching import sequential_vmap

T = TypeVar("T")


def _one_at_a_time(function: Callable[..., T]) -> Callable[..., T]:
    def safe(*arrays: Array) -> T:
        return lax.platform_dependent(
            *lax.stop_gradient(arrays), cpu=sequential_vmap(function), default=function
        )

    return safe


def _inverse(triangle: Array, lower: bool) -> Array:
    return jax.scipy.linalg.solve_triangular(
        triangle, jnp.eye(len(triangle), dtype=triangle.dtype), lower=lower
    )


# L⁻¹ of a matrix LLᵀ, and R⁻¹ of a tall matrix QR.
inverse_root = _one_at_a_time(
    lambda matrix: _inverse(lax.linalg.cholesky(matrix, symmetrize_input=False), True)
)
whitening = _one_at_a_time(
    lambda tall: _inverse(jnp.linalg.qr(tall, mode="raw")[0].T[: tall.shape[1]], False)
)
cholesky = _one_at_a_time(lambda matrix: lax.linalg.cholesky(matrix, symmetrize_input=False))
cho_solve = _one_at_a_time(lambda lower, vector: jax.scipy.linalg.cho_solve((lower, True), vector))
eigh = _one_at_a_time(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
qr = _one_at_a_time(lambda matrix: tuple(jnp.linalg.qr(matrix)))
svd = _one_at_a_time(lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False)))
