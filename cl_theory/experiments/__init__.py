"""The experiments behind the `cl-theory` commands, their reports, and the rotated tasks."""

from cl_theory.experiments._adversarial import adversarial_mnist
from cl_theory.experiments._gaussian import gaussian
from cl_theory.experiments._report import Report
from cl_theory.experiments._rotated_mnist import rotated_mnist
from cl_theory.experiments._rotation import rotated_tasks
from cl_theory.experiments._samplers import samplers
from cl_theory.experiments._self_training import self_training

__all__ = [
    "Report",
    "adversarial_mnist",
    "gaussian",
    "rotated_mnist",
    "rotated_tasks",
    "samplers",
    "self_training",
]
