"""Rows that are like their neighbours, in time or in the file."""

from collections.abc import Sequence

import numpy as np

from cl_theory._compare.data.clues import (
    MIN_ROWS,
    Clue,
    centred,
    correlation,
    label_series,
    stage_of_rows,
    unexplained,
)
from cl_theory._compare.data.splits import Data

BLOCKS = 10
_STAGES, _RUN, _ROWS_A_TIME = 3, 2000, 10
_FEW_VALUES = 5
# In standard deviations, and the least correlation. A file's mere order needs more than a column of times.
_IN_TIME, _IN_FILE = (3.0, 0.1), (3.7, 0.2)


def alike_in_time(data: Data, clue: Clue, subjects: np.ndarray | None) -> float:
    """The correlation of rows that are close in time, beyond what their subjects share. 0 if none shows."""
    times, stages, rng = clue.values, stage_of_rows(data), np.random.default_rng(0)
    runs = []
    for rows in list(data.stages.values())[-_STAGES:]:
        rows = rng.permutation(rows[~np.isnan(times[rows])])  # The file must not order the rows of one time.
        rows = rows[np.argsort(times[rows], kind="stable")]
        runs.append(
            rows[np.arange(len(rows)) - np.searchsorted(times[rows], times[rows]) < _ROWS_A_TIME][-_RUN:]
        )
    rows = np.concatenate(runs)
    orders = [rows, runs[-1], rows[np.lexsort((rng.random(len(rows)), times[rows]))]]
    if subjects is not None and data.groups is None:  # The same subjects both train and test.
        orders.append(rows[np.lexsort((times[rows], subjects[rows]))])
    found = 0.0
    for order in orders:
        # A split by groups already parts the neighbours that are of one group.
        linked = np.ones(len(order), bool)[1:] if data.groups is None else np.diff(data.groups[order]) != 0
        cells = [stages[order], *([] if subjects is None else [subjects[order]])]
        trend = times[order] if clue.is_feature else None
        found = max(found, _likeness(data, order, linked, cells, *_IN_TIME, trend))
    return found


def alike_in_file(data: Data, clues: Sequence[Clue], subjects: np.ndarray | None = None) -> float:
    """The correlation of neighbouring rows, beyond what sorting the file gives. 0 if none shows."""
    rows = np.concatenate([rows[-_RUN:] for rows in list(data.stages.values())[-_STAGES:]])
    label = data.y[rows].reshape(len(rows), -1)[:, 0].astype(float)
    keys = [(label, data.labels.classes is not None)]
    for clue in clues:
        values = clue.values[rows]
        may_sort = clue.is_feature or len(np.unique(values)) <= _FEW_VALUES
        if may_sort and not clue.may_tell_time and not _counts_rows(values, rows):
            keys.append((values, clue.kind == "text"))
    stages = stage_of_rows(data)[rows]
    runs = _unsorted_runs(stages, keys)
    cells = [runs, *([] if subjects is None else [subjects[rows]])]
    return max(
        _likeness(data, rows[part], np.diff(runs[part]) == 0, [each[part] for each in cells], *_IN_FILE)
        for part in (..., stages == stages[-1])
    )


def blocks(data: Data, positions: np.ndarray) -> np.ndarray:
    """Each row's block of neighbours. The target has `BLOCKS`, which take in any source's rows among them."""
    *sources, target = (np.sort(positions[rows]) for rows in data.stages.values())
    cuts = [each[np.arange(BLOCKS) * len(each) // BLOCKS] for each in (*sources, target)]
    # Sources that lie among the target's rows leave its outer blocks whole.
    reach = (
        (target[-1] - target[0]) / BLOCKS / 2 * any(s[0] < target[-1] and target[0] < s[-1] for s in sources)
    )
    first, last = target[0] - reach, np.nextafter(target[-1] + reach, np.inf)
    outside = [each[(each < first) | (each > last)] for each in cuts[:-1]]
    edges = np.unique(np.concatenate([*outside, [first, last], cuts[-1][cuts[-1] > target[0]]]))
    return np.searchsorted(edges, positions, "right")


def _counts_rows(values: np.ndarray, rows: np.ndarray) -> bool:
    """Whether this is a row number, by which every file is sorted."""
    steps = np.abs(np.diff(values))
    return bool(np.mean((steps == 1) | (steps == np.diff(rows))) > 0.9)


def _unsorted_runs(runs: np.ndarray, keys: list[tuple[np.ndarray, bool]]) -> np.ndarray:
    """Split the runs wherever a key that they are sorted by changes, and then by any second such key.

    Each key comes with whether it is a category, whose values may follow one another in any order.
    """
    runs = np.cumsum(np.diff(runs, prepend=runs[0]) != 0)
    while True:
        cuts = np.diff(runs) != 0
        for values, is_category in keys:
            changes = (np.diff(values) != 0) & ~(np.isnan(values[1:]) & np.isnan(values[:-1])) & ~cuts
            if changes.any() and _is_sorted(values, runs, changes, is_category):
                runs = np.r_[0, np.cumsum(cuts | changes)]
                break
        else:
            return runs


def _is_sorted(values: np.ndarray, runs: np.ndarray, changes: np.ndarray, is_category: bool) -> bool:
    if is_category:
        distinct = len(np.unique(runs * (len(values) + 1) + np.unique(values, return_inverse=True)[1]))
        return bool(distinct == runs[-1] + 1 + changes.sum())
    known = ~np.isnan(values)
    steps = np.diff(values[known])[np.diff(runs[known]) == 0]
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _likeness(
    data: Data,
    rows: np.ndarray,
    linked: np.ndarray,
    cells: list[np.ndarray],
    deviations: float,
    least: float,
    trend: np.ndarray | None = None,
) -> float:
    """The correlation of linked neighbours, in the label or in what a linear fit leaves of it, or 0.

    The means of the cells are taken out first, and so is a straight line in `trend`.
    """
    if linked.sum() < MIN_ROWS:
        return 0
    series = label_series(data, rows, cells)
    if trend is not None:
        series[0] = unexplained(series[0], centred(trend, cells[0])[:, None])
    largest = max(correlation(each[1:][linked], each[:-1][linked]) for each in series)
    return largest if largest > max(deviations / np.sqrt(linked.sum()), least) else 0
