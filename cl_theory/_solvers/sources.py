"""Which rows each update sees, and what they weigh: a table, a mixture, a sampler, or a user's own source."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core import loops
from cl_theory._core.numerics import Count, safe_divide
from cl_theory._core.pytree import pytree, static
from cl_theory._solvers.table import Table
from cl_theory.samplers import Reducible, Sampler
from cl_theory.tasks._objective import Rows
from cl_theory.tasks._shuffle import in_epochs

SourceState = Any  # A pytree of arrays.
T = TypeVar("T")


class Sample(NamedTuple):
    """The rows of one update.

    Attributes:
        rows: As the stage's task takes them: (x, y), or a `FromLoss`'s own pytree.
        weights: One for each row, or None for ones. The update's loss is the mean of weight times loss.
        chosen: Anything that the source's `update` needs to know of this sample.

    Example:
        >>> print(cl.Sample({"x": jnp.ones((4, 2))}).weights)
        None
    """

    rows: Rows
    weights: Array | None = None
    chosen: Any = None


@runtime_checkable
class Source(Protocol):
    """A pytree with these pure methods, which gives the rows of each update. Pass one to `cl.Stage`.

    Example:
        >>> @jax.tree_util.register_static
        ... class Fresh:
        ...     def init(self, steps):
        ...         return None
        ...     def sample(self, state, key, step, batch_size):
        ...         x = jax.random.normal(key, (batch_size, 2))
        ...         return cl.Sample((x, x[:, 0]))
        ...     def update(self, state, sample, losses):
        ...         return sample.weights, state
        >>> stage = cl.Stage(cl.tasks.LinearRegression(jnp.array([1.0, 0.0])), mu=0.0, source=Fresh())
        >>> solver = cl.Descent(optax.sgd(0.2), steps=50, batch_size=8)
        >>> print(cl.run(cl.Curriculum([stage]), jax.random.key(0), solver).excess_risk < 1e-4)
        [ True]
    """

    def init(self, steps: Count) -> SourceState:
        """The first state, a pytree of arrays, for so many updates."""

    def sample(self, state: SourceState, key: Array, step: Array, batch_size: int | None) -> Sample:
        """The rows of the update with this number. Each update has its own key."""

    def update(self, state: SourceState, sample: Sample, losses: Array) -> tuple[Array | None, SourceState]:
        """The weights to train with, now that each row's loss is known, and the next state."""


@pytree
class TableSource:
    """All the rows alike. `first` updates of its epochs were made by earlier stages."""

    table: Table
    key: Array
    first: Count = 0
    replace: bool = static(default=True)

    def init(self, steps: Count) -> None:
        return None

    def sample(self, state: None, key: Array, step: Array, batch_size: int | None) -> Sample:
        table = self.table
        if batch_size is None:
            ((examples, _, weights),) = table.pieces
            weights = table.weighed(jnp.arange(table.capacity), weights)
            return Sample(examples, weights * (table.capacity / table.count))
        if self.replace:
            return Sample(*table.take(jax.random.randint(key, (batch_size,), 0, table.count)))
        places = jnp.uint32(self.first + step) * batch_size + jnp.arange(batch_size, dtype=jnp.uint32)
        return Sample(*table.take(in_epochs(self.key, places, table.count)))

    def update(self, state: None, sample: Sample, losses: Array) -> tuple[Array | None, None]:
        return sample.weights, state


class _Counts(NamedTuple):
    """For each task, the rows or the turns that it has had in this stage, and in those that lent to it."""

    drawn: Array
    before: Array


@pytree
class MixtureSource:
    """A batch takes each task's share of rows, by systematic sampling, and then draws within each task."""

    table: Table
    key: Array
    first: Count
    replace: bool = static()
    batch_size: int = static()

    def init(self, steps: Count) -> _Counts:
        none = jnp.zeros(len(self._shares), jnp.uint32)
        if self.replace:
            return _Counts(none, none)
        return _Counts(none, loops.fori_loop(0, self.first, lambda at, sums: sums + self._counts(at), none))

    def sample(self, state: _Counts, key: Array, step: Array, batch_size: int | None) -> Sample:
        table, counts, slots = self.table, self._counts(self.first + step), jnp.arange(self.batch_size)
        assert table.sizes is not None
        ends = jnp.cumsum(counts).astype(int)
        part = jnp.sum(slots[:, None] >= ends[:-1], axis=1)
        if self.replace:
            within = jax.random.randint(key, slots.shape, 0, table.sizes[part])
        else:
            places = (state.before + state.drawn + counts)[part] - (ends[part] - slots).astype(jnp.uint32)
            within = in_epochs(self.key, places, table.sizes[part], part)
        rows, weights = table.take(table.starts[part] + within)
        ratios = _ones_with_gradient(self._shares)[part]
        return Sample(rows, ratios if weights is None else ratios * weights, counts)

    def update(self, state: _Counts, sample: Sample, losses: Array) -> tuple[Array | None, _Counts]:
        return sample.weights, state._replace(drawn=state.drawn + sample.chosen)

    def drawn(self, state: _Counts) -> Array:
        return state.drawn

    @property
    def _shares(self) -> Array:
        assert self.table.shares is not None
        return self.table.shares

    def _counts(self, step: Count) -> Array:
        return _dealt(self._shares, self.batch_size, self.key, step)


