"""A stage inside the ball ‖w − a‖ ≤ R.

Its solution is the unconstrained one for some strength m ≥ μ. Every m that is tried gives a lower bound
on the minimum, min F_m − (m − μ)R²/2, and every point of the ball gives an upper one.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex import certificate
from cl_theory._convex.problem import Fit, Problem, Solution
from cl_theory._convex.unconstrained import solve_one
from cl_theory._core.bracket import Bracket, End, run_trials
from cl_theory._core.numerics import select

_MAX_TRIALS = 50


class _State(NamedTuple):
    bracket: Bracket
    position: Array
    latest: Array
    multiplier: Array
    best: Fit
    lower: Array
    upper: Array
    tol: Array
    active: Array


def _candidate(bracket: Bracket, anchor: Array, radius: Array) -> Array:
    """Where the line between the two ends leaves the ball, or the inner end if none lies outside."""
    inner, step = bracket.above.params - anchor, bracket.below.params - bracket.above.params
    along, slack = jnp.sum(inner * step), jnp.maximum(radius**2 - jnp.sum(inner**2), 0)
    share = slack / (along + jnp.sqrt(along**2 + jnp.sum(step**2) * slack))
    return (
        bracket.above.params
        + jnp.where(jnp.isfinite(bracket.below.position), jnp.clip(jnp.nan_to_num(share), 0, 1), 0) * step
    )


def solve_in_ball(problem: Problem, mu: Array, radius: Array, wanted: Array) -> Solution:
    """For a finite μ ≥ 0 and a positive radius."""
    anchor = problem.anchor
    radius = jnp.minimum(radius, 1e18)  # Its square must stay finite.

    def attempt(state: _State, passes: Array) -> _State:
        # Below this, the lower bound is already within a third of the tolerance of its limit.
        floor = jnp.maximum(mu, state.tol / 1.5 / radius**2)
        m = jnp.maximum(jnp.exp(state.position), floor)
        fit = solve_one(dataclasses.replace(problem, tol=state.tol / 4), m, state.active, state.latest).fit
        w = fit.params
        distance = jnp.linalg.norm(w - anchor)
        value, error = certificate.mean_loss(problem, w)
        bound = (
            value - error + mu / 2 * distance**2 - (m - mu) / 2 * (radius - distance) * (radius + distance)
        )
        lower = jnp.fmax(state.lower, bound - fit.gap)

        bracket = state.bracket.add(End(jnp.log(m), jnp.log(radius / distance), w, distance))
        candidate = _candidate(bracket, anchor, radius)
        value, error = certificate.mean_loss(problem, candidate)
        objective = value + problem.penalty(candidate, mu)
        error += problem.eps * objective
        params, upper = select(
            objective + error < state.upper, (candidate, objective + error), (state.best.params, state.upper)
        )
        tol = problem.tolerance(objective)
        tol = jnp.maximum(tol, 4 * error) if problem.tol is None else tol
        gap = jnp.maximum(upper - lower, 0)
        best = Fit(params, gap, gap <= tol, state.best.steps + fit.steps)

        outside = jnp.isfinite(bracket.below.position)
        # Inside the ball, a smaller m is of no use at its limit or once rounding defeats the solver.
        exhausted = ~outside & (((m <= floor) & (tol > state.tol / 2)) | (fit.gap > 30 * tol))
        active = ~best.converged & ~exhausted & (bracket.width > 8 * problem.eps)
        new = _State(bracket, bracket.next_position(passes), w, m, best, lower, upper, tol, active)
        return select(state.active, new, state)

    # The solution for m lies within ‖gradient‖/m of the anchor, so the search begins near that m.
    value, gradient = jax.value_and_grad(lambda w: certificate.mean_loss(problem, w)[0])(anchor)
    tol, zero = jnp.asarray(problem.tolerance(value), mu.dtype), jnp.zeros_like(mu)
    unsolved = Fit(anchor, zero + jnp.inf, jnp.bool_(False), jnp.int32(0))
    position = jnp.log(jnp.linalg.norm(gradient) / radius / 2)
    start = _State(
        Bracket.between((anchor, zero), (anchor, zero)),
        position,
        anchor,
        zero + 1,
        unsolved,
        zero,
        zero + jnp.inf,
        tol,
        wanted,
    )
    end = run_trials(attempt, start, _MAX_TRIALS)
    touching = (end.bracket.above.residual < 1e-3) & (end.multiplier > mu)
    return Solution(end.best, end.multiplier, jnp.isfinite(end.bracket.below.position) | touching)
