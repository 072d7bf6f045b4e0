"""Does this curriculum help, by how much, and why? Anchored curricula in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from cl_theory import attacks, bounds, design, losses, optim, tasks, transfer
from cl_theory._analysis.diagnosis import diagnose
from cl_theory._analysis.statistics import paired_difference, summarize
from cl_theory._convex import Fit, solve, solve_many, solve_path
from cl_theory._curriculum.anchors import Curvature, Rescaled
from cl_theory._curriculum.run import Result, run
from cl_theory._curriculum.stage import Curriculum, Stage
from cl_theory._runtime.hosts import connect
from cl_theory._solvers.base import Batch, Solver
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.leave_one_out import LeaveOneOut
from cl_theory._solvers.sgd import SGD
from cl_theory._sweep.api import ConvergenceWarning, sweep
from cl_theory._version import __version__ as __version__

if TYPE_CHECKING:
    from cl_theory import data, experiments, models, plot
    from cl_theory import estimators as estimators
    from cl_theory._compare.api import compare
    from cl_theory._compare.from_table import compare_table
    from cl_theory._compare.model import Model
    from cl_theory._compare.study import Study
    from cl_theory._store.lazy import open_sweep

__all__ = [
    "SGD",
    "Batch",
    "ConvergenceWarning",
    "Curriculum",
    "Curvature",
    "Descent",
    "Exact",
    "Fit",
    "LeaveOneOut",
    "Model",
    "Rescaled",
    "Result",
    "Solver",
    "Stage",
    "Study",
    "attacks",
    "bounds",
    "compare",
    "compare_table",
    "connect",
    "data",
    "design",
    "diagnose",
    "experiments",
    "losses",
    "models",
    "open_sweep",
    "optim",
    "paired_difference",
    "plot",
    "run",
    "solve",
    "solve_many",
    "solve_path",
    "summarize",
    "sweep",
    "tasks",
    "transfer",
]

# These load Flax, Matplotlib, xarray, SciPy or the network stack, so they wait until they are used.
# `estimators` is not in __all__, because it needs an extra.
_LAZY_MODULES = ("data", "estimators", "experiments", "models", "plot")
_LAZY_NAMES = {
    "compare": "_compare.api",
    "compare_table": "_compare.from_table",
    "Model": "_compare.model",
    "Study": "_compare.study",
    "open_sweep": "_store.lazy",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
