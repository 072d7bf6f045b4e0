"""A gap from Newton's decrement, for columns so large that rounding swamps ‖gradient‖²/2μ.

Let H be the Hessian and λ² = gᵀH⁻¹g. If every row keeps half of its curvature as far as the step −2H⁻¹g
could move it, a convex function with the Hessian H/2 lies below the objective, and the gap is at most λ². A
row that does not is left out of H, which is always allowed. None of this depends on the columns' units.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex import certificate, hessian
from cl_theory._convex.problem import Problem
from cl_theory._core import linalg, loops
from cl_theory._core.losses import SmoothLoss
from cl_theory._core.numerics import any_lane, count_of, matmul, select, totals

_MAX_SIDE = 512  # Unless the Hessian is no larger than X.
_PASSES = 3
_KEPT = 0.75  # Of a row's curvature. The rest of the way to a half is for the Hessian's rounding.


class Newton(NamedTuple):
    """A gap, which is infinite if none was found, and Newton's step, unless rounding has spoilt it."""

    gap: Array
    step: Array
    has_step: Array


def applies(problem: Problem) -> bool:
    side = hessian.size(problem.loss, problem.anchor.shape)
    return problem.quadratic is None and side**2 <= max(problem.x.size, _MAX_SIDE**2)


@jax.jit
def newton(problem: Problem, w: Array, p: Array, p_error: Array, mu: Array, wanted: Array) -> Newton:
    """`p` are the predictions at w, and `p_error` the mean square of their rounding."""
    loss, (dim, *_), eps = cast(SmoothLoss, problem.loss), w.shape, problem.eps
    classes, offset = w.shape[1] if loss.labels == "classes" else 1, w - problem.anchor
    if classes > 1:
        average, p, relaxed = _separated(problem, p)
    slopes = loss.slope(p, problem.y)
    curvature = loss.curvature(p, slopes, problem.y).reshape(len(p), -1)

    # Work in a basis where the Hessian is near the identity, since forming it squares the condition number.
    typical = jnp.mean(curvature * (1 - curvature), axis=1) if classes > 1 else curvature[:, 0]
    identity = jnp.eye(dim, dtype=w.dtype)
    stacked = jnp.concatenate(
        [jnp.sqrt(problem.weights * typical)[:, None] * problem.x, jnp.sqrt(mu) * identity]
    )
    basis = linalg.whitening(stacked)
    # The means' large part of the rounding is then the same in all rows, where the slopes nearly cancel it.
    centre = matmul(problem.weights, problem.x)
    centred = lax.optimization_barrier(problem.x - centre)
    z, ridge = matmul(centred, basis) + matmul(centre, basis), mu * matmul(basis.T, basis)
    gradient = matmul(z.T * problem.weights, slopes) + mu * matmul(basis.T, offset)
    rest = common = jnp.zeros((), w.dtype)
    if classes > 1:  # Only the penalty sees what a group's classes share, so that part is known exactly.
        gradient, common = gradient - matmul(gradient, average), jnp.mean(offset, axis=1, keepdims=True)
        rest = relaxed + mu / 2 * jnp.sum(matmul(offset, average) ** 2)
        ridge = jnp.kron(ridge, jnp.eye(classes, dtype=w.dtype)) + jnp.kron(identity, average)
    # The curvature of softmax and the logistic loss is a difference, which rounds as its terms do.
    terms = 1.0 if classes > 1 else curvature[:, 0] + (jnp.abs(slopes) if loss.name == "logistic" else 0)
    slope_size, slack = jnp.sqrt(problem.means(slopes**2)[0]), certificate.smooth_slack(problem, p_error)
    mean_slope = jnp.sqrt(jnp.sum(matmul(problem.weights, slopes) ** 2))
    gradient_error = slope_size * jnp.sqrt(matmul(problem.weights, centred**2)) + mean_slope * jnp.abs(centre)
    # The rows, and the rounding in each column of X and of the gradient. All are wanted in the norm of H⁻¹.
    probes = jnp.concatenate(
        [z, *(eps * size[:, None] * basis for size in (problem.column_size, gradient_error))]
    )

    def attempt(carry: tuple[Array, Array, Newton, Array]) -> tuple[Array, Array, Newton, Array]:
        weights, active, found, passes = carry
        root = linalg.inverse_root(hessian.summed(loss, z, weights, curvature) + ridge)
        whitened = matmul(root, gradient.reshape(len(root), -1))

        def add(squares: Array, block: Array) -> tuple[Array, None]:
            return squares + matmul(matmul(probes, block) ** 2, jnp.ones(len(root), w.dtype)), None

        blocks, none = root.T.reshape(dim, classes, -1).swapaxes(0, 1), jnp.zeros_like(probes[:, 0])
        squares = loops.scan(add, none, blocks)[0] if classes > 1 else add(none, blocks[0])[0]
        leverage, (noise, error) = (
            squares[: len(z)],
            jnp.sqrt(jnp.sum(squares[len(z) :].reshape(2, dim), axis=1)),
        )
        trace = matmul(leverage, weights * terms)
        reliable = (32 * eps * trace < 1) & (noise * loss.smoothness**0.5 < 0.05)
        decrement = jnp.sqrt(totals(whitened**2)[0]) + error + eps * jnp.sqrt(trace)
        steady = _steady(problem, p, 2 * decrement * jnp.sqrt(leverage)) | (weights == 0)
        holds = count_of(~steady) == 0

        gap = jnp.where(active & reliable & holds, (decrement + jnp.sqrt(slack)) ** 2 + rest, found.gap)
        step = -matmul(basis, matmul(root.T, whitened).reshape(w.shape)) - common
        found = Newton(gap, *select(passes == 0, (step, reliable), found[1:]))
        return weights * steady, active & reliable & ~holds, found, passes + 1

    start = problem.weights, wanted, no_newton(w), jnp.int32(0)
    found = loops.while_loop(lambda carry: any_lane(carry[1]) & (carry[3] < _PASSES), attempt, start)[2]
    # A user's loss may lose its curvature anywhere.
    return found._replace(gap=no_newton(w).gap) if loss.definition else found


