"""Solve for values of μ in any order, handle the edge cases, and attach the derivatives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.ball import solve_in_ball
from cl_theory._convex.implicit import differentiable
from cl_theory._convex.problem import Bowl, Fit, Problem, Solution, make_problem
from cl_theory._convex.unconstrained import solve_each
from cl_theory._core.losses import Loss
from cl_theory._core.numerics import per_row


@functools.partial(jax.jit, static_argnums=0)
def fit_path(
    loss: Loss,
    x: Array,
    y: Array,
    weights: Array | None,
    anchor: Array,
    mus: Array,
    radius: Array | None,
    tol: Array | None,
    bowl: Bowl | None = None,
) -> Fit:
    problem, valid = make_problem(loss, x, y, weights, anchor, tol)
    problem = dataclasses.replace(problem, bowl=bowl)
    pinned, bounded = mus == jnp.inf, mus > 0
    if radius is not None:
        pinned, bounded = pinned | (radius == 0), (radius >= 0) & (mus >= 0) & (bounded | (radius < jnp.inf))
        radius = jnp.where(radius > 0, radius, 1)
    valid = valid & bounded
    mus = jnp.where(pinned | ~bounded, 1, mus)

    solutions = _solutions(*lax.stop_gradient((problem, mus, radius)), valid & ~pinned)
    params = jax.vmap(differentiable, (None, 0, None, 0))(problem, mus, radius, solutions)
    params, fits = jnp.where(per_row(pinned, params), anchor, params), solutions.fit
    return Fit(
        params=jnp.where(per_row(valid, params), params, jnp.nan),
        gap=jnp.where(valid, jnp.where(pinned, 0, fits.gap), jnp.nan),
        converged=valid & (pinned | (fits.converged & jnp.isfinite(fits.gap))),
        steps=fits.steps,
    )


def _solutions(problem: Problem, mus: Array, radius: Array | None, wanted: Array) -> Solution:
    if radius is not None:
        return lax.map(lambda lane: solve_in_ball(problem, lane[0], radius, lane[1]), (mus, wanted))
    if len(mus) == 1:
        return solve_each(problem, mus, wanted, problem.anchor)
    # The largest μ goes first: its solution is the closest to the anchor.
    order = jnp.argsort(-mus)
    solutions = solve_each(problem, mus[order], wanted[order], problem.anchor)
    return jax.tree.map(lambda stacked: stacked[jnp.argsort(order)], solutions)
