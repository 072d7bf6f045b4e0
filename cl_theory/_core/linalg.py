"""Factorisations that are safe under vmap on a CPU. They carry no derivatives.

jaxlib spreads a batch of LAPACK calls over XLA's threads, and blocks the calling thread until they end.
If as many batches run at once as there are threads, none can end. So on a CPU a batch runs as a loop.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jax.custom_batching import sequential_vmap


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    def safe(*arrays: Array) -> Any:
        return lax.platform_dependent(
            *lax.stop_gradient(arrays), cpu=sequential_vmap(function), default=function
        )

    return safe


cholesky = _one_at_a_time(lambda matrix: lax.linalg.cholesky(matrix, symmetrize_input=False))
cho_solve = _one_at_a_time(lambda lower, vector: jax.scipy.linalg.cho_solve((lower, True), vector))
eigh = _one_at_a_time(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
qr = _one_at_a_time(lambda matrix: tuple(jnp.linalg.qr(matrix)))
svd = _one_at_a_time(lambda matrix: tuple(jnp.linalg.svd(matrix, full_matrices=False)))
