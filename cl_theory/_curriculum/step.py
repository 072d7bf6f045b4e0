"""A stage in the form that is compiled, and the one way to run it. Similar stages share one program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._convex import Fit, hessian
from cl_theory._core import parameters
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import at_index, matmul, vectorised
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import pytree, static
from cl_theory._curriculum.anchors import Curvature, Rescaled
from cl_theory._curriculum.choose import Choice, choose
from cl_theory._curriculum.draws import Draws, part_key, solver_key
from cl_theory._solvers import optimizers, tuning
from cl_theory._solvers.base import Batch, PathSolver
from cl_theory._solvers.batches import Source, only_first
from cl_theory._solvers.choices import CrossValidated
from cl_theory._solvers.descent import is_stepwise
from cl_theory._solvers.descent_steps import Descending, State, hold_out
from cl_theory._solvers.exact import Exact
from cl_theory.tasks import SelfLabelled, Task
from cl_theory.tasks._base import params_like
from cl_theory.tasks._objective import has_plain_loss, is_linear
from cl_theory.tasks._shuffle import shuffled_prefix
from cl_theory.tasks._tables import table_of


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


class Trained(NamedTuple):
    """The part of an `Outcome` that needs no scoring."""

    params: Params
    gap: Array
    converged: Array
    stage_mu: Array
    anchor_scale: Array


class Memory(NamedTuple):
    """What a stage passes on besides its solution, if a later one needs it."""

    curvature: Any = None
    optimizer_state: Any = None


class Inputs(NamedTuple):
    """What one run brings to a stage."""

    sample: Any
    previous: Params
    memory: Memory
    key: Array
    position: ArrayLike


class StageState(NamedTuple):
    """A descent's state and its anchor's scale, stacked over μ."""

    state: State
    scale: Array


@pytree
class Turn:
    """A replayed stage whose rows cannot join the others, so that it has updates of its own."""

    task: Task
    examples: Any
    batch_size: int | None = static()


@pytree
class Sampling:
    """A sampler for so many `rows`. The leaves marked in `by_row` follow a table, and so its draw."""

    sampler: Any
    position: Any
    rows: int = static()
    by_row: tuple[bool, ...] = static()

    def in_order(self, task: Task, key: Array, position: ArrayLike) -> Any:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, self.sampler))
        if any(self.by_row) and (table := table_of(task)) is not None:
            own = part_key(key, position if self.position is None else self.position)
            order = shuffled_prefix(own, self.rows, table.rows)
            leaves = [
                leaf[order] if follows else leaf for leaf, follows in zip(leaves, self.by_row, strict=True)
            ]
        return jax.tree.unflatten(structure, leaves)


@pytree
class Step:
    """A stage with its solver settled and its numbers of examples as leaves. A skipped one has no solver.

    Attributes:
        draws: Its examples, unless a sweep draws them apart.
        examples: It trains on the first so many. The last `own` of those, at most `max_own`, are not
            replayed.
        mu: In a sweep it may hold several values. Results are stacked over them.
        ends, shares: Where each part's rows end, and the weight of each of them. With `turns`, no ends, and
            each part's share of the updates.
        remembers: Whether it passes on the curvature of its objective.
        fresh: None, unless it passes on its optimiser's state. Then whether it starts with a new one.
        sharding: Splits each batch over devices.
    """

    task: Task
    draws: Draws | None = None
    examples: Any = None
    mu: Any = None
    solver: Any = None
    anchor: Rescaled | Curvature | None = None
    strengths: Any = None
    sampling: Sampling | None = None
    own: Any = None
    max_own: int = static(default=0)
    turns: tuple[Turn, ...] = ()
    ends: tuple[Any, ...] = ()
    shares: tuple[Any, ...] = ()
    remembers: bool = static(default=False)
    fresh: Any = None
    sharding: Any = static(default=None)

    @property
    def updates(self) -> Any:
        """A stage that is trained in one piece counts as one update."""
        return self.solver.steps if is_stepwise(self.solver) else int(self.solver is not None)

    @property
    def has_fallback(self) -> bool:
        """Whether `first_order` leaves something out, which a fit that fails must then be given."""
        plain = type(self.solver) is Exact and self.solver.radius is None and has_plain_loss(self.task)
        # A choice by folds compiles the whole solver anyway.
        folded = isinstance(self.anchor, Rescaled) and self.task.loss != "squared"
        return plain and not folded and not isinstance(self.mu, CrossValidated)

    def draw(self, key: Array, position: ArrayLike) -> Any:
        return None if self.draws is None else self.draws.sample(key, position)

    def train(self, inputs: Inputs, first_order: bool = False) -> tuple[Trained, Memory]:
        """As one pure function."""

        def call(method: Any, *more: Any) -> Any:
            return method(self, inputs, first_order) if method is Step.solve else method(self, inputs, *more)

        return run_stage(self, call, lambda begin: self.advance(inputs, begin(), 0, self.updates))

    def begin(self, inputs: Inputs, choice: Choice | None = None) -> StageState:
        mus, scales, _ = jax.tree.map(lambda each: each[:, 0], choice or self.choose(inputs))
        descending = self.descending(inputs, rows := self._settled(inputs))
        return StageState(
            each(
                self.task,
                lambda pair: self._begin(descending, inputs, *pair)._replace(rows=rows),
                (mus, scales),
            ),
            scales,
        )

    def advance(
        self, inputs: Inputs, stage_state: StageState, first: ArrayLike, last: ArrayLike
    ) -> StageState:
        def advance(state: State) -> State:
            return self.descending(inputs, state.rows).advance(state, first, last)

        return stage_state._replace(state=each(self.task, advance, stage_state.state))

    def finish(
        self, inputs: Inputs, stage_state: StageState, may_collapse: bool = False
    ) -> tuple[Trained, Memory]:
        state = stage_state.state
        fits = each(
            self.task, lambda state: self.descending(inputs, state.rows).finish(state, may_collapse), state
        )
        memory = _for_each(state.mu, inputs.memory)
        memory = memory if self.fresh is None else memory._replace(optimizer_state=state.optimizer_state)
        if self.remembers:
            memory = memory._replace(curvature=self._hessians(self.batch(inputs), fits.params))
        return _trained(fits, state.mu, stage_state.scale, inputs.previous), memory

    def solve(self, inputs: Inputs, first_order: bool = False) -> tuple[Trained, Memory]:
        """For a solver that trains a stage in one piece, or for none."""
        previous, dtype = inputs.previous, parameters.float_type(inputs.previous)
        if self.solver is None:
            mus = jnp.full(jnp.size(0 if self.mu is None else self.mu), jnp.inf, dtype)
            unchanged = Fit(previous, jnp.zeros(()), parameters.is_finite(previous), jnp.int32(0))
            return _trained(_for_each(mus, unchanged), mus, jnp.ones_like(mus), previous), _for_each(
                mus, inputs.memory
            )

        batch, choice, first_order = (
            self.batch(inputs),
            self.choose(inputs),
            first_order and self.has_fallback,
        )
        memory, (mus, scales, _) = (
            _for_each(choice.mus[:, 0], inputs.memory),
            (column[:, 0] for column in choice),
        )
        if isinstance(self.anchor, Curvature):
            fits, curvature, mus, scales = self._curved(batch, inputs, choice, first_order)
            return _trained(fits, mus, scales, previous), memory._replace(curvature=curvature)
        fits = self._fit(batch, previous, mus, scales, solver_key(inputs.key, inputs.position), first_order)
        memory = memory._replace(curvature=self._hessians(batch, fits.params)) if self.remembers else memory
        return _trained(fits, mus, scales, previous), memory

    def choose(self, inputs: Inputs) -> Choice:
        def fit(batch: Batch, mu: Array, scale: Array) -> Params:
            if not is_stepwise(self.solver):
                key = solver_key(inputs.key, inputs.position)
                return self.solver.fit(self.task, batch, self._scaled(inputs.previous, scale), mu, key).params
            descending = self.descending(inputs, None, batch)
            return descending.advance(self._begin(descending, inputs, mu, scale), 0, self.updates).solution

        return choose(self, self.batch(inputs), inputs.previous, inputs.memory.curvature, fit)

    def batch(self, inputs: Inputs, labels: Any = None) -> Batch:
        """With `turns`, the stage's own rows alone."""
        batch = _batch(
            self.task, inputs.sample[-1] if self.turns else inputs.sample, self.examples, inputs.previous
        )
        if isinstance(self.task, SelfLabelled):
            order, y = labels or self.task._labels(inputs.previous, batch.x, batch.y, self.examples)
            return only_first(Batch(batch.x[order], y, batch.weights), self.task._kept(self.examples))
        if not self.ends:
            return batch
        parts = jnp.sum(jnp.arange(len(batch.x))[:, None] >= jnp.stack(self.ends)[:-1], axis=1)
        # A weight of zero would pass for padding.
        weights = jnp.maximum(jnp.stack(self.shares).astype(batch.weights.dtype), 1e-20)
        return batch._replace(weights=batch.weights * weights[parts])

    def descending(self, inputs: Inputs, rows: Any, fold: Batch | None = None) -> Descending:
        """`rows` is what the stage settled at its start. `fold` takes the place of its own batch."""
        sampler, labels = (None, rows) if self.sampling is None else (rows, None)
        batch, held = fold or self.batch(inputs, labels), None
        examples = self.examples if fold is None and labels is None else jnp.sum(batch.weights > 0)
        totals = jnp.cumsum(batch.weights) if self.ends else None
        own = Source(self.task, batch, examples, self.solver.batch_size, totals)
        if self.solver.validation:
            own, held = hold_out(
                own, self.solver.validation, self.own - (self.examples - examples), self.max_own
            )
        others = (
            Source(
                turn.task,
                _batch(turn.task, sample, turn.examples, inputs.previous),
                turn.examples,
                turn.batch_size,
            )
            for turn, sample in zip(self.turns, inputs.sample, strict=False)
        )
        key, shares = solver_key(inputs.key, inputs.position), jnp.stack(self.shares) if self.turns else None
        return Descending(
            self.solver, (*others, own), key, shares, held, self.strengths, sampler, self.sharding
        )

    def _begin(self, descending: Descending, inputs: Inputs, mu: Array, scale: Array) -> State:
        anchor = self._scaled(inputs.previous, scale)
        carried = None if self.fresh is None else inputs.memory.optimizer_state
        state = descending.begin(anchor, anchor, mu, carried, self.fresh)
        if self.sampling is None:
            return state
        first = jax.tree.map(jnp.asarray, descending.sampler.init(self.sampling.rows, self.updates))
        return state._replace(sampler_state=first, idle=jnp.int32(0))

    def _settled(self, inputs: Inputs) -> Any:
        if isinstance(self.task, SelfLabelled):
            x, y, _ = _batch(self.task, inputs.sample, self.examples, inputs.previous)
            return self.task._labels(inputs.previous, x, y, self.examples)
        return self.sampling and self.sampling.in_order(self.task, inputs.key, inputs.position)

    def _scaled(self, previous: Params, scale: Array) -> Params:
        return previous if self.anchor is None else parameters.scaled(previous, scale)

    def _fit(
        self, batch: Batch, previous: Params, mus: Array, scales: Array, key: Array, first_order: bool
    ) -> Fit:
        def path(anchor: Params, mus: Array) -> Fit:
            if first_order:
                return self.solver._fit_path(self.task, batch, anchor, mus, None, first_order)
            return self.solver.fit_path(self.task, batch, anchor, mus, key)

        def fit(pair: tuple[Array, Array]) -> Fit:
            if first_order:
                return at_index(path(self._scaled(previous, pair[1]), pair[0][None]), 0)
            return self.solver.fit(self.task, batch, self._scaled(previous, pair[1]), pair[0], key)

        along_a_path = self.anchor is None and isinstance(self.solver, PathSolver)
        return path(previous, mus) if along_a_path else each(self.task, fit, (mus, scales))

    def _curved(self, batch: Batch, inputs: Inputs, choice: Choice, first_order: bool) -> tuple[Any, ...]:
        """The fits, their curvatures, their μ and their decay. Several decays are averaged."""
        previous, before = inputs.previous, inputs.memory.curvature

        def of_decay(pair: tuple[Array, Array]) -> tuple[Fit, Array]:
            mus, decay = pair
            quadratic = tuning.curvature_penalty(previous, before, decay, jnp.sum(batch.weights))
            fits = self.solver._fit_path(self.task, batch, decay * previous, mus, quadratic, first_order)
            return fits, self._hessians(batch, fits.params) + decay * before

        fits, curvatures = vectorised(of_decay, (choice.mus.T, choice.scales[0]))
        mean = functools.partial(jnp.einsum, "md,dm...->m...", choice.shares, precision="highest")
        fits = Fit(
            mean(fits.params), fits.gap.max(axis=0), fits.converged.all(axis=0), fits.steps.sum(axis=0)
        )
        mus = jnp.take_along_axis(choice.mus, jnp.argmax(choice.shares, axis=1, keepdims=True), axis=1)[:, 0]
        return fits, mean(curvatures), mus, matmul(choice.shares, choice.scales[0])

    def _hessians(self, batch: Batch, params: Array) -> Array:
        loss = get_loss(self.task.loss)
        return jax.vmap(lambda w: hessian.dense(loss, batch.x, loss.encode(batch.y, w), batch.weights, w))(
            params
        )


