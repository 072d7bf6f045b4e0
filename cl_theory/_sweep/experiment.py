"""A sweep's checked settings: everything that decides a seed's results."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_theory._curriculum.prepare import Sharing
from cl_theory._curriculum.stage import Curriculum
from cl_theory._solvers.base import Solver
from cl_theory._solvers.exact import Exact
from cl_theory._store.fingerprint import fingerprint, plain_repr
from cl_theory._store.layout import Arrays, Layout, make_layout
from cl_theory._sweep.execute import execute
from cl_theory._sweep.grid import build_points, read_axes
from cl_theory._sweep.plan import Plan, make_plan

MAX_RESULT_BYTES = 16 << 30
_LONGEST_TEXT = 2000


class Experiment(NamedTuple):
    curricula: list[Curriculum]
    solver: Solver
    plan: Plan
    layout: Layout

    def parts(self) -> dict[str, Any]:
        """What a store takes a digest of."""
        return {
            "grid": self.layout.labels,
            "curricula": self.curricula,
            "solver": self.solver,
            "init": jax.tree.leaves(self.plan.init),
            "variables": (self.layout.variables["error"][0], "params" in self.layout.variables),
            "random": (jax.default_prng_impl.value, jax.threefry_partitionable.value),
        }

    def digests(self) -> dict[str, str]:
        return fingerprint(self.parts())

    def settings(self) -> dict[str, Any]:
        """For people to read. The digests are what is compared."""
        stages = [
            {field.name: _text(getattr(stage, field.name)) for field in dataclasses.fields(stage)}
            for stage in self.curricula[0]
        ]
        return {
            "stages_at_first_point": stages,
            "solver": _text(self.solver),
            "init": self.plan.init is not None,
        }


def make_experiment(
    build: Any, grid: Any, solver: Solver | None, init: Any, keep_params: bool, sharing: Sharing
) -> Experiment:
    axes, solver = read_axes(grid), Exact() if solver is None else solver
    curricula = build_points(build, axes)
    plan = make_plan(curricula, solver, sharing, init)
    labels = {name: axis.labels for name, axis in axes.items()}
    return Experiment(curricula, solver, plan, make_layout(labels, plan.roots, len(plan.levels), keep_params))


def compute(
    experiment: Experiment, seeds: np.ndarray, chunk_size: int | None, progress: bool | None
) -> Arrays:
    """These seeds' results, in memory and from this process alone."""
    from cl_theory._runtime.progress import progress_bar  # Imported here to keep `import cl_theory` light.

    if (size := experiment.layout.bytes_a_seed * len(seeds) * jax.process_count()) > MAX_RESULT_BYTES:
        raise ValueError(
            f"The results would take {size / 2**30:,.0f} GiB, and the limit in memory is "
            f"{MAX_RESULT_BYTES >> 30}. Pass store=, a folder to keep them in."
        )
    results = experiment.layout.empty(len(seeds))

    def deliver(positions: range, arrays: Arrays) -> None:
        for name, array in arrays.items():
            results[name][:, positions.start : positions.stop] = array

    with progress_bar("Sweeping", len(seeds), progress) as advance:
        execute(experiment.plan, experiment.layout, seeds, chunk_size, deliver, advance)
    return results


def _text(value: Any) -> str:
    return plain_repr(value)[:_LONGEST_TEXT]
