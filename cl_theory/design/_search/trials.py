"""A search's runs and gradients on validation rows, within its budget."""

import functools
import hashlib
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core.parameters import Params
from cl_theory._core.programs import SMALL_STEPS, program
from cl_theory._core.pytree import Distinct, distinct, unchecked
from cl_theory._curriculum.factors import with_factor
from cl_theory._curriculum.run import trained_params
from cl_theory._curriculum.scores import Guided, guided
from cl_theory._curriculum.stage import Stage
from cl_theory._runtime.behaviour import retraced
from cl_theory._runtime.pool import Workers, moved
from cl_theory._solvers.base import CHECKPOINT_LEVELS
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._train.jobs import Job, Jobs, Record
from cl_theory.design._pilot import FIRST_SEED
from cl_theory.design._search.space import Point, Space, at, resized
from cl_theory.tasks import Task, Text
from cl_theory.tasks._base import frozen_in, params_like
from cl_theory.tasks._rows import HostRows
from cl_theory.tasks._tables import table_of, training_rows

GRADIENT_COST = 5  # A run, up to two replays from checkpoints, and a way back that costs twice as much.
_KEPT_BYTES, _CACHED_BYTES = 1 << 29, 1 << 25
_TURNS_KEPT = 3
S = TypeVar("S", bound=AnySolver)


class Seen(NamedTuple):
    """One run's validation risk, and what had been spent once it was known."""

    cost: float
    risk: float
    kind: str


class Trials:
    """A `turn` decides both a run's seed and the rows that validate it. Runs of one turn are paired.

    `worst` is whether several targets count by the greatest of their risks. `share` is the part of each
    table that these runs keep, if they stand for longer ones.
    """

    def __init__(
        self,
        space: Space,
        jobs: Jobs,
        budget: float,
        seed: int = 0,
        init: Params | None = None,
        worst: bool = False,
        share: float = 1.0,
        advance: Callable[[float], None] = lambda runs: None,
    ) -> None:
        self.space, self.jobs, self.budget, self.seed, self.init = space, jobs, budget, seed, init
        self.worst, self.share, self.advance = worst, share, advance
        self.cost, self.history, self._turn = 0.0, list[Seen](), -1
        self._lock, self._split = threading.Lock(), functools.lru_cache(_TURNS_KEPT)(self._split_of)
        self._solver = with_checkpoints(space.solver, space.tasks[-1], space.stages)
        self._sizes: tuple[int, ...] | None = None
        # Rows on the host are part of a program, so every new part of them would compile another.
        tables = (table_of(task) for task in space.tasks)
        self._is_on_host = any(isinstance(each and training_rows(each), HostRows) for each in tables)

    @property
    def left(self) -> float:
        return self.budget - self.cost

    def turn(self) -> int:
        """One that has not been used."""
        self._turn += 1
        return self._turn

    def risks(self, points: Sequence[Point], turns: Sequence[int], kind: str) -> np.ndarray:
        """(points, turns). A run that fails has an infinite risk."""
        return self.scores(points, turns, kind)[1]

    def scores(self, points: Sequence[Point], turns: Sequence[int], kind: str) -> np.ndarray:
        """The fields of `Guided`, each as (points, turns)."""
        records = self._all([(point, turn) for turn in turns for point in points], kind, 1)
        found = [[_score(each, name) for name in Guided._fields] for each in records]
        return np.reshape(found, (len(turns), len(points), len(Guided._fields))).T

    def gradients(self, point: Point, turns: Sequence[int]) -> list[Point]:
        """The risk's derivatives. Those by the shares move rows to a source from the whole mixture."""
        records = self._all([(point, turn) for turn in turns], "gradient", GRADIENT_COST)
        shapes = {name: np.shape(value) for name, value in point._asdict().items()}
        return [Point(*(np.reshape(each[name], shape) for name, shape in shapes.items())) for each in records]

    def _all(self, runs: Sequence[tuple[Point, int]], kind: str, cost: int) -> list[Record]:
        assert cost * len(runs) <= self.left, "Every part of a search plans within what is left."
        if runs and self._sizes is None:
            self._split(self._part(0))

        def job(point: Point, turn: int) -> Job:
            # Rounded, so that another machine's last digits do not make a store's runs seem new.
            point = Point(*(np.asarray(each, np.float32) for each in point))
            digest = hashlib.sha256(b"".join(each.tobytes() for each in point)).hexdigest()[:16]
            name = f"{'gradients' if cost > 1 else 'runs'}/seed-{self.seed}-turn-{turn}-{digest}"
            return Job(name, functools.partial(self._run, point, turn, cost > 1))

        records = self.jobs.all(
            [job(*each) for each in runs], lambda *_: self.advance(cost * jax.process_count())
        )
        for record in records:
            self.cost += cost
            self.history.append(Seen(self.cost, _score(record, "risk"), kind))
        return records

    def _part(self, turn: int) -> int:
        return self.seed + (turn % _TURNS_KEPT if self._is_on_host else turn)

    def _split_of(self, part: int) -> tuple[Stage, list[Task]]:
        stage, scoring = self.space.for_validation(part)
        stage = stage if self.share >= 1 else self.space.scaled_down(stage, self.share)
        # Copies of the held-out rows leave each turn a few rows more or fewer, which would compile anew.
        self._sizes = self._sizes or stage.sizes
        return (stage if stage.sizes == self._sizes else resized(stage, self._sizes)), scoring

    def _run(self, point: Point, turn: int, with_gradient: bool, device: jax.Device | None) -> Record:
        with self._lock:
            stage, scoring = self._split(self._part(turn))
        key = jax.random.fold_in(jax.random.key(FIRST_SEED + turn, impl="threefry2x32"), self.seed)
        given = moved((point, distinct((stage, scoring, self._solver, self.init)), key), device)
        compiled = _program(with_gradient, self.worst, self.jobs.code)
        found = (compiled if self.jobs.workers.is_small else compiled.jitted)(*given)
        return {name: np.ravel(each).tolist() for name, each in jax.device_get(found).items()}


