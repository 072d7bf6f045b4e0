"""A linear model's worst prediction when its input may move within a ball."""

import jax.numpy as jnp
from jax import Array

from cl_theory._losses import Loss
from cl_theory._numerics import norm


def dual_norm(w: Array, ball: str) -> Array:
    """How far a unit ball of inputs can move ⟨w, x⟩. Its derivative is zero at a kink."""
    return jnp.sum(w * jnp.sign(w)) if ball == "linf" else norm(w)


def worst_predictions(loss: Loss, p: Array, y: Array, reach: Array) -> Array:
    """Move each prediction by `reach`: towards the wrong class, or away from its target."""
    away = -y if loss.labels == "binary" else jnp.where(p >= y, 1, -1)
    return p + away * jnp.where(reach >= 0, reach, jnp.nan)
