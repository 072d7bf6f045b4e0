"""Find the work that grid points share.

Points that agree on their first stages train those once. Points that then differ only in μ form one
path, and points that share a stage's task and n share its examples.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cl_theory._core import parameters
from cl_theory._core.numerics import is_looped
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import identity, signature
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.curves import marks_for
from cl_theory._curriculum.draws import Draws
from cl_theory._curriculum.prepare import Sharing, check_first, prepare
from cl_theory._curriculum.stage import Stage
from cl_theory._curriculum.step import Step
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.one_piece import AnySolver
from cl_theory.tasks import Task
from cl_theory.tasks._base import params_like
from cl_theory.tasks._shapes import check_params

# A program takes a fixed number of values of μ, so that one more value does not compile anew.
_ALONG_A_PATH, _SIDE_BY_SIDE = 8, 4
_MAX_FOR_A_PATH = 1 << 14  # Parameters.


@dataclasses.dataclass
class Job:
    """Train `step` from one anchor. Its result for the i-th μ is the next level's anchor `first + i`."""

    step: Step
    anchor: int
    first: int
    points: np.ndarray
    columns: np.ndarray  # For each of the points, the index of its μ.
    start: int  # The updates of the stages before.

    @functools.cached_property
    def attempts(self) -> tuple[Step, Step | None]:
        """The step as it is compiled, and its quicker form if it has one. Every chunk asks for them."""
        return self.step.for_training(), self.step.quick().for_training() if self.step.has_fallback else None

    @property
    def count(self) -> int:
        """The values of μ that are not padding."""
        return int(self.columns.max()) + 1


class Draw(NamedTuple):
    """Examples to draw, and the jobs that train on them."""

    source: Draws | None
    jobs: list[Job]


class Plan(NamedTuple):
    """The tasks that give the first anchors unless `init` does, each stage's draws, each point's length.

    `steps` are each point's stages, whose tasks are scored after the numbers of updates in `marks`.
    `perturbation` moves the first anchors by about this share, to show how far rounding moves a result.
    `programs` is a digest of the code, if one was taken. No other code's compiled programs are then used.
    """

    roots: list[Task]
    levels: list[list[Draw]]
    init: Params
    lengths: np.ndarray
    steps: list[list[Step]]
    marks: np.ndarray
    perturbation: float = 0.0
    programs: str | None = ""

    def jobs(self) -> list[Job]:
        return [job for level in self.levels for draw in level for job in draw.jobs]

    @property
    def width(self) -> int:
        """The most tasks or groups that a stage draws from."""
        return max(job.step.width for job in self.jobs())

    def failures(self, converged: np.ndarray) -> np.ndarray:
        """For each seed, the stages that failed. The repeats after a short curriculum's end do not count."""
        real = np.arange(len(self.levels)) < self.lengths[:, None, None]
        return np.sum(real & ~converged, axis=(0, 2))


def make_plan(
    curricula: Sequence[Curriculum],
    solver: AnySolver | None,
    sharing: Sharing,
    init: Params = None,
    every: int | None = None,
) -> Plan:
    depth = max(map(len, curricula))
    # A shorter curriculum rests at its end, so that the last stage holds every point's final result.
    stages = [
        [*each, *(Stage(each.stages[-1].task, 0) for _ in range(depth - len(each)))] for each in curricula
    ]
    for each in stages:
        check_first(each, init)
    steps = prepare(stages, solver, sharing)

    roots = {identity(first.scored_task): first.scored_task for first, *_ in steps}
    numbers = {key: number for number, key in enumerate(roots)}
    anchors, starts = (
        np.array([numbers[identity(first.scored_task)] for first, *_ in steps]),
        np.zeros(len(steps), int),
    )
    levels = []
    for column in zip(*steps, strict=True):
        level, anchors = _plan_level(column, anchors, starts)
        starts = starts + [step.updates for step in column]
        levels.append(level)
    for task in roots.values():
        init = None if init is None else check_params("init", init, [task])
    plan = Plan(
        list(roots.values()),
        levels,
        init,
        np.array(list(map(len, curricula))),
        steps,
        marks_for(starts, every),
    )
    # A skipped stage takes the shape of a trained one, so that one program scores them both.
    widths = {
        signature(j.step.scored_task): np.size(j.step.mu)
        for j in plan.jobs()
        if isinstance(j.step.mu, np.ndarray)
    }
    for job in plan.jobs():
        if job.step.trainer is None:
            job.step = Step(job.step.task, mu=np.full(widths.get(signature(job.step.task), 1), np.inf))
    return plan


def _plan_level(
    steps: Sequence[Step], anchors: np.ndarray, starts: np.ndarray
) -> tuple[list[Draw], np.ndarray]:
    paths: dict[Hashable, list[int]] = defaultdict(list)
    for point, step in enumerate(steps):
        rest = dataclasses.replace(step, mu=None) if isinstance(step.mu, float) else step
        paths[anchors[point], identity(rest)].append(point)

    draws: dict[Hashable, Draw] = {}
    next_anchors, count = np.empty_like(anchors), 0
    for members in paths.values():
        step = steps[members[0]]
        draw = draws.setdefault(identity(step.draws), Draw(step.draws, []))
        for mu, chosen, columns in _pieces(step, [steps[point].mu for point in members]):
            points = np.array(members)[chosen]
            draw.jobs.append(
                Job(
                    dataclasses.replace(step, mu=mu),
                    anchors[points[0]],
                    count,
                    points,
                    columns,
                    int(starts[points[0]]),
                )
            )
            next_anchors[points] = count + columns
            count += draw.jobs[-1].count
    return list(draws.values()), next_anchors


def _pieces(step: Step, mus: list[Any]) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Cut a path into pieces of one length: each one's values, its points, and their places in it."""
    if not isinstance(step.mu, float):
        yield step.mu, np.arange(len(mus)), np.zeros(len(mus), int)
        return
    values, places = np.unique(mus, return_inverse=True)
    width = 1 if len(values) == 1 or is_looped(parameters.is_array(params_like(step.task))) else _SIDE_BY_SIDE
    # Along the certified solver's path, a spare place costs only memory.
    if step.has_fallback and step.anchor is None and not step.remembers:
        width = _ALONG_A_PATH if parameters.count(params_like(step.task)) <= _MAX_FOR_A_PATH else width
    for first in range(0, len(values), width):
        piece, chosen = values[first : first + width], np.flatnonzero(places // width == first // width)
        spare = np.inf if type(step.trainer) is Exact else piece[-1]
        yield np.append(piece, [spare] * (width - len(piece))), chosen, places[chosen] - first
