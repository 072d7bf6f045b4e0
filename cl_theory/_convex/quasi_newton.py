"""Smooth losses: memoryless BFGS, which with exact line searches is the method of conjugate gradients.

The predictions Xw travel with w, so an iteration reads X twice and a new μ costs nothing to start.
A problem that these iterations do not finish goes on in rounds, each preconditioned by the Hessian.
Where rounding swamps the usual gap, each round also begins with Newton's step and the gap of its decrement.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex import certificate, decrement, hessian
from cl_theory._convex.extrapolation import History
from cl_theory._convex.line_search import Line, line_search
from cl_theory._convex.problem import DEFAULT_TOL, Fit, Method, Problem, Solution
from cl_theory._convex.rows_last import RowsLast
from cl_theory._core import loops
from cl_theory._core.losses import SmoothLoss
from cl_theory._core.numerics import any_lane, count_of, select, totals

_MAX_ROUNDS = 100
_PATIENCE = 4  # Rounds that may pass without lowering the objective.
SMALL = 1 << 17  # Entries of X.


class _Point(NamedTuple):
    """Parameters with all that is known of them whatever μ is."""

    w: Array
    p: Array
    slopes: Array
    loss_gradient: Array
    quadratic_gradient: Any  # None without a quadratic penalty.
    p_error: Array  # The mean square by which rounding has moved p away from Xw.

    @property
    def gradient(self) -> Array:
        """Of all but the anchor's penalty."""
        return (
            self.loss_gradient
            if self.quadratic_gradient is None
            else self.loss_gradient + self.quadratic_gradient
        )


class _Iterate(NamedTuple):
    point: _Point
    scaled_gradient: Array  # Preconditioned.
    direction: Array
    gap: Array
    active: Array
    steps: Array
    passes: Array


class _Round(NamedTuple):
    state: _Iterate
    done: Array
    best_objective: Array
    stalls: Array  # Rounds since that fell. A problem that needs no Newton's steps starts out of patience.
    number: Array


def _point_at(rows: RowsLast, w: Array) -> _Point:
    p, quadratic = rows.predict(w), rows.problem.quadratic
    slopes, error = rows.slopes(p), certificate.predict_error(rows.problem, w.T)
    return _Point(
        w, p, slopes, rows.gradient(slopes), quadratic and quadratic.times(w.T - quadratic.centre).T, error
    )


def _gradient(rows: RowsLast, point: _Point, mu: Array) -> Array:
    return point.gradient + mu * (point.w - rows.anchor)


def _move(rows: RowsLast, state: _Iterate, mu: Array) -> tuple[_Point, Array, Array]:
    """The minimiser along the direction, the step to it, and the mean square of its slopes."""
    point, direction, quadratic = (
        state.point,
        jnp.where(state.active, state.direction, 0),
        rows.problem.quadratic,
    )
    penalty_gradient, penalty_change = mu * (point.w - rows.anchor), mu * direction
    if quadratic is not None:
        quadratic_change = quadratic.times(direction.T).T
        penalty_gradient, penalty_change = (
            penalty_gradient + point.quadratic_gradient,
            penalty_change + quadratic_change,
        )
    terms = penalty_gradient, penalty_change, _gradient(rows, point, mu)
    line = Line(point.p, rows.predict(direction), *totals(*(term * direction for term in terms)))
    # A direction that rounding has turned uphill gets a step of zero, so the next one starts afresh.
    moves = line.descent < 0
    t, p, slopes, slope_square = line_search(rows, line, point.slopes, moves)

    step = t * direction
    w, quadratic_gradient = point.w + step, quadratic and point.quadratic_gradient + t * quadratic_change
    p_error = point.p_error + certificate.predict_error(rows.problem, (jnp.abs(w) + jnp.abs(step)).T)
    p_error = jnp.where(moves, p_error, point.p_error)
    return _Point(w, p, slopes, rows.gradient(slopes), quadratic_gradient, p_error), step, slope_square


