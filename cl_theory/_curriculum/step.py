"""A stage in the form that is compiled, and the one way to run it. Similar stages share one program."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding

from cl_theory._convex import hessian
from cl_theory._core import loops, parameters
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import Count, each, matmul, select
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import pytree, static
from cl_theory._curriculum.anchors import Curvature, Rescaled
from cl_theory._curriculum.choose import Choice, choose
from cl_theory._curriculum.draws import Draws, Group, solver_key
from cl_theory._curriculum.feed import Feed, Settled, Tables
from cl_theory._curriculum.scores import Scores
from cl_theory._solvers import base
from cl_theory._solvers.base import Running, Trainer, TrainerState
from cl_theory._solvers.choices import CrossValidated, Mu
from cl_theory._solvers.exact import curvatures_at
from cl_theory._solvers.judging import Ending
from cl_theory._solvers.one_piece import Path
from cl_theory._solvers.problem import Problem, batch_key
from cl_theory._solvers.table import Table
from cl_theory.tasks import SelfLabelled, Task
from cl_theory.tasks._base import is_built_in
from cl_theory.tasks._tables import without_unread_rows

T = TypeVar("T")


class Outcome(NamedTuple):
    """What one stage leaves behind. See `Result`."""

    params: Params
    error: Array
    risk: Array
    excess_risk: Array
    gap: Array
    converged: Array
    stage_mu: Array
    anchor_distance: Array
    anchor_scale: Array
    diverged: Array
    drawn: Array


class Trained(NamedTuple):
    """The part of an `Outcome` that needs no scoring. `drawn` has counts, if the source kept any."""

    params: Params
    gap: Array
    converged: Array
    stage_mu: Array
    anchor_scale: Array
    diverged: Array
    drawn: Array | None = None


class Memory(NamedTuple):
    """What a stage passes on besides its solution, if a later one needs it."""

    curvature: Array | None = None
    carry: TrainerState = None
    anchor: Params = None


class Inputs(NamedTuple):
    """What one run brings to a stage."""

    sample: tuple[Group, ...]
    previous: Params
    memory: Memory
    key: Array


class StageState(NamedTuple):
    """Where a stage has got to, with its μ and its anchor's scale. All but `settled` is stacked over μ."""

    running: Running
    mu: Array
    scale: Array
    settled: Settled


