"""Validation rows that no earlier stage trains on, where stages have tables that may share rows.

Each row has a mark that depends only on its inputs, so it has the same mark in every table. A run reserves
the rows whose marks it hashes below the validation share, in each table that holds them.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cl_theory._core.pytree import identity
from cl_theory._curriculum.lending import Planned
from cl_theory.tasks import Dataset, SelfLabelled, Task
from cl_theory.tasks._mixture import members
from cl_theory.tasks._rows import count_rows, take
from cl_theory.tasks._scoring import in_batches
from cl_theory.tasks._shuffle import mix
from cl_theory.tasks._tables import table_of

_SALT_STREAM = 2**32 - 2
_ODD = np.uint32(0x9E3779B9)


class Reserve(NamedTuple):
    """For each row of a table, its mark, and the greatest validation share of a stage that may draw it."""

    marks: Array
    shares: Array

    def holds(self, key: Array, numbers: Array) -> Array:
        salt = jax.random.bits(jax.random.fold_in(key, jnp.uint32(_SALT_STREAM)), (), jnp.uint32)
        return mix(self.marks[numbers] ^ salt) >> 8 < self.shares[numbers] * 2**24


class Reserves:
    """Each is worked out once, however many curricula ask for it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Array | Reserve] = {}

    def of(self, plan: Sequence[Planned]) -> list[list[Reserve | None]]:
        """For each task of each stage. None is for one that holds nothing back for a later stage."""
        tasks = [members(each.stage.task) for each in plan]
        # Skipped stages count, so that a control validates on the rows that its curriculum does.
        shared = sum(table_of(task) is not None for own in tasks for task in own) > 1
        later: dict[Hashable, tuple[Task, float]] = {}
        found = []
        for each, own in zip(plan[::-1], tasks[::-1], strict=True):
            drawn = [task for task, n in zip(own, each.stage.sizes, strict=True) if n]
            share = getattr(each.trainer, "validation", None)
            if shared and share and drawn and table_of(drawn[-1]) and not isinstance(drawn[-1], SelfLabelled):
                later[_name(drawn[-1]), share] = drawn[-1], share
            found.append([self._reserve(t, later) if later and drawn and table_of(t) else None for t in own])
        return found[::-1]

    def _reserve(self, task: Task, later: dict[Hashable, tuple[Task, float]]) -> Reserve:
        if (name := (_name(task), *later)) not in self._known:
            others = [
                (None if _name(t) == _name(task) else self._marks(t), share) for t, share in later.values()
            ]
            self._known[name] = _reserve(self._marks(task), others)
        return self._known[name]  # type: ignore[return-value]

    def _marks(self, task: Task) -> Array:
        if (name := _name(task)) not in self._known:
            self._known[name] = _marks(_inputs(task))
        return self._known[name]  # type: ignore[return-value]


def _inputs(task: Task) -> object:
    table = table_of(task)
    assert table is not None
    return table.x if isinstance(table, Dataset) else table.train


def _name(task: Task) -> Hashable:
    return identity(_inputs(task))


@jax.jit
def _reserve(marks: Array, others: list[tuple[Array | None, float]]) -> Reserve:
    shares = jnp.zeros(len(marks), jnp.float32)
    for theirs, share in others:
        within = True if theirs is None else jnp.isin(marks, theirs, method="binary_search")
        shares = jnp.maximum(shares, within * jnp.float32(share))
    return Reserve(marks, shares)


@jax.jit
def _marks(rows: object) -> Array:
    """Equal rows of one table are numbered apart. With few distinct ones, whole kinds would be held out."""

    def hashed(_: Array, numbers: Array) -> Array:
        leaves = [leaf.reshape(len(numbers), -1) for leaf in jax.tree.leaves(take(rows, numbers))]
        values = jnp.concatenate([lax.stop_gradient(leaf).astype(jnp.float32) for leaf in leaves], axis=1)
        columns = _ODD * jnp.arange(1, values.shape[1] + 1, dtype=jnp.uint32)
        return jnp.sum(mix(lax.bitcast_convert_type(values, jnp.uint32) + columns), axis=1, dtype=jnp.uint32)

    places = jnp.arange(count_rows("train", rows))
    ordered, order = lax.sort((in_batches(hashed, places), places), num_keys=1)
    repeats = places - lax.cummax(jnp.where(ordered == jnp.roll(ordered, 1), 0, places))
    return jnp.zeros_like(ordered).at[order].set(ordered + _ODD * repeats.astype(jnp.uint32))
