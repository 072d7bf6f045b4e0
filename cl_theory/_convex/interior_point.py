"""The hinge and absolute losses: a primal-dual interior-point method, with no smoothing.

Each row has a slope β strictly between its loss's two slopes, and a residual p − y split into the parts
above and below the kink. Mehrotra's predictor and corrector drive above·(high − β) and below·(β − low)
to zero. That takes a few dozen steps at most, however small μ is and however the columns correlate.
"""

import dataclasses
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex import certificate, hessian
from cl_theory._convex.problem import Fit, Method, Problem, Solution
from cl_theory._core import loops
from cl_theory._core.losses import KinkedLoss
from cl_theory._core.numerics import any_lane, select

_MAX_STEPS = 100
_PATIENCE = 12  # Steps without a better gap, after which rounding is taken to have won.
_TO_BOUNDARY = 0.9  # The usual 0.99 saves a step or two, but makes float32 fail on nearly singular data.


class _Point(NamedTuple):
    """Axis 0 of `slack` is (high − β, β − low), and that of `excess` is (above, below)."""

    w: Array
    slack: Array
    excess: Array


class _State(NamedTuple):
    point: _Point
    residual: Array
    gradient: Array
    tol: Array
    best: Solution
    active: Array
    stale: Array
    passes: Array


def _slopes(problem: Problem, point: _Point) -> Array:
    low, high = cast(KinkedLoss, problem.loss).slopes(problem.y)
    # The smaller of the two distances is the one held more accurately.
    return jnp.where(point.slack[0] < point.slack[1], high - point.slack[0], low + point.slack[1])


def _complementarity(problem: Problem, point: _Point) -> Array:
    return problem.mean(jnp.mean(point.slack * point.excess, axis=0))


def _at_kink(problem: Problem, state: _State, after: _Point) -> Array:
    """Tapia's indicator, which needs no threshold: at a kink, the excess shrinks faster than the slack."""
    before = state.point
    shrinking = jnp.all(after.excess / before.excess < after.slack / before.slack, axis=0)
    # A step that barely shrinks their product tells nothing new.
    informative = _complementarity(problem, after) < 0.7 * _complementarity(problem, before)
    return jnp.where(informative, shrinking & (problem.weights > 0), cast(Array, state.best.at_kink))


def _step(problem: Problem, space: hessian.RowSpace, state: _State, mu: Array) -> _Point:
    point = state.point
    slack, excess, counted = point.slack, point.excess, problem.weights > 0
    curvature = 1 / jnp.sum(excess / slack, axis=0)
    lower = hessian.factor(space, problem.weights * curvature, mu, state.active)

    def newton(target: Array) -> _Point:
        """The move after which slack·excess would equal the target, were that product linear."""
        shift = state.residual - target[0] / slack[0] + target[1] / slack[1]
        dw = -hessian.apply_inverse(space.basis, lower, state.gradient + problem.gradient(curvature * shift))
        dslopes = curvature * (problem.predict(dw) + shift)
        dslack = jnp.stack([-dslopes, dslopes])
        dexcess = (target - excess * dslack) / slack - excess
        return _Point(dw, dslack * counted, dexcess * counted)

    def advance(move: _Point, fraction: float) -> _Point:
        shrink = jnp.max(jnp.maximum(-move.slack / slack, -move.excess / excess), axis=0)
        t = fraction / jnp.maximum(jnp.max(shrink), fraction)
        return jax.tree.map(lambda old, change: old + t * change, point, move)

    predictor = newton(jnp.zeros_like(slack))
    now = _complementarity(problem, point)
    centre = now * (_complementarity(problem, advance(predictor, 1.0)) / now) ** 3
    # Going far below the tolerance gains nothing, and makes the Newton systems ill-conditioned.
    centre = jnp.maximum(centre, jnp.minimum(state.tol / 8, now))
    return advance(newton(centre - predictor.slack * predictor.excess), _TO_BOUNDARY)


def interior_point(problem: Problem) -> Method:
    """All values of μ share one reduction to the row space, and one interior point to begin at.

    A warm start would lie near the boundary, and slow the method down.
    """
    # Rows of weight zero would only shorten the steps and spoil the row space.
    problem = dataclasses.replace(problem, x=jnp.where(problem.weights[:, None] > 0, problem.x, 0))
    space = hessian.row_space(problem.x)
    low, high = cast(KinkedLoss, problem.loss).slopes(problem.y)
    residual = problem.predict(problem.anchor) - problem.y
    margin = problem.mean(jnp.abs(residual)) / 2 + problem.eps
    excess = jnp.maximum(jnp.stack([residual, -residual]), 0) + margin
    origin = _Point(problem.anchor, jnp.stack([(high - low) / 2] * 2), excess)

    def solve(_: None, mu: Array, wanted: Array) -> tuple[None, Solution]:
        def record(state: _State, point: _Point) -> _State:
            slopes = _slopes(problem, point)
            found = certificate.kinked_gap(problem, point.w, slopes, mu)
            better = state.active & (found.gap < state.best.fit.gap)
            tol = problem.tolerance(found.objective)
            # Aim for tol, but by default accept what the rounding of the predictions leaves.
            accepted = found.gap <= (jnp.maximum(tol, found.floor) if problem.tol is None else tol)
            fit = Fit(point.w, found.gap, accepted, state.passes)
            best = select(
                better, Solution(fit, mu, None, slopes, _at_kink(problem, state, point)), state.best
            )
            stale = jnp.where(better, 0, state.stale + 1)
            patience = jnp.where(best.fit.converged, 2, _PATIENCE)
            active = state.active & (found.gap > tol) & jnp.isfinite(found.gap) & (stale < patience)
            return _State(point, found.residual, found.gradient, tol, best, active, stale, state.passes + 1)

        def iterate(state: _State) -> _State:
            return record(state, _step(problem, space, state, mu))

        none = jnp.int32(0)
        unsolved = Fit(origin.w, jnp.full_like(mu, jnp.inf), jnp.bool_(False), none)
        nothing = Solution(unsolved, mu, None, high, jnp.zeros_like(high, bool))
        first = record(
            _State(origin, residual, origin.w, jnp.zeros_like(mu), nothing, wanted, none, none), origin
        )
        end = loops.while_loop(lambda s: any_lane(s.active) & (s.passes <= _MAX_STEPS), iterate, first)
        return None, end.best

    return Method(None, solve)
