"""The algorithm that suits a loss."""

import jax
from jax import Array

from cl_theory._convex.conjugate_gradient import solve_smooth
from cl_theory._convex.interior_point import solve_kinked
from cl_theory._convex.problem import Problem, Solution
from cl_theory._core.losses import KinkedLoss


def solve_each(problem: Problem, mus: Array, wanted: Array, start: Array) -> Solution:
    """Solutions for finite, positive values of μ, which are best given largest first."""
    algorithm = solve_kinked if isinstance(problem.loss, KinkedLoss) else solve_smooth
    return algorithm(problem, mus, wanted, start)


def solve_one(problem: Problem, mu: Array, wanted: Array, start: Array) -> Solution:
    return jax.tree.map(lambda stacked: stacked[0], solve_each(problem, mu[None], wanted[None], start))
