"""The training rows of a task that has a table of them."""

import functools

import jax
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.numerics import at_index
from cl_theory._core.pytree import on_device, unchecked
from cl_theory.tasks._base import Task, innermost, with_innermost
from cl_theory.tasks._dataset import Dataset
from cl_theory.tasks._from_loss import FromLoss
from cl_theory.tasks._objective import Rows, is_linear
from cl_theory.tasks._rows import HostRows, count_rows, take

TableTask = Dataset | FromLoss


def table_of(task: Task) -> TableTask | None:
    return table if isinstance(table := innermost(task), Dataset | FromLoss) else None


def training_rows(table: TableTask) -> Rows:
    return (table.x, table.y) if isinstance(table, Dataset) else table.train


def table_length(task: Task) -> int | None:
    """The length of its arrays, which an array with an entry for each training row has too."""
    return None if (table := table_of(task)) is None else count_rows("train", training_rows(table))


def available_rows(task: Task) -> int | None:
    """The rows that a stage may draw from. They are the first of its arrays."""
    if (table := table_of(task)) is None:
        return None
    return table_length(task) if checks.is_traced(table.rows) else int(table.rows)


def scored_rows(task: Task) -> int:
    """The test rows of its table, if it has one."""
    if (table := table_of(task)) is None:
        return 0
    return len(table.x_test) if isinstance(table, Dataset) else count_rows("test", table.test)


def rows_at(task: Task, numbers: Array) -> Rows:
    """These training rows, as the task's loss takes them."""
    table = table_of(task)
    assert table is not None
    if isinstance(table, FromLoss):
        return take(table.train, numbers)
    x = table.x[numbers]
    return x if is_linear(task) else x.reshape(len(x), *table.shape), table._targets(table.y[numbers])


def subset(rows: Rows, numbers: np.ndarray) -> Rows:
    """It stays concrete if it was, even under jit, and compiles nothing."""
    if isinstance(rows, HostRows):
        return HostRows(rows.arrays, numbers if rows.numbers is None else rows.numbers[numbers])
    if checks.is_traced(rows):
        return at_index(rows, numbers)
    return jax.tree.map(lambda leaf: on_device(np.asarray(leaf)[numbers]), rows)


def with_rows(table: TableTask, train: Rows, count: int, test: Rows | None = None) -> TableTask:
    """The same task with other training rows, of which the first `count` are drawn, and perhaps test rows."""
    if isinstance(table, FromLoss):
        return unchecked(table, train=train, rows=count, test=table.test if test is None else test)
    scoring = {} if test is None else {"x_test": test[0], "y_test": test[1], "test_rows": len(test[0])}
    return unchecked(table, x=train[0], y=train[1], rows=count, **scoring)


def without_unread_rows(task: Task, copied: bool) -> Task:
    """For training, which reads no test row, nor the training rows once they are `copied`.

    A Dataset's always are.
    """
    if (table := table_of(task)) is None:
        return task
    if isinstance(table, FromLoss):
        train = table.train
        if copied:
            train = jax.tree.map(lambda leaf: _one_row(leaf.shape[1:], leaf.dtype), train)
        return with_innermost(task, unchecked(table, train=train, test=None))
    x, y = (_one_row(array.shape[1:], array.dtype) for array in training_rows(table))
    return with_innermost(task, with_rows(table, (x, y), 1, (x, y)))


@functools.lru_cache(maxsize=64)
def _one_row(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return on_device(np.zeros((1, *shape), dtype))
