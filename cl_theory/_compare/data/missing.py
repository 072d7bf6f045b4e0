"""Codes such as −200 or 9999, which stand for a missing value."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cl_theory._compare.data.splits import Data
from cl_theory._core.text import count, listed

if TYPE_CHECKING:
    from cl_theory._tables import Table

Codes = Mapping[str, object] | Iterable[object] | str | float | None
_USUAL_CODE = re.compile(r"-1|-[789]|-?9{2,}(\.9+)?|-?9+[78]|-?[78]{3,}|-[1-9]0{2,4}")
_SAMPLE, _MIN_ROWS, _RECURS = 100_000, 10, 3


def read_codes(table: "Table", missing: Codes) -> dict[str, tuple[str, ...]]:
    """Each column's codes. A code is for every column, unless it is written as COLUMN=CODE."""
    codes: dict[str, tuple[str, ...]] = {}
    for text in spelt_codes(missing):
        name, _, code = text.rpartition("=")
        for column in [table.find(name)] if name else table.names:
            codes[column] = (*codes.get(column, ()), code)
    return codes


def spelt_codes(missing: Codes) -> list[str]:
    if isinstance(missing, Mapping):
        return [f"{name}={code}" for name, codes in missing.items() for code in listed(codes)]
    return listed(missing)


def spelt(value: float) -> str:
    """As it was typed, even if float32 has held it since."""
    return f"{value:.12g}" if value % 1 == 0 else f"{value:.7g}"


def find_codes(values: np.ndarray) -> list[float]:
    """The usual codes that lie at either end of a column, too far from its other values to be data."""
    found = []
    for sign, end in ((-1, np.fmin), (1, np.fmax), (-1, np.fmin)):  # One end's code can hide the other's.
        suspects, rest = list[float](), values
        # Surveys use several codes side by side, such as 998 for a refusal and 999 for no answer.
        while len(rest) >= _MIN_ROWS and _is_usual(last := float(end.reduce(rest))) and sign * last > 0:
            suspects.append(last)
            rest = rest[sign * rest < sign * last]
            if len(rest) >= _MIN_ROWS and _stands_apart(last, np.isin(values, suspects).sum(), rest):
                found += suspects
                values, suspects = rest, []
    return found


def _is_usual(value: float) -> bool:
    return bool(_USUAL_CODE.fullmatch(spelt(value)))


def _stands_apart(code: float, times: int, rest: np.ndarray) -> bool:
    low, high = float(rest.min()), float(rest.max())
    if times < _RECURS:  # The other values' own tail may reach a round number once.
        return is_code(code, low, high) and max(low - code, code - high) > 3 * (high - low)
    distinct = np.unique(rest[:: len(rest) // _SAMPLE + 1])
    if code < 0:
        step = np.median(np.diff(distinct)) if len(distinct) >= _MIN_ROWS else np.inf
        return is_code(code, low, high) or (low >= 0 and low - code > 5 * step + 1)
    if np.mean([_ends_in_nine(each) for each in distinct[-100:]]) > 0.5:
        return False
    long_tail = high - low > 10 * (np.median(rest) - low)
    return is_code(code, low, high) and (not long_tail or code - high > 3 * (high - low))


def is_code(value: float, low: float, high: float) -> bool:
    """Whether this is a code, in a column whose data run from `low` to `high`."""
    gap, spread = max(low - value, value - high), high - low
    if gap <= 1 or spread <= 0 or not _is_usual(value):
        return False
    if -10 < value < 0:  # A temperature may well be that.
        return gap > 2 * spread
    if value < 0:
        return gap > spread / (20 if low >= 0 else 2)
    if value < low or (_ends_in_nine(low) and _ends_in_nine(high)):  # Such a column holds prices.
        return False
    # Hours and ages are often cut off at 99, so that is a code only in a column of far smaller numbers.
    return gap > max(3 * spread, 1.5 * high) if value < 100 else gap > max(spread, high / 2)


def _ends_in_nine(value: float) -> bool:
    return bool(re.search(r"(\d9|\.\d?9|\.95)$", spelt(value)))


def taken_for_missing(found: Mapping[str, Collection[float]]) -> list[str]:
    """A note for each code, from the codes by column."""
    columns: dict[str, list[str]] = {}
    for name, codes in found.items():
        for code in codes:
            columns.setdefault(spelt(code), []).append(name)
    return [
        f"Took {code} for a missing value in {_some(names)}, as it lies far from all other values. If it is "
        f"real, pass --trust {shlex.quote(names[0])} (trust= in Python)."
        for code, names in columns.items()
    ]


def doubtful_codes(columns: Mapping[str, np.ndarray]) -> list[str]:
    """A warning for each value that recurs far from all others, but may as well be data as a code."""
    found: dict[str, list[str]] = {}
    for name, values in columns.items():
        values = values[:: len(values) // _SAMPLE + 1]
        for sign in (1, -1):
            if _is_far_out(signed := sign * values[~np.isnan(values)]):
                found.setdefault(spelt(sign * signed.max()), []).append(name)
    return [
        f"{code} lies far from all other values of {_some(names)}. If it stands for a missing value, pass "
        f"--missing {shlex.quote(f'{names[0]}=' * (len(names) == 1) + code)}."
        for code, names in found.items()
    ]


def _is_far_out(values: np.ndarray) -> bool:
    top = values.max(initial=-np.inf)
    rest = values[values < top]
    if top == 0 or len(rest) < _MIN_ROWS or len(values) - len(rest) < _RECURS or top % 1:
        return False
    return bool(top - rest.max() > 5 * np.ptp(rest) and len(np.unique(rest)) >= _MIN_ROWS)


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:4])) + f" and {count(len(names) - 4, 'more column')}" * (len(names) > 4)


class Ranges(NamedTuple):
    """What training saw in each column of numbers, and last in the label. Later rows are held against it.

    Attributes:
        codes: Pairs of a column's place, −1 for the label, and a value that stood for a missing one.
        trusted: The names of the columns that are taken as they are.
    """

    low: np.ndarray
    high: np.ndarray
    codes: tuple[tuple[int, float], ...] = ()
    trusted: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Data) -> "Ranges":
        """A column without a number has 0 for both ends."""
        labels = data.y if data.labels.classes is None else data.labels.classes
        labels = labels if labels.dtype.kind in "if" else np.zeros(1)
        ends = (
            np.r_[end.reduce(data.features.numbers), end.reduce(labels, None)] for end in (np.fmin, np.fmax)
        )
        low, high = (np.nan_to_num(each.astype(float)) for each in ends)
        return cls(low, high)

    def widened(self, other: "Ranges") -> "Ranges":
        return self._replace(low=np.minimum(self.low, other.low), high=np.maximum(self.high, other.high))

    def codes_in(self, place: int, values: np.ndarray) -> list[float]:
        """Those of these later values that stand for a missing one."""
        low, high = self.low[place], self.high[place]
        outside = np.unique(values[(values < low) | (values > high)]).tolist()
        known = {spelt(code) for column, code in self.codes if column == place}
        # If ordinary values have drifted as far, a round one among them is no code.
        ordinary = [low, high, *(value for value in outside if not _is_usual(value))]
        low, high = min(ordinary), max(ordinary)
        return [value for value in outside if spelt(value) in known or is_code(value, low, high)]
