"""Rows that come from the same subjects: the column that names them, or else their clusters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cl_theory._compare.data.clues import (
    Clue,
    centred,
    correlation,
    label_scores,
    label_series,
    sample_rows,
    stage_of_rows,
    staged_rows,
)
from cl_theory._compare.data.metrics import ranks
from cl_theory._compare.data.splits import MIN_TARGET_GROUPS, Data

_ROWS, _GRAPH_ROWS, _MAX_COLUMNS, _NEIGHBOURS = 50_000, 700, 100, 3
_MIN_REPEATS = 10
_NUMBERED = 10  # A feature with fewer numbers is a scale, whatever it is called.
_CLEAR_GAP = 1.5  # How much further apart clusters are than their own parts, if they can be told apart.
_MANY_VALUES = 25  # A column with fewer is more likely a category, unless the features also tell them apart.
# The level of the test, and the least share of the variance. A column with no telling name needs more.
_NAMED, _UNNAMED, _FEATURES = (0.01, 0.01), (1e-4, 0.05), (1e-4, 0.1)


def find_subjects(data: Data, clues: Sequence[Clue]) -> list[Clue]:
    """The columns whose values look like subjects, the likeliest first."""
    rows, stages = np.sort(sample_rows(staged_rows(data), _ROWS)), stage_of_rows(data)
    series, found = label_series(data, rows, [stages[rows]]), []
    for clue in clues:
        if clue.follows_calendar or (clue.is_feature and clue.kind == "number" and not clue.names_subjects):
            continue
        known = clue.values[rows] % 1 == 0
        shares = (_subjects(data, clue, clues, rows[known], labels[known], stages) for labels in series)
        if known.mean() > 0.5 and (share := next(filter(None, shares), 0)):
            found.append((clue.names_subjects, share, clue))
    return [clue for *_, clue in sorted(found, key=lambda each: each[:2], reverse=True)]


def _subjects(
    data: Data, clue: Clue, clues: Sequence[Clue], rows: np.ndarray, labels: np.ndarray, stages: np.ndarray
) -> float:
    """The share of the variance that lies between this column's values, or 0 if they are no subjects."""
    keys, ordered, in_target = clue.values[rows], clue.kind == "number", stages[rows] == stages.max()
    count = len(np.unique(keys))
    fewest = _NUMBERED if ordered and clue.is_feature else 2 if clue.names_subjects else MIN_TARGET_GROUPS
    if len(rows) - count < _MIN_REPEATS or count < fewest:
        return 0

    def in_labels(values: np.ndarray, strictness: tuple[float, float]) -> float:
        return max(_between(keys[part], values[part], ordered, *strictness) for part in (..., in_target))

    def in_features() -> float:
        ranked = ranks(np.nan_to_num(data.features.numbers[rows, :_MAX_COLUMNS]))
        shares = [_between(keys, x, ordered, *_FEATURES) for x in centred(ranked, stages[rows]).T]
        return float(np.mean(shares)) if 3 * np.count_nonzero(shares) >= len(shares) > 0 else 0

    if clue.names_subjects:
        return 1 if clue.is_feature else in_labels(labels, _NAMED) or in_features()
    share = in_labels(labels, _UNNAMED)
    if not share or (ordered and _is_smooth(keys, labels)) or (count < _MANY_VALUES and not in_features()):
        return 0
    # What merely follows the season tells nothing once each row is set against its neighbours in time.
    orders = [np.argsort(each.values[rows], kind="stable") for each in clues if each.kind == "date"]
    runs = np.count_nonzero(np.diff(keys[np.argsort(stages[rows], kind="stable")])) + 1
    if runs > 2 * len(np.unique(np.c_[keys, stages[rows]], axis=0)):  # The file is not laid out by them.
        orders.append(np.arange(len(rows)))
    return share if all(in_labels(_less_neighbours(labels, order), _UNNAMED) for order in orders) else 0


