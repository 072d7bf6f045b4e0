"""Features that give the label away."""

import itertools
import shlex
from collections.abc import Collection, Sequence

import numpy as np

from cl_theory._compare.data.clues import MIN_ROWS, Clue, sample_rows, staged_rows
from cl_theory._compare.data.splits import Data

_MAX_COLUMNS = 500
_UNEXPLAINED = 1e-4  # The share of the label's variance that rounding may leave.
_SUSPECTS, _TOGETHER, _FEW_ROWS, _FEW_VALUES = 6, 3, 5, 10


def check_leaks(data: Data, clues: Sequence[Clue], trusted: Collection[str], remedy: str) -> list[str]:
    """Refuse a feature that fixes the label, and up to three that add up to it.

    Returns warnings about the two cases that may as well be innocent: a feature that parts the classes as
    nature might, and one that fixes the label only with an unused column, which may be made from the label.
    """
    clues = [clue for clue in clues if clue.name not in trusted]
    # A column may have been filled in for the latest rows only.
    for rows in (staged_rows(data), *[data.target] * (data.labels.classes is None and len(data.stages) > 1)):
        if names := _leak(data, [clue for clue in clues if clue.is_feature], _distinct(data, rows)):
            raise ValueError(
                f"{_gives_away(names)}, so a score would say nothing about new rows. {remedy} If it really "
                f"is known before the label, pass --trust {shlex.quote(','.join(names))} (trust= in Python)."
            )
    rows, unused = _distinct(data, staged_rows(data)), {clue.name for clue in clues if not clue.is_feature}
    if data.labels.classes is not None:
        numbers = (clue for clue in clues if clue.is_feature and clue.kind == "number")
        return [
            f"{clue.name!r} alone tells the classes apart. Unless it is known when you predict, leave it out."
            for clue in numbers
            if _apart(clue.values[rows], data.y[rows])
        ]
    if not unused:
        return []
    y = data.y[rows, 0]
    columns = {clue.name: clue.values[rows] for clue in clues if clue.kind == "number"}
    names = _summands({name: x for name, x in columns.items() if not _is_linear(x[:, None], y)}, y)
    used = " and ".join(repr(name) for name in names if name not in unused)
    return [f"{_gives_away(names)}. Unless {used} is known when you predict, leave it out."] * bool(used)


def _gives_away(names: Sequence[str]) -> str:
    return f"{' and '.join(map(repr, names))} {'together give' if names[1:] else 'gives'} the label away"


def _distinct(data: Data, rows: np.ndarray) -> np.ndarray:
    """A sample without copies, which agree on the label whatever the features are."""
    rows = sample_rows(rows)
    cells = np.ascontiguousarray(
        np.column_stack([data.features.numbers[rows], data.features.codes[rows], data.y[rows]])
    )
    first = np.sort(np.unique(cells.view(f"V{cells[0].nbytes}"), return_index=True)[1])
    # With classes and a few coarse columns, there may be hardly any distinct rows.
    return rows if len(first) < MIN_ROWS and data.labels.classes is not None else rows[first]


