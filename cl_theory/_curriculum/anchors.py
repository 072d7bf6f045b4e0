"""Two other ways to tie a stage to the one before. They are ours: the paper's theorems do not cover them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._convex import hessian
from cl_theory._convex.folds import FOLDS, fold_weights, held_out_loss
from cl_theory._convex.path import fit_path
from cl_theory._core import checks
from cl_theory._core.losses import SmoothLoss, get_loss
from cl_theory._core.pytree import as_leaf, assign, pytree
from cl_theory._solvers.base import Batch
from cl_theory._solvers.leave_one_out import left_out_errors
from cl_theory.tasks._base import Task, has_plain_loss, params_like

MAX_CURVATURE_SIZE = 4096
SCALES = (0.0, 0.25, 0.5, 0.75, 1.0)


@pytree
class Rescaled:
    """Anchor a stage at c · (the previous solution), with c chosen from the stage's own examples.

    c = 0 is training on this task alone, so a bad curriculum can do little harm. The choice is by exact
    leave-one-out for the squared loss, jointly with a `LeaveOneOut` μ, and by five folds otherwise.

    Attributes:
        scales: The candidates for c. A single number needs no choice, so it suits any model and solver.
    """

    scales: Any = SCALES

    def __post_init__(self) -> None:
        scales = checks.non_negative("scales", checks.finite("scales", self.scales))
        if scales.ndim > 1 or scales.size == 0:
            raise ValueError(f"scales has shape {scales.shape}. Pass one number or a flat list of them.")
        # One number stays a number, so that a sweep knows equal stages by their value.
        scales = as_leaf(scales.reshape(())) if scales.size == 1 else scales.astype(float)
        assign(self, scales=scales)


@pytree
class Curvature:
    """Hold each direction as firmly as the earlier stages determined it.

    With a the previous solution and γ the decay, the stage minimises

        mean loss + μ/2 · ‖w − γa‖² + 1/(2n) · (w − a)ᵀ B (w − a),    B = γ (B′ + H′).

    B′ is the previous stage's B (zero under another anchor), and H′ the Hessian of its summed loss at a.
    For the squared loss and equal nμ, that is exactly pooling all the stages with weights γ^age, yet it
    keeps no old example. It needs `Exact`, a linear model and one smooth loss throughout.

    Attributes:
        decay: From 0, which is training on this task alone, to 1, which forgets nothing.
    """

    decay: Any = 0.7

    def __post_init__(self) -> None:
        decay = checks.size("decay", self.decay)
        if not checks.is_traced(decay) and np.asarray(decay) > 1:
            raise ValueError(f"decay is {decay}, which would favour the oldest stages. Use at most 1.")
        assign(self, decay=as_leaf(decay))


def validation_errors(scales: Array, task: Task, batch: Batch, anchor: Array, mus: Array) -> Array:
    """The validation error of each scale (rows) and μ (columns)."""
    batch, anchor, mus = jax.lax.stop_gradient((batch, anchor, mus))
    anchors = jax.vmap(lambda c: c * anchor)(scales)
    if task.loss == "squared":
        return jax.vmap(left_out_errors, (None, 0, None))(batch, anchors, mus)
    loss, (x, y, weights) = get_loss(task.loss), batch
    kept, held = fold_weights(weights, jnp.arange(len(x)) % FOLDS)

    def validate(anchor: Array) -> Array:
        fits = jax.vmap(lambda weights: fit_path(loss, x, y, weights, anchor, mus, None, None))(kept)
        return held_out_loss(loss, x, y, held, fits.params)

    return jax.lax.map(validate, jax.lax.stop_gradient(anchors))


def curvature_size(task: Task) -> int | None:
    """The side of the task's Hessian, or None if the curvature anchor cannot use it."""
    if not has_plain_loss(task) or not isinstance(get_loss(task.loss), SmoothLoss):
        return None
    return hessian.size(get_loss(task.loss), params_like(task).shape)


def check_curvature(tasks: list[Task]) -> None:
    sizes = [curvature_size(task) for task in tasks]
    if None in sizes or len({task.loss for task in tasks}) > 1:
        raise ValueError(
            "The curvature anchor needs a linear model and the same smooth loss at every stage (not hinge, "
            "absolute or a robust loss). For a network, use cl.optim.add_curvature_penalty."
        )
    if (size := sizes[0] or math.inf) > MAX_CURVATURE_SIZE:
        raise ValueError(
            f"The curvature anchor keeps a matrix of side {size:,}, and the limit is {MAX_CURVATURE_SIZE:,}. "
            "Use fewer features, or the diagonal form, cl.optim.add_curvature_penalty."
        )
