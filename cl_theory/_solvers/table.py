"""The rows that a stage has drawn, of one task or of several whose rows can share a batch."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._core.numerics import Count, at_index, safe_divide, select_rows
from cl_theory._core.pytree import pytree, static
from cl_theory.tasks import Task
from cl_theory.tasks._objective import Rows, objective_of
from cl_theory.tasks._shuffle import Shuffled
from cl_theory.tasks._tables import rows_at

_TINY = 1e-20  # A weight of zero would pass for padding, and get no gradient.


class Batch(NamedTuple):
    """All the examples of a stage, as a `Solver` is given them.

    Attributes:
        x: The inputs, one a row. For a `FromLoss`, its rows.
        y: Their labels, or None for a `FromLoss`.
        weights: 1 for an example, unless its stage has weights or shares, and 0 for the padding that follows.

    Example:
        >>> batch = cl.Batch(jnp.ones((3, 1)), jnp.array([1.0, 3.0, 0.0]), jnp.array([1.0, 1.0, 0.0]))
        >>> print(jnp.average(batch.y, weights=batch.weights))
        2.0
    """

    x: Array
    y: Array
    weights: Array


class Drawn(NamedTuple):
    """Copies of some rows, or else their numbers in a task's table. None for both is the whole table."""

    examples: Rows = None
    numbers: Array | Shuffled | None = None
    weights: Array | None = None

    def take(self, task: Task, positions: Array) -> tuple[Rows, Array | None]:
        weights = None if self.weights is None else self.weights[positions]
        if self.examples is not None:
            return at_index(self.examples, positions), weights
        return rows_at(task, positions if self.numbers is None else self.numbers[positions]), weights


@pytree
class Table:
    """Rows by position. The first `count` are trained on, and any validation rows or padding follow.

    Attributes:
        task: Gives their loss.
        pieces: One, or one for each of `origins` if those tasks' rows are too many to copy.
        capacity: The number of positions.
        sizes: For a mixture, the rows of each of its tasks. They lie end to end.
        shares: Each one's share of the training, with a sum of 1. None gives every row the same.
        order: Moves the positions, where the rows have not been copied.
    """

    task: Task
    pieces: tuple[Drawn, ...]
    count: Count
    capacity: int = static()
    origins: tuple[Task, ...] = ()
    sizes: Array | None = None
    shares: Array | None = None
    order: Array | None = None

    @classmethod
    def of(cls, task: Task, batch: Batch) -> "Table":
        rows = batch.x if objective_of(task).loss is None else batch[:2]
        count = jnp.sum(batch.weights > 0)
        weights = batch.weights * count / jnp.sum(batch.weights)
        return cls(task, (Drawn(rows, None, weights),), count, len(batch.weights))

    @property
    def is_copied(self) -> bool:
        return len(self.pieces) == 1 and self.pieces[0].examples is not None

    @property
    def starts(self) -> Array:
        assert self.sizes is not None
        return jnp.cumsum(self.sizes) - self.sizes

    def part(self, positions: Array) -> Array:
        """Which of a mixture's tasks each row is from."""
        return jnp.sum(positions[:, None] >= self.starts[1:], axis=1)

    def take(self, positions: Array) -> tuple[Rows, Array | None]:
        """The rows, and the weights that their stage gave them."""
        positions = positions if self.order is None else self.order[positions]
        if not self.origins:
            return self.pieces[0].take(self.task, positions)
        part, starts, taken = self.part(positions), self.starts, None
        for index, (task, piece) in enumerate(zip(self.origins, self.pieces, strict=True)):
            own = piece.take(task, jnp.where(part == index, positions - starts[index], 0))
            taken = own if taken is None else select_rows(part == index, own, taken)
        assert taken is not None
        return taken

    def weighed(self, positions: Array, weights: Array | None) -> Array:
        """What these rows count for if all are seen at once: their weights, times their task's share."""
        weights = (positions < self.count) * (1.0 if weights is None else weights + _TINY)
        if self.shares is None or self.sizes is None:
            return weights
        return weights * (safe_divide(self.shares * self.count, self.sizes) + _TINY)[self.part(positions)]

    def batch(self, dtype: jnp.dtype) -> Batch:
        (examples, _, weights), *_ = self.pieces
        x, y = (examples, None) if objective_of(self.task).loss is None else examples
        return Batch(x, y, self.weighed(jnp.arange(self.capacity), weights).astype(dtype))  # type: ignore[arg-type]

    def mean_weight(self, batch: Batch) -> float | Array:
        """Solvers divide by the sum of the weights, so they must be given μ divided by this."""
        return 1 if self.pieces[0].weights is None else jnp.sum(batch.weights) / self.count

    def without_last(self, rows: Count) -> "Table":
        sizes = None if self.sizes is None else self.sizes.at[-1].add(-rows)
        return dataclasses.replace(self, count=self.count - rows, sizes=sizes)

    def reordered(self, order: Array | None = None) -> "Table":
        """The first `count` of an order. Copies follow, to keep the others out of batch statistics."""
        places = jnp.arange(self.capacity) % self.count
        order = places if order is None else order[places]
        if not self.is_copied:
            return dataclasses.replace(self, order=order if self.order is None else self.order[order])
        return dataclasses.replace(self, pieces=jax.tree.map(lambda leaf: leaf[order], self.pieces))
