"""A sweep's checked settings: everything that decides a seed's results."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_theory._core.parameters import Params
from cl_theory._core.pytree import unchecked
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.curves import ends_of, stage_starts
from cl_theory._curriculum.lending import in_effect
from cl_theory._curriculum.prepare import Sharing
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.one_piece import AnySolver, takes_steps
from cl_theory._store.fingerprint import fingerprint, plain_repr
from cl_theory._store.layout import Arrays, Layout, make_layout
from cl_theory._sweep.execute import execute
from cl_theory._sweep.grid import build_points, read_axes
from cl_theory._sweep.plan import Plan, make_plan
from cl_theory.tasks._scoring import is_scored_by_row

MAX_RESULT_BYTES = 16 << 30
_LONGEST_TEXT = 2000
_FOR_CURVES = ("curve", "step", "task", "stage_start")


class Experiment(NamedTuple):
    curricula: list[Curriculum]
    solver: AnySolver
    plan: Plan
    layout: Layout
    every: int | None

    def parts(self) -> dict[str, object]:
        """What a store takes a digest of."""
        return {
            "grid": self.layout.labels,
            "curricula": [
                unchecked(each, stages=tuple(in_effect(each.stages, self.solver))) for each in self.curricula
            ],
            "solver": self.solver,
            "init": jax.tree.leaves(self.plan.init),
            "variables": (self.layout.variables["error"][0], "params" in self.layout.variables),
            "random": (jax.default_prng_impl.value, jax.threefry_partitionable.value),
        } | ({} if self.every is None else {"every": self.every})

    def digests(self) -> dict[str, str]:
        return fingerprint(self.parts())

    def settings(self) -> dict[str, object]:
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
    build: Callable[..., Curriculum] | Curriculum,
    grid: Mapping[str, Iterable[object]] | None,
    solver: AnySolver | None,
    init: Params,
    keep_params: bool,
    sharing: Sharing,
    every: int | None = None,
) -> Experiment:
    axes, solver = (
        read_axes(grid, () if every is None else _FOR_CURVES),
        Exact() if solver is None else solver,
    )
    curricula = build_points(build, axes)
    plan = make_plan(curricula, solver, sharing, init, every)
    labels = {name: axis.labels for name, axis in axes.items()}
    by_row = any(is_scored_by_row(job.step.scored_task) for job in plan.jobs())
    layout = make_layout(
        labels, plan.roots, len(plan.levels), keep_params, _coordinates(plan, labels), by_row, plan.width
    )
    return Experiment(curricula, solver, plan, layout, every)


def _coordinates(plan: Plan, axes: dict[str, np.ndarray]) -> dict[str, Any]:
    """The steps of any curves, and the points' numbers of updates if those differ."""

    def over_grid(values: Any, *inner: str) -> tuple[list[str], np.ndarray]:
        array = np.reshape(values, (*map(len, axes.values()), *np.shape(values)[1:]))
        varies = [bool(np.ptp(array, axis=axis).any()) for axis in range(len(axes))]
        names = [name for name, kept in zip(axes, varies, strict=True) if kept]
        return [*names, *inner], array[tuple(slice(None) if kept else 0 for kept in varies)]

    updates = over_grid(
        [sum(s.updates for s in steps if s.trainer and takes_steps(s.trainer)) for steps in plan.steps]
    )
    found = {"updates": updates} if updates[0] and "updates" not in axes else {}
    if len(plan.marks):
        found |= {"step": (["step"], plan.marks), "task": (["task"], np.arange(len(plan.levels)))}
        found["stage_start"] = over_grid(
            [stage_starts(ends_of(steps), plan.marks) for steps in plan.steps], "step"
        )
    return found


def compute(
    experiment: Experiment, seeds: np.ndarray, chunk_size: int | None, progress: bool | None
) -> Arrays:
    """These seeds' results, in memory and from this process alone."""
    from cl_theory._runtime.progress import progress_bar  # It loads Rich.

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


def _text(value: object) -> str:
    return plain_repr(value)[:_LONGEST_TEXT]
