"""Solve with μI + Xᵀ diag(c) X, in the smaller of n and d."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory import _linalg
from cl_theory._losses import SmoothLoss
from cl_theory._numerics import any_lane, matmul
from cl_theory._solve.problem import Problem

_MAX_RETRIES = 5


class RowSpace(NamedTuple):
    """X = rows·basisᵀ. A solution differs from its anchor only along the basis. None is the identity."""

    rows: Array
    basis: Array | None


def row_space(x: Array) -> RowSpace:
    if x.shape[0] >= x.shape[1]:
        return RowSpace(x, None)
    # With the large columns first, the reflections keep the small ones' digits.
    order = jnp.argsort(-jnp.max(jnp.abs(x), axis=0))
    basis, triangle = _linalg.qr(x.T[order])
    return RowSpace(triangle.T, basis[jnp.argsort(order)])


def factor(space: RowSpace, curvature: Array, mu: Array, wanted: Array) -> Array:
    """A Cholesky factor of the matrix, with as little extra weight on the diagonal as makes one exist."""
    scaled = space.rows * jnp.sqrt(curvature)[:, None]
    gram = matmul(scaled.T, scaled)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    # Unwanted lanes may hold NaN. They get the identity, so that they cause no retries.
    matrix = jnp.where(wanted, gram + mu * identity, identity)
    eps = float(jnp.finfo(gram.dtype).eps)

    def failed(state: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(state[0][-1, -1])

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, tries = state
        padded = matrix * (1 + eps * 8.0**tries * identity)
        again = _linalg.cholesky(padded)
        return jnp.where(failed(state), again, lower), tries + 1

    start = jnp.full_like(matrix, jnp.nan), jnp.zeros((), gram.dtype)
    return lax.while_loop(lambda s: any_lane(failed(s)) & (s[1] < _MAX_RETRIES), retry, start)[0]


def apply_inverse(space: RowSpace, lower: Array, vector: Array) -> Array:
    if space.basis is None:
        return _linalg.cho_solve(lower, vector)
    return matmul(space.basis, _linalg.cho_solve(lower, matmul(space.basis.T, vector)))


class Preconditioner(NamedTuple):
    """`apply` nearly inverts the Hessian on the directions that `project` keeps. On the rest it is μI."""

    apply: Callable[[Array], Array]
    project: Callable[[Array], Array]


def preconditioner(problem: Problem, slopes: Array, mu: Array, wanted: Array) -> Preconditioner:
    """For a smooth loss, at the point where it has these slopes."""
    space = row_space(problem.x)
    curvature = cast(SmoothLoss, problem.loss).curvature(slopes, problem.y)

    def project(w: Array) -> Array:
        return w if space.basis is None else matmul(space.basis, matmul(space.basis.T, w))

    if problem.loss.labels != "classes":
        # Several outputs occur only with the squared loss, where they share one Hessian.
        lower = factor(space, problem.weights * curvature.reshape(len(curvature), -1)[:, 0], mu, wanted)
        return Preconditioner(lambda w: apply_inverse(space, lower, w), project)

    # One block a class. Adding the same vector to all classes changes no loss, so steps leave that out.
    blocks = lax.map(lambda c: factor(space, problem.weights * c * (1 - c), mu, wanted), curvature.T)
    each = jax.vmap(lambda lower, w: apply_inverse(space, lower, w), in_axes=(0, 1), out_axes=1)

    def centre(w: Array) -> Array:
        return w - jnp.mean(w, axis=1, keepdims=True)

    return Preconditioner(lambda w: centre(each(blocks, centre(w))), lambda w: centre(project(w)))