class _Sampling(NamedTuple):
    sampler_state: SourceState
    idle: Array  # The updates in which it kept no row.
    drawn: Array | None


@pytree
class SamplerSource:
    """A sampler over so many `rows`. `groups` has each one's group, if draws are counted by group."""

    table: Table
    sampler: Sampler
    groups: Array | None
    group_count: int = static()
    rows: int = static()
    batch_size: int = static()

    @property
    def shortlists(self) -> bool:
        """Whether it draws more rows than a batch, of which the weightiest are trained on."""
        return isinstance(self.sampler, Reducible)

    def init(self, steps: Count) -> _Sampling:
        first = jax.tree.map(jnp.asarray, self.sampler.init(self.rows, steps))  # type: ignore[arg-type]
        drawn = None if self.groups is None else jnp.zeros(self.group_count, jnp.uint32)
        return _Sampling(first, jnp.int32(0), drawn)

    def sample(self, state: _Sampling, key: Array, step: Array, batch_size: int | None) -> Sample:
        chosen = self.sampler.sample(state.sampler_state, key, self.batch_size)
        return Sample(*self.table.take(chosen % self.table.count), chosen)

    def update(self, state: _Sampling, sample: Sample, losses: Array) -> tuple[Array, _Sampling]:
        weights, after = lax.stop_gradient(self.sampler.update(state.sampler_state, sample.chosen, losses))
        drawn = state.drawn
        if drawn is not None and self.groups is not None:
            drawn = drawn.at[self.groups[sample.chosen]].add(1)
        state = _Sampling(after, state.idle + ~jnp.any(weights > 0), drawn)
        weights = safe_divide(
            weights * (self.batch_size if self.shortlists else len(weights)), jnp.sum(weights)
        )
        return weights if sample.weights is None else weights * sample.weights, state

    def drawn(self, state: _Sampling) -> Array | None:
        return state.drawn


class Turn(NamedTuple):
    """What an update draws from: a source in some state, at its own step, and a factor on its weights."""

    source: Source
    table: Table
    state: SourceState
    step: Array
    batch_size: int | None
    factor: Array | None = None


@pytree
class Turns:
    """Sources whose rows cannot share a batch. Each has its share of the updates."""

    sources: tuple[TableSource | MixtureSource, ...]
    shares: Array
    key: Array
    first: Count
    batch_sizes: tuple[int | None, ...] = static()

    def init(self, steps: Count) -> tuple[_Counts, tuple[SourceState, ...]]:
        none = jnp.zeros(len(self.sources), jnp.uint32)
        before = loops.fori_loop(0, self.first, lambda at, sums: sums + self._turn(at), none)
        states = tuple(self._source(index, before).init(steps) for index in range(len(self.sources)))
        return _Counts(none, before), states

    def take_turn(
        self, state: SourceState, step: Array, update: Callable[[Turn], tuple[T, SourceState]]
    ) -> tuple[T, SourceState]:
        (counts, states), turn = state, self._turn(self.first + step)

        def branch(index: int) -> tuple[T, tuple[SourceState, ...]]:
            source, own_step = self._source(index, counts.before), counts.drawn[index].astype(jnp.int32)
            factor = _ones_with_gradient(self.shares)[index]
            found, after = update(
                Turn(source, source.table, states[index], own_step, self.batch_sizes[index], factor)
            )
            return found, (*states[:index], after, *states[index + 1 :])

        branches = [functools.partial(branch, index) for index in range(len(self.sources))]
        found, states = loops.switch(jnp.argmax(turn), branches)
        return found, (counts._replace(drawn=counts.drawn + turn), states)

    def drawn(self, state: SourceState) -> Array:
        def rows(index: int) -> Array:
            source = self.sources[index]
            if isinstance(source, MixtureSource):
                return source.drawn(state[1][index]).astype(float)
            size, shares = self.batch_sizes[index] or source.table.count, source.table.shares
            return state[0].drawn[index].astype(float) * size * (jnp.ones(1) if shares is None else shares)

        return jnp.concatenate(list(map(rows, range(len(self.sources)))))

    def _source(self, index: int, before: Array) -> TableSource | MixtureSource:
        return dataclasses.replace(self.sources[index], first=before[index].astype(jnp.int32))

    def _turn(self, step: Count) -> Array:
        return _dealt(self.shares, 1, jax.random.fold_in(self.key, 2**32 - 2), step)


def _dealt(shares: Array, places: int, key: Array, step: Count) -> Array:
    """How many of so many places each share gets. Multiples of the golden ratio even out the rounding."""
    start = jax.random.bits(jax.random.fold_in(key, 2**32 - 1), (), jnp.uint32)
    offset = ((start + jnp.uint32(step) * jnp.uint32(0x9E3779B9)) >> 8).astype(jnp.float32) / 2**24
    totals = jnp.cumsum(lax.stop_gradient(shares))
    exact = places * safe_divide(totals, totals[-1])
    # The offset meets the fraction alone, so that it keeps its digits however large the batch is.
    ends = jnp.floor(exact) + (exact - jnp.floor(exact) > offset)
    return jnp.diff(jnp.where(totals == totals[-1], places, ends), prepend=0).astype(jnp.uint32)


def _ones_with_gradient(shares: Array) -> Array:
    """Rows are drawn by the shares, so their weight is 1. Its derivative is that of their chance."""
    return 1 + safe_divide(shares - lax.stop_gradient(shares), lax.stop_gradient(shares))
