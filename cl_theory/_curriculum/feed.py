"""From the rows that a run has drawn for a stage to the source that its trainer reads."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._core.numerics import Count, at_index, without_derivative
from cl_theory._core.parameters import Params, float_type
from cl_theory._core.pytree import pytree, static
from cl_theory._curriculum.draws import Group
from cl_theory._solvers.problem import Validation
from cl_theory._solvers.sources import MixtureSource, SamplerSource, Source, TableSource, Turns
from cl_theory._solvers.table import Drawn, Table
from cl_theory._solvers.validation import held_count, hold_out
from cl_theory.samplers import Mixer, Sampler
from cl_theory.tasks import SelfLabelled, Task
from cl_theory.tasks._objective import is_linear, objective_of

Settled = (
    Any  # What a stage works out once at its start: its sampler in the order of its rows, or its own labels.
)
_NO_DERIVATIVE = (
    "A sampler's choices have no derivative. Sweep its numbers, or learn Stage(weights=) instead."
)


@pytree
class Sampling:
    """A sampler for so many `rows`. The leaves marked in `by_row` follow the draw of the stage's rows."""

    sampler: Sampler
    rows: int = static()
    by_row: tuple[bool, ...] = static()

    def in_order(self, table: Table) -> Sampler:
        leaves, structure = jax.tree.flatten(without_derivative(self.sampler, _NO_DERIVATIVE))
        places, numbers = jnp.arange(self.rows) % table.count, table.pieces[0].numbers
        pairs = zip(map(jnp.asarray, leaves), self.by_row, strict=True)
        return jax.tree.unflatten(structure, [leaf[numbers[places]] if own else leaf for leaf, own in pairs])  # type: ignore[index]


class Tables(NamedTuple):
    """What is trained on, the rows of the last task among them, and what is held out."""

    tables: list[Table]
    own: Count
    validation: Validation | None


@pytree
class Feed:
    """All that the runs of a stage have in common.

    Attributes:
        tables: One for each kind of rows, still without them. The last is that of the step's own task.
        shares: If there are several, each one's share of the updates.
        own: The rows of the last task, if it is not the only one of its table and some are to be held out.
        first: The updates that earlier stages made on these rows.
        held: The share to hold out for early stopping, and the most rows that this can be.
        traced_shares: Whether the shares might be differentiated.
    """

    tables: tuple[Table, ...]
    batch_sizes: tuple[int | None, ...] = static()
    replace: bool = static()
    shares: Array | None = None
    own: Count | None = None
    first: Count = 0
    held: tuple[float, int] | None = static(default=None)
    sampling: Sampling | None = None
    source: Source | None = None
    traced_shares: bool = static(default=False)

    def settle(self, task: Task, groups: Sequence[Group], previous: Params) -> Settled:
        if isinstance(task, SelfLabelled):
            table = self._filled(task, groups, previous)[-1]
            table = table if groups[-1].reserved is None else table.without_last(groups[-1].reserved[-1])
            x, y = table.pieces[0].examples
            return task._labels(previous, x, y, table.count)
        return self.sampling and self.sampling.in_order(self.open(task, groups, previous, None).tables[-1])

    def open(self, task: Task, groups: Sequence[Group], previous: Params, settled: Settled) -> Tables:
        tables, validation = self._filled(task, groups, previous), None
        reserved = [None if group.reserved is None else group.reserved[-1] for group in groups]
        own = self.tables[-1].count if self.own is None else self.own
        # Reserved rows serve this stage's own early stopping, unless it has no true labels for them.
        validates = self.held is not None and reserved[-1] is not None and not isinstance(task, SelfLabelled)
        for index, held in enumerate(reserved):
            if held is not None and not (validates and index == len(tables) - 1):
                tables[index] = tables[index].without_last(held)
                tables[index] = (
                    tables[index].reordered() if self.batch_sizes[index] is None else tables[index]
                )
        if isinstance(task, SelfLabelled):
            (order, y), (piece,) = settled, tables[-1].pieces
            labelled = Drawn((piece.examples[0][order], y), None, at_index(piece.weights, order))
            own = task._kept(tables[-1].count)
            tables[-1] = dataclasses.replace(tables[-1], pieces=(labelled,), count=own).reordered()
        elif reserved[-1] is not None and not validates:
            own -= reserved[-1]
        if self.held is not None:
            count = reserved[-1] if validates else held_count(self.held[0], own)
            assert count is not None
            tables[-1], validation = hold_out(tables[-1], count, self.held[1], self.batch_sizes[-1])
            own -= count
        return Tables(tables, own, validation)

    def source_of(self, tables: Sequence[Table], key: Array, settled: Settled) -> Source | Turns:
        if self.source is not None:
            return self.source
        if self.sampling is not None:
            return self._sampled(tables[-1], settled, self.sampling.rows)

        def source(index: int) -> TableSource | MixtureSource:
            table, size = tables[index], self.batch_sizes[index]
            own = key if len(tables) == 1 else jax.random.fold_in(key, index)
            if table.shares is None or size is None:
                return TableSource(table, own, self.first, self.replace)
            return MixtureSource(table, own, self.first, self.replace, size)

        if self.shares is None:
            return source(0)
        return Turns(tuple(map(source, range(len(tables)))), self.shares, key, self.first, self.batch_sizes)

    def _sampled(self, table: Table, sampler: Sampler, rows: int) -> SamplerSource:
        groups, count = None, 0
        if isinstance(sampler, Mixer):
            groups, count = sampler.groups.of_row, sampler.groups.count
        elif table.sizes is not None:
            groups, count = table.part(jnp.arange(rows) % table.count), len(table.sizes)
        return SamplerSource(table, sampler, groups, count, rows, self.batch_sizes[-1] or 1)

    def _filled(self, task: Task, groups: Sequence[Group], like: Params) -> list[Table]:
        """The rows reserved from each table's last task are still in it, at its end."""

        def filled(table: Table, group: Group) -> Table:
            own, pieces = task if table.task is None else table.task, group.pieces
            if objective_of(own).loss is not None and pieces[0].examples is not None:
                x, y = pieces[0].examples
                # Whole numbers may be a network's tokens.
                x = (
                    x.astype(float_type(like))
                    if is_linear(own) or jnp.issubdtype(x.dtype, jnp.floating)
                    else x
                )
                pieces = (pieces[0]._replace(examples=(x, y)), *pieces[1:])
            table = dataclasses.replace(table, task=own, pieces=pieces)
            if group.reserved is None:
                return table
            gone = group.reserved.at[-1].set(0)
            sizes = None if table.sizes is None else table.sizes - gone
            return dataclasses.replace(table, count=table.count - jnp.sum(gone), sizes=sizes)

        return list(map(filled, self.tables, groups))