def _leak(data: Data, features: Sequence[Clue], rows: np.ndarray) -> list[str]:
    y, real = data.y[rows].reshape(len(rows), -1)[:, 0], data.labels.classes is None
    if len(rows) < MIN_ROWS or np.ptp(y) == 0:
        return []
    for clue in features:
        x = clue.values[rows]
        if clue.kind == "text":
            leaks = _marks_label(x, y) or _looks_up(x, y, len(y) // 4)
        elif real:
            leaks = _marks_label(x, y) or _is_function(clue, x, y) or _looks_up(x, y, _FEW_VALUES)
        elif (classes := _apart(x, y)) is not None:
            leaks = _marks_label(x, y) or (
                not clue.may_tell_time and (_are_cut(classes) or _are_coded(classes))
            )
        else:
            leaks = _marks_label(x, y) or _looks_up(x, y, 2 * len(np.unique(y)))
        if leaks or (real and not clue.follows_calendar and _is_band(x, y)):
            return [clue.name]
    return _summands({c.name: c.values[rows] for c in features if c.kind != "text"}, y) if real else []


def _is_function(clue: Clue, x: np.ndarray, y: np.ndarray) -> bool:
    """Whether the label is x in other units, or on another scale such as a logarithm."""
    x, y = x[~np.isnan(x)], y[~np.isnan(x)]
    if len(x) < MIN_ROWS or np.ptp(x) == 0 or np.ptp(y) == 0 or clue.may_tell_time:
        return False
    if _is_linear(x[:, None], y):
        return True
    ranks = [np.searchsorted(np.sort(values), values) for values in (x, y)]
    if 1 - np.corrcoef(*ranks)[0, 1] ** 2 >= _UNEXPLAINED:
        return False
    # Any two series that only grow agree in their ranks, but their steps are unrelated.
    order = np.lexsort((y, x))
    steps = [np.abs(np.diff(values[order])) for values in (x, y)]
    moved = (steps[0] > 0) & (steps[1] > 0)
    slopes = np.log(steps[1][moved]) - np.log(steps[0][moved])
    rounded = max(np.mean(each == 0) for each in steps) > 0.1
    return bool(rounded or np.median(np.abs(np.diff(slopes))) < 0.05)


def _is_band(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether x is the label rounded, or cut into bands."""
    values, bands = np.unique(x[known := ~np.isnan(x)], return_inverse=True)
    changes = np.count_nonzero(np.diff(bands[np.argsort(y[known])]))
    if not 0 < changes < len(values) or (ranges := _apart(y[known], bands)) is None:
        return False
    rounded = np.abs(x - y)[known].max() <= 0.51 * np.diff(values).min()
    # A switch such as being employed fixes the label on one side only, and may well be known beforehand.
    return bool(rounded or (all(map(np.ptp, ranges)) and _are_cut(ranges)))


def _apart(x: np.ndarray, y: np.ndarray) -> list[np.ndarray] | None:
    """Each class's values, in order, if each has a range of x to itself."""
    x, y = x[~np.isnan(x)], y[~np.isnan(x)]
    if (
        len(x) < MIN_ROWS or len(y) - np.bincount(y).max() < _FEW_ROWS
    ):  # A few could lie at one end by chance.
        return None
    classes = sorted((np.sort(x[y == label]) for label in np.unique(y)), key=lambda values: values[0])
    return classes if all(one[-1] < other[0] for one, other in itertools.pairwise(classes)) else None


def _are_cut(classes: list[np.ndarray]) -> bool:
    """Whether the values run on densely from one class into the next, as they do across a threshold.

    Classes that are merely easy to tell apart, as some species are, thin out towards a gap.
    """
    step, dense = np.diff(np.unique(np.concatenate(classes))).min(), []
    for lower, upper in itertools.pairwise(classes):
        rows = max(min(len(lower), len(upper)) * 3 // 10, 1)
        inner, outer = (upper[:n].max() - lower[-n:].min() for n in (rows, 2 * rows))
        dense.append(inner - step <= 1.6 * (outer - inner))
    return bool(np.mean(dense) >= 0.5)


def _are_coded(classes: list[np.ndarray]) -> bool:
    """Whether the values were made from the classes: one has a single value, or all lie very far apart."""
    return all(
        min(np.ptp(lower), np.ptp(upper)) == 0 or upper[0] - lower[-1] > np.ptp(lower) + np.ptp(upper)
        for lower, upper in itertools.pairwise(classes)
    )


def _marks_label(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether a value is missing in just the rows of one label."""
    gaps = np.isnan(x)
    return min(gaps.sum(), (~gaps).sum()) >= _FEW_ROWS and np.array_equal(gaps, y == y[gaps][0])


def _looks_up(x: np.ndarray, y: np.ndarray, most: int) -> bool:
    """Whether each of a few values comes with one label only."""
    _, first, places, counts = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    if len(first) > min(most, len(y) / 4) or (y != y[first][places]).any():
        return False
    repeated = np.unique(y[counts[places] > 1], return_counts=True)[1]
    return bool(repeated.sum() - repeated.max() >= _FEW_ROWS)


def _is_linear(x: np.ndarray, y: np.ndarray) -> bool:
    whole = ~np.isnan(x).any(axis=1)
    if whole.sum() < MIN_ROWS:
        return False
    x, y = x[whole] - x[whole].mean(axis=0, dtype=float), y[whole] - y[whole].mean()
    x = x / np.maximum(np.abs(x).max(axis=0), 1e-300)
    # The median as well, since a few huge values could otherwise make the whole fit look exact.
    left, usual = y - x @ np.linalg.lstsq(x, y)[0], np.median(np.abs(y - np.median(y))) or y.std()
    return bool(np.var(left) < _UNEXPLAINED * np.var(y) and np.median(np.abs(left)) < 0.05 * usual)


def _summands(columns: dict[str, np.ndarray], y: np.ndarray) -> list[str]:
    """A few columns of which the label is a linear function. A full regression names the suspects."""
    names = [name for name, x in columns.items() if np.isnan(x).mean() < 0.5 and np.nanstd(x) > 0]
    if len(names := names[:_MAX_COLUMNS]) < 2 or np.ptp(y) == 0:
        return []
    table = np.column_stack([*(columns[name] for name in names), y])
    table = (table - np.nanmean(table, axis=0)) / np.nanstd(table, axis=0)
    filled = np.nan_to_num(table)
    sizes = np.abs(np.linalg.lstsq(filled[:, :-1], filled[:, -1], rcond=1e-6)[0])
    suspects = sorted(np.argsort(-sizes)[:_SUSPECTS])
    for size in range(2, _TOGETHER + 1):
        for group in itertools.combinations(suspects, size):
            if _is_linear(table[:, group], table[:, -1]):
                return [names[index] for index in group]
    return []
