"""The experiments behind the `cl-theory` commands. Each returns a `Report`."""

from cl_theory.experiments._gaussian import gaussian
from cl_theory.experiments._report import Report
from cl_theory.experiments._rotated_mnist import rotated_mnist

__all__ = ["Report", "gaussian", "rotated_mnist"]
