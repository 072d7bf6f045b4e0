"""A table's columns as evidence of how its rows depend on one another, and the statistics that weigh it."""

import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from cl_theory._compare.data.features import Features, fit_scaling
from cl_theory._compare.data.metrics import ranks
from cl_theory._compare.data.splits import Data

MIN_ROWS = 20  # Fewer can show no dependence, and no leak.
_SAMPLE, _MAX_FITTED = 2000, 100
_NUMBERED = r"( (id|no|nr|num|number|index|idx|code|name|key))?"
_SUBJECT = re.compile(
    r"(.* )?(subj|subject|patient|participant|person|user|customer|client|speaker|author|student|household"
    r"|device|machine|animal|individual|cluster|country|firm|company|school|hospital|store)"
    rf"{_NUMBERED}|group{_NUMBERED}|(.* )?([psu]?|uu|subj|subject|patient|user)id|id .*"
)
_CALENDAR = re.compile(
    r"(.* )?(date|time|timestamp|year|yr|season|quarter|qtr|month|mnth|week|weekday|dow|day|hour|hr)( .*)?"
)
_CLOCK = re.compile(rf"(t|time|timestamp|date|year|month|week|day|period|step|time ?step){_NUMBERED}")


class Clue(NamedTuple):
    """A column with a number for each row, NaN where it is missing. Text is numbered by its categories."""

    name: str
    values: np.ndarray
    kind: Literal["number", "date", "text"]
    is_feature: bool

    @property
    def names_subjects(self) -> bool:
        return bool(_SUBJECT.fullmatch(words(self.name))) and not self.follows_calendar

    @property
    def follows_calendar(self) -> bool:
        return self.kind == "date" or follows_calendar(self.name)

    @property
    def may_tell_time(self) -> bool:
        return self.kind == "date" or (self.kind == "number" and bool(_CLOCK.fullmatch(words(self.name))))


def feature_clues(
    features: Features, numbers: Sequence[str], categories: Sequence[str] = (), dates: Collection[str] = ()
) -> list[Clue]:
    """Numbers beyond those that are named, such as embeddings, are left out."""
    columns = zip(numbers, features.numbers.T, strict=False)
    return [Clue(name, x, "date" if name in dates else "number", True) for name, x in columns] + [
        Clue(name, np.where(codes < 0, np.nan, codes), "text", True)
        for name, codes in zip(categories, features.codes.T, strict=True)
    ]


def words(name: str) -> str:
    """`patientID`, `patient_id` and `Patient Id#` are all "patient id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def follows_calendar(name: str) -> bool:
    return bool(_CALENDAR.fullmatch(words(name)))


def sample_rows(rows: np.ndarray, most: int = _SAMPLE) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[:most]


def staged_rows(data: Data) -> np.ndarray:
    return np.sort(np.concatenate(list(data.stages.values())))


def stage_of_rows(data: Data) -> np.ndarray:
    stages = np.zeros(len(data.y), int)
    for number, members in enumerate(data.stages.values()):
        stages[members] = number
    return stages


def label_scores(data: Data, rows: np.ndarray) -> np.ndarray:
    """One number a row: the normal score of the label's rank, or whether it is of the commonest class."""
    y = data.y[rows]
    if data.labels.classes is not None:
        return (y == np.bincount(y).argmax()).astype(float)
    return np.asarray(special.ndtri(ranks(y[:, :1])[:, 0] / (len(y) + 1)))


def label_series(data: Data, rows: np.ndarray, cells: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The labels' scores less their cells' means. With few features, also what a linear fit leaves."""
    table = label_scores(data, rows)[:, None]
    if data.features.width <= min(len(rows) / 3, _MAX_FITTED):
        table = np.c_[table, fit_scaling(data.features, rows, True).encode(data.features, rows)]
    for each in cells:
        table = centred(table, each)
    # Within the ties of a file that is sorted by its label, only rounding is left.
    label, x = table[:, 0] * (np.abs(table[:, 0]) > 1e-9), table[:, 1:]
    return [label, unexplained(label, x)] if x.size else [label]


def unexplained(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """What a linear fit leaves. If that is only rounding, it is zero."""
    left = y - x @ np.linalg.lstsq(x, y, rcond=1e-6)[0]
    return left * (left.std() > 1e-4 * y.std())


def centred(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Each row less the mean of its cell."""
    _, places, counts = np.unique(cells, return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), *values.shape[1:]))
    np.add.at(sums, places, values)
    return values - (sums.T / counts).T[places]


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Of two series that are already centred."""
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-300))
