"""Signs that rows are not independent, for a study that was told of no groups and no time.

Each test is strict enough that independent rows pass it nearly always.
"""

import re
import shlex
from collections.abc import Mapping

import numpy as np
from scipy import special, stats

from cl_theory._compare.data.features import fit_scaling
from cl_theory._compare.data.leaks import first_copies, sample_rows
from cl_theory._compare.data.splits import MIN_TARGET_GROUPS, Data

_MIN_ROWS, _RUN, _MAX_COLUMNS, _NEIGHBOURS, _GRAPH_ROWS = 20, 2000, 100, 3, 700
_MANY_VALUES = 25  # A column with fewer, such as the hour, is more likely a feature that was left out.
_STRICT = 3.7  # In standard deviations.
_TOO_SURE = "so the intervals are too narrow, and the verdict may not hold for new rows"
_IDENTIFIER = re.compile(
    r"(?i)subj|patient|particip|person|user|customer|client|speaker|author|student|household|device|animal"
    r"|individ|cluster|^group$|(^|[^a-z])[psu]?id$|(?-i:[a-z]I[dD]$)"
)


def may_be_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.search(name))


def find_dependence(data: Data, keys: Mapping[str, np.ndarray], dates: Mapping[str, np.ndarray]) -> list[str]:
    """Warnings that name the remedy.

    Args:
        keys: Columns that might tell the groups, as numbers at `sample_rows`.
        dates: Columns that might tell the time.
    """
    rows, found = sample_rows(len(data.y)), []
    if len(rows) < _MIN_ROWS:
        return []
    untied = data.groups is None and data.times is None
    if untied and (share := _repeated(data, rows)):
        found.append(
            f"{share:.0%} of the rows or more repeat another, {_TOO_SURE}. Drop the copies, or pass --group "
            "(groups= in Python) with a column that ties them together."
        )
    if data.groups is None and (name := _grouping(data, rows, keys)):
        found.append(
            f"Rows with the same {name!r} are alike, and both train and test. If you will predict for new "
            f"values of it, the verdict may not hold: pass --group {shlex.quote(name)}."
        )
    if untied and not found and (ordered := _ordered(data, dates)):
        found.append(ordered)
    if untied and not found and _clustered(data, rows):
        found.append(
            f"The rows come in clusters, like repeated measurements of the same subjects, {_TOO_SURE}. Pass "
            "--group (groups= in Python) with each row's subject."
        )
    return found


def _ordered(data: Data, dates: Mapping[str, np.ndarray]) -> str | None:
    for name, times in dates.items():
        if correlation := _serial(data, times):
            return (
                f"Rows that are close in {name!r} are alike (correlation {correlation:.2f}), {_TOO_SURE}. "
                f"Pass --time {shlex.quote(name)}."
            )
    if correlation := _serial(data, np.arange(len(data.y))):
        return (
            f"Neighbouring rows are alike (correlation {correlation:.2f}), {_TOO_SURE}. Pass --time if they "
            "are in order of time, or --group if they come in blocks (times= or groups= for arrays)."
        )
    return None


def _repeated(data: Data, rows: np.ndarray) -> float:
    """The share of copies, unless the columns are so coarse that chance explains them."""
    distinct, rng = first_copies(data, rows), np.random.default_rng(0)
    share = 1 - len(distinct) / len(rows)
    if share < 0.05:
        return 0
    cells = np.column_stack([data.features.numbers[rows, :_MAX_COLUMNS], data.y[rows]])[distinct]
    fine = sum(len(np.unique(column)) > len(distinct) / 2 for column in cells.T)
    by_chance = 1 - len(np.unique(rng.permuted(np.tile(cells, (2, 1)), axis=0), axis=0)) / len(cells) / 2
    return share if fine >= 2 and by_chance < share / 2 else 0


def _grouping(data: Data, rows: np.ndarray, keys: Mapping[str, np.ndarray]) -> str:
    """The column whose values best tell the label, preferring one that is named like an identifier."""
    labels, chances = _within_stages(data, rows, _label(data)[rows]), {"": special.ndtr(-_STRICT)}
    for name, key in keys.items():
        known, named = key % 1 == 0, may_be_identifier(name)
        _, groups, counts = np.unique(key[known], return_inverse=True, return_counts=True)
        values, fewest = labels[known], MIN_TARGET_GROUPS if named else _MANY_VALUES
        if known.mean() < 0.5 or not fewest <= len(counts) <= len(values) - _MIN_ROWS:
            continue
        if not named and abs(_correlation(groups - groups.mean(), values)) > 0.3:
            continue  # The label rises or falls with it, so it is a quantity.
        # One-way analysis of variance.
        means = np.bincount(groups, values) / counts
        between = counts @ (means - values.mean()) ** 2 / (len(counts) - 1)
        within = np.sum((values - means[groups]) ** 2) / (len(values) - len(counts))
        chance = special.fdtrc(len(counts) - 1, len(values) - len(counts), between / max(within, 1e-12))
        chances[name] = chance - (named and chance < 1e-3)
    return min(chances, key=chances.__getitem__)