def _descend(
    rows: RowsLast,
    start: _Iterate,
    mu: Array,
    tol: Array,
    max_steps: Array | int,
    precondition: Callable[[Array], Array],
) -> _Iterate:
    def iterate(state: _Iterate) -> _Iterate:
        point, s, slope_square = _move(rows, state, mu)
        gradient = _gradient(rows, point, mu)
        scaled = precondition(gradient)
        y, scaled_y = gradient - _gradient(rows, state.point, mu), scaled - state.scaled_gradient
        square, sg, sy, yg, yy = totals(gradient**2, s * gradient, s * y, y * scaled, y * scaled_y)

        # Shanno's (1978) direction, or the gradient's where the step showed no curvature.
        along_s = yg / sy - 2 * (sg / sy) * (yy / sy)
        correction = jnp.where((sy > 0) & jnp.isfinite(along_s), sg / sy * scaled_y + along_s * s, 0)

        error = certificate.gradient_error(rows.problem, slope_square)
        gap = certificate.gap_of(certificate.smooth_slack(rows.problem, point.p_error), square, error, mu)
        active = state.active & (gap > tol) & (jnp.sqrt(square) > error / 4)
        gap, steps = jnp.where(state.active, gap, state.gap), state.steps + state.active
        return _Iterate(point, scaled, correction - scaled, gap, active, steps, state.passes + 1)

    return loops.while_loop(lambda s: any_lane(s.active) & (s.passes < max_steps), iterate, start)


