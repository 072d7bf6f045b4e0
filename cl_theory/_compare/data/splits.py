"""Which rows each seed trains on, and which score it: at random, by whole groups, or by time."""

from typing import Any, NamedTuple

import numpy as np

from cl_theory._compare.data.features import Features
from cl_theory._compare.data.labels import Labels
from cl_theory._core import checks
from cl_theory._core.text import count

MAX_STAGES, MAX_WIDTH, MAX_ENTRIES = 1000, 5000, 10**9
MIN_ROWS, MIN_TARGET_ROWS, MIN_HELD_OUT = 5, 10, 3
MIN_GROUPS, MIN_TARGET_GROUPS = 2, 6
HELD_OUT = 0.3
_LONGER_TEST, _FEW_LABELS = 0.6, 0.1  # As shares of the target's rows.
_TRIES = 200


class Data(NamedTuple):
    """All rows, with the row numbers of each stage by its name, the target last.

    Attributes:
        groups: Each row's group, numbered from 0.
        times: Each row's time.
        latest: The share of the target that is the test, under `times`.
        detected: Whether the study found those by itself.
        same_subjects: The column of subjects that both train and test, if there is one.
        near_rows: Whether test rows are known to have training rows that are like them in another way.
    """

    features: Features
    y: np.ndarray
    labels: Labels
    stages: dict[str, np.ndarray]
    standardize: bool
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    latest: float = HELD_OUT
    detected: bool = False
    same_subjects: str | None = None
    near_rows: bool = False

    @property
    def target(self) -> np.ndarray:
        return list(self.stages.values())[-1]


class Prepared(NamedTuple):
    """Data, with what was noticed and chosen in reading it, and any columns of text that are yet to embed.

    `dependence` holds the warnings about dependent rows that the split does not keep apart. `codes` is as
    in `Ranges`.
    """

    data: Data
    notes: list[str]
    warnings: list[str]
    dependence: list[str]
    settings: dict[str, Any]
    texts: dict[str, np.ndarray]
    codes: tuple[tuple[int, float], ...] = ()


class Sizes(NamedTuple):
    """The most rows that each stage trains on, and how many of the target's are always free to train on."""

    stages: tuple[int, ...]
    room: int

    @property
    def whole_budget(self) -> bool:
        """Whether the target alone could give as many rows as all the stages do."""
        return sum(self.stages) <= self.room


class Split(NamedTuple):
    """One seed's rows, by their numbers.

    Attributes:
        stages: Those that each stage trains on.
        pool: The target's that may be trained on, in random order. Its own are the first.
        test: Those that score the arms.
        unseen: Those of `test` that are not in `pool`.
        rng: For whatever else the seed decides.
    """

    stages: list[np.ndarray]
    pool: np.ndarray
    test: np.ndarray
    unseen: np.ndarray
    rng: np.random.Generator


def check_size(width: int, rows: int, stages: int) -> None:
    if stages > MAX_STAGES:
        raise ValueError(f"There are {stages:,} stages, and the limit is {MAX_STAGES:,}. Merge some.")
    if width > MAX_WIDTH or rows * width > MAX_ENTRIES:
        raise ValueError(
            f"Training takes {rows:,} rows of {width:,} columns, with one for each category. The limits are "
            f"{MAX_WIDTH:,} columns and {MAX_ENTRIES:,} entries. Use fewer features or rows."
        )


def fewest_rows(is_target: bool, n: int | None) -> int:
    return MIN_TARGET_ROWS if is_target else n or MIN_ROWS


def plan_sizes(data: Data, n: int | None, n_target: int | None, limited: bool = True) -> Sizes:
    """Without `limited`, the limits on a study's size do not apply."""
    *sources, (target, rows) = data.stages.items()
    if not sources:
        raise ValueError(f"There is one stage only, {target!r}. A curriculum needs a source before it.")
    n = None if n is None else checks.whole("n", n, MIN_ROWS)
    for name in data.stages:
        _check_stage(data, name, name == target, n)

    early = _before_test(data, rows)
    if data.groups is not None:
        counts, held = np.sort(np.bincount(data.groups[early])), _test_groups(data)
        counts = np.pad(counts, (held, 0))[-len(np.unique(data.groups[rows])) :]
        room, most = int(counts[:-held].sum()), int(counts[held:].sum())
        usual = most
    elif data.times is not None:
        room = most = usual = len(early)
    else:
        room = usual = len(rows) - max(round(HELD_OUT * len(rows)), MIN_HELD_OUT)
        most = len(rows) - MIN_HELD_OUT
    n_target = usual if n_target is None else checks.whole("n_target", n_target, MIN_ROWS)
    if data.detected and n_target <= len(rows) - MIN_HELD_OUT:
        n_target = min(n_target, most)  # It was chosen with single rows in mind.
    if n_target > most:
        raise ValueError(
            f"Stage {target!r} has too few rows, {len(rows)}, to train on {n_target} and test on the rest. "
            f"Train on at most {most}."
        )
    sizes = (*(min(n or len(rows), len(_before_test(data, rows))) for _, rows in sources), n_target)
    if limited:
        check_size(data.features.width, sum(sizes), len(sizes))
    return Sizes(sizes, room)


def split(data: Data, sizes: Sizes, seed: int) -> Split:
    """A split that cannot be used, such as one whose test lacks a rare class, is drawn again."""
    rng, fault = np.random.default_rng(seed), None
    for _ in range(_TRIES):
        if (fault := _fault(data, drawn := _split(data, sizes, rng))) is None:
            return drawn
    raise ValueError(fault)