def run_stage(
    step: Step, call: Callable[..., Any], descend: Callable[[Callable[..., StageState]], StageState]
) -> Any:
    """Every driver runs a stage so, and gets its `Trained` and `Memory`.

    `call(method, *more)` applies one of `Step`'s methods to the stage and its inputs: directly, compiled, or
    over seeds. `descend(begin)` takes the updates, with whatever pauses its driver needs.
    """
    if not is_stepwise(step.solver):
        return call(Step.solve)
    return call(Step.finish, descend(functools.partial(call, Step.begin)))


def blank_memory(steps: Sequence[Step], params: Params) -> Memory:
    """The shapes of what these stages pass on."""
    memory = Memory()
    for step in steps:
        if step.remembers:
            side = hessian.size(get_loss(step.task.loss), params.shape)
            memory = memory._replace(curvature=jax.ShapeDtypeStruct((side, side), params.dtype))
        if step.fresh is not None and memory.optimizer_state is None:
            memory = memory._replace(optimizer_state=optimizers.state_like(step.solver, params))
    return memory


def _batch(task: Task, sample: Any, examples: Any, anchor: Params) -> Batch:
    (x, y), dtype = sample, parameters.float_type(anchor)
    # Whole numbers may be a network's tokens.
    x = x.astype(dtype) if is_linear(task) or jnp.issubdtype(x.dtype, jnp.floating) else x
    return Batch(x, y, (jnp.arange(len(x)) < examples).astype(dtype))


