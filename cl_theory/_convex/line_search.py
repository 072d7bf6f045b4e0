"""An almost exact line search that never reads X: it moves the predictions along with the parameters."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.rows_last import RowsLast
from cl_theory._core.numerics import any_lane

_MAX_STEPS = 30
_ACCURACY = 0.1


class _Search(NamedTuple):
    step: Array
    slopes: Array
    trial: Array
    low: Array
    high: Array
    active: Array
    passes: Array


def line_search(
    problem: RowsLast,
    p: Array,
    q: Array,
    slopes: Array,
    descent: Array,
    drift: Array,
    stiffness: Array,
    active: Array,
) -> tuple[Array, Array]:
    """The step t that minimises loss(p + tq) + drift·t + stiffness·t²/2, and the slopes there.

    `descent` is the derivative at t = 0. The search is Newton's method, kept inside a bracket.
    """

    def bend(p: Array, slopes: Array) -> Array:
        return problem.bend(p, slopes, q) + stiffness

    def refine(search: _Search) -> _Search:
        t = jnp.where(search.active, search.trial, search.step)
        slopes = problem.slopes(p + t * q)
        first, second = problem.mean(slopes * q) + drift + t * stiffness, bend(p + t * q, slopes)
        low = jnp.where(first < 0, t, search.low)
        high = jnp.where(first < 0, search.high, t)
        newton = t - first / second
        # The bracket can span many decades when μ is small, so it is halved on a log scale.
        middle = jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 8)
        trial = jnp.where((newton > low) & (newton < high), newton, middle)
        # A small slope alone is not enough: far past the minimum, these losses are nearly flat.
        rough = jnp.abs(first) > _ACCURACY * jnp.minimum(-descent, t * second)
        unsettled = rough & (high - low > 1e-3 * high)
        return _Search(t, slopes, trial, low, high, search.active & unsettled, search.passes + 1)

    zero = jnp.zeros_like(descent)
    start = _Search(
        zero, slopes, -descent / bend(p, slopes), zero, -descent / stiffness, active, jnp.int32(0)
    )
    end = lax.while_loop(lambda s: any_lane(s.active) & (s.passes < _MAX_STEPS), refine, start)
    return end.step, end.slopes
