"""Keeping the target's test rows out of training, whichever table has a copy of them."""

import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import numpy as np

from cl_theory._core import checks
from cl_theory._core.copies import copies_of_test_rows
from cl_theory._core.losses import get_loss
from cl_theory._core.pytree import identity, unchecked
from cl_theory._curriculum.stage import Stage, by_row
from cl_theory.tasks import Dataset, Mixture, Task, Text
from cl_theory.tasks._base import with_innermost
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import Rows
from cl_theory.tasks._rows import HostRows
from cl_theory.tasks._tables import TableTask, available_rows, subset, table_of, training_rows, with_rows

_BLOCK_ENTRIES = 1 << 18
_ENTRIES_AT_ONCE = 1 << 24  # Of rows on the host, so many are judged against chance together.
_FEW_ROWS, _TOKENS_AT_ONCE = 20_000, 1 << 22
_KNOWN: dict[Hashable, np.ndarray] = {}


class CopiedRowsWarning(UserWarning):
    pass


Dropped = list[list[np.ndarray | None]]  # For each task of each stage, some of its rows' numbers.


def copied_test_rows(stages: tuple[Stage, ...], whole: TableTask | None = None) -> Dropped:
    """Traced tables pass. They were checked when they were put in a curriculum, before it was traced.

    If the test rows are a part of `whole`'s, a large table that has none of those is searched only once.
    """
    target = table_of(members(stages[-1].task)[-1])
    if target is None or checks.is_traced(_all_rows(target)) or _is_in_sample(target):
        return [[None] * len(stage.sizes) for stage in stages]

    def copies(task: Task) -> np.ndarray | None:
        table = table_of(task)
        if table is None or checks.is_traced(_all_rows(table)):
            return None
        is_large = (available_rows(table) or 0) > _FEW_ROWS and identity(_test_rows(table)) != identity(
            _test_rows(target)
        )
        if whole is not None and is_large and not len(_known_copies(table, whole)):
            return None
        return found if len(found := _known_copies(table, target)) else None

    found = [[copies(task) if stage.examples else None for task in members(stage.task)] for stage in stages]
    if leaking := [index for index, own in enumerate(found) if any(each is not None for each in own)]:
        most = max(len(each) for own in found for each in own if each is not None)
        warnings.warn(
            f"The tables of stages {leaking} hold up to {most:,} copies of the target's test rows. Those are "
            "left out of training.",
            CopiedRowsWarning,
            stacklevel=3,
        )
    return found


def without_all(stages: tuple[Stage, ...], dropped: Dropped) -> tuple[Stage, ...]:
    made: dict[Hashable, Rows] = {}
    return tuple(without_rows(stage, own, made) for stage, own in zip(stages, dropped, strict=True))


def without_rows(stage: Stage, dropped: Sequence[np.ndarray | None], made: dict[Hashable, Rows]) -> Stage:
    """`dropped` has some rows' numbers for each of its tasks. `made` lets stages share their new tables."""
    if all(each is None for each in dropped):
        return stage
    tasks, sizes, spans, entries = list(members(stage.task)), list(stage.sizes), stage._spans(), []
    for index, (task, numbers, span) in enumerate(zip(members(stage.task), dropped, spans, strict=True)):
        kept = np.delete(np.arange(span.stop - span.start), [] if numbers is None else numbers)
        entries.append(span.start + kept)
        if numbers is None or (table := table_of(task)) is None:
            continue
        if not (count := int(np.sum(kept < (available_rows(task) or 0)))):
            raise ValueError(
                "Every row of one stage is among the target's held-out rows, so it has none to train on. "
                "Give it other rows, or give the target other test rows."
            )
        if (name := tuple(map(id, _arrays(training_rows(table))))) not in made:
            made[name] = subset(training_rows(table), kept)
        tasks[index], sizes[index] = (
            with_innermost(task, with_rows(table, made[name], count)),
            min(sizes[index], count),
        )
    weights, sampler = by_row(
        lambda leaf: subset(leaf, np.concatenate(entries)), (stage.weights, stage.sampler), spans[-1].stop
    )
    task, n = (
        (unchecked(stage.task, tasks=tuple(tasks)), sizes)
        if isinstance(stage.task, Mixture)
        else (tasks[0], sizes[0])
    )
    return dataclasses.replace(stage, task=task, n=n, weights=weights, sampler=sampler)