def _clustered(data: Data, rows: np.ndarray) -> bool:
    """Whether the graph of nearest neighbours falls into many pieces, which share their labels."""
    rows, rng = rows[:_GRAPH_ROWS], np.random.default_rng(0)
    numbers = data.features.numbers[rows].T
    fine = [column for column in numbers[:_MAX_COLUMNS] if len(np.unique(column[~np.isnan(column)])) > 10]
    if len(fine) < 3:
        return False
    # Normal scores make skewed columns comparable with a normal cloud of the same covariance.
    ranks = stats.rankdata(np.transpose(fine), axis=0, nan_policy="omit")
    x = _within_stages(data, rows, np.nan_to_num(special.ndtri(ranks / (np.nanmax(ranks, axis=0) + 1))))
    if data.labels.classes is not None:
        x = _centred(x, data.y[rows])  # Classes may well form clusters.
    cloud = rng.normal(size=x.shape)[:, : min(x.shape)] @ np.linalg.qr(x, mode="r") / np.sqrt(len(x))
    near, labels = _neighbours(x), _within_stages(data, rows, _label(data)[rows])
    alike = _correlation(np.repeat(labels, _NEIGHBOURS), labels[near].ravel()) * np.sqrt(len(rows))
    if alike < 2 or (pieces := _pieces(near)).max() < 5:
        return False
    return bool((pieces >= 2 * _pieces(_neighbours(cloud)) + 4).any())


def _neighbours(x: np.ndarray) -> np.ndarray:
    distances = np.sum(x**2, axis=1) - 2 * x @ x.T
    np.fill_diagonal(distances, np.inf)
    return np.argpartition(distances, _NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]


def _pieces(near: np.ndarray) -> np.ndarray:
    """A random walk has an eigenvalue near 1 for each part of the graph that it rarely leaves.

    The looser count suits many dimensions, where clusters touch, and the stricter one few.
    """
    graph = np.zeros((len(near), len(near)), np.float32)
    np.put_along_axis(graph, near, 1, axis=1)
    graph = np.maximum(graph, graph.T)
    roots = np.sqrt(graph.sum(axis=1))
    return np.sum(np.linalg.eigvalsh(graph / roots / roots[:, None])[:, None] > [0.92, 0.99], axis=0)


def _serial(data: Data, times: np.ndarray) -> float:
    """The correlation of neighbours in time, in the label or in what a linear fit leaves of it, or 0."""
    runs = [rows[np.argsort(times[rows], kind="stable")][-_RUN:] for rows in list(data.stages.values())[-3:]]
    label = _label(data)
    runs = [rows for rows in runs if not _sorted_by_label(data, rows)]
    if sum(map(len, runs)) < _MIN_ROWS:
        return 0
    rows = np.concatenate(runs)
    series = [_within_stages(data, rows, label[rows])]
    if data.features.width <= min(len(rows) / 3, _MAX_COLUMNS):
        x = fit_scaling(data.features, rows, True).encode(data.features, rows).astype(float)
        x = _within_stages(data, rows, x)
        series.append(series[0] - x @ np.linalg.lstsq(x, series[0], rcond=1e-6)[0])
    largest = max(_correlation(values[1:], values[:-1]) for values in series)
    return largest if largest > max(_STRICT / np.sqrt(len(rows)), 0.2) else 0


def _sorted_by_label(data: Data, rows: np.ndarray) -> bool:
    steps = np.diff(data.y[rows].reshape(len(rows), -1)[:, 0])
    if data.labels.classes is not None:
        return bool(np.count_nonzero(steps) < len(data.labels.classes))
    return bool((steps >= 0).all() or (steps <= 0).all())


def _label(data: Data) -> np.ndarray:
    """One number a row: the label's rank, or whether it is of the commonest class."""
    if data.labels.classes is not None:
        return (data.y == np.bincount(data.y).argmax()).astype(float)
    return np.searchsorted(np.sort(data.y[sample_rows(len(data.y)), 0]), data.y[:, 0]).astype(float)


def _within_stages(data: Data, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    stages = np.zeros(len(data.y), int)
    for number, members in enumerate(data.stages.values()):
        stages[members] = number
    return _centred(values, stages[rows])


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    centred = values.astype(float)
    for group in np.unique(groups):
        centred[groups == group] -= values[groups == group].mean(axis=0)
    return centred


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-300))
