"""What a trainer is given: a stage's problem, and one update's share of it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Sharding

from cl_theory._core import loops
from cl_theory._core.numerics import Count, at_index, safe_divide
from cl_theory._core.parameters import Params, float_type, squared_distance, trainable, with_trainable
from cl_theory._core.pytree import pytree, static
from cl_theory._solvers.sources import SamplerSource, Source, SourceState, Turn, Turns
from cl_theory._solvers.table import Batch, Table
from cl_theory.tasks import Task
from cl_theory.tasks._objective import Rows, objective_of
from cl_theory.tasks._scoring import in_batches


class Validation(NamedTuple):
    """Rows that are not trained on: some positions in a table, and whether each is one and no padding."""

    table: Table
    positions: Array
    real: Array

    def loss(self, params: Params) -> tuple[Array, Array]:
        """In evaluation mode: the mean of the finite losses, or ∞ if there is none, and how many are not."""
        table, params = lax.stop_gradient((self.table, params))

        def losses(_: Array, positions: Array) -> tuple[Array, Array]:
            rows, weights = table.take(positions)
            sums, counts = objective_of(table.task).losses(params, rows, None)[0]
            weights = jnp.ones(len(positions)) if weights is None else weights
            return weights * sums, weights if counts is None else weights * counts

        (sums, counts), dtype = in_batches(losses, self.positions), float_type(params)
        used = self.real & jnp.isfinite(sums)
        total, count = (jnp.sum(jnp.where(used, each, 0), dtype=dtype) for each in (sums, counts))
        return jnp.where(count > 0, total / count, jnp.inf), jnp.sum(self.real & ~used)


@pytree
class Problem:
    """A stage, as a `Trainer` sees it: minimise the loss + mu/2 · ‖w − anchor‖², from `start`.

    Attributes:
        start: The parameters to begin with.
        anchor: The centre of the penalty. It is `start` too, except in a control that spans several stages.
        mu: Its strength. If it is infinite the stage gives its anchor, whatever the trainer does.
        steps: The number of updates that will be made.
        key: For any random draws of the trainer's own.

    Example:
        >>> @jax.tree_util.register_static
        ... class Ridge:
        ...     steps = 1
        ...     def init(self, problem):
        ...         return problem.start
        ...     def advance(self, problem, params, update):
        ...         x, y, weights = problem.batch
        ...         return cl.solve(x, y, "squared", problem.mu, problem.anchor, weights).params, None
        ...     def solution(self, problem, params):
        ...         return params
        >>> stage = cl.Stage(cl.tasks.LinearRegression(jnp.array([1.0, 0.0])), n=30, mu=1e-3)
        >>> print(cl.run(cl.Curriculum([stage]), jax.random.key(0), Ridge()).excess_risk < 0.01)
        [ True]
    """

    start: Params
    anchor: Params
    mu: Array
    steps: Count
    key: Array
    _table: Table  # The rows of the stage's last task, and of any that share its batches.
    _source: Source | Turns
    _batch_size: int | None = static()
    _first: Count = 0  # The updates that earlier stages made on these rows.
    _validation: Validation | None = None
    _strengths: Params = None
    _carried: Any = None  # What the stage before passed on. It is used unless `_fresh`.
    _fresh: bool | Array = True
    _traced_shares: bool = static(default=False)
    _sharding: Sharding | None = static(default=None)  # Splits each batch over devices.

    @property
    def task(self) -> Task:
        """The task whose loss is trained on. For a mixture, its last."""
        return self._table.task

    @property
    def batch(self) -> Batch:
        """All the stage's examples at once, for a trainer that has no `batch_size`."""
        return self._table.batch(float_type(self.anchor))

    def penalty(self, params: Params) -> Array:
        """mu/2 · ‖params − anchor‖², with the stage's strengths."""
        mu = jnp.where(self.mu == jnp.inf, 1, self.mu)
        return mu / 2 * squared_distance(params, self.anchor, self._strengths)

    def _tables(self) -> list[tuple[Table, float | Array]]:
        """Each table that it trains on, with its share of the updates. A user's own source has none."""
        if isinstance(source := self._source, Turns):
            return [(each.table, source.shares[index]) for index, each in enumerate(source.sources)]
        return [(self._table, 1.0)] if isinstance(getattr(source, "table", None), Table) else []


def batch_key(key: Array) -> Array:
    return jax.random.split(key, 3)[0]


class Pass(NamedTuple):
    """What a forward pass leaves besides its value.

    `params` have their new state, such as batch statistics, and `loss` is without the penalty.
    """

    params: Params
    loss: Array
    rows: Rows
    weights: Array | None
    source_state: SourceState


