"""The method that suits a loss, for one μ or along a path of them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.dual_ascent import dual_ascent
from cl_theory._convex.interior_point import interior_point
from cl_theory._convex.problem import Fit, Method, Problem, Solution
from cl_theory._convex.quasi_newton import quasi_newton
from cl_theory._core import loops
from cl_theory._core.losses import KinkedLoss
from cl_theory._core.numerics import any_lane


def _method(problem: Problem, start: Array, first_order: bool, path: bool) -> Method:
    if isinstance(problem.loss, KinkedLoss):
        return (dual_ascent if first_order else interior_point)(problem)
    return quasi_newton(problem, start, first_order, path)


def solve_one(
    problem: Problem, mu: Array, wanted: Array, start: Array, first_order: bool = False
) -> Solution:
    """For a finite, positive μ. Only a smooth loss can begin at `start`."""
    state, solve = _method(problem, start, first_order, path=False)
    return solve(state, mu, wanted)[1]


def solve_each(problem: Problem, mus: Array, wanted: Array, first_order: bool = False) -> Fit:
    """Fits stacked in the order given. A μ that is not finite and positive is skipped, and costs nothing."""
    usable = (mus > 0) & (mus < jnp.inf)
    warm_start = problem.anchor if problem.quadratic is None else problem.quadratic.centre
    if len(mus) == 1:
        fit = solve_one(problem, jnp.where(usable, mus, 1)[0], wanted & usable[0], warm_start, first_order)
        return jax.tree.map(lambda leaf: leaf[None], fit.fit)
    state, solve = _method(problem, warm_start, first_order, path=True)

    def solve_next(carry: tuple[Array, Array, object, Fit]) -> tuple[Array, Array, object, Fit]:
        left, wanted, state, fits = carry
        # The largest μ goes first: its solution is the closest to the anchor.
        index = jnp.argmax(left)
        due = left[index] > 0
        state, (fit, *_) = solve(state, jnp.where(due, left[index], 1), wanted & due)
        fits = jax.tree.map(
            lambda stacked, new: lax.dynamic_update_index_in_dim(
                stacked, jnp.where(due, new, stacked[index]), index, 0
            ),
            fits,
            fit,
        )
        # Smaller values of μ are harder still, so a first-order method gives up at its first failure.
        wanted &= fit.converged | ~due | (not first_order)
        return lax.dynamic_update_index_in_dim(left, 0 * left[0], index, 0), wanted, state, fits

    unsolved = Fit(problem.anchor, jnp.full_like(mus[0], jnp.inf), jnp.bool_(False), jnp.int32(0))
    fits = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(mus), *leaf.shape)), unsolved)
    start = jnp.where(usable, mus, 0), wanted, state, fits
    return loops.while_loop(lambda carry: any_lane(carry[0] > 0), solve_next, start)[-1]