def _less_neighbours(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    series, rough = np.pad(values[order], 1, "reflect"), np.empty(len(values))
    rough[order] = series[1:-1] - (series[:-2] + series[2:]) / 2
    return rough


def _mean_squares(keys: np.ndarray, values: np.ndarray) -> tuple[float, float, float, int]:
    """Between all groups, between those with neighbouring keys, and within groups. Then their number."""
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    if len(counts) < 2 or len(values) - len(counts) < _MIN_REPEATS:
        return 0, 0, 0, 0
    means = np.bincount(groups, values) / counts
    between = counts @ (means - values.mean()) ** 2 / (len(counts) - 1)
    adjacent = np.mean(np.diff(means) ** 2 / (1 / counts[1:] + 1 / counts[:-1]))
    within = np.sum((values - means[groups]) ** 2) / (len(values) - len(counts))
    return float(between), float(adjacent), float(within), len(counts)


def _between(keys: np.ndarray, values: np.ndarray, ordered: bool, level: float, least: float) -> float:
    """The intraclass correlation if an analysis of variance finds it, or else 0.

    Where the keys are numbers, only neighbouring ones are compared: those of a quantity barely differ.
    """
    between, adjacent, within, count = _mean_squares(keys, values)
    between, freedom = (adjacent, 2 * count / 3) if ordered else (between, count - 1)
    if between <= max(within, 1e-12):
        return 0
    share = (between - within) / (between + (len(values) / count - 1) * within)
    chance = special.fdtrc(freedom, len(values) - count, between / max(within, 1e-12))
    return share if chance < level and share > least else 0


def _is_smooth(keys: np.ndarray, values: np.ndarray) -> bool:
    """Whether the label changes gradually with the key, as it does with a quantity."""
    between, adjacent, *_ = _mean_squares(keys, values)
    return adjacent < 0.4 * between


class Clusters(NamedTuple):
    """Each row's cluster, and whether they lie far enough apart to stand for subjects."""

    of_rows: np.ndarray
    are_clear: bool


def find_clusters(data: Data) -> Clusters | None:
    """None unless the graph of nearest neighbours falls into many pieces, which share their labels."""
    rows, stages = sample_rows(staged_rows(data), _GRAPH_ROWS), stage_of_rows(data)
    sample = data.features.numbers[rows, :_MAX_COLUMNS].T
    fine = {i: np.sort(x[~np.isnan(x)]) for i, x in enumerate(sample) if len(np.unique(x[~np.isnan(x)])) > 10}
    if len(fine) < 3:
        return None

    def scores(rows: np.ndarray) -> np.ndarray:
        """Normal scores make skewed columns comparable with a normal cloud of the same covariance."""
        shares = np.empty((len(rows), len(fine)))
        for place, (column, known) in enumerate(fine.items()):
            x = data.features.numbers[rows, column]
            ranks = (np.searchsorted(known, x) + np.searchsorted(known, x, "right") + 1) / 2
            shares[:, place] = np.where(np.isnan(x), 0.5, ranks / (len(known) + 1))
        return special.ndtri(shares)

    whole = x = centred(scores(rows), stages[rows])
    if data.labels.classes is not None:
        x = centred(x, data.y[rows])  # Classes may well form clusters.
    normal = np.random.default_rng(0).normal(size=x.shape)[:, : min(x.shape)]
    cloud = normal @ np.linalg.qr(x, mode="r") / np.sqrt(len(x))
    near, labels = _neighbours(x), centred(label_scores(data, rows), stages[rows])
    alike = correlation(np.repeat(labels, _NEIGHBOURS), labels[near].ravel()) * np.sqrt(len(rows))
    if alike < 2 or (pieces := _pieces(near)).max() < 5:
        return None
    if not (pieces >= 2 * _pieces(_neighbours(cloud)) + 4).any():
        return None

    from scipy.cluster import hierarchy, vq  # Only such a table waits for them.

    # Joining two subjects costs a little power, but parting one's rows would leak. So cut at the widest gap.
    tree = hierarchy.ward(whole)
    heights = tree[::-1, 2][: len(rows) // 2]
    gaps = (heights[:-1] / (heights[1:] + 1e-12))[MIN_TARGET_GROUPS - 2 :]
    found = hierarchy.fcluster(tree, MIN_TARGET_GROUPS + gaps.argmax(), "maxclust")
    centres, clusters = np.stack([whole[found == c].mean(axis=0) for c in np.unique(found)]), 0 * stages
    for members in data.stages.values():
        own = scores(members)
        clusters[members] = vq.vq(own - own.mean(axis=0), centres)[0]
    return Clusters(clusters, bool(gaps.max() > _CLEAR_GAP))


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