@dataclasses.dataclass(frozen=True)
class Update:
    """One update's batch, as the objective on it.

    Attributes:
        number: Counts the stage's updates from 0.

    Example:
        >>> @jax.tree_util.register_static
        ... class SignDescent:
        ...     steps, batch_size = 20, 8
        ...     def init(self, problem):
        ...         return problem.start
        ...     def advance(self, problem, params, update):
        ...         grad, seen = jax.grad(update.objective, has_aux=True)(params)
        ...         return params - jnp.sign(grad) / (2 + update.number), seen
        ...     def solution(self, problem, params):
        ...         return params
        >>> stage = cl.Stage(cl.tasks.LinearRegression(jnp.array([1.0, 0.0])), n=30, mu=0.0)
        >>> print(cl.run(cl.Curriculum([stage]), jax.random.key(0), SignDescent()).excess_risk < 0.01)
        [ True]
    """

    number: Array
    _problem: Problem
    _turn: Turn

    def objective(self, params: Params, seen: Pass | None = None) -> tuple[Array, Pass]:
        """The batch's loss plus the penalty, and what `advance` must hand back.

        That has `params`, with any new batch statistics, and `loss`. To evaluate other parameters on the
        same batch, as a line search does, pass it in again as `seen`.
        """
        problem, (source, table, state, step, batch_size, _) = self._problem, self._turn
        objective = objective_of(table.task)
        keys = jax.random.split(problem.key, 3)
        batch_key, model_key = (jax.random.fold_in(keys[i], problem._first + self.number) for i in (0, 2))
        if seen is not None:
            losses, after = objective.losses(params, seen.rows, model_key)
            return (loss := losses.mean(seen.weights)) + problem.penalty(params), seen._replace(loss=loss)

        sample = source.sample(state, batch_key, step, batch_size)
        rows = self._split(sample.rows)
        if isinstance(source, SamplerSource) and source.shortlists:
            scores = objective.losses(lax.stop_gradient(params), rows, None)[0].per_row
            weights, state = source.update(state, sample, scores)
            weights, places = lax.top_k(weights, source.batch_size)
            losses, after = objective.losses(params, rows := self._split(at_index(rows, places)), model_key)
        else:
            losses, after = objective.losses(params, rows, model_key)
            weights, state = source.update(state, sample, lax.stop_gradient(losses.per_row))  # type: ignore[assignment]
        if (factor := self._turn.factor) is not None:
            weights = factor * (jnp.ones_like(losses.sums) if weights is None else weights)
        value = (loss := losses.mean(weights)) + problem.penalty(params)
        if problem._traced_shares:
            value += _undrawn(problem, params, batch_key)
        return value, Pass(after, loss, rows, weights, state)

    def _split(self, rows: Rows) -> Rows:
        sharding = self._problem._sharding
        return rows if sharding is None else lax.with_sharding_constraint(rows, sharding)


def _undrawn(problem: Problem, params: Params, key: Array) -> Array:
    """Zero. A task with no share is never drawn, so this gives its share a derivative, from one row.

    It is computed only when the shares are differentiated, and one of them is zero.
    """
    tables, fixed = problem._tables(), lax.stop_gradient(params)
    shares = [turns * (jnp.ones(1) if table.shares is None else table.shares) for table, turns in tables]

    def loss(w: Params) -> Array:
        total = jnp.zeros((), float_type(params))
        for (table, _), own in zip(tables, shares, strict=True):
            starts, sizes = (0, table.count) if table.sizes is None else (table.starts, table.sizes)
            rows, weights = table.take(starts + jax.random.randint(key, own.shape, 0, sizes))
            sums, counts = objective_of(table.task).losses(with_trainable(fixed, w), rows, None)[0]
            sums = sums if counts is None else safe_divide(sums, jnp.mean(counts))
            total += jnp.sum(jnp.where(own == 0, own, 0) * (sums if weights is None else weights * sums))
        return total

    w = trainable(fixed)
    slopes = loops.cond(
        jnp.any(jnp.concatenate(shares) == 0), jax.grad(loss), lambda w: jax.tree.map(jnp.zeros_like, w), w
    )
    products = jax.tree.map(lambda slope, w: jnp.sum(_known_zero(slope) * w), slopes, trainable(params))
    return sum(jax.tree.leaves(products))  # type: ignore[return-value]


@jax.custom_jvp
def _known_zero(value: Array) -> Array:
    """XLA drops what it took to compute `value`, unless its derivative is wanted. vmap still sees it."""
    return lax.select(jnp.zeros(value.shape, bool), value, jnp.zeros_like(value))


_known_zero.defjvp(lambda primals, tangents: (_known_zero(*primals), tangents[0]))
