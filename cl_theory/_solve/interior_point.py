"""The hinge and absolute losses: a primal-dual interior-point method, with no smoothing.

Each row has a slope β strictly between its loss's two slopes, and a residual p − y split into the parts
above and below the kink. Mehrotra's predictor and corrector drive above·(high − β) and below·(β − low)
to zero. That takes a few dozen steps at most, however small μ is and however the columns correlate.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._losses import KinkedLoss
from cl_theory._numerics import any_lane, select
from cl_theory._solve import certificate, hessian
from cl_theory._solve.problem import Fit, Problem

_MAX_STEPS = 100
_PATIENCE = 12  # Steps without a better gap, after which rounding is taken to have won.
_TO_BOUNDARY = 0.99


class _Point(NamedTuple):
    """Axis 0 of `room` is (high − β, β − low), and that of `excess` is (above, below)."""

    w: Array
    room: Array
    excess: Array


class _State(NamedTuple):
    point: _Point
    residual: Array
    gradient: Array
    best: Fit
    active: Array
    stale: Array
    passes: Array


def _assess(problem: Problem, point: _Point, mu: Array) -> certificate.KinkedGap:
    low, high = cast(KinkedLoss, problem.loss).slopes(problem.y)
    # The smaller of the two distances is the one held more accurately.
    slopes = jnp.where(point.room[0] < point.room[1], high - point.room[0], low + point.room[1])
    return certificate.kinked_gap(problem, point.w, slopes, mu)


def _step(problem: Problem, space: hessian.RowSpace, state: _State, mu: Array) -> _Point:
    point = state.point
    room, excess = point.room, point.excess
    curvature = 1 / jnp.sum(excess / room, axis=0)
    lower = hessian.factor(space, problem.weights * curvature, mu, state.active)

    def newton(target: Array) -> _Point:
        """The move after which room·excess would equal the target, were that product linear."""
        shift = state.residual - target[0] / room[0] + target[1] / room[1]
        dw = -hessian.apply_inverse(space, lower, state.gradient + problem.pull(curvature * shift))
        dslopes = curvature * (problem.predict(dw) + shift)
        droom = jnp.stack([-dslopes, dslopes])
        return _Point(dw, droom, (target - excess * droom) / room - excess)

    def advance(move: _Point, fraction: float) -> _Point:
        shrink = jnp.max(jnp.maximum(-move.room / room, -move.excess / excess), axis=0)
        t = fraction / jnp.maximum(jnp.max(shrink), fraction)
        return jax.tree.map(lambda old, change: old + t * change, point, move)

    def mean_product(point: _Point) -> Array:
        return problem.mean(jnp.mean(point.room * point.excess, axis=0))

    predictor = newton(jnp.zeros_like(room))
    now = mean_product(point)
    centre = now * (mean_product(advance(predictor, 1.0)) / now) ** 3
    return advance(newton(centre - predictor.room * predictor.excess), _TO_BOUNDARY)


def solve_kinked(problem: Problem, mus: Array, wanted: Array) -> Fit:
    """Solve for each wanted μ. All share one reduction to the row space and one starting point."""
    space = hessian.row_space(problem.x)
    low, high = cast(KinkedLoss, problem.loss).slopes(problem.y)
    residual = problem.predict(problem.anchor) - problem.y
    margin = problem.mean(jnp.abs(residual)) / 2 + problem.eps
    excess = jnp.maximum(jnp.stack([residual, -residual]), 0) + margin
    origin = _Point(problem.anchor, jnp.stack([(high - low) / 2] * 2), excess)

    def solve_one(mu_and_wanted: tuple[Array, Array]) -> Fit:
        mu, wanted = mu_and_wanted

        def record(point: _Point, best: Fit, active: Array, stale: Array, passes: Array) -> _State:
            found = _assess(problem, point, mu)
            better = active & (found.gap < best.gap)
            tol = problem.tolerance(found.objective)
            # Aim for tol, but by default accept what the rounding of the predictions leaves.
            accepted = found.gap <= (jnp.maximum(tol, found.floor) if problem.tol is None else tol)
            best = select(better, Fit(point.w, found.gap, accepted, passes), best)
            stale = jnp.where(better, 0, stale + 1)
            patience = jnp.where(best.converged, 2, _PATIENCE)
            active = active & (found.gap > tol) & jnp.isfinite(found.gap) & (stale < patience)
            return _State(point, found.residual, found.gradient, best, active, stale, passes)

        def iterate(state: _State) -> _State:
            point = _step(problem, space, state, mu)
            return record(point, state.best, state.active, state.stale, state.passes + 1)

        none = jnp.int32(0)
        start = record(
            origin, Fit(origin.w, jnp.full_like(mu, jnp.inf), jnp.bool_(False), none), wanted, none, none
        )
        return lax.while_loop(lambda s: any_lane(s.active) & (s.passes < _MAX_STEPS), iterate, start).best

    return lax.map(solve_one, (mus, wanted))
