"""Run the algorithm that suits a loss over values of μ in any order, and handle the edge cases."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._losses import KinkedLoss, Loss
from cl_theory._numerics import per_row
from cl_theory._solve.conjugate_gradient import solve_smooth
from cl_theory._solve.interior_point import solve_kinked
from cl_theory._solve.problem import Fit, make_problem


@functools.partial(jax.jit, static_argnums=0)
def fit_path(
    loss: Loss, x: Array, y: Array, weights: Array | None, anchor: Array, mus: Array, tol: Array | None
) -> Fit:
    problem, valid = make_problem(loss, x, y, weights, anchor, tol)
    valid = valid & (mus > 0)
    pinned = mus == jnp.inf
    wanted = valid & ~pinned

    # The largest μ goes first: its solution is the closest to the anchor.
    order = jnp.argsort(-mus) if len(mus) > 1 else jnp.zeros(1, int)
    algorithm = solve_kinked if isinstance(loss, KinkedLoss) else solve_smooth
    fits = algorithm(problem, jnp.where(pinned | ~(mus > 0), 1, mus)[order], wanted[order])
    if len(mus) > 1:
        fits = jax.tree.map(lambda stacked: stacked[jnp.argsort(order)], fits)

    params = jnp.where(per_row(pinned, fits.params), anchor, fits.params)
    return Fit(
        params=jnp.where(per_row(valid, params), params, jnp.nan),
        gap=jnp.where(valid, jnp.where(pinned, 0, fits.gap), jnp.nan),
        converged=valid & (pinned | (fits.converged & jnp.isfinite(fits.gap))),
        steps=fits.steps,
    )
