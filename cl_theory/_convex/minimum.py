"""Bounds on the minimum of the mean loss, with no penalty. No parameters need attain it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex import certificate
from cl_theory._convex.problem import Problem
from cl_theory._convex.unconstrained import solve_each
from cl_theory._core import linalg
from cl_theory._core.numerics import matmul
from cl_theory._core.programs import program

# The lower end covers all models whose predictions are up to this many times as large as the best found.
_NORM_FACTOR = 10


class Minimum(NamedTuple):
    """lower ≤ the minimum loss ≤ upper, and parameters whose loss is at most `upper`."""

    lower: Array
    upper: Array
    params: Array


@program
def minimum_loss(problem: Problem) -> Minimum:
    """Follow a ridge path towards zero, on whitened features, where ‖w‖ is the size of the predictions."""
    problem = jax.lax.stop_gradient(problem)
    dtype = problem.x.dtype
    scale = jnp.where(problem.column_size > 0, problem.column_size, 1)
    _, singular, basis = linalg.svd(jnp.sqrt(problem.weights)[:, None] * problem.x / scale)
    used = singular > 100 * problem.eps * singular[0]
    whiten = basis.T / scale[:, None] * jnp.where(used, 1 / singular, 0)

    at_zero = problem.mean(problem.loss.terms(problem.predict(jnp.zeros_like(problem.anchor)), problem.y))
    zero = jnp.zeros((len(singular), *problem.anchor.shape[1:]), dtype)
    tol = 8 * problem.eps * at_zero
    white = dataclasses.replace(
        problem, x=matmul(problem.x, whiten), anchor=zero, tol=tol, column_size=used.astype(dtype)
    )
    mus = (
        at_zero
        / problem.mean(problem.y**2)
        * 10.0 ** -jnp.arange(2, jnp.finfo(dtype).precision + 3, 2, dtype)
    )
    mus = jnp.where(at_zero > 0, mus, 1)
    fits = solve_each(white, mus, jnp.bool_(True))

    params = jax.vmap(matmul, (None, 0))(whiten, fits.params)
    values, errors = jax.vmap(certificate.mean_loss, (None, 0))(problem, params)
    squares = jnp.sum(fits.params.reshape(len(mus), -1) ** 2, axis=1)
    best = jnp.nanargmin(values + errors)
    lowers = values - errors - fits.gap - mus / 2 * (_NORM_FACTOR**2 * jnp.max(squares) - squares)
    return Minimum(jnp.maximum(jnp.nanmax(lowers), 0), (values + errors)[best], params[best])
