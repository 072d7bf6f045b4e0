"""Losses of your own, for anywhere that takes a loss's name but a study.

Make each one once and keep it: a new object compiles anew.
"""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.losses import LOSSES, KinkedLoss, Loss, SmoothLoss

__all__ = ["kinked", "smooth"]

Elementwise = Callable[[Array, Array], Array]
_ROUNDING = 1e-4


def smooth(
    name: str,
    value: Elementwise,
    *,
    smoothness: float,
    lipschitz: float = math.inf,
    labels: Literal["real", "binary"] = "real",
) -> Loss:
    """A convex, non-negative loss of one prediction, with a bounded second derivative.

    JAX finds the derivatives. The gap is a true bound only if the loss is as described, so that is
    checked on a grid of predictions from −30 to 30.

    Args:
        name: For messages.
        value: The loss of a prediction p and a label y, entry by entry, written with `jax.numpy`.
        smoothness: The most that its second derivative in p can be.
        lipschitz: The most that the size of its first derivative can be. `cl.bounds.lipschitz` needs it.
        labels: "real", or "binary", for which y arrives as ±1.

    Returns:
        A loss, to pass where a loss's name would go.

    Example:
        >>> loss = cl.losses.smooth("soft L1", lambda p, y: jnp.hypot(1, p - y) - 1, smoothness=1)
        >>> print(cl.solve([[1.0], [1.0]], [-3.0, 3.0], loss=loss, mu=0.1).params)
        [0.]
    """
    _check_name(name)
    if labels not in ("real", "binary"):
        raise ValueError(f"labels is {labels!r}. Choose 'real' or 'binary'.")
    smoothness = float(checks.size("smoothness", smoothness))
    lipschitz = float(checks.non_negative("lipschitz", checks.scalar("lipschitz", lipschitz)))
    slope = _derivative(value)
    second_derivative = _derivative(slope)
    loss = SmoothLoss(
        name,
        labels,
        value,
        lipschitz,
        slope,
        lambda p, slope, y: jnp.maximum(second_derivative(p, y), 0),
        smoothness,
        definition=("smooth", name, value, smoothness, lipschitz, labels),
    )
    _check_smooth(loss)
    return loss


def kinked(name: str, *, below: float, above: float) -> Loss:
    """A loss that costs `below` for each unit that a prediction falls short, and `above` for each unit over.

    With below = τ and above = 1 − τ it is the pinball loss, which fits the τ-quantile.

    Args:
        name: For messages.
        below: The slope where p < y, as a cost.
        above: The slope where p > y.

    Returns:
        The loss max(above · (p − y), below · (y − p)), to pass where a loss's name would go.

    Example:
        >>> loss = cl.losses.kinked("upper quartile", below=0.75, above=0.25)
        >>> fit = cl.solve(jnp.ones((5, 1)), jnp.arange(5.0), loss=loss, mu=1e-3)
        >>> print(f"{fit.params[0]:.2f}")
        3.00
    """
    _check_name(name)
    below, above = float(checks.size("below", below)), float(checks.size("above", above))
    if not below + above:
        raise ValueError("below and above are both zero, so nothing would be learnt. Make one positive.")
    return KinkedLoss(
        name,
        "real",
        lambda p, y: jnp.maximum(above * (p - y), below * (y - p)),
        max(below, above),
        lambda y: (jnp.full_like(y, -below), jnp.full_like(y, above)),
        definition=("kinked", name, below, above),
    )


def _derivative(function: Elementwise) -> Elementwise:
    return lambda p, y: jax.jvp(lambda p: function(p, y), (p,), (jnp.ones_like(p),))[1]


def _check_name(name: str) -> None:
    if not isinstance(name, str) or name in LOSSES:
        raise ValueError(f"A loss cannot be named {name!r}. Give text that is not a built-in loss's name.")


def _check_smooth(loss: SmoothLoss) -> None:
    points = np.linspace(-30, 30, 1201)
    grid = np.meshgrid(points, [-1.0, 1.0] if loss.labels == "binary" else [0.0, 1.0])
    with jax.ensure_compile_time_eval():
        p, y = (jnp.asarray(part, float) for part in grid)
        if (values := np.asarray(loss.terms(p, y))).shape != p.shape:
            raise ValueError(f"The {loss} loss returns shape {values.shape}. Return one loss for each entry.")
        slopes = np.asarray(loss.slope(p, y))
        curvature = np.asarray(loss.curvature(p, slopes, y))  # type: ignore[arg-type]
    # Differences of slopes also see a kink, which a derivative does not.
    with np.errstate(invalid="ignore"):
        secants = np.diff(slopes) / np.diff(points)
    slack = _ROUNDING * (loss.smoothness + np.abs(slopes[:, 1:]))
    faults = {
        "is not finite, or has a derivative that is not. Write it in a stable form": (
            ~np.isfinite([values, slopes, curvature])
        ),
        "is negative somewhere. Add a constant": values < -_ROUNDING,
        "is not convex. Give a task a training_loss instead, and use cl.Descent": secants < -slack,
        f"has a second derivative of up to {secants.max():.3g}, above its smoothness. Raise that if the "
        "derivative is bounded; for a kink, use cl.losses.kinked": secants > loss.smoothness + slack,
        f"has a slope of up to {np.abs(slopes).max():.3g}. Raise lipschitz, or leave it out": (
            np.abs(slopes) > loss.lipschitz * (1 + _ROUNDING)
        ),
    }
    for fault, found in faults.items():
        if found.any():
            raise ValueError(f"The {loss} loss {fault}.")
