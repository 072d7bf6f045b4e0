"""The data of a study, and the training rows that one seed draws from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cl_theory._compare.features import Features, Scaling, fit_scaling, float_type
from cl_theory._compare.labels import Labels
from cl_theory._convex.folds import deal
from cl_theory._core import checks
from cl_theory._core.padding import padded_sizes, round_up
from cl_theory._curriculum.curriculum import source_order
from cl_theory._solvers.tuning import Rows

MAX_STAGES, MAX_WIDTH, MAX_ENTRIES = 1000, 5000, 10**9
MIN_ROWS, MIN_TARGET_ROWS, MIN_HELD_OUT = 5, 10, 3
HELD_OUT = 0.3
LEAST_WIDTH = 16
_FREE_ROWS = 128  # Padding up to this many rows costs less than compiling a second program.


class Data(NamedTuple):
    """All rows, with the row numbers of each stage by its name, the target last."""

    features: Features
    y: np.ndarray
    labels: Labels
    stages: dict[str, np.ndarray]
    standardize: bool

    @property
    def target(self) -> np.ndarray:
        return list(self.stages.values())[-1]


class Sizes(NamedTuple):
    """The rows that each stage trains on, and whether the target could give that many in all."""

    stages: tuple[int, ...]
    whole_budget: bool

    @property
    def kept(self) -> int:
        """The target's rows that some arm trains on. The others score all the arms."""
        return sum(self.stages) if self.whole_budget else self.stages[-1]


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


def check_size(width: int, rows: int, stages: int) -> None:
    if stages > MAX_STAGES:
        raise ValueError(f"There are {stages:,} stages, and the limit is {MAX_STAGES:,}. Merge some.")
    if width > MAX_WIDTH or rows * width > MAX_ENTRIES:
        raise ValueError(
            f"Training takes {rows:,} rows of {width:,} columns, with one for each category. The limits are "
            f"{MAX_WIDTH:,} columns and {MAX_ENTRIES:,} entries. Use fewer features or rows."
        )


def plan_sizes(data: Data, n: int | None, n_target: int | None) -> Sizes:
    *sources, (target, target_rows) = data.stages.items()
    if not sources:
        raise ValueError(f"There is one stage only, {target!r}. A curriculum needs a source before it.")
    if n is not None:
        n = checks.whole("n", n, MIN_ROWS)
    for name, rows in data.stages.items():
        least = MIN_TARGET_ROWS if name == target else n or MIN_ROWS
        if len(rows) < least:
            remedy = (
                "Lower n, or leave the stage out" if least == n else "Merge it with another, or leave it out"
            )
            raise ValueError(
                f"Stage {name!r} has too few rows: {len(rows)}, where it needs {least}. {remedy}."
            )
        if data.labels.classes is not None and np.ptp(data.y[rows]) == 0:
            raise ValueError(
                f"Stage {name!r} has one class only, {data.labels.classes.tolist()[data.y[rows[0]]]!r}. "
                "Merge it with another stage, or leave it out."
            )

    available, held_out = len(target_rows), max(round(HELD_OUT * len(target_rows)), MIN_HELD_OUT)
    n_target = available - held_out if n_target is None else checks.whole("n_target", n_target, MIN_ROWS)
    if n_target > available - MIN_HELD_OUT:
        raise ValueError(
            f"Stage {target!r} has too few rows, {available}, to train on {n_target} and test on the rest. "
            f"Train on at most {available - MIN_HELD_OUT}."
        )
    sizes = (*(n or len(rows) for _, rows in sources), n_target)
    check_size(data.features.width, sum(sizes), len(sizes))
    return Sizes(sizes, sum(sizes) <= available - held_out)


def split(data: Data, sizes: Sizes, seed: int) -> tuple[Draw, np.ndarray]:
    """A seed's training rows, and the numbers of its test rows."""
    rng = np.random.default_rng(seed)
    target = rng.permutation(data.target)
    sources = [
        rng.choice(rows, n, replace=False)
        for rows, n in zip(data.stages.values(), sizes.stages[:-1], strict=False)
    ]
    stages = [*sources, target[: sizes.stages[-1]]]
    whole_budget = target[: sizes.kept] if sizes.whole_budget else None
    return draw(data, stages, rng, whole_budget), np.sort(target[sizes.kept :])


def draw(
    data: Data,
    stages: Sequence[np.ndarray],
    rng: np.random.Generator,
    whole_budget: np.ndarray | None = None,
    scaling: Scaling | None = None,
) -> Draw:
    """Encode these rows. Unless a scaling is given, it and the labels' are fitted to them and no others."""
    stages, labels = [np.sort(rows) for rows in stages], data.labels
    given = scaling
    if scaling is None:
        scaling = fit_scaling(data.features, np.concatenate(stages), data.standardize)
        labels = labels.fitted(data.y[stages[-1]])

    def encoded(rows: np.ndarray, scaling: Scaling) -> Rows:
        fold = deal(rng.permutation(len(rows)), None if labels.classes is None else data.y[rows]).astype(
            np.int32
        )
        x, y = scaling.encode(data.features, rows), labels.encode(data.y[rows])
        return Rows(x, y, np.ones(len(rows), float_type()), fold)

    sizes, width = [len(rows) for rows in stages], padded_width(data.features.width)
    total = padded_rows(sum(sizes))
    capacities = padded_sizes(sizes, [0] * len(sizes), 2.0, _FREE_ROWS)
    capacities = [total if total <= _FREE_ROWS else padded_rows(size) for size in capacities]
    parts = [
        _joined([encoded(rows, scaling)], size, width) for rows, size in zip(stages, capacities, strict=True)
    ]
    real = [Rows(*(array[:size] for array in part)) for part, size in zip(parts, sizes, strict=True)]
    ages = np.pad(np.repeat(np.arange(len(sizes))[::-1], sizes), (0, total - sum(sizes)))
    constant = np.zeros((width, labels.outputs), float_type())
    constant[0] = labels.constant(data.y[stages[-1]])
    shuffled = source_order(len(stages) - 1, rng)

    def alone(rows: np.ndarray, capacity: int) -> Alone:
        own = given or fit_scaling(data.features, rows, data.standardize)
        return Alone(_joined([encoded(rows, own)], capacity, width), own)

    # The target keeps its folds, which pairs the control more closely with the other arms.
    target = alone(stages[-1], capacities[-1])
    target = target._replace(rows=parts[-1]._replace(x=target.rows.x))
    extra = None if whole_budget is None else alone(whole_budget, total)
    pooled = _joined(real, total, width)
    return Draw(parts, pooled, ages, target, extra, shuffled, constant, scaling, labels)


def padded_width(width: int) -> int:
    """Tables of about the same width share their compiled programs."""
    return max(round_up(width, 0, 8), LEAST_WIDTH)


def padded_rows(rows: int) -> int:
    """To 32, to 128, and then in steps of at most a quarter."""
    return 32 if rows <= 32 else max(round_up(rows, 1 / 4), _FREE_ROWS)


def _joined(parts: Sequence[Rows], capacity: int, width: int) -> Rows:
    x, y, weights, fold = parts[0]
    whole = Rows(
        np.zeros((capacity, width), x.dtype),
        np.zeros((capacity, y.shape[1]), y.dtype),
        np.zeros(capacity, weights.dtype),
        np.full(capacity, -1, fold.dtype),
    )
    start = 0
    for part in parts:
        rows = slice(start, start := start + len(part.x))
        whole.x[rows, : x.shape[1]], whole.y[rows], whole.weights[rows], whole.fold[rows] = part
    return whole
