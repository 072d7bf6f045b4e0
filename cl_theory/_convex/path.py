"""Solve for values of μ in any order, handle the edge cases, and attach the derivatives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.ball import solve_in_ball
from cl_theory._convex.hessian import FactoredPenalty
from cl_theory._convex.implicit import differentiable
from cl_theory._convex.problem import Fit, QuadraticPenalty, Solution, make_problem
from cl_theory._convex.unconstrained import solve_each
from cl_theory._core.losses import Loss
from cl_theory._core.numerics import per_row
from cl_theory._core.programs import program


@functools.partial(program, static_argnames=("loss", "first_order"))
def fit_path(
    loss: Loss,
    x: Array,
    y: Array,
    weights: Array | None,
    anchor: Array,
    mus: Array,
    radius: Array | None,
    tol: Array | None,
    quadratic: QuadraticPenalty | FactoredPenalty | None = None,
    *,
    first_order: bool = False,
) -> Fit:
    """`first_order` factorises nothing. That compiles in half the time, but may leave a fit unconverged."""
    problem, valid = make_problem(loss, x, y, weights, anchor, tol)
    problem = dataclasses.replace(problem, quadratic=quadratic)
    pinned, bounded = mus == jnp.inf, mus > 0
    if radius is not None:
        pinned, bounded = pinned | (radius == 0), (radius >= 0) & (mus >= 0) & (bounded | (radius < jnp.inf))
        radius = jnp.where(radius > 0, radius, 1)
    solved = bounded & ~pinned
    if radius is None:
        fits = solve_each(*lax.stop_gradient((problem, mus)), valid, first_order)
        mus = jnp.where(solved, mus, 1)
        solutions = Solution(fits, lax.stop_gradient(mus))
    else:
        mus = jnp.where(solved, mus, 1)
        fixed, ball, lanes = lax.stop_gradient((problem, radius, (mus, valid & solved)))
        solutions = lax.map(lambda lane: solve_in_ball(fixed, lane[0], ball, lane[1]), lanes)

    params = jax.vmap(differentiable, (None, 0, None, 0))(problem, mus, radius, solutions)
    params, fits, valid = jnp.where(per_row(pinned, params), anchor, params), solutions.fit, valid & bounded
    return Fit(
        params=jnp.where(per_row(valid, params), params, jnp.nan),
        gap=jnp.where(valid, jnp.where(pinned, 0, fits.gap), jnp.nan),
        converged=valid & (pinned | (fits.converged & jnp.isfinite(fits.gap))),
        steps=fits.steps,
    )
