"""The Hessian Xᵀ diag(c) X, and solving with it and μI in the smaller of n and d."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.problem import Problem
from cl_theory._core import linalg, loops
from cl_theory._core.losses import Loss, SmoothLoss
from cl_theory._core.numerics import any_lane, matmul
from cl_theory._core.pytree import pytree, static

_MAX_RETRIES = 5
_BLOCK_ENTRIES = 1 << 22


def size(loss: Loss, params_shape: tuple[int, ...]) -> int:
    """The side of `dense`'s matrix. The squared loss's outputs share one block."""
    return math.prod(params_shape) if loss.labels == "classes" else params_shape[0]


def dense(loss: Loss, x: Array, y: Array, weights: Array, w: Array) -> Array:
    """The Hessian at w of a smooth loss, summed with these weights. `y` is encoded."""
    return summed(loss, x, weights, row_curvature(loss, x, y, w))


def row_curvature(loss: Loss, x: Array, y: Array, w: Array) -> Array:
    loss, p = cast(SmoothLoss, loss), matmul(x, w)
    return loss.curvature(p, loss.slope(p, y), y)


def summed(loss: Loss, x: Array, weights: Array, curvature: Array) -> Array:
    if loss.labels != "classes":
        return matmul(x.T * (weights * curvature.reshape(len(x), -1)[:, 0]), x)

    dim, classes = x.shape[1], curvature.shape[1]
    side = dim * classes

    def add(total: Array, block: list[Array]) -> tuple[Array, None]:
        x, weights, probabilities = block
        spread = (x[:, :, None] * probabilities[:, None, :]).reshape(len(x), side)
        own = (
            matmul(spread.T * weights, x).reshape(dim, classes, dim, 1)
            * jnp.eye(classes, dtype=x.dtype)[:, None]
        )
        return total + own.reshape(side, side) - matmul(spread.T * weights, spread), None

    count = -(-len(x) * side // _BLOCK_ENTRIES)
    padded = (jnp.pad(a, [(0, -len(x) % count)] + [(0, 0)] * (a.ndim - 1)) for a in (x, weights, curvature))
    blocks = [array.reshape(count, -1, *array.shape[1:]) for array in padded]
    return loops.scan(add, jnp.zeros((side, side), x.dtype), blocks)[0]


@pytree
class FactoredPenalty:
    """A `QuadraticPenalty` whose matrix is the Hessian of some rows, kept as those rows.

    With few rows and many classes that makes a product far cheaper, above all if problems share the rows.
    """

    loss: Loss = static()
    x: Array
    weights: Array
    curvature: Array
    centre: Array

    @property
    def matrix(self) -> Array:
        return summed(self.loss, self.x, self.weights, self.curvature)

    def times(self, v: Array) -> Array:
        q, curvature = matmul(v.T, self.x.T), self.curvature.T
        if self.loss.labels == "classes":
            q -= matmul(jnp.ones(len(q), q.dtype), curvature * q)
        return matmul(self.weights * curvature * q, self.x).T


class RowSpace(NamedTuple):
    """X = rows·basisᵀ. A solution differs from its anchor only along the basis. None is the identity."""

    rows: Array
    basis: Array | None


def row_space(x: Array) -> RowSpace:
    if x.shape[0] >= x.shape[1]:
        return RowSpace(x, None)
    # With the large columns first, the reflections keep the small ones' digits.
    order = jnp.argsort(-jnp.max(jnp.abs(x), axis=0))
    basis, triangle = linalg.qr(x.T[order])
    return RowSpace(triangle.T, basis[jnp.argsort(order)])


def _counted_space(x: Array, counted: Array) -> RowSpace:
    """Without the directions that padding adds, where only μ would hold the gradient's rounding back."""
    if x.shape[0] >= x.shape[1]:
        return RowSpace(x, None)
    order = jnp.argsort(~counted)
    rows, basis = row_space((x * counted[:, None])[order])
    return RowSpace(rows[jnp.argsort(order)], cast(Array, basis) * counted[order])


def factor(space: RowSpace, curvature: Array, mu: Array, wanted: Array) -> Array:
    scaled = space.rows * jnp.sqrt(curvature)[:, None]
    return cholesky(matmul(scaled.T, scaled), mu, wanted)


def cholesky(gram: Array, mu: Array, wanted: Array) -> Array:
    """A factor of gram + μI, with as little extra weight on the diagonal as makes one exist."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    # Unwanted lanes may hold NaN. They get the identity, so that they cause no retries.
    matrix = jnp.where(wanted, gram + mu * identity, identity)
    eps = float(jnp.finfo(gram.dtype).eps)

    def failed(state: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(state[0][-1, -1])

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, tries = state
        padded = matrix * (1 + eps * 8.0**tries * identity)
        again = linalg.cholesky(padded)
        return jnp.where(failed(state), again, lower), tries + 1

    start = jnp.full_like(matrix, jnp.nan), jnp.zeros((), gram.dtype)
    return loops.while_loop(lambda s: any_lane(failed(s)) & (s[1] < _MAX_RETRIES), retry, start)[0]


def apply_inverse(basis: Array | None, lower: Array, vector: Array) -> Array:
    if basis is None:
        return linalg.cho_solve(lower, vector)
    return matmul(basis, linalg.cho_solve(lower, matmul(basis.T, vector)))


@pytree
class Preconditioner:
    """`apply` nearly inverts the Hessian on the directions that `project` keeps. On the rest it is μI.

    `lower` is one Cholesky factor, or for softmax a stack with one for each class.
    """

    lower: Array
    basis: Array | None

    def apply(self, v: Array) -> Array:
        if self.lower.ndim == 2:
            flat = v if self.basis is not None else v.reshape(len(self.lower), -1)
            return apply_inverse(self.basis, self.lower, flat).reshape(v.shape)
        each = jax.vmap(apply_inverse, in_axes=(None, 0, 1), out_axes=1)
        return _centred(each(self.basis, self.lower, _centred(v)))

    def project(self, v: Array) -> Array:
        v = v if self.basis is None else matmul(self.basis, matmul(self.basis.T, v))
        return v if self.lower.ndim == 2 else _centred(v)


def _centred(v: Array) -> Array:
    """Adding the same vector to all classes changes no loss, so steps leave that out."""
    return v - jnp.mean(v, axis=1, keepdims=True)


@jax.jit
def preconditioner(problem: Problem, w: Array, slopes: Array, mu: Array, wanted: Array) -> Preconditioner:
    """For a smooth loss, at the point w, where it has these slopes."""
    if problem.quadratic is not None:
        own = dense(problem.loss, problem.x, problem.y, problem.weights, w)
        return Preconditioner(cholesky(own + problem.quadratic.matrix, mu, wanted), None)

    space = _counted_space(problem.x, problem.weights > 0)
    curvature = cast(SmoothLoss, problem.loss).curvature(problem.predict(w), slopes, problem.y)
    if problem.loss.labels == "classes":
        lower = lax.map(lambda c: factor(space, problem.weights * c * (1 - c), mu, wanted), curvature.T)
    else:
        # Several outputs occur only with the squared loss, where they share one Hessian.
        lower = factor(space, problem.weights * curvature.reshape(len(curvature), -1)[:, 0], mu, wanted)
    return Preconditioner(lower, space.basis)
