"""What is searched over, and the curriculum that a point of it stands for."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from cl_theory._core.holdout import VALIDATION
from cl_theory._core.pytree import identity, unchecked
from cl_theory._curriculum import controls
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.lending import trainer_of
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.one_piece import AnySolver, takes_steps
from cl_theory._train.tuning import most_held
from cl_theory.design._pilot import for_validation, validation_task
from cl_theory.tasks import Mixture, Task
from cl_theory.tasks._base import with_innermost
from cl_theory.tasks._mixture import members
from cl_theory.tasks._tables import available_rows, subset, table_of, training_rows, with_rows

MIN_ROWS = 10


class Point(NamedTuple):
    """Each stage's shares, (stages, sources), the factor on the learning rate, and each stage's μ."""

    shares: np.ndarray
    factor: np.ndarray
    mu: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Space:
    """One stage that draws from all the tasks, of which the last few are `targets`, and its solver."""

    stage: Stage
    targets: int
    stages: int
    solver: AnySolver

    @classmethod
    def of(
        cls, tasks: Sequence[Task], n: Sequence[int | None], targets: int, stages: int, solver: AnySolver
    ) -> "Space":
        """No task keeps a copy of any target's test rows."""
        tasks = list(tasks)
        for place in range(len(tasks) - targets, len(tasks)):
            tasks = _unturned(Curriculum([_turned(tasks, n, place)]), place)
        stage = _turned(tasks, n, len(tasks) - 1)
        return cls(resized(stage, stage.sizes), targets, stages, solver)

    @property
    def tasks(self) -> tuple[Task, ...]:
        return members(self.stage.task)

    @property
    def steps(self) -> int:
        return trainer_of(None, self.solver).steps

    @property
    def takes_steps(self) -> bool:
        return takes_steps(trainer_of(None, self.solver))

    @property
    def batch_size(self) -> int:
        return getattr(self.solver, "batch_size", None) or self.stage.examples

    @property
    def drawn(self) -> int:
        """The rows that one run trains on, counting repeats."""
        return self.stages * self.steps * self.batch_size

    def for_validation(self, turn: int) -> tuple[Stage, list[Task]]:
        """The stage without another part of each target's training rows, and the tasks that score those."""
        tasks, n, scoring = list(self.tasks), self.stage.sizes, list[Task]()
        for place in range(len(tasks) - self.targets, len(tasks)):
            if any(
                identity(table_of(tasks[place])) == identity(table_of(each))
                for each in scoring
                if table_of(each)
            ):
                scoring.append(tasks[place])  # It shares its table with a target that has had its turn.
                continue
            reduced = for_validation(Curriculum([_turned(tasks, n, place)]), turn, most_held(self.drawn))
            tasks = _unturned(reduced, place)
            scoring.append(validation_task(reduced))
        return _turned(tasks, n, len(tasks) - 1), scoring

    def scaled_down(self, stage: Stage, share: float) -> Stage:
        """With that share of every table, so that a shorter run repeats its rows as often."""
        sizes = [min(max(round(share * n), round(MIN_ROWS * VALIDATION)), n) for n in stage.sizes]
        return resized(stage, sizes, shuffled=True)


def at(stage: Stage, point: Point) -> Curriculum:
    """The stages differ only in their numbers, which may be traced."""
    mus = list(point.mu) if isinstance(point.mu, Array) else point.mu.tolist()
    stages = controls.with_shares([unchecked(stage, mu=mu) for mu in mus], point.shares)
    return unchecked(object.__new__(Curriculum), stages=tuple(stages))


def resized(stage: Stage, sizes: Sequence[int], shuffled: bool = False) -> Stage:
    """Tables of exactly these lengths. Rows are dropped, or else the first few are repeated."""

    def task_of(task: Task, size: int) -> Task:
        if (table := table_of(task)) is None or (rows := available_rows(task) or 0) == size:
            return task
        order = np.random.default_rng(0).permutation(rows) if shuffled else np.arange(rows)
        return with_innermost(
            task, with_rows(table, subset(training_rows(table), np.resize(order, size)), size)
        )

    tasks = tuple(map(task_of, members(stage.task), sizes))
    return unchecked(stage, task=unchecked(stage.task, tasks=tasks), n=tuple(sizes))


def _turned(tasks: Sequence[Task], n: Sequence[int | None], last: int) -> Stage:
    """A curriculum guards the test rows of its last task, so each target takes that place in turn."""
    order = np.roll(np.arange(len(tasks)), -1 - last).tolist()
    sizes = [min(filter(None, (n[index], available_rows(tasks[index])))) for index in order]
    return Stage(Mixture([tasks[index] for index in order], np.ones(len(tasks))), sizes, 0.0, position=0)


def _unturned(curriculum: Curriculum, last: int) -> list[Task]:
    tasks = members(curriculum.stages[0].task)
    return [tasks[index] for index in np.roll(np.arange(len(tasks)), 1 + last)]