@pytree
class Step:
    """A stage with its trainer settled and its numbers of examples as leaves. A skipped one has no trainer.

    Attributes:
        task: Gives the loss of the stage's last table.
        scored: The task that scores the result, if that is another.
        draws: Its examples.
        position: Decides the trainer's draws.
        length: The number of updates, if it is a leaf and not the trainer's own.
        mu: In a sweep it may hold several values. Results are stacked over them.
        remembers: Whether it passes on the curvature of its objective.
        fresh: None, unless it passes on its trainer's state. Then whether it starts with a new one.
        keeps_anchor: None, unless it passes on its anchor. Then whether it takes the one passed to it.
        sharding: Splits each batch over devices.
        nominal: The share of its rows from each task, unless its source counts them.
        slots: For each of its tasks or groups, the place among those shares. −1 is for one without rows.
    """

    task: Task
    scored: Task | None = None
    draws: Draws | None = None
    feed: Feed | None = None
    trainer: Trainer | None = None
    position: Count = 0
    length: Count | None = None
    mu: Mu | None = None
    anchor: Rescaled | Curvature | None = None
    strengths: Params = None
    remembers: bool = static(default=False)
    fresh: bool | Array | None = None
    keeps_anchor: bool | Array | None = None
    sharding: Sharding | None = static(default=None)
    nominal: Array | np.ndarray | None = None
    slots: tuple[int, ...] = static(default=())

    @property
    def scored_task(self) -> Task:
        return self.task if self.scored is None else self.scored

    @property
    def updates(self) -> Any:
        return 0 if self.trainer is None else self.trainer.steps if self.length is None else self.length

    @property
    def width(self) -> int:
        return max(len(self.slots), 1)

    @property
    def tasks(self) -> list[Task]:
        return [self.scored_task, *(part.task for part in (self.draws.parts if self.draws else ()))]

    @property
    def is_built_in(self) -> bool:
        """Whether it runs no code of the user's, but for a model or a loss."""
        parts = *self.tasks, getattr(self.trainer, "solver", self.trainer), self.feed and self.feed.source
        return all(is_built_in(part) for part in parts if part is not None)

    @property
    def is_plain(self) -> bool:
        """Whether the trainer has quicker ways to validate than to train for each fold."""
        return hasattr(self.trainer, "_is_plain") and self.trainer._is_plain(self.task)  # type: ignore[union-attr]

    @property
    def has_fallback(self) -> bool:
        """Whether `quick` leaves something out, which a fit that fails must then be given."""
        # A choice by folds compiles the whole solver anyway.
        folded = isinstance(self.anchor, Rescaled) and self.task.loss != "squared"
        return self.is_plain and not folded and not isinstance(self.mu, CrossValidated)

    def quick(self) -> "Step":
        return dataclasses.replace(self, trainer=self.trainer._quick()) if self.has_fallback else self  # type: ignore[union-attr]

    def for_training(self) -> "Step":
        """Without what only drawing and reporting need, so that more steps share a program."""
        task = self.task
        if self.trainer is not None and self.is_built_in:
            copied = self.draws is not None and all(part.copied for part in self.draws.parts)
            task = without_unread_rows(task, copied)
        return dataclasses.replace(self, task=task, scored=None, draws=None, nominal=None, slots=())

    def draw(self, key: Array) -> tuple[Group, ...]:
        return () if self.draws is None else self.draws.sample(key)

    def train(self, inputs: Inputs) -> tuple[Trained, Memory]:
        """The whole stage, as one pure function."""
        if self.trainer is None:
            return self._skipped(inputs)
        if hasattr(self.trainer, "_along"):
            return self._along(inputs)
        return self.finish(inputs, self.advance(inputs, self.begin(inputs), 0, self.updates))

    def through(self, inputs: Inputs, stops: Array) -> tuple[Trained, Memory, Params]:
        """The stage as far as the last of some numbers of updates, and what it would give at each."""

        def piece(state: StageState, span: tuple[Array, Array]) -> tuple[StageState, Params]:
            state = self.advance(inputs, state, *span)
            return state, self.current(inputs, state)[0]

        state, passed = loops.scan(piece, self.begin(inputs), (jnp.append(0, stops[:-1]), stops))
        return *self.finish(inputs, state), jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), passed)

    def begin(self, inputs: Inputs, choice: Choice | None = None) -> StageState:
        settled = self._feed.settle(self.task, inputs.sample, inputs.previous)
        mus, scales, _ = (column[:, 0] for column in choice or self._choose(inputs, settled))
        state = StageState(None, mus, scales, settled)  # type: ignore[arg-type]
        return state._replace(
            running=self._each(lambda trainer, problem, _: base.begin(trainer, problem), inputs, state)
        )

    def advance(self, inputs: Inputs, state: StageState, first: Count, last: Count) -> StageState:
        return state._replace(
            running=self._each(functools.partial(base.advance, first=first, last=last), inputs, state)
        )

    def current(self, inputs: Inputs, state: StageState) -> tuple[Params, Array]:
        """What the stage would give if it ended now, and the loss of its latest batch."""
        return self._each(base.solution, inputs, state), state.running.loss

    def finish(self, inputs: Inputs, state: StageState) -> tuple[Trained, Memory]:
        def finish(
            trainer: Trainer, problem: Problem, running: Running
        ) -> tuple[Ending, Params, Array | None]:
            drawn = getattr(problem._source, "drawn", None) if self._feed.source is None else None
            return base.finish(trainer, problem, running), problem.anchor, drawn and drawn(running.source)

        endings, anchors, drawn = self._each(finish, inputs, state)
        problem = self.problem(inputs, state.settled, state.mu[0], state.scale[0])
        trained, memory = self._ended(inputs, problem, endings, state.mu, state.scale)
        memory = memory if self.keeps_anchor is None else memory._replace(anchor=anchors)
        return trained._replace(drawn=drawn), memory if self.fresh is None else memory._replace(
            carry=endings.carry
        )

    def outcome(self, trained: Trained, scores: Scores, width: int) -> Outcome:
        """In NumPy or JAX, with any leading axes."""
        xp, shape = np if isinstance(trained.gap, np.ndarray | np.generic) else jnp, np.shape(trained.gap)
        counts = (
            trained.drawn if trained.drawn is not None else [1.0] if self.nominal is None else self.nominal
        )
        counts = xp.asarray(counts, trained.gap.dtype)
        shares = counts / xp.maximum(counts.sum(axis=-1, keepdims=True), 1e-30)
        slots = np.array([*(self.slots or [-1 if self.trainer is None else 0]), *[-1] * (width - self.width)])
        drawn = xp.broadcast_to(shares[..., slots] * (slots >= 0), (*shape, width)).astype(counts.dtype)
        return Outcome(**trained._asdict() | {"drawn": drawn}, **scores._asdict())

    def problem(
        self, inputs: Inputs, settled: Settled, mu: Array, scale: Array | None, fold: Table | None = None
    ) -> Problem:
        """`fold` takes the place of its last table."""
        feed, key, (tables, _, validation) = (
            self._feed,
            solver_key(inputs.key, self.position),
            self._open(inputs, settled),
        )
        tables[-1] = tables[-1] if fold is None else fold
        start = anchor = (
            inputs.previous
            if self.anchor is None or scale is None
            else parameters.scaled(inputs.previous, scale)
        )
        if self.keeps_anchor is not None and inputs.memory.anchor is not None:
            start, anchor = select(
                self.keeps_anchor, (inputs.previous, inputs.memory.anchor), (start, anchor)
            )
        return Problem(
            start,
            anchor,
            mu,
            self.updates,
            key,
            _table=tables[-1],
            _source=feed.source_of(tables, batch_key(key), settled),
            _batch_size=feed.batch_sizes[-1],
            _first=feed.first,
            _validation=validation,
            _strengths=self.strengths,
            _carried=None if self.fresh is None else inputs.memory.carry,
            _fresh=True if self.fresh is None else self.fresh,
            _traced_shares=feed.traced_shares,
            _sharding=self.sharding,
        )

    @property
    def _feed(self) -> Feed:
        assert self.feed is not None
        return self.feed

    def _open(self, inputs: Inputs, settled: Settled) -> Tables:
        return self._feed.open(self.task, inputs.sample, inputs.previous, settled)

    def _each(
        self, function: Callable[[Trainer, Problem, Running], T], inputs: Inputs, state: StageState
    ) -> T:
        def one(own: tuple[Running, Array, Array]) -> T:
            assert self.trainer is not None
            return function(self.trainer, self.problem(inputs, state.settled, *own[1:]), own[0])

        return each(one, state[:3], parameters.is_array(inputs.previous))

    def _choose(self, inputs: Inputs, settled: Settled) -> Choice:
        def fit(fold: Table, mu: Array, scale: Array) -> Params:
            assert self.trainer is not None
            trainer, problem = lax.stop_gradient(
                (self.trainer, self.problem(inputs, settled, mu, scale, fold))
            )
            return base.solution(
                trainer, problem, base.train(trainer, dataclasses.replace(problem, steps=self.updates))
            )

        tables, own, _ = self._open(inputs, settled)
        assert self.mu is not None
        curvature = inputs.memory.curvature
        return choose(
            self.mu, self.anchor, tables[-1], own, inputs.previous, curvature, None if self.is_plain else fit
        )

    def _along(self, inputs: Inputs) -> tuple[Trained, Memory]:
        """For a trainer that takes all the values of μ at once."""
        settled = self._feed.settle(self.task, inputs.sample, inputs.previous)
        mus, scales, shares = self._choose(inputs, settled)
        curved, problem = isinstance(self.anchor, Curvature), self.problem(inputs, settled, mus[0, 0], None)
        path = Path(
            mus, None if self.anchor is None else scales, shares, inputs.memory.curvature if curved else None
        )
        endings = self.trainer._along(problem, path)  # type: ignore[union-attr]
        if not curved:
            return self._ended(inputs, problem, endings, mus[:, 0], scales[:, 0])
        likeliest = jnp.take_along_axis(mus, jnp.argmax(shares, axis=1, keepdims=True), axis=1)[:, 0]
        return self._ended(inputs, problem, endings, likeliest, matmul(shares, scales[0]))

    def _ended(
        self, inputs: Inputs, problem: Problem, endings: Ending, mus: Array, scales: Array
    ) -> tuple[Trained, Memory]:
        params = jax.tree.map(
            lambda new, old: new if new.dtype == old.dtype else new.astype(old.dtype),
            endings.params,
            inputs.previous,
        )
        converged, memory = endings.converged, _for_each(mus, inputs.memory)
        if isinstance(task := self.task, SelfLabelled):
            rows = inputs.sample[-1].pieces[0].examples[0], self._feed.tables[-1].count
            converged &= ~each(
                lambda own: task._has_collapsed(own, *rows), params, parameters.is_array(params)
            )
        if isinstance(self.anchor, Curvature):
            memory = memory._replace(curvature=endings.carry)
        elif self.remembers:
            memory = memory._replace(curvature=curvatures_at(self.task, problem.batch, params))
        return Trained(
            params, endings.gap.astype(mus.dtype), converged, mus, scales, endings.diverged
        ), memory

    def _skipped(self, inputs: Inputs) -> tuple[Trained, Memory]:
        dtype, finite = parameters.float_type(inputs.previous), parameters.is_finite(inputs.previous)
        zero, one = jnp.zeros((), dtype), jnp.ones((), dtype)
        trained = Trained(inputs.previous, zero, finite, jnp.inf * one, one, ~finite)
        return _for_each(jnp.zeros(jnp.size(0 if self.mu is None else self.mu)), (trained, inputs.memory))  # type: ignore[arg-type]


def blank_memory(steps: Sequence[Step], params: Params) -> Memory:
    """The shapes of what these stages pass on."""
    memory = Memory()
    for step in steps:
        if step.remembers:
            side = hessian.size(get_loss(step.task.loss), params.shape)
            memory = memory._replace(curvature=jax.ShapeDtypeStruct((side, side), params.dtype))  # type: ignore[arg-type]
        if step.fresh is not None and memory.carry is None:
            memory = memory._replace(carry=step.trainer._carry_like(params))  # type: ignore[union-attr]
        if step.keeps_anchor is not None:
            memory = memory._replace(anchor=params)
    return memory


def _for_each(mus: Array, tree: T) -> T:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, mus.shape), tree)