def _for_each(mus: Array, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, mus.shape), tree)


def _trained(fits: Fit, mus: Array, scales: Array, like: Params) -> Trained:
    params = jax.tree.map(
        lambda new, old: new if new.dtype == old.dtype else new.astype(old.dtype), fits.params, like
    )
    return Trained(params, fits.gap.astype(mus.dtype), fits.converged, mus, scales)


def score(task: Task, params: Params, previous: Params) -> tuple[Array, ...]:
    """The error, the risk, the excess risk, and the distance moved."""
    dtype = parameters.float_type(previous)
    return *(value.astype(dtype) for value in task.evaluate(params)), parameters.distance(params, previous)


def outcome(trained: Trained, scores: Sequence[Any]) -> Outcome:
    error, risk, excess_risk, distance = scores
    return Outcome(
        **trained._asdict(), error=error, risk=risk, excess_risk=excess_risk, anchor_distance=distance
    )


def is_looped(task: Task) -> bool:
    """On a CPU a loop over networks is faster than a batch of them."""
    return not parameters.is_array(params_like(task)) and jax.default_backend() == "cpu"


def each(task: Task, function: Callable[[Any], Any], stacked: Any) -> Any:
    """Map over μ or seeds."""
    several = len(jax.tree.leaves(stacked)[0]) > 1
    return lax.map(function, stacked) if several and is_looped(task) else vectorised(function, stacked)
