"""Choosing μ from a stage's own examples."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory import _linalg
from cl_theory._numerics import matmul
from cl_theory._pytree import assign, pytree
from cl_theory._solve.api import check_mu
from cl_theory._solvers.base import Batch


@pytree
class LeaveOneOut:
    """A stage's `mu`, chosen in each run by exact leave-one-out error. For the squared loss only.

    When an example is left out the others keep their weight of 1/n. One decomposition then gives all
    the errors for all the candidates.

    Attributes:
        candidates: The values of μ to choose from. Infinity means not training at all.
    """

    candidates: Any

    def __post_init__(self) -> None:
        candidates = check_mu(self.candidates)
        if candidates.ndim != 1 or candidates.size == 0:
            raise ValueError(f"candidates has shape {candidates.shape}. Pass a flat list of values of mu.")
        assign(self, candidates=candidates.astype(float))

    def choose(self, batch: Batch, anchor: Array) -> Array:
        """The candidate with the least leave-one-out error on this batch."""
        batch, anchor = jax.lax.stop_gradient((batch, anchor))
        root = jnp.sqrt(batch.weights / jnp.sum(batch.weights))[:, None]
        residual = root * (batch.y - matmul(batch.x, anchor)).reshape(len(root), -1)
        basis, singular, _ = _linalg.svd(root * batch.x)
        inside = matmul(basis.T, residual)
        # What no μ can fit. It is zero for a row of full leverage, where rounding would swamp a small μ.
        spare = 1 - jnp.sum(basis**2, axis=1)
        spare = jnp.where(spare > 100 * jnp.finfo(spare.dtype).eps, spare, 0)
        outside = jnp.where(spare[:, None] > 0, residual - matmul(basis, inside), 0)

        def error(mu: Array) -> Array:
            left = 1 / (1 + singular**2 / mu)
            unfitted = outside + matmul(basis * left, inside)
            return jnp.sum((unfitted / (spare + matmul(basis**2, left))[:, None]) ** 2)

        candidates = jnp.asarray(self.candidates, anchor.dtype)
        return candidates[jnp.argmin(jax.vmap(error)(candidates))]
