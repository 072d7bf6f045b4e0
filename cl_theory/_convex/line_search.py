"""An almost exact line search that never reads X: it moves the predictions along with the parameters."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cl_theory._convex.rows_last import RowsLast
from cl_theory._core import loops
from cl_theory._core.numerics import any_lane

_MAX_STEPS = 30
_ACCURACY = 0.1


class Line(NamedTuple):
    """The objective at a step t is loss(p + tq) + linear·t + quadratic·t²/2. `descent` is its slope at 0."""

    p: Array
    q: Array
    linear: Array
    quadratic: Array
    descent: Array


class Found(NamedTuple):
    """A step t, with the predictions there, their slopes and the mean square of those."""

    t: Array
    p: Array
    slopes: Array
    slope_square: Array


class _Search(NamedTuple):
    found: Found
    trial: Array
    low: Array
    high: Array
    active: Array
    passes: Array


def line_search(rows: RowsLast, line: Line, slopes: Array, active: Array) -> Found:
    """The line's minimum, by Newton's method kept inside a bracket. `slopes` are those at t = 0."""
    p, q, linear, quadratic, descent = line

    def refine(search: _Search) -> _Search:
        # Beside huge columns the curvature along a line can underflow, and leave no finite trial.
        t = jnp.where(search.active & (search.trial < jnp.inf), search.trial, search.found.t)
        moved = p + t * q
        slopes = rows.slopes(moved)
        second, first, slope_square = rows.along(moved, slopes, q, slopes * q, slopes**2)
        first, second = first + linear + t * quadratic, second + quadratic
        low = jnp.where(first < 0, t, search.low)
        high = jnp.where(first < 0, search.high, t)
        newton = t - first / second
        # The bracket can span many decades when μ is small, so it is halved on a log scale.
        middle = jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 8)
        trial = jnp.where((newton > low) & (newton < high), newton, middle)
        # A small slope alone is not enough: far past the minimum, these losses are nearly flat.
        rough = jnp.abs(first) > _ACCURACY * jnp.minimum(-descent, t * second)
        unsettled = search.active & rough & (high - low > 1e-3 * high)
        return _Search(Found(t, moved, slopes, slope_square), trial, low, high, unsettled, search.passes + 1)

    newton = -descent / (rows.along(p, slopes, q)[0] + quadratic)
    zero = jnp.zeros_like(descent)
    search = _Search(Found(zero, q, slopes, zero), newton, zero, -descent / quadratic, active, jnp.int32(0))
    if rows.loss.name == "squared":  # Newton's step is its closed form.
        return refine(search).found
    return loops.while_loop(
        lambda s: (s.passes == 0) | (any_lane(s.active) & (s.passes < _MAX_STEPS)), refine, search
    ).found