def with_checkpoints(solver: S, task: Task, stages: int) -> S:
    """If every update's state is kept, a gradient needs one replay fewer.

    A CPU makes a small network's update again sooner than it writes the state to fresh memory.
    """
    if not isinstance(solver, Descent) or solver.checkpoint_levels != CHECKPOINT_LEVELS:
        return solver
    is_light = jax.default_backend() == "cpu" and not isinstance(task, Text) and not frozen_in(task)
    every = unchecked(solver, checkpoint_levels=1)
    return (
        every if kept_bytes(every, task, stages) <= (_CACHED_BYTES if is_light else _KEPT_BYTES) else solver
    )


def kept_bytes(solver: Descent, task: Task, stages: int) -> int:
    """Of the checkpoints that one gradient holds, each with the weights and two moments."""
    levels = solver.checkpoint_levels
    states = (stages + levels - 1) * math.ceil(solver.steps ** (1 / levels))
    return 3 * Workers.of(params_like(task)).weight_bytes * states


def _score(record: Record, name: str) -> float:
    return float(np.nan_to_num(record[name][0], nan=np.inf, posinf=np.inf))


Fixed = Distinct[tuple[Stage, list[Task], AnySolver, Params]]


@functools.lru_cache(maxsize=32)
def _program(with_gradient: bool, worst: bool, code: Hashable) -> program:
    """It gives the fields of `Guided`, or else the risk with its derivative by each field of `Point`."""

    def scores(point: Point, fixed: Fixed, key: Array) -> dict[str, Array]:
        stage, scoring, solver, init = fixed.tree
        params = trained_params(with_factor(at(stage, point), solver, point.factor), key, solver, init)
        each = jnp.array([guided(task, params) for task in scoring])
        return dict(zip(Guided._fields, each.max(axis=0) if worst else each.mean(axis=0), strict=True))

    def slopes(point: Point, fixed: Fixed, key: Array) -> dict[str, Array]:
        risk, slope = jax.value_and_grad(lambda point: scores(point, fixed, key)["risk"])(point)
        return {"risk": risk} | slope._asdict()

    return program(retraced(slopes if with_gradient else scores, code), SMALL_STEPS)
