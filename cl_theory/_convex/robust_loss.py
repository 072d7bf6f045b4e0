"""A linear model's loss when its input may move within a ball, and the dual of that loss.

The adversary adds up to τ = budget·‖w‖_* to a row's error: to −y·p for two classes, and to |p − y| for
regression. The loss is a rising function ψ of that sum, and so the greatest

    b·(p − y) + c·τ − ψ*(c)   over |b| ≤ c, for regression;     c·(τ − y·p) − ψ*(c)   for two classes.

b is the row's slope in p, which is −y·c for two classes, and c is its slope in τ.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from cl_theory._convex import certificate
from cl_theory._convex.problem import Problem
from cl_theory._core.losses import Loss, SmoothLoss
from cl_theory._core.numerics import norm

# ψ*(c) = quadratic·c²/2 + linear·c, from zero to the Lipschitz constant. The logistic loss's is an entropy.
_CONJUGATES = {
    "hinge": (0.0, -1.0),
    "squared_hinge": (0.5, -1.0),
    "squared": (1.0, 0.0),
    "absolute": (0.0, 0.0),
    "huber": (1.0, 0.0),
}


def dual_norm(w: Array, ball: str) -> Array:
    """How far a unit ball of inputs can move ⟨w, x⟩. Its derivative is zero at a kink."""
    return jnp.sum(w * jnp.sign(w)) if ball == "linf" else norm(w)


def worst_predictions(loss: Loss, p: Array, y: Array, shift: Array) -> Array:
    """Move each prediction by `shift`: towards the wrong class, or away from its target."""
    away = -y if loss.labels == "binary" else jnp.where(p >= y, 1, -1)
    return p + away * jnp.where(shift >= 0, shift, jnp.nan)


def next_slopes(loss: Loss, p: Array, y: Array, shift: Array, slopes: Array, penalty: Array) -> Array:
    """The rows' (b, c), stacked: a proximal step from `slopes`, or the derivative where there is no kink."""
    if loss.labels == "binary":
        if isinstance(loss, SmoothLoss):
            c = -y * loss.slope(p - y * shift, y)
        else:
            c = jnp.clip(slopes[1] + penalty * (1 + shift - y * p), 0, 1)
        return jnp.stack([-y * c, c])
    b, c, curvature = (
        slopes[0] + penalty * (p - y),
        slopes[1] + penalty * shift,
        penalty * _CONJUGATES[loss.name][0],
    )
    c = jnp.clip(jnp.maximum(c / (1 + curvature), (c + jnp.abs(b)) / (2 + curvature)), 0, loss.lipschitz)
    return jnp.stack([jnp.clip(b, -c, c), c])


def into_ball(vector: Array, radius: Array, ball: str) -> Array:
    if ball == "linf":
        return jnp.clip(vector, -radius, radius)
    outside = norm(vector) > radius
    return jnp.where(outside, radius / jnp.where(outside, norm(vector), 1), 1) * vector


def robust_gap(
    problem: Problem, w: Array, slopes: Array, mu: Array, budget: Array, ball: str
) -> tuple[Array, Array]:
    """A bound on the objective's distance from its minimum, and the default tolerance for it.

    With v = Xᵀ(sb), any ζ in the adversary's ball of radius κ = budget·Σ sc gives the lower bound

        −Σ s (ψ*(c) + b·y) + ⟨v + ζ, a⟩ − ‖v + ζ‖²/(2μ),

    without b·y for two classes. The gap is written as three parts that are each non-negative.
    """
    loss, y, (b, c) = problem.loss, problem.y, slopes
    p, size = problem.predict(w), dual_norm(w, ball)
    worst = worst_predictions(loss, p, y, budget * size)
    values, worst_slopes = jax.jvp(lambda p: loss.terms(p, y), (worst,), (jnp.ones_like(p),))
    if loss.name == "logistic":
        conjugate = xlogy(c, c) + xlogy(1 - c, 1 - c)
    else:
        quadratic, linear = _CONJUGATES[loss.name]
        conjugate = (quadratic * c / 2 + linear) * c
    error = p if loss.labels == "binary" else p - y
    rows = problem.mean(jnp.maximum(values + conjugate - b * error - c * budget * size, 0))

    gradient, radius = problem.gradient(b), budget * problem.mean(c)
    subgradient = into_ball(mu * problem.anchor - gradient, radius, ball)
    cone = jnp.maximum(radius * size - jnp.sum(subgradient * w), 0)
    p_error = problem.eps * (jnp.sum(jnp.abs(problem.x * w), axis=1) + 2 * budget * size)
    rounding = problem.mean(
        (c + jnp.abs(worst_slopes)) * p_error + 2 * problem.eps * (values + jnp.abs(conjugate))
    )
    gap = certificate.gap_from(
        problem, rows + cone + rounding, gradient + subgradient + mu * (w - problem.anchor), b, mu
    )
    tol = problem.tolerance(problem.objective(w, worst, mu))
    return gap, jnp.maximum(tol, 4 * rounding) if problem.tol is None else tol
