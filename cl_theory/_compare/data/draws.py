"""A seed's training rows, encoded, dealt into folds and padded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cl_theory._compare.data.features import Scaling, fit_scaling, float_type
from cl_theory._compare.data.labels import Labels
from cl_theory._compare.data.splits import Data, Sizes, Split
from cl_theory._core.arms import source_order
from cl_theory._core.holdout import FOLDS, deal
from cl_theory._core.padding import padded, padded_sizes, round_up
from cl_theory._solvers.tuning import Rows

MIN_WIDTH = 16
_FREE_ROWS = 128  # Padding up to this many rows costs less than compiling a second program.


class Alone(NamedTuple):
    """Rows of the target with a scaling of their own, so that no source can touch a control."""

    rows: Rows
    scaling: Scaling


class Draw(NamedTuple):
    """One run's training rows, encoded: by stage, all together, and from the target alone."""

    stages: list[Rows]
    pooled: Rows
    ages: np.ndarray
    target: Alone
    whole_budget: Alone | None
    shuffled: list[int]
    constant: np.ndarray
    scaling: Scaling
    labels: Labels
    seed: int


def draw_split(data: Data, sizes: Sizes, split: Split) -> Draw:
    whole_budget = split.pool[: sum(map(len, split.stages))] if sizes.whole_budget else None
    return draw(data, split.stages, split.rng, whole_budget, most=sizes.stages)


def draw(
    data: Data,
    stages: Sequence[np.ndarray],
    rng: np.random.Generator,
    whole_budget: np.ndarray | None = None,
    scaling: Scaling | None = None,
    most: Sequence[int] | None = None,
) -> Draw:
    """Encode these rows. Unless a scaling is given, it and the labels' are fitted to them and no others.

    Each stage is padded as if it had `most` rows, so that seeds share their compiled programs.
    """
    stages, labels = [np.sort(rows) for rows in stages], data.labels
    given = scaling
    if scaling is None:
        scaling = fit_scaling(data.features, np.concatenate(stages), data.standardize)
        labels = labels.fitted(data.y[stages[-1]])
    of_group = None if data.groups is None else _deal_groups(data.groups, stages, rng)

    def folds(rows: np.ndarray) -> np.ndarray:
        if data.groups is not None and of_group is not None:
            return of_group[data.groups[rows]]
        if data.times is not None and np.ptp(times := -data.times[rows]):
            return np.searchsorted(np.sort(times), times) * FOLDS // len(rows)  # The latest rows are fold 0.
        return deal(rng.permutation(len(rows)), None if labels.classes is None else data.y[rows])

    def encoded(rows: np.ndarray, scaling: Scaling, capacity: int) -> Rows:
        y, weights = labels.encode(data.y[rows]), labels.weights(data.y[rows])
        no_columns = np.empty((len(rows), 0), float_type())
        whole = _joined([Rows(no_columns, y, weights, folds(rows).astype(np.int32))], capacity, width)
        scaling.encode(data.features, rows, whole.x[: len(rows)])
        return whole

    sizes, width = [len(rows) for rows in stages], padded_width(data.features.width)
    *lengths, total = capacities(most or sizes)
    parts = [encoded(rows, scaling, size) for rows, size in zip(stages, lengths, strict=True)]
    real = [Rows(*(array[:size] for array in part)) for part, size in zip(parts, sizes, strict=True)]
    ages = np.pad(np.repeat(np.arange(len(sizes))[::-1], sizes), (0, total - sum(sizes)))
    constant = np.zeros((width, labels.outputs), float_type())
    constant[0] = labels.constant(data.y[stages[-1]])
    shuffled = source_order(len(stages) - 1, rng)

    def alone(rows: np.ndarray, capacity: int) -> Alone:
        own = given or fit_scaling(data.features, rows, data.standardize)
        return Alone(encoded(rows, own, capacity), own)

    # The target keeps its folds, which pairs the control more closely with the other arms.
    target = alone(stages[-1], lengths[-1])
    target = target._replace(rows=parts[-1]._replace(x=target.rows.x))
    extra = None if whole_budget is None else alone(whole_budget, total)
    pooled, seed = _joined(real, total, width), int(rng.integers(2**31))
    return Draw(parts, pooled, ages, target, extra, shuffled, constant, scaling, labels, seed)


def capacities(sizes: Sequence[int]) -> list[int]:
    """The padded length of each stage, and then of all together."""
    total, shared = padded_rows(sum(sizes)), padded_sizes(sizes, [0] * len(sizes), 2.0, _FREE_ROWS)
    return [*(total if total <= _FREE_ROWS else padded_rows(size) for size in shared), total]


def _deal_groups(groups: np.ndarray, stages: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Each group's fold, in every stage. The target's groups are dealt first, so they spread evenly."""
    latest = np.full(groups.max() + 1, len(stages))
    for age, rows in reversed(list(enumerate(stages[::-1]))):
        latest[groups[rows]] = age
    return deal(rng.permutation(len(latest)), latest)


def padded_width(width: int) -> int:
    """Tables of about the same width share their compiled programs."""
    return max(round_up(width, 0, 8), MIN_WIDTH)


def padded_rows(rows: int) -> int:
    """To 32, to 128, and then in steps of at most a quarter."""
    return 32 if rows <= 32 else max(round_up(rows, 1 / 4), _FREE_ROWS)


def _joined(parts: Sequence[Rows], capacity: int, width: int) -> Rows:
    x, y, weights, fold = parts[0]
    whole = Rows(
        padded(x[:0], (capacity, width), x.dtype),  # XLA reads such an array without copying it.
        np.zeros((capacity, y.shape[1]), y.dtype),
        np.zeros(capacity, weights.dtype),
        np.full(capacity, -1, fold.dtype),
    )
    start = 0
    for part in parts:
        rows = slice(start, start := start + len(part.x))
        whole.x[rows, : x.shape[1]], whole.y[rows], whole.weights[rows], whole.fold[rows] = part
    return whole
