"""Setting a stage's last rows aside, for early stopping."""

from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from cl_theory._core.numerics import Count
from cl_theory._core.parameters import Params
from cl_theory._solvers.base import Trainer
from cl_theory._solvers.problem import Problem, Validation, batch_key
from cl_theory._solvers.sources import TableSource
from cl_theory._solvers.table import Table

N = TypeVar("N", bound=Count)


def held_count(share: float, rows: N) -> N:
    """In whole numbers, so that the host and the device agree. The share is taken to a thousandth."""
    parts = max(round(1000 * share), 1)
    count = rows // 1000 * parts + (rows % 1000 * parts + 500) // 1000
    return count + (count < 1) - (count >= rows)  # type: ignore[return-value]


def hold_out(table: Table, held: Count, most: int, batch_size: int | None) -> tuple[Table, Validation]:
    """The table without its last `held` rows, and up to `most` of those."""
    places, rest = jnp.arange(most), table.without_last(held)
    positions = rest.count + jnp.minimum(places, held - 1)
    return rest.reordered() if batch_size is None else rest, Validation(table, positions, places < held)


def problem_for(
    trainer: Trainer, table: Table, anchor: Params, mu: Array, key: Array, validates: bool = True
) -> Problem:
    """Train on one table from the anchor, with the trainer's own batches and early stopping."""
    size, share, validation = getattr(trainer, "batch_size", None), getattr(trainer, "validation", None), None
    if share and validates:
        held = held_count(share, table.count)
        table, validation = hold_out(table, held, held_count(share, table.capacity), size)
    source = TableSource(table, batch_key(key), 0, getattr(trainer, "replace", True))
    return Problem(anchor, anchor, mu, trainer.steps, key, table, source, size, _validation=validation)
