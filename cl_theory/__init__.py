"""Does this curriculum help, by how much, and why? Anchored curricula in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from cl_theory import attacks, bounds, design, optim, tasks, transfer
from cl_theory._curriculum.run import Result, run
from cl_theory._curriculum.stage import Curriculum, Stage
from cl_theory._diagnosis import diagnose
from cl_theory._solve import Fit, solve, solve_path
from cl_theory._solvers.base import Batch, Solver
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.leave_one_out import LeaveOneOut
from cl_theory._solvers.sgd import SGD
from cl_theory._statistics import paired_difference, summarize
from cl_theory._sweep.api import ConvergenceWarning, sweep

if TYPE_CHECKING:
    from cl_theory import data, experiments, models, plot

__version__ = "0.1.0"
__all__ = [
    "SGD",
    "Batch",
    "ConvergenceWarning",
    "Curriculum",
    "Descent",
    "Exact",
    "Fit",
    "LeaveOneOut",
    "Result",
    "Solver",
    "Stage",
    "attacks",
    "bounds",
    "data",
    "design",
    "diagnose",
    "experiments",
    "models",
    "optim",
    "paired_difference",
    "plot",
    "run",
    "solve",
    "solve_path",
    "summarize",
    "sweep",
    "tasks",
    "transfer",
]


def __getattr__(name: str) -> ModuleType:
    # These load Flax, Matplotlib, xarray or the network stack, so they wait until they are used.
    if name in ("data", "experiments", "models", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
