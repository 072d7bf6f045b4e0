"""Cross-validation of an anchored stage."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core.holdout import FOLDS
from cl_theory._core.losses import Loss
from cl_theory._core.numerics import matmul

Rows = TypeVar("Rows", Array, np.ndarray)


def negative_log_likelihood(loss: Loss | None, scores: Rows, rows: int | Rows, outputs: int) -> Rows:
    """Of so many held-out rows, up to a constant, from their mean loss. In NumPy or JAX."""
    xp = scores.__array_namespace__()
    scores = xp.nan_to_num(scores, nan=xp.inf)
    if loss is not None and loss.name not in ("logistic", "softmax"):  # Take the errors to be normal.
        scores = outputs * xp.log(xp.maximum(scores, 1e-30)) / 2
    return rows * xp.minimum(scores, 1e30)


def fold_weights(weights: Array, fold: Array, folds: int = FOLDS) -> tuple[Array, Array]:
    """The weights to train on and to score by, one row a fold. A row of fold −1 is never held out."""
    held = fold == jnp.arange(folds)[:, None]
    return jnp.where(held, 0, weights), jnp.where(held, weights, 0)


def held_out_loss(loss: Loss, x: Array, y: Array, held: Array, params: Array) -> Array:
    """The mean loss over all folds, for parameters of shape (folds, candidates, ...)."""

    def total(held: Array, w: Array) -> Array:
        return jnp.sum(held * loss.value(matmul(x, w), loss.encode(y, w)))

    def candidate(params: Array) -> Array:
        return jnp.sum(jax.vmap(total)(held, params)) / jnp.sum(held)

    # A fold with nothing to train on, as with a single row, rules nothing in.
    return jnp.nan_to_num(jax.lax.map(candidate, params.swapaxes(0, 1)), nan=jnp.inf, posinf=jnp.inf)
