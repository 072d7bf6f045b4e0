"""A search's runs and gradients on validation rows, within its budget."""

import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core.parameters import Params
from cl_theory._core.pytree import Distinct, distinct, unchecked
from cl_theory._curriculum.factors import with_factor
from cl_theory._curriculum.run import trained_params
from cl_theory._curriculum.stage import Stage
from cl_theory._runtime.behaviour import retraced
from cl_theory._runtime.pool import Workers, moved
from cl_theory._solvers.base import CHECKPOINT_LEVELS
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._train.jobs import Job, Jobs, Record
from cl_theory.design._pilot import FIRST_SEED
from cl_theory.design._search.space import Point, Space, at, resized
from cl_theory.tasks import Task
from cl_theory.tasks._base import params_like
from cl_theory.tasks._rows import HostRows
from cl_theory.tasks._tables import table_of, training_rows

GRADIENT_COST = 5  # A run, up to two replays from checkpoints, and a way back that costs twice as much.
CHECKPOINT_BYTES = 1 << 29
_TURNS_KEPT = 3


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
        records = self._all([(point, turn) for turn in turns for point in points], kind, 1)
        return np.reshape([_risk(each) for each in records], (len(turns), len(points))).T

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
            self.history.append(Seen(self.cost, _risk(record), kind))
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
        fixed = distinct((stage, scoring, with_checkpoints(self.space), self.init))
        program = _program(with_gradient, self.worst, self.jobs.code)
        risk, slopes = jax.device_get(program(*moved((point, fixed, key), device)))
        by_name = {name: np.ravel(each).tolist() for name, each in slopes._asdict().items()} if slopes else {}
        return {"risk": [float(risk)]} | by_name


def with_checkpoints(space: Space) -> AnySolver:
    """If every update's state fits in memory, a gradient needs one replay fewer."""
    solver = space.solver
    if not isinstance(solver, Descent) or solver.checkpoint_levels != CHECKPOINT_LEVELS:
        return solver
    states = 3 * Workers.of(params_like(space.tasks[-1])).weight_bytes * space.stages * space.steps
    return unchecked(solver, checkpoint_levels=1) if states <= CHECKPOINT_BYTES else solver


def _risk(record: Record) -> float:
    return float(np.nan_to_num(record["risk"][0], nan=np.inf, posinf=np.inf))


Fixed = Distinct[tuple[Stage, list[Task], AnySolver, Params]]


@functools.lru_cache(maxsize=32)
def _program(with_gradient: bool, worst: bool, code: Hashable) -> Callable[..., tuple[Array, Point | None]]:
    def risk(point: Point, fixed: Fixed, key: Array) -> Array:
        stage, scoring, solver, init = fixed.tree
        params = trained_params(with_factor(at(stage, point), solver, point.factor), key, solver, init)
        risks = jnp.stack([task.evaluate(params).risk for task in scoring])
        return jnp.max(risks) if worst else jnp.mean(risks)

    function = jax.value_and_grad(risk) if with_gradient else lambda *given: (risk(*given), None)
    return jax.jit(retraced(function, code))
