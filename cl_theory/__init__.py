"""Does this curriculum help, by how much, and why? Anchored curricula in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from cl_theory._version import __version__ as __version__

if TYPE_CHECKING:
    from cl_theory import (
        attacks,
        bounds,
        data,
        design,
        experiments,
        losses,
        models,
        optim,
        plot,
        tasks,
        transfer,
    )
    from cl_theory import estimators as estimators
    from cl_theory._analysis.diagnosis import diagnose
    from cl_theory._analysis.statistics import paired_difference, summarize
    from cl_theory._compare.api import compare
    from cl_theory._compare.from_table import compare_table
    from cl_theory._compare.model import Model
    from cl_theory._compare.study import Study
    from cl_theory._convex import Fit, solve, solve_many, solve_path
    from cl_theory._curriculum.anchors import Curvature, Rescaled
    from cl_theory._curriculum.run import Result, run
    from cl_theory._curriculum.stage import Curriculum, Stage
    from cl_theory._runtime.compile_cache import enable_compile_cache
    from cl_theory._runtime.hosts import connect
    from cl_theory._solvers.base import Batch, Solver
    from cl_theory._solvers.descent import Descent
    from cl_theory._solvers.exact import Exact
    from cl_theory._solvers.leave_one_out import LeaveOneOut
    from cl_theory._solvers.sgd import SGD
    from cl_theory._store.lazy import open_sweep
    from cl_theory._sweep.api import ConvergenceWarning, sweep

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
    "enable_compile_cache",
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

# Everything is loaded when it is first used, so that `cl-theory --help` does not wait for JAX.
# `estimators` is not in __all__, because it needs an extra.
_HOMES = {
    "_analysis.diagnosis": ["diagnose"],
    "_analysis.statistics": ["paired_difference", "summarize"],
    "_compare.api": ["compare"],
    "_compare.from_table": ["compare_table"],
    "_compare.model": ["Model"],
    "_compare.study": ["Study"],
    "_convex": ["Fit", "solve", "solve_many", "solve_path"],
    "_curriculum.anchors": ["Curvature", "Rescaled"],
    "_curriculum.run": ["Result", "run"],
    "_curriculum.stage": ["Curriculum", "Stage"],
    "_runtime.compile_cache": ["enable_compile_cache"],
    "_runtime.hosts": ["connect"],
    "_solvers.base": ["Batch", "Solver"],
    "_solvers.descent": ["Descent"],
    "_solvers.exact": ["Exact"],
    "_solvers.leave_one_out": ["LeaveOneOut"],
    "_solvers.sgd": ["SGD"],
    "_store.lazy": ["open_sweep"],
    "_sweep.api": ["ConvergenceWarning", "sweep"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{home}"), name))
    if name in (*__all__, "estimators"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