def _test_rows(table: TableTask) -> Rows:
    return (table.x_test, table.y_test) if isinstance(table, Dataset) else table.test


def _all_rows(table: TableTask) -> Rows:
    return training_rows(table), _test_rows(table), table.rows


def _is_in_sample(target: TableTask) -> bool:
    """The labels may differ, as when noisy ones are scored against the true ones."""
    train, test = training_rows(target), _test_rows(target)
    if isinstance(target, Text):
        return False
    if isinstance(target, Dataset):
        return bool(np.isin(_hashes(test[0]), _hashes(train[0])).all())
    return _shapes(train) == _shapes(test) and bool(np.isin(_hashes(test), _hashes(train)).mean() > 0.5)


def _known_copies(table: TableTask, target: TableTask) -> np.ndarray:
    return _remembered("copies", (training_rows(table), _test_rows(target)), lambda: _copies(table, target))


def _copies(table: TableTask, target: TableTask) -> np.ndarray:
    """The numbers of the table's rows that are copies of test rows."""
    train, test = training_rows(table), _test_rows(target)
    if isinstance(table, Text) and isinstance(target, Text):
        sample = next(_blocks(training_rows(target), _TOKENS_AT_ONCE // 4))
        return np.flatnonzero(target._copied_rows(_blocks(train, _TOKENS_AT_ONCE), sample))
    # Most tables share no inputs at all, which a quick hash shows.
    if type(table) is not type(target) and not (isinstance(table, Dataset) and isinstance(target, Dataset)):
        return np.zeros(0, int)
    inputs = (train[0], test[0]) if isinstance(table, Dataset) else (train, test)
    if _shapes(train) != _shapes(test) or not np.isin(_hashes(inputs[0]), _hashes(inputs[1])).any():
        return np.zeros(0, int)

    def columns(rows: Rows) -> tuple[np.ndarray, np.ndarray | None]:
        if not isinstance(table, Dataset):
            return _matrix(rows, float), None
        x, y = map(np.asarray, rows)
        return x, y > 0 if get_loss(table.loss).labels == "binary" else y

    blocks = _blocks(train, _ENTRIES_AT_ONCE) if isinstance(train, HostRows) else [train]
    return np.flatnonzero(
        np.concatenate([copies_of_test_rows(*columns(each), *columns(test)) for each in blocks])
    )


def _hashes(rows: Rows) -> np.ndarray:
    def hashed(block: Rows) -> np.ndarray:
        words = (_matrix(block, np.float32) + np.float32(0)).view(np.uint32)  # −0 becomes 0.
        factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64) | np.uint64(
            1
        )
        return np.einsum("rc,c->r", words, factors)

    return _remembered(
        "hashes", rows, lambda: np.concatenate(list(map(hashed, _blocks(rows, _BLOCK_ENTRIES))))
    )


def _blocks(rows: Rows, entries: int) -> Iterator[Rows]:
    """NumPy arrays of about so many entries."""
    size = max(entries // max(sum(map(np.prod, _shapes(rows)), 0), 1), 1)
    if not isinstance(rows, HostRows):
        arrays = jax.tree.map(np.asarray, rows)
        for start in range(0, len(jax.tree.leaves(arrays)[0]), int(size)):
            yield jax.tree.map(lambda leaf, start=start: leaf[start : start + int(size)], arrays)
        return
    blocks = rows.blocks()
    for first in blocks:
        more = itertools.islice(blocks, int(size) // len(jax.tree.leaves(first)[0]))
        yield jax.tree.map(lambda *parts: np.concatenate(parts), first, *more)


def _matrix(rows: Rows, dtype: type) -> np.ndarray:
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(rows)]
    return np.concatenate(
        [leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1, dtype=dtype, casting="unsafe"
    )


def _shapes(rows: Rows) -> list[tuple[int, ...]]:
    return [leaf.shape[1:] for leaf in jax.tree.leaves(rows.shapes if isinstance(rows, HostRows) else rows)]


def _arrays(rows: Rows) -> list[object]:
    return jax.tree.leaves(rows, is_leaf=lambda node: isinstance(node, HostRows))


def _remembered(name: str, rows: Rows, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """For as long as the arrays live. Every control and every point of a sweep asks about the same ones."""
    if (key := (name, *map(id, _arrays(rows)))) not in _KNOWN:
        _KNOWN[key] = compute()
        for array in _arrays(rows):
            weakref.finalize(array, _KNOWN.pop, key, None)
    return _KNOWN[key]
