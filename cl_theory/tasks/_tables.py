"""The training rows of a task that has a table of them."""

from typing import Any

from jax import Array

from cl_theory.tasks._base import Task, innermost
from cl_theory.tasks._dataset import Dataset
from cl_theory.tasks._from_loss import FromLoss
from cl_theory.tasks._objective import is_linear
from cl_theory.tasks._rows import count_rows


def table_of(task: Task) -> Dataset | FromLoss | None:
    return table if isinstance(table := innermost(task), Dataset | FromLoss) else None


def table_length(task: Task) -> int | None:
    if (table := table_of(task)) is None:
        return None
    return len(table.x) if isinstance(table, Dataset) else count_rows("train", table.train)


def examples_at(task: Task, numbers: Array) -> tuple[Any, Any]:
    """The x and y of a `Batch` of these rows."""
    if not isinstance(table := table_of(task), Dataset):
        return numbers, None
    x = table.x[numbers]
    return x if is_linear(task) else x.reshape(len(x), *table.shape), table._targets(table.y[numbers])
