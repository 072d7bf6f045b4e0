"""Features that give the label away."""

import itertools
from collections.abc import Collection, Mapping

import numpy as np

from cl_theory._compare.data.splits import Data

_SAMPLE, _MIN_ROWS, _MAX_COLUMNS = 2000, 20, 500
_UNEXPLAINED = 1e-4  # The share of the label's variance that rounding may leave.
_SUSPECTS, _TOGETHER = 6, 3


def sample_rows(rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[:_SAMPLE]


def first_copies(data: Data, rows: np.ndarray) -> np.ndarray:
    """The positions among these rows of those that repeat no earlier one."""
    cells = np.ascontiguousarray(
        np.column_stack([data.features.numbers[rows], data.features.codes[rows], data.y[rows]])
    )
    return np.sort(np.unique(cells.view(f"V{cells[0].nbytes}"), return_index=True)[1])


def find_leaks(
    data: Data, numbers: Collection[str], categories: Collection[str], unused: Mapping[str, np.ndarray]
) -> list[str]:
    """Warnings about single features that fix the label, and about up to three that add up to it.

    `unused` holds other columns at `sample_rows`: a part of a sum leaks even if the rest is left out.
    """
    rows = sample_rows(len(data.y))
    # Copies of a row agree on the label, whatever the features are.
    if len(distinct := first_copies(data, rows)) >= _MIN_ROWS:
        rows, unused = rows[distinct], {name: x[distinct] for name, x in unused.items()}
    y, real = data.y[rows].reshape(len(rows), -1)[:, 0], data.labels.classes is None
    if len(rows) < _MIN_ROWS or np.ptp(y) == 0:
        return []
    columns = dict(zip(numbers, data.features.numbers[rows].T.astype(float), strict=False))
    alone = [name for name, x in columns.items() if _orders(x, y, real) or _groups(x, y)]
    alone += [name for name, x in zip(categories, data.features.codes[rows].T, strict=True) if _groups(x, y)]
    others = {name: x for name, x in {**columns, **unused}.items() if name not in alone}
    groups = [[name] for name in alone] + ([_summands(others, y)] if real else [])

    warnings = []
    for group in groups:
        if used := [name for name in group if name not in unused]:
            verb = "gives" if len(group) == 1 else "together give"
            warnings.append(
                f"{' and '.join(map(repr, group))} {verb} the label away. Unless that is known when you "
                f"predict, leave {' and '.join(map(repr, used))} out of the features."
            )
    return warnings


def _orders(x: np.ndarray, y: np.ndarray, real: bool) -> bool:
    """Whether the label only rises or only falls with x, or each class has a range of x to itself."""
    x, y = x[~np.isnan(x)], y[~np.isnan(x)]
    if len(x) < _MIN_ROWS or np.ptp(x) == 0 or np.ptp(y) == 0:
        return False
    if real:
        ranks = [np.searchsorted(np.sort(values), values) for values in (x, y)]
        return bool(1 - np.corrcoef(*ranks)[0, 1] ** 2 < _UNEXPLAINED)
    ranges = sorted((x[y == label].min(), x[y == label].max()) for label in np.unique(y))
    apart = all(one[1] < following[0] for one, following in itertools.pairwise(ranges))
    return apart and len(y) - np.bincount(y).max() >= 5  # A few rows could lie at one end by chance.


def _groups(values: np.ndarray, y: np.ndarray) -> bool:
    """Whether each of a few values has one label, or a missing value marks a whole label's rows."""
    gaps = np.isnan(values) | ((values < 0) & (values.dtype.kind == "i"))
    if min(gaps.sum(), (~gaps).sum()) >= 5 and np.array_equal(gaps, y == y[gaps][0]):
        return True
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return len(first) <= len(y) / 4 and bool((y == y[first][inverse]).all())


def _summands(columns: dict[str, np.ndarray], y: np.ndarray) -> list[str]:
    """A few columns of which the label is a linear function. A full regression names the suspects."""
    names = [name for name, x in columns.items() if np.isnan(x).mean() < 0.5 and np.nanstd(x) > 0][
        :_MAX_COLUMNS
    ]
    if len(names) < 2:
        return []
    table = np.column_stack([*(columns[name] for name in names), y])
    table = (table - np.nanmean(table, axis=0)) / np.nanstd(table, axis=0)
    filled = np.nan_to_num(table)
    sizes = np.abs(np.linalg.lstsq(filled[:, :-1], filled[:, -1], rcond=1e-6)[0])
    suspects = sorted(np.argsort(-sizes)[:_SUSPECTS])
    for size in range(2, _TOGETHER + 1):
        for group in itertools.combinations(suspects, size):
            part = table[:, [*group, -1]]
            part = part[~np.isnan(part).any(axis=1)]
            if len(part) >= _MIN_ROWS:
                x, label = np.column_stack([part[:, :-1], np.ones(len(part))]), part[:, -1]
                if np.var(label - x @ np.linalg.lstsq(x, label)[0]) < _UNEXPLAINED * np.var(label):
                    return [names[index] for index in group]
    return []
