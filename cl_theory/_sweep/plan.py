"""Find the work that grid points share.

Points that agree on their first stages train those once. Points that then differ only in μ form one
path. Tasks that differ only in numbers are sampled together, so their random draws are made once.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_theory._core.padding import padded_sizes
from cl_theory._core.pytree import Stack, identity, signature, stack
from cl_theory._curriculum.stage import Curriculum, Stage
from cl_theory._curriculum.step import Step, prepare
from cl_theory._solvers.base import Solver
from cl_theory.tasks import Task
from cl_theory.tasks._base import input_size
from cl_theory.tasks._shapes import check_params

_TASKS_A_DRAW = 16


@dataclasses.dataclass
class Job:
    """Train `step` from one anchor. Its result for the i-th μ is the next level's anchor `first + i`."""

    step: Step
    anchor: int
    first: int
    points: np.ndarray
    columns: np.ndarray  # For each of the points, the index of its μ.


class Draw(NamedTuple):
    """Tasks to sample together, and the jobs that use each one's sample."""

    sources: Stack[Step]
    jobs: list[list[Job]]


class Plan(NamedTuple):
    """The tasks that give the first anchors unless `init` does, each stage's draws, each point's length."""

    roots: list[Task]
    levels: list[list[Draw]]
    init: Any
    lengths: np.ndarray

    def jobs(self) -> list[Job]:
        return [job for level in self.levels for draw in level for jobs in draw.jobs for job in jobs]

    def failures(self, converged: np.ndarray) -> np.ndarray:
        """For each seed, the stages that failed. The repeats after a short curriculum's end do not count."""
        real = np.arange(len(self.levels)) < self.lengths[:, None, None]
        return np.sum(real & ~converged, axis=(0, 2))


def make_plan(curricula: Sequence[Curriculum], solver: Solver | None, waste: float, init: Any = None) -> Plan:
    depth = max(map(len, curricula))
    stages: list[Stage] = []
    for curriculum in curricula:
        # A shorter curriculum rests at its end, so that the last stage holds every point's final result.
        stages += [
            *curriculum,
            *(Stage(curriculum.stages[-1].task, 0) for _ in range(depth - len(curriculum))),
        ]
    steps = prepare(stages, solver, waste)

    roots = {identity(step.task): step.task for step in steps[::depth]}
    numbers = {key: number for number, key in enumerate(roots)}
    anchors = np.array([numbers[identity(step.task)] for step in steps[::depth]])
    levels = []
    for position in range(depth):
        level, anchors = _plan_level(steps[position::depth], anchors)
        levels.append(level)
    for task in roots.values():
        init = None if init is None else check_params("init", init, [task])
    plan = Plan(list(roots.values()), levels, init, np.array(list(map(len, curricula))))
    _share_path_lengths(plan.jobs())
    return plan


def _share_path_lengths(jobs: list[Job]) -> None:
    """Lengthen short paths with μ = ∞, which takes no iteration, so that they share a program."""
    paths = [
        job for job in jobs if isinstance(job.step.mu, np.ndarray) and hasattr(job.step.solver, "fit_path")
    ]
    kinds = [signature(dataclasses.replace(job.step, mu=None)) for job in paths]
    for job, length in zip(paths, padded_sizes([len(job.step.mu) for job in paths], kinds, 2.0), strict=True):
        spare = np.full(length - len(job.step.mu), np.inf)
        job.step = dataclasses.replace(job.step, mu=np.concatenate([job.step.mu, spare]))


def _plan_level(steps: Sequence[Step], anchors: np.ndarray) -> tuple[list[Draw], np.ndarray]:
    paths: dict[Hashable, list[int]] = defaultdict(list)
    for point, step in enumerate(steps):
        rest = dataclasses.replace(step, mu=None) if isinstance(step.mu, float) else step
        paths[anchors[point], identity(rest)].append(point)

    sources: dict[Hashable, tuple[Step, list[Job]]] = {}
    next_anchors, count = np.empty_like(anchors), 0
    for points in paths.values():
        step = steps[points[0]]
        mu, columns = step.mu, np.zeros(len(points), int)
        if isinstance(mu, float):
            mu, columns = np.unique([steps[point].mu for point in points], return_inverse=True)
        rows = step.capacity + sum(stage.n for stage in step.replay)
        trained = dataclasses.replace(step, capacity=rows, replay=(), mu=mu)
        job = Job(trained, anchors[points[0]], count, np.array(points), columns)
        source = Step(step.task, step.capacity, step.replay)
        sources.setdefault(identity(source), (source, []))[1].append(job)
        next_anchors[points] = count + columns
        count += columns.max() + 1

    families: dict[Hashable, list[tuple[Step, list[Job]]]] = defaultdict(list)
    for source, jobs in sources.values():
        # A table is not worth copying to share a draw, and a stack of covariances meets the trap in _linalg.
        tables = tuple(id(leaf) for leaf in jax.tree.leaves(source) if np.ndim(leaf) > 1)
        families[signature(source), tables].append((source, jobs))
    return [draw for family in families.values() for draw in _draws(family)], next_anchors


def _draws(family: list[tuple[Step, list[Job]]]) -> list[Draw]:
    """Cut a family into draws of one size, repeating a source if need be, so that they compile once."""
    source = family[0][0]
    entries = max(source.capacity, 1) * input_size(source.task)
    most = min(_TASKS_A_DRAW, max(2**26 // entries, 1))
    size = math.ceil(len(family) / math.ceil(len(family) / most))
    spare: list[Any] = [(source, [])] * (-len(family) % size)
    parts = [(family + spare)[start : start + size] for start in range(0, len(family), size)]
    return [Draw(stack([source for source, _ in part]), [jobs for _, jobs in part]) for part in parts]
