"""A run's random streams, and the examples that a stage draws from its own."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._core.numerics import Count, at_index
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import pytree, static
from cl_theory._curriculum.reserved import Reserve
from cl_theory._solvers.table import Drawn
from cl_theory.tasks import Task
from cl_theory.tasks._objective import Rows, objective_of
from cl_theory.tasks._shuffle import Shuffled, shuffled_prefix
from cl_theory.tasks._tables import rows_at, table_of

_SOLVER_STREAM, _INIT_STREAM = 2**31, 2**32 - 1  # Folded into a run's key, clear of any stage's position.
_MAX_LISTED = 1 << 22  # Of more rows, the order is worked out a batch at a time.


@pytree
class Part:
    """n examples of a task, drawn as `capacity` of them from the stream `position`.

    Attributes:
        copied: Whether to copy the rows, or only to note their numbers.
        shuffled: False takes all of a table's rows as they lie, where their order makes no difference.
        weights: One for each of the task's training rows.
        reserve: Which of them are for validation. Those are put last.
        offset: Where its rows begin among those of its stage, if a sampler needs their numbers.
    """

    task: Task
    n: Count
    position: Count
    capacity: int = static()
    copied: bool = static(default=True)
    shuffled: bool = static(default=True)
    weights: Array | None = None
    reserve: Reserve | None = None
    offset: Count | None = None

    def draw(self, key: Array, normals: Array | None) -> tuple[Drawn, Array | None]:
        """The rows, and how many of the first n are reserved."""
        own, table, places = part_key(key, self.position), table_of(self.task), jnp.arange(self.capacity)
        bare = self.weights is None and self.reserve is None and self.offset is None
        if bare and not self.copied and table is not None:
            if not self.shuffled:
                return Drawn(), None
            lazy = Shuffled(own, table.rows)
            return Drawn(None, lazy[places] if self.capacity <= _MAX_LISTED else lazy), None
        numbers = (
            places if table is None or not self.shuffled else shuffled_prefix(own, self.capacity, table.rows)
        )
        weights = None if self.weights is None else self.weights.at[numbers].get(mode="clip")
        kept = numbers + self.offset if self.offset is not None else None if self.copied else numbers
        drawn = Drawn(self._examples(own, normals) if self.copied else None, kept, weights)
        if self.reserve is None:
            return drawn, None
        held = self.reserve.holds(key, numbers) & (places < self.n)
        order = jnp.argsort(jnp.where(places < self.n, held, 2), stable=True)
        return at_index(drawn, order), jnp.minimum(jnp.sum(held), self.n - 1)

    def _examples(self, key: Array, normals: Array | None) -> Rows:
        if normals is not None:
            return self.task._examples(normals[: self.capacity])  # type: ignore[attr-defined]
        if not self.shuffled:
            return rows_at(self.task, jnp.arange(self.capacity))
        examples = self.task.sample(key, self.capacity)
        return examples[0] if objective_of(self.task).loss is None else examples


class Group(NamedTuple):
    """The rows of one table, and for each of its tasks how many are reserved for validation."""

    pieces: tuple[Drawn, ...]
    reserved: Array | None


@pytree
class Draws:
    """The parts of each of a stage's tables: end to end in so many rows, or apart if that is None."""

    groups: tuple[tuple[Part, ...], ...]
    capacities: tuple[int | None, ...] = static()

    @property
    def parts(self) -> list[Part]:
        return [part for group in self.groups for part in group]

    def sample(self, key: Array, normals: Sequence[Array | None] = ()) -> tuple[Group, ...]:
        """`normals` may hold each part's standard normal draws, if they have been made already."""
        given, found = iter(normals), []
        for parts, capacity in zip(self.groups, self.capacities, strict=True):
            pieces, reserved = zip(*(part.draw(key, next(given, None)) for part in parts), strict=True)
            counts = [0 if each is None else each for each in reserved]
            if capacity is not None and (len(parts) > 1 or parts[0].capacity != capacity):
                pieces = (_joined(parts, pieces, counts, capacity),)
            found.append(Group(pieces, None if all(each is None for each in reserved) else jnp.array(counts)))
        return tuple(found)


def _joined(
    parts: Sequence[Part], pieces: Sequence[Drawn], reserved: Sequence[Count], capacity: int
) -> Drawn:
    if (loss := objective_of(parts[-1].task).loss) is not None and loss.labels == "binary" and len(parts) > 1:
        # One table may write the negative class as 0, another as −1.
        pieces = [piece._replace(examples=(piece.examples[0], piece.examples[1] > 0)) for piece in pieces]
    # Each row takes its place among the parts, past the reserved rows and the padding of those before.
    rows = places = jnp.arange(capacity)
    end: Count = 0
    for part, held in zip(parts[:-1], reserved, strict=False):
        end += part.n - held
        places += jnp.where(rows >= end, part.capacity - part.n + held, 0)
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays).at[places].get(mode="clip"), *pieces)


def threefry(key: Array) -> Array:
    """Under vmap the rbg generators draw from the first lane's key alone, which would tie runs together."""
    data = jax.random.key_data(key)
    return key if data.shape[-1] == 2 else jax.random.wrap_key_data(data[..., :2], impl="threefry2x32")


def part_key(key: Array, position: Count) -> Array:
    return jax.random.fold_in(key, position)


def solver_key(key: Array, position: Count) -> Array:
    return jax.random.fold_in(key, jnp.uint32(_SOLVER_STREAM) + jnp.uint32(position))


def first_anchor(task: Task, init: Params | None, key: Array) -> Params:
    return task.init(jax.random.fold_in(key, jnp.uint32(_INIT_STREAM))) if init is None else init