def no_newton(w: Array) -> Newton:
    return Newton(jnp.full((), jnp.inf, w.dtype), jnp.zeros_like(w), jnp.bool_(False))


def _separated(problem: Problem, p: Array) -> tuple[Array, Array, Array]:
    """Groups of classes that are told apart without error have no curvature between them. Set them apart.

    Each row keeps the classes of its own group, which lowers its loss. This gives the matrix that averages
    over groups, the predictions without the other classes, and the loss that is given up.
    """
    probabilities, classes = jax.nn.softmax(p), p.shape[1]
    confused = matmul(problem.y.T * problem.weights, probabilities) > problem.tolerance(0.0) / 4 / classes**2
    linked = (confused | confused.T | jnp.eye(classes, dtype=bool)).astype(p.dtype)
    for _ in range((classes - 2).bit_length()):
        linked = jnp.minimum(matmul(linked, linked), 1)
    apart = matmul(problem.y, 1 - linked) > 0
    dropped_loss = -problem.mean(jnp.log1p(-jnp.sum(probabilities * apart, axis=1) * (problem.weights > 0)))
    return linked / jnp.sum(linked, axis=1), jnp.where(apart, -jnp.inf, p), dropped_loss


def _steady(problem: Problem, p: Array, distance: Array) -> Array:
    """The rows that keep their curvature while their predictions move by up to `distance`."""
    loss = cast(SmoothLoss, problem.loss)
    if loss.labels == "classes":
        return jnp.exp(-2 * distance) >= _KEPT
    if loss.name == "squared":
        return jnp.ones(len(p), bool)
    # The curvature of each of our losses has one peak, so its minimum is at an end.
    moved = p + jnp.stack([0 * distance, distance, -distance])
    curvature = loss.curvature(moved, loss.slope(moved, problem.y), problem.y)
    return jnp.minimum(curvature[1], curvature[2]) >= _KEPT * curvature[0]