def can_split(data: Data) -> bool:
    try:
        split(data, plan_sizes(data, None, None, limited=False), 0)
    except ValueError:
        return False
    return True


def with_longer_test(data: Data, sizes: Sizes) -> Data:
    """A target that trains on few of its rows can spare more of its time, which narrows the interval.

    No source may lose a row by it.
    """
    *sources, target = data.stages.values()
    if data.times is None or data.groups is not None or sizes.stages[-1] > _FEW_LABELS * len(target):
        return data
    longer = data._replace(latest=_LONGER_TEST)
    whole = all(len(_before_test(longer, rows)) == len(_before_test(data, rows)) for rows in sources)
    spare = len(_before_test(longer, target)) >= 2 * sizes.stages[-1]
    return longer if whole and spare and can_split(longer) else data


def time_of_test(data: Data) -> float:
    """The time of the target's first test row. Rows of one time stay together."""
    assert data.times is not None
    times = np.sort(data.times[data.target])
    return float(times[-max(round(data.latest * len(times)), MIN_HELD_OUT)])


def tested_rows(data: Data) -> np.ndarray:
    """Those that some split may test on."""
    return data.target if data.times is None else data.target[data.times[data.target] >= time_of_test(data)]


def dropped_for_time(data: Data) -> list[str]:
    late = sum(len(rows) - len(_before_test(data, rows)) for rows in list(data.stages.values())[:-1])
    return [f"Left out {count(late, 'row')} of the sources, from the time of the test rows on."] * bool(late)


def _split(data: Data, sizes: Sizes, rng: np.random.Generator) -> Split:
    *sources, target = data.stages.values()
    if data.groups is None and data.times is None:
        order, kept = rng.permutation(target), sum(sizes.stages) if sizes.whole_budget else sizes.stages[-1]
        pool, unseen = np.split(order, [max(sizes.room, kept)])
        test = order[kept:]
    else:
        tested = np.ones(len(data.y), bool) if data.times is None else data.times >= time_of_test(data)
        barred = tested & (data.times is not None)
        if data.groups is not None:
            held = np.isin(data.groups, rng.choice(_late_groups(data), _test_groups(data), replace=False))
            tested, barred = tested & held, barred | held
        sources, pool = [rows[~barred[rows]] for rows in sources], rng.permutation(target[~barred[target]])
        test = unseen = target[tested[target]]
    stages = [
        rng.choice(rows, min(n, len(rows)), replace=False)
        for rows, n in zip(sources, sizes.stages, strict=False)
    ]
    return Split([*stages, pool[: sizes.stages[-1]]], pool, np.sort(test), np.sort(unseen), rng)


def _fault(data: Data, split: Split) -> str | None:
    for name, rows in zip(data.stages, split.stages, strict=True):
        if len(rows) < MIN_ROWS or (data.groups is not None and np.ptp(data.groups[rows]) == 0):
            return (
                f"Without the test's groups, stage {name!r} has too few rows or groups to train and tune on. "
                "Merge it with another, or leave it out."
            )
    if data.times is not None and np.ptp(data.times[split.unseen]) == 0:
        return (
            "All the target's latest rows have one time, which cannot show how results vary over time. Give "
            "a finer time, or a longer target."
        )
    if data.labels.metric.by_class:
        for part, rows, fewest in (("test", split.unseen, 2), ("training", split.stages[-1], 1)):
            if np.sum(np.bincount(data.y[rows]) >= fewest) < 2:
                return (
                    f"The target's {part} rows have one class only, or nearly, so {data.labels.metric.title} "
                    "cannot be measured. Give the target more rows of the rare class, or use --metric error."
                )
    return None


def _before_test(data: Data, rows: np.ndarray) -> np.ndarray:
    return rows if data.times is None else rows[data.times[rows] < time_of_test(data)]


def _late_groups(data: Data) -> np.ndarray:
    """Those that have a row which can be tested on."""
    assert data.groups is not None
    return np.unique(data.groups[tested_rows(data)])


def _test_groups(data: Data) -> int:
    return max(round(HELD_OUT * len(_late_groups(data))), MIN_GROUPS)


def _check_stage(data: Data, name: str, is_target: bool, n: int | None) -> None:
    rows, fewest = data.stages[name], fewest_rows(is_target, n)
    if len(rows) < fewest:
        remedy = (
            "Lower n, or leave the stage out" if fewest == n else "Merge it with another, or leave it out"
        )
        raise ValueError(f"Stage {name!r} has too few rows: {len(rows)}, where it needs {fewest}. {remedy}.")
    if data.labels.classes is not None and np.ptp(data.y[rows]) == 0:
        raise ValueError(
            f"Stage {name!r} has one class only, {data.labels.classes.tolist()[data.y[rows[0]]]!r}. "
            "Merge it with another stage, or leave it out."
        )
    if len(data.target) < MIN_TARGET_ROWS:
        return  # Its own turn says so.
    if (early := len(_before_test(data, rows))) < MIN_ROWS:
        raise ValueError(
            f"Stage {name!r} has {count(early, 'row')} from before the time of the test rows, and needs "
            f"{MIN_ROWS}. Give a time that runs on through the stages and varies within the target, or leave "
            "the stage out."
        )
    if data.groups is not None:
        found = len(_late_groups(data) if is_target else np.unique(data.groups[rows]))
        if found < (fewest := MIN_TARGET_GROUPS if is_target else MIN_GROUPS):
            raise ValueError(
                f"Stage {name!r} has too few groups: {found}, where it needs {fewest}, to keep some apart "
                "for testing and tuning. Merge stages, or choose a column with more values as the group."
            )
