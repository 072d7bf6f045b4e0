"""Choosing μ from a stage's own examples."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex.api import check_mu
from cl_theory._convex.ridge import decompose
from cl_theory._core.numerics import matmul
from cl_theory._core.pytree import assign, pytree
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


@jax.jit
def left_out_errors(batch: Batch, anchor: Array, mus: Array) -> Array:
    """The mean squared leave-one-out error for each μ."""
    batch, anchor = jax.lax.stop_gradient((batch, anchor))
    ridge = decompose(batch.x, batch.weights)
    residual = (batch.y - matmul(batch.x, anchor)).reshape(len(batch.x), -1)
    return jnp.sum(ridge.left_out(residual, mus) ** 2, axis=(0, 1))
