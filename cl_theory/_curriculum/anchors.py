"""Two other ways to tie a stage to the one before. They are ours: the paper's theorems do not cover them."""

import dataclasses
import math
from typing import Any

import numpy as np

from cl_theory._convex import hessian
from cl_theory._core import checks
from cl_theory._core.losses import SmoothLoss, get_loss
from cl_theory._core.pytree import as_leaf, assign, pytree
from cl_theory.tasks._base import Task, params_like
from cl_theory.tasks._objective import has_plain_loss

MAX_CURVATURE_SIZE = 4096
SCALES = (0.0, 0.25, 0.5, 0.75, 1.0)


@pytree
class Rescaled:
    """Anchor a stage at c · (the previous solution), with c chosen from the stage's own examples.

    c = 0 is training on this task alone, so a bad curriculum can do little harm. The choice is by exact
    leave-one-out for the squared loss, jointly with a `LeaveOneOut` μ, and by five folds otherwise.

    Attributes:
        scales: The candidates for c. A single number needs no choice, so it suits any model and solver.
        penalty: The log likelihood that a c above zero must gain on the held-out rows. 1 is Akaike's price
            for one more parameter, which `cl.compare` asks. None takes the minimum loss.

    Example:
        >>> print(cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40, anchor=cl.Rescaled()).anchor.scales)
        [0.   0.25 0.5  0.75 1.  ]
    """

    scales: Any = SCALES
    penalty: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        assign(
            self,
            scales=_candidates("scales", checks.non_negative("scales", checks.finite("scales", self.scales))),
        )
        assign(self, penalty=None if self.penalty is None else as_leaf(checks.size("penalty", self.penalty)))

    def _best(self, nll: Any) -> Any:
        """The scale's index, from each one's negative log likelihood `nll` along the last axis."""
        return (nll + self.penalty * (self.scales > 0)).argmin(axis=-1)


@pytree
class Curvature:
    """Hold each direction as firmly as the earlier stages determined it.

    With a the previous solution and γ the decay, the stage minimises

        mean loss + μ/2 · ‖w − γa‖² + 1/(2n) · (w − a)ᵀ B (w − a),    B = γ (B′ + H′).

    B′ is the previous stage's B (zero under another anchor), and H′ the Hessian of its summed loss at a.
    For the squared loss and equal nμ, that is exactly pooling all the stages with weights γ^age, yet it
    keeps no old example. It needs `Exact`, a linear model and one smooth loss throughout.

    This is an online Laplace approximation, as in
    [Ritter, Botev and Barber (2018)](https://arxiv.org/abs/1805.07810).

    Attributes:
        decay: From 0, which is training on this task alone, to 1, which forgets nothing. The fits for a
            list of decays are averaged, by the root of their likelihood on the stage's rows when held out.
            A few rows often rank decays wrongly, and an average loses less by that than a choice does.

    Example:
        >>> stage = cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40, mu=0.1, anchor=cl.Curvature(0.5))
        >>> [each.anchor.decay for each in cl.Curriculum([stage] * 3)]
        [0.5, 0.5, 0.5]
    """

    decay: Any = 0.7

    def __post_init__(self) -> None:
        assign(self, decay=_candidates("decay", check_decay(self.decay)))

    def _shares(self, nll: Any) -> Any:
        """Of each decay, along the last axis, from its negative log likelihood `nll`."""
        xp = nll.__array_namespace__()
        roots = xp.exp((nll.min(axis=-1, keepdims=True) - nll) / 2)
        return roots / roots.sum(axis=-1, keepdims=True)


def check_decay(decay: Any) -> Any:
    decay = checks.non_negative("decay", checks.finite("decay", decay))
    if not checks.is_traced(decay) and (np.asarray(decay) > 1).any():
        raise ValueError(f"decay is {decay}, which would favour the oldest stages. Use at most 1.")
    return decay


def recency(decay: Any, age: Any) -> Any:
    """The weight of an example from so many stages ago."""
    return decay**age


def _candidates(name: str, values: Any) -> Any:
    if values.ndim > 1 or values.size == 0:
        raise ValueError(f"{name} has shape {values.shape}. Pass one number or a flat list of them.")
    # One number stays a number, so that a sweep knows equal stages by their value.
    return as_leaf(values.reshape(())) if values.size == 1 else values.astype(float)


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
