"""The gap: a bound on the objective's distance from its minimum.

For any slopes β, one a row, weak duality bounds that distance by

    Σ sᵢ (ℓ(pᵢ) + ℓ*(βᵢ) − βᵢpᵢ)  +  ‖Xᵀ(sβ) + μ(w − a)‖² / (2μ).

The first part is called the slack here. Both parts are non-negative, so the gap is never the difference
of two nearly equal objectives. Each part also carries an allowance for the rounding in its inputs.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex.problem import Problem
from cl_theory._core.losses import KinkedLoss, SmoothLoss
from cl_theory._core.numerics import matmul, totals


def gradient_error(problem: Problem, slope_square: Array) -> Array:
    """The size of the rounding error in `problem.gradient` of slopes that have this mean square."""
    return problem.eps * jnp.sqrt(problem.row_square * slope_square)


def predict_error(problem: Problem, w: Array) -> Array:
    """The mean square of the rounding error in `problem.predict(w)`."""
    return jnp.sum((problem.eps * matmul(problem.column_size, jnp.abs(w))) ** 2)


def mean_loss(problem: Problem, w: Array) -> tuple[Array, Array]:
    """The weighted mean loss, and the size of its rounding error."""
    p = problem.predict(w)
    value = problem.mean(problem.loss.terms(p, problem.y))
    # The mean square of the slopes. A smooth, non-negative loss has slope² ≤ 2Hℓ.
    bounded = 2 * problem.loss.smoothness * value if isinstance(problem.loss, SmoothLoss) else jnp.inf
    slope_square = jnp.minimum(problem.loss.lipschitz**2, bounded)
    error = 2 * problem.eps * value + jnp.sqrt(slope_square * predict_error(problem, w)) / 2
    return value, jax.lax.stop_gradient(error)


def smooth_slack(problem: Problem, p_error: Array) -> Array:
    """The slack when β are the slopes at predictions that are off by a mean square of `p_error`."""
    return cast(SmoothLoss, problem.loss).smoothness / 2 * p_error


def gap_from(problem: Problem, slack: Array, gradient: Array, slopes: Array, mu: Array) -> Array:
    return gap_of(slack, jnp.sum(gradient**2), gradient_error(problem, problem.mean(slopes**2)), mu)


def gap_of(slack: Array, gradient_square: Array, error: Array, mu: Array) -> Array:
    return slack + (jnp.sqrt(gradient_square) + error) ** 2 / (2 * mu)


class KinkedGap(NamedTuple):
    """A gap, the floor that rounding sets for it, and the pieces that an algorithm can use again."""

    gap: Array
    floor: Array
    objective: Array
    residual: Array
    gradient: Array


def kinked_gap(problem: Problem, w: Array, slopes: Array, mu: Array) -> KinkedGap:
    low, high = cast(KinkedLoss, problem.loss).slopes(problem.y)
    p = problem.predict(w)
    residual = p - problem.y
    gradient = problem.gradient(slopes) + mu * (w - problem.anchor)
    # Unlike a smooth loss, a kink feels the rounding of p in the first order. Take its worse side.
    p_error = problem.eps * jnp.sum(jnp.abs(problem.x * w), axis=1)
    slacks = jnp.maximum((high - slopes) * (residual + p_error), (low - slopes) * (residual - p_error))
    slack, slope_square, p_error, loss = problem.means(
        slacks, slopes**2, p_error, problem.loss.terms(p, problem.y)
    )
    gradient_square, offset_square = totals(gradient**2, (w - problem.anchor) ** 2)
    gap = gap_of(slack, gradient_square, gradient_error(problem, slope_square), mu)
    return KinkedGap(gap, 4 * p_error, loss + mu / 2 * offset_square, residual, gradient)


def gap_at(problem: Problem, w: Array, mu: Array, radius: Array | None) -> Array:
    """A gap for parameters found by any means. For a kinked loss it is valid but stays loose."""
    p = problem.predict(w)
    if isinstance(problem.loss, KinkedLoss):
        low, high = problem.loss.slopes(problem.y)
        slopes = jnp.where(p > problem.y, high, low)
    else:
        slopes = cast(SmoothLoss, problem.loss).slope(p, problem.y)
    gradient, offset, outer = problem.gradient(slopes), w - problem.anchor, 0.0
    if radius is not None:
        # In a ball any larger μ gives a bound too, and for these slopes this one gives the best.
        raised = jnp.maximum(mu, jnp.linalg.norm(gradient) / radius)
        slackness = jnp.abs(radius**2 - jnp.sum(offset**2)) + 4 * problem.eps * radius**2
        outer, mu = jnp.where(raised > mu, (raised - mu) / 2 * slackness, 0), raised  # type: ignore[assignment]
    if isinstance(problem.loss, KinkedLoss):
        return outer + kinked_gap(problem, w, slopes, mu).gap
    slack = smooth_slack(problem, predict_error(problem, w))
    return outer + gap_from(problem, slack, gradient + mu * offset, slopes, mu)
