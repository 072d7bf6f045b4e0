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
        samplers,
        tasks,
        transfer,
    )
    from cl_theory import estimators as estimators
    from cl_theory._analysis.diagnosis import diagnose
    from cl_theory._analysis.statistics import paired_difference, summarize, updates_to_reach
    from cl_theory._compare.api import compare, compare_table
    from cl_theory._compare.logs.api import compare_runs
    from cl_theory._compare.saved.model import Model
    from cl_theory._compare.study import Study
    from cl_theory._convex import Fit, solve, solve_many, solve_path
    from cl_theory._curriculum.anchors import Curvature, Rescaled
    from cl_theory._curriculum.curriculum import Curriculum
    from cl_theory._curriculum.result import Result
    from cl_theory._curriculum.run import run
    from cl_theory._curriculum.stage import Stage
    from cl_theory._curriculum.training import Training
    from cl_theory._runtime.compile_cache import enable_compile_cache
    from cl_theory._runtime.hosts import connect
    from cl_theory._schedule.schedule import Schedule
    from cl_theory._solvers.base import Trainer
    from cl_theory._solvers.choices import CrossValidated, LeaveOneOut
    from cl_theory._solvers.descent import Descent
    from cl_theory._solvers.exact import Exact
    from cl_theory._solvers.one_piece import Solver
    from cl_theory._solvers.problem import Problem, Update
    from cl_theory._solvers.sgd import SGD
    from cl_theory._solvers.sources import Sample, Source
    from cl_theory._solvers.table import Batch
    from cl_theory._store.lazy import open_sweep
    from cl_theory._sweep.api import ConvergenceWarning, sweep
    from cl_theory._train.api import History, Progress, train

__all__ = [
    "SGD",
    "Batch",
    "ConvergenceWarning",
    "CrossValidated",
    "Curriculum",
    "Curvature",
    "Descent",
    "Exact",
    "Fit",
    "History",
    "LeaveOneOut",
    "Model",
    "Problem",
    "Progress",
    "Rescaled",
    "Result",
    "Sample",
    "Schedule",
    "Solver",
    "Source",
    "Stage",
    "Study",
    "Trainer",
    "Training",
    "Update",
    "attacks",
    "bounds",
    "compare",
    "compare_runs",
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
    "samplers",
    "solve",
    "solve_many",
    "solve_path",
    "summarize",
    "sweep",
    "tasks",
    "train",
    "transfer",
    "updates_to_reach",
]

# Everything is loaded when it is first used, so that `cl-theory --help` does not wait for JAX.
# `estimators` is not in __all__, because it needs an extra.
_HOMES = {
    "_analysis.diagnosis": ["diagnose"],
    "_analysis.statistics": ["paired_difference", "summarize", "updates_to_reach"],
    "_compare.api": ["compare", "compare_table"],
    "_compare.logs.api": ["compare_runs"],
    "_compare.saved.model": ["Model"],
    "_compare.study": ["Study"],
    "_convex": ["Fit", "solve", "solve_many", "solve_path"],
    "_curriculum.anchors": ["Curvature", "Rescaled"],
    "_curriculum.curriculum": ["Curriculum"],
    "_curriculum.result": ["Result"],
    "_curriculum.run": ["run"],
    "_curriculum.stage": ["Stage"],
    "_curriculum.training": ["Training"],
    "_runtime.compile_cache": ["enable_compile_cache"],
    "_runtime.hosts": ["connect"],
    "_schedule.schedule": ["Schedule"],
    "_solvers.base": ["Trainer"],
    "_solvers.one_piece": ["Solver"],
    "_solvers.problem": ["Problem", "Update"],
    "_solvers.sources": ["Sample", "Source"],
    "_solvers.table": ["Batch"],
    "_solvers.descent": ["Descent"],
    "_solvers.exact": ["Exact"],
    "_solvers.choices": ["CrossValidated", "LeaveOneOut"],
    "_solvers.sgd": ["SGD"],
    "_store.lazy": ["open_sweep"],
    "_sweep.api": ["ConvergenceWarning", "sweep"],
    "_train.api": ["History", "Progress", "train"],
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