def quasi_newton(problem: Problem, start: Array, first_order: bool, path: bool) -> Method:
    """`first_order` leaves out the preconditioned rounds, which take as long to compile as all the rest."""
    rows = RowsLast(problem)
    rank = min(problem.x.shape) if problem.quadratic is None else hessian.size(problem.loss, start.shape)
    # Factorising costs about as much as rank/8 iterations, and a Newton method needs several.
    # A small problem's iterations cost less than the calls to LAPACK would.
    plain_steps = (200 if problem.x.size <= SMALL else 40) + rank // 2
    round_steps = (20 if problem.loss.labels == "classes" else 6) + rank // 16
    hessian_diagonal = _hessian_diagonal(problem)
    tol = problem.tolerance(0.0)
    # Parameters are only as good as the root of the gap. In float64 a tight tolerance asks for them,
    # as in a check of gradients, so go on for as many digits again while that is cheap.
    target_gap = tol * jnp.minimum(tol / DEFAULT_TOL, 1) if problem.eps < 1e-10 else tol

    def objective(point: _Point, mu: Array) -> Array:
        return jnp.sum(problem.weights * rows.loss.terms(point.p, rows.y)) + problem.penalty(point.w.T, mu)

    def converged(state: _Iterate, mu: Array, wanted: Array) -> Array:
        if problem.tol is not None:
            return state.gap <= tol
        short, usual = any_lane(wanted & (state.gap > tol)), jnp.asarray(tol, state.gap.dtype)
        return state.gap <= loops.cond(
            short, lambda: problem.tolerance(objective(state.point, mu)), lambda: usual
        )

    def drifted(point: _Point) -> Array:
        """Whether computing p anew would shrink the gap by enough to matter."""
        matters = certificate.smooth_slack(problem, point.p_error) > tol / 4
        return matters & (point.p_error > 64 * certificate.predict_error(problem, point.w.T))

    def in_rounds(first: _Iterate, mu: Array, diagonal: Array) -> tuple[_Iterate, Array]:
        """The first round is the plain one. One loop serves them all, so it is compiled once."""

        def restart(last: _Round) -> tuple[_Round, hessian.Preconditioner]:
            # New predictions bring new rounding, which would undo the last digits of progress.
            state, anew = last.state, drifted(last.state.point) | (last.stalls < _PATIENCE)
            point = select(state.active & anew, _point_at(rows, state.point.w), state.point)
            inverse = hessian.preconditioner(problem, point.w.T, point.slopes.T, mu, state.active)
            scaled = inverse.apply(_gradient(rows, point, mu).T).T
            last = last._replace(state=state._replace(point=point, scaled_gradient=scaled, direction=-scaled))
            return by_newton(last) if decrement.applies(problem) else last, inverse

        def by_newton(last: _Round) -> _Round:
            state, point, value = last.state, last.state.point, objective(last.state.point, mu)
            stalls = jnp.where(value < last.best_objective * (1 - 4 * problem.eps), 0, last.stalls + 1)
            wanted, w = state.active & (last.stalls < _PATIENCE), point.w.T
            gap, step, has_step = loops.cond(
                any_lane(wanted),
                lambda: decrement.newton(problem, w, point.p.T, point.p_error, mu, wanted),
                lambda: decrement.no_newton(w),
            )
            # No loss is negative, so the objective is a gap too.
            slack = certificate.smooth_slack(problem, point.p_error)
            gap = jnp.fmin(gap, (jnp.sqrt(value + 4 * problem.eps) + jnp.sqrt(slack)) ** 2)
            state = state._replace(
                direction=jnp.where(wanted & has_step, step.T, state.direction),
                gap=jnp.where(wanted, jnp.fmin(gap, state.gap), state.gap),
                active=state.active & ~(wanted & (gap <= problem.tolerance(value))),
            )
            return last._replace(
                state=state,
                best_objective=jnp.fmin(value, last.best_objective),
                stalls=jnp.where(wanted, stalls, _PATIENCE),
            )

        def next_round(last: _Round) -> _Round:
            plain, wanted = last.number == 0, last.state.active
            last, inverse = loops.cond(plain, lambda last: (last, unused), restart, last)

            def precondition(gradient: Array) -> Array:
                return loops.cond(plain, lambda: gradient / diagonal, lambda: inverse.apply(gradient.T).T)

            limit = jnp.where(plain, plain_steps, round_steps)
            state = _descend(
                rows, last.state._replace(passes=jnp.int32(0)), mu, target_gap, limit, precondition
            )
            done = last.done | (wanted & converged(state, mu, wanted))
            going = plain | state.active | drifted(state.point) | (last.stalls < _PATIENCE)
            return last._replace(
                state=state._replace(active=wanted & ~done & going), done=done, number=last.number + 1
            )

        noisy = certificate.gradient_error(problem, jnp.ones_like(mu)) ** 2 / (2 * mu) > tol / 1000
        stalls = jnp.where(noisy & decrement.applies(problem), 0, jnp.int32(_PATIENCE))
        point = first.point
        like = hessian.preconditioner.eval_shape(problem, point.w.T, point.slopes.T, mu, first.active)
        unused = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
        start = _Round(first, first.active & False, first.gap, stalls, jnp.int32(0))
        return loops.while_loop(
            lambda r: any_lane(r.state.active) & (r.number < _MAX_ROUNDS), next_round, start
        )[:2]

    def solve(state: tuple[_Point, History | None], mu: Array, wanted: Array) -> tuple[tuple, Solution]:
        (point, history), diagonal, none = state, hessian_diagonal + mu, jnp.int32(0)
        gradient = _gradient(rows, point, mu)
        direction = -gradient / diagonal if history is None else history.direction(gradient, mu, diagonal)
        first = _Iterate(
            point, gradient / diagonal, direction, jnp.full_like(mu, jnp.inf), wanted, none, none
        )
        if first_order:
            end = _descend(rows, first, mu, target_gap, plain_steps, lambda gradient: gradient / diagonal)
            done = converged(end, mu, wanted)
        else:
            end, done = in_rounds(first, mu, diagonal)
        history = history and history.after(end.point.w - point.w, end.point.gradient - point.gradient)
        return (end.point, history), Solution(Fit(end.point.w.T, end.gap, done, end.steps), mu)

    # Without the barrier, XLA would work out the slopes at a constant start while compiling, which is slow.
    point = _point_at(rows, lax.optimization_barrier(start.T))
    return Method((point, History.empty(start) if path else None), solve)


def _hessian_diagonal(problem: Problem) -> Array:
    """For Jacobi's preconditioner. With few rows it is even: scaling would spoil a Hessian of low rank."""
    loss, columns = cast(SmoothLoss, problem.loss), jnp.maximum(count_of(problem.column_size > 0), 1)
    curvature = 1 / problem.anchor.shape[-1] if loss.labels == "classes" else loss.smoothness
    tall = count_of(problem.weights > 0) >= 4 * columns
    return curvature * jnp.where(tall, problem.column_size**2, problem.row_square / columns)
