"""One anchored stage on arrays, with a certificate."""

from cl_theory._convex.api import solve, solve_path
from cl_theory._convex.many import solve_many
from cl_theory._convex.problem import Fit

__all__ = ["Fit", "solve", "solve_many", "solve_path"]
