"""Derivatives of a solution from its optimality conditions, so that no iteration is stored."""

import dataclasses
from collections.abc import Callable
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from cl_theory._convex import hessian
from cl_theory._convex.problem import Problem, Solution
from cl_theory._convex.unconstrained import solve_one
from cl_theory._core import linalg
from cl_theory._core.losses import KinkedLoss, SmoothLoss
from cl_theory._core.numerics import matmul

_MAX_STEPS = 1000
# Maps a change in the problem and one in μ to the change in the solution.
_Response = Callable[[Problem, Array], Array]


@jax.custom_jvp
def differentiable(problem: Problem, mu: Array, radius: Array | None, solution: Solution) -> Array:
    """The solution's parameters, as a function of the problem, μ and the radius."""
    return solution.fit.params


@differentiable.defjvp
def _differentiable_jvp(
    primals: tuple[Problem, Array, Array | None, Solution], tangents: tuple[Problem, Array, Array, Solution]
) -> tuple[Array, Array]:
    (problem, mu, radius, solution), (dproblem, dmu, dradius, _) = primals, tangents
    w = differentiable(*primals)
    if radius is not None:
        mu = _once(solution.multiplier, w)
    if isinstance(problem.loss, KinkedLoss):
        # A gap of 1e-5 does not always tell which rows sit at their kink, so settle them further.
        fixed, m = lax.stop_gradient((problem, mu))
        tol = max(4 * problem.eps, 1e-12) * lax.stop_gradient(problem.objective(w, problem.predict(w), mu))
        fine = solve_one(dataclasses.replace(fixed, tol=tol), m, jnp.isfinite(tol), fixed.anchor)
        assert fine.slopes is not None
        assert fine.at_kink is not None
        response = _kinked_response(problem, mu, fine.fit.params, _once(fine.slopes, w), fine.at_kink)
    else:
        response = _smooth_response(problem, mu, w)
    if radius is None:
        return w, response(dproblem, dmu)

    # On the boundary μ no longer matters: the multiplier moves just enough to keep w there.
    assert solution.on_boundary is not None
    held, offset = solution.on_boundary, w - problem.anchor
    free = response(dproblem, jnp.where(held, 0, dmu))
    along = response(jax.tree.map(jnp.zeros_like, problem), jnp.ones_like(mu))
    rate = jnp.sum(offset * along)
    held &= rate < 0
    overshoot = jnp.sum(offset * (free - dproblem.anchor)) - jnp.where(held, radius, 0) * dradius
    return w, free - jnp.where(held, 1 / jnp.where(held, rate, 1), 0) * overshoot * along


@jax.custom_jvp
def _once(value: Array, w: Array) -> Array:
    """A value whose own derivative is not known. Asking for it must fail, not give zero."""
    return value


@_once.defjvp
def _once_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> NoReturn:
    raise NotImplementedError("Second derivatives need a smooth loss and no radius.")


def _smooth_response(problem: Problem, mu: Array, w: Array) -> _Response:
    loss = cast(SmoothLoss, problem.loss)

    def gradient(problem: Problem, mu: Array, w: Array) -> Array:
        return problem.gradient(loss.slope(problem.predict(w), problem.y)) + problem.penalty_gradient(w, mu)

    curvature = jax.linearize(lambda w: gradient(problem, mu, w), w)[1]
    fixed, m, slopes = lax.stop_gradient((problem, mu, loss.slope(problem.predict(w), problem.y)))
    inverse = hessian.preconditioner(fixed, lax.stop_gradient(w), slopes, m, jnp.all(jnp.isfinite(slopes)))

    def solve(multiply: Callable[[Array], Array], b: Array) -> Array:
        size = jnp.maximum(jnp.max(jnp.abs(b)), jnp.finfo(b.dtype).tiny)  # Squares of a tiny b would vanish.
        inside = inverse.project(b / size)
        found = cg(
            lambda v: inverse.project(multiply(v)),
            inside,
            M=inverse.apply,
            tol=30 * problem.eps,
            maxiter=_MAX_STEPS,
        )
        return size * (found[0] + (b / size - inside) / m)

    def response(dproblem: Problem, dmu: Array) -> Array:
        change = jax.jvp(lambda problem, mu: gradient(problem, mu, w), (problem, mu), (dproblem, dmu))[1]
        return -lax.custom_linear_solve(curvature, change, solve, symmetric=True)

    return response


def _kinked_response(problem: Problem, mu: Array, w: Array, slopes: Array, at_kink: Array) -> _Response:
    """Rows at their kink stay there, as equality constraints. The other rows keep their slopes."""
    low, high = cast(KinkedLoss, problem.loss).slopes(problem.y)
    slopes = jnp.where(at_kink, slopes, jnp.where(problem.predict(w) > problem.y, high, low))
    left, singular, right = linalg.svd(problem.x * at_kink[:, None])
    used = singular > 30 * problem.eps * singular[0]
    reciprocal = jnp.where(used, 1 / jnp.where(used, singular, 1), 0)

    def conditions(problem: Problem, mu: Array) -> tuple[Array, Array]:
        return problem.gradient(slopes) + mu * (w - problem.anchor), (
            problem.predict(w) - problem.y
        ) * at_kink

    def unconstrained_part(v: Array) -> Array:
        if len(right) == len(v):  # The basis is complete, so no subtraction is needed.
            return matmul(right.T, ~used * matmul(right, v))
        return v - matmul(right.T, used * matmul(right, v))

    def response(dproblem: Problem, dmu: Array) -> Array:
        d_stationarity, d_feasibility = jax.jvp(conditions, (problem, mu), (dproblem, dmu))[1]
        return -unconstrained_part(d_stationarity) / mu - matmul(
            right.T, reciprocal * matmul(left.T, d_feasibility)
        )

    return response
