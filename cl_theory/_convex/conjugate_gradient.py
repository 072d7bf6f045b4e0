"""Smooth losses: nonlinear conjugate gradients along a path of falling μ.

The predictions Xw travel with w, so an iteration reads X twice and a new μ costs nothing to start.
A problem that plain iterations do not finish goes on in rounds, each preconditioned by the Hessian.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex import certificate, hessian
from cl_theory._convex.line_search import line_search
from cl_theory._convex.problem import DEFAULT_TOL, Fit, Problem, Solution
from cl_theory._convex.rows_last import RowsLast, rows_last
from cl_theory._convex.trail import MOVES, Trail
from cl_theory._core.numerics import any_lane, select, total

_MAX_ROUNDS = 100


class _Point(NamedTuple):
    """Parameters with all that is known of them whatever μ is."""

    w: Array
    p: Array
    slopes: Array
    pull: Array
    p_error: Array  # The mean square by which rounding has moved p away from Xw.


class _Iterate(NamedTuple):
    point: _Point
    direction: Array
    scaled_gradient: Array
    gradient_size: Array
    gap: Array
    active: Array
    steps: Array
    passes: Array


def _point_at(problem: RowsLast, w: Array, p: Array) -> _Point:
    slopes = problem.slopes(p)
    return _Point(w, p, slopes, problem.pull(slopes), certificate.predict_error(problem, w))


def _assess(problem: RowsLast, point: _Point, mu: Array, tol: Array) -> tuple[Array, Array]:
    """The gap, and whether more iterations are both needed and of use."""
    gradient = point.pull + problem.spring(point.w, mu)
    slack = certificate.smooth_slack(problem, point.p_error)
    gap = certificate.gap_from(problem, slack, gradient, point.slopes, mu)
    return gap, (gap > tol) & (
        jnp.sqrt(total(gradient**2)) > certificate.pull_error(problem, point.slopes) / 4
    )


def _drifted(problem: RowsLast, point: _Point, tol: Array) -> Array:
    """Whether computing p anew would shrink the gap by enough to matter."""
    matters = certificate.smooth_slack(problem, point.p_error) > tol / 4
    return matters & (point.p_error > 64 * certificate.predict_error(problem, point.w))


def _descend(
    problem: RowsLast,
    point: _Point,
    mu: Array,
    tol: Array,
    wanted: Array,
    max_steps: int,
    precondition: Callable[[Array], Array],
    opening: Array | None = None,
) -> _Iterate:
    """`opening` stands in for the first preconditioned gradient. The method starts afresh after it."""

    def iterate(state: _Iterate) -> _Iterate:
        point = state.point
        spring = problem.spring(point.w, mu)
        gradient = point.pull + spring
        scaled = precondition(gradient)
        if opening is not None:
            scaled = jnp.where(state.passes == 0, opening, scaled)
        size = total(gradient * scaled)
        # Polak and Ribière's rule, restarted whenever it would not lead downhill.
        carry = jnp.maximum((size - total(gradient * state.scaled_gradient)) / state.gradient_size, 0)
        descent = carry * total(gradient * state.direction) - size
        downhill = descent < -0.1 * size
        direction = jnp.where(downhill, carry, 0) * state.direction - scaled
        descent = jnp.where(downhill, descent, -size)
        active = state.active & (descent < 0) & jnp.isfinite(descent)
        direction = jnp.where(active, direction, 0)

        q = problem.predict(direction)
        drift, stiffness = total(spring * direction), total(problem.resistance(direction, mu) * direction)
        t, slopes = line_search(problem, point.p, q, point.slopes, descent, drift, stiffness, active)
        w = point.w + t * direction
        p_error = point.p_error + certificate.predict_error(problem, jnp.abs(w) + jnp.abs(t * direction))
        slopes = jnp.where(active, slopes, point.slopes)
        pull, p_error = select(active, (problem.pull(slopes), p_error), (point.pull, point.p_error))
        point = _Point(w, point.p + t * q, slopes, pull, p_error)
        gap, unfinished = _assess(problem, point, mu, tol)
        gap = jnp.where(active, gap, state.gap)
        steps = state.steps + active
        if opening is not None:
            size = jnp.where(state.passes == 0, jnp.inf, size)
        return _Iterate(point, direction, scaled, size, gap, active & unfinished, steps, state.passes + 1)

    gap, unfinished = _assess(problem, point, mu, tol)
    zero, none = jnp.zeros_like(point.w), jnp.int32(0)
    start = _Iterate(point, zero, zero, jnp.ones_like(gap), gap, wanted & unfinished, none, none)
    return lax.while_loop(lambda s: any_lane(s.active) & (s.passes < max_steps), iterate, start)


def solve_smooth(given: Problem, mus: Array, wanted: Array, start: Array) -> Solution:
    """Solve for each wanted μ in turn, beginning at `start` and then at the solution before."""
    problem, rank = rows_last(given), min(given.x.shape)
    # Factorising costs about as much as rank/8 iterations, and a Newton method needs several.
    plain_steps = 40 + rank // 2
    round_steps = (20 if problem.loss.labels == "classes" else 6) + rank // 16

    def solve_one(point: _Point, mu: Array, wanted: Array, opening: Array | None) -> tuple[_Point, Fit]:
        tol = problem.tolerance(0.0)
        # Parameters are only as good as the root of the gap. In float64 a tight tolerance asks for them,
        # as in a check of gradients, so go on for as many digits again while that is cheap.
        aim = tol * jnp.minimum(tol / DEFAULT_TOL, 1) if problem.eps < 1e-10 else tol
        first = _descend(problem, point, mu, aim, wanted, plain_steps, lambda gradient: gradient, opening)

        def settle(point: _Point, fit: Fit, active: Array) -> tuple[Fit, Array]:
            converged = fit.gap <= problem.tolerance(problem.objective(point.w, point.p, mu))
            return fit._replace(converged=fit.converged | (active & converged)), active & ~converged

        def next_round(state: tuple[_Point, Fit, Array, Array]) -> tuple[_Point, Fit, Array, Array]:
            point, fit, active, passes = state
            fit, active = settle(point, fit, active)
            # New predictions bring new rounding, which would undo the last digits of progress.
            anew = _point_at(problem, point.w, problem.predict(point.w))
            fresh = select(_drifted(problem, point, tol), anew, point)
            precondition = hessian.preconditioner(given, fresh.w, fresh.slopes.T, mu, active).apply
            end = _descend(problem, fresh, mu, aim, active, round_steps, precondition)
            new = Fit(end.point.w, end.gap, end.gap <= tol, fit.steps + end.steps)
            point, fit = select(active, (end.point, new), (point, fit))
            fit, active = settle(point, fit, active)
            return point, fit, active & (end.active | _drifted(problem, point, tol)), passes + 1

        fit = Fit(first.point.w, first.gap, first.gap <= tol, first.steps)
        start = first.point, fit, wanted & ~fit.converged, jnp.int32(0)
        return lax.while_loop(lambda s: any_lane(s[2]) & (s[3] < _MAX_ROUNDS), next_round, start)[:2]

    def follow(state: tuple[_Point, Trail | None], lane: tuple[Array, Array]) -> tuple[Any, Fit]:
        (point, trail), (mu, wanted) = state, lane
        if trail is None:
            end, fit = solve_one(point, mu, wanted, None)
            return (end, None), fit
        gradient = point.pull + problem.spring(point.w, mu)
        end, fit = solve_one(point, mu, wanted, trail.newton(problem, gradient, mu))
        return (end, trail.after(end.w - point.w, end.pull - point.pull)), fit

    # A first stage starts at zero, which needs no pass over X.
    p = lax.cond(any_lane(start != 0), problem.predict, lambda _: jnp.zeros_like(problem.y), start)
    # Without the barrier, XLA would work out the slopes at zero while compiling, which is slow.
    point = _point_at(problem, start, lax.optimization_barrier(p))
    trail = Trail.empty(start) if len(mus) > MOVES else None
    return Solution(lax.scan(follow, (point, trail), (mus, wanted))[1], mus)
