"""One anchored stage on arrays, with a certificate."""

from cl_theory._solve.api import solve, solve_path
from cl_theory._solve.problem import Fit

__all__ = ["Fit", "solve", "solve_path"]
