"""One column, as numbers or as categories. It is typed when it is asked for."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cl_theory._tables import cells
from cl_theory._tables.cells import MARKS, MONTHS, ORDERS, Cells
from cl_theory._tables.format import Format

Kind = Literal["number", "date", "text"]
_FEW_AMOUNTS = 10  # Up to this many distinct cells such as "5 mg" are taken for categories.


class Categories(NamedTuple):
    """`levels[codes[i]]` is row i's value, and -1 is missing. Numbers, dates and months are `ordered`."""

    codes: np.ndarray
    levels: list[str]
    ordered: bool


@dataclasses.dataclass(frozen=True)
class Habits:
    """What settles a cell with two readings: the flags, and what the table's other cells show."""

    format: Format
    shown: Callable[[], set[str]]
    usual_mark: str | None


def is_text(array: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(array.type) or pa.types.is_large_string(array.type))


def is_numeric(array: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_integer(array.type) or pa.types.is_floating(array.type))


class Column:
    """Works on the distinct cells, so that a value is parsed once however often it occurs."""

    def __init__(self, name: str, array: pa.ChunkedArray, rows: np.ndarray, habits: Habits) -> None:
        self.name, self.array, self.rows, self.habits = name, array, rows, habits

    @functools.cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return self.array.dictionary_encode(null_encoding="encode").combine_chunks()

    @property
    def _codes(self) -> np.ndarray:
        return np.asarray(self._encoded.indices)

    @functools.cached_property
    def _cells(self) -> Cells:
        return Cells(self._encoded.dictionary.cast(pa.large_string()))

    def kind(self) -> Kind:
        if is_numeric(self.array):
            return "number"
        parsed, counts = self._cells, np.bincount(self._codes)
        numbers, dates, words = (counts[i].sum() for i in (parsed.is_number, parsed.is_date, parsed.is_word))
        if words > numbers + dates or (not numbers + dates and parsed.filler.any()):
            self._refuse_units()
            return "text"
        kind: Kind = "date" if dates > numbers else "number"
        if (stray := parsed.is_word | (parsed.is_number if kind == "date" else parsed.is_date)).any():
            raise ValueError(
                f"{self._cite(stray)}, but most of its values are {kind}s. Correct or remove that cell, "
                f"or {self._as_categories}."
            )
        return kind

    def numbers(self) -> np.ndarray:
        if is_numeric(self.array):
            values = np.array(self.array.cast(pa.float64(), safe=False))
        elif (kind := self.kind()) == "date":
            values = _days(self._dates(strict=True))[self._codes]
        elif kind == "text" and self._cells.is_word.any():
            raise ValueError(
                f"{self._cite(self._cells.is_word)}, where a number is needed. Correct it, or choose a "
                "column of numbers."
            )
        else:
            self._refuse_currencies()
            values = self._numbers(strict=True)[0][self._codes]
        if (infinite := np.isinf(values)).any():
            raise ValueError(
                f"{self._cite_row(int(infinite.argmax()))}, which is infinite or too large. Replace it with "
                "a finite number, or leave the cell empty."
            )
        return values

    def categories(self) -> Categories:
        parsed = self._cells
        typed = not parsed.is_word.any() and bool((parsed.is_number | parsed.is_date).any())
        spellings, keys = self.spellings(strict=typed)
        absent = parsed.missing | (parsed.filler & typed)
        order = {spellings[i]: keys[i] for i in np.flatnonzero(~absent)}
        ordered = typed and not (parsed.is_number.any() and parsed.is_date.any())
        if order and all(level.lower().rstrip(".") in MONTHS for level in order):
            order, ordered = {level: MONTHS[level.lower().rstrip(".")] for level in order}, True
        if ordered:  # Codes too long for a float tie on their keys.
            levels = sorted(order, key=lambda level: (order[level], level))
        else:
            levels = sorted(order, key=_natural)
        place = {level: i for i, level in enumerate(levels)}
        codes = [-1 if gone else place[level] for level, gone in zip(spellings, absent, strict=True)]
        return Categories(np.array(codes, np.int32)[self._codes], levels, ordered)

    def text(self) -> list[str]:
        distinct = cells.trim(self._encoded.dictionary.cast(pa.large_string()).fill_null(""))
        # A float from a workbook carries an exponent that nobody typed.
        floats = r"^-?\d" if is_numeric(self.array) else r"^-?\d+\.\d+e0$"
        spelt = cells.edit(distinct, floats, cells.spell_number)
        if is_numeric(self.array):
            spelt = pc.replace_substring(spelt, "nan", "")
        return list(spelt.take(self._encoded.indices).to_pylist())

    def below(self, typed: Sequence[str]) -> "Column":
        """What a user typed, and then the column's own text, so that 01/02/2024 means what it does there."""
        own = [self._encoded.dictionary.cast(pa.large_string())] if is_text(self.array) else []
        return Column(self.name, pa.chunked_array([typed, *own], pa.large_string()), self.rows, self.habits)

    def settled(self) -> dict[Kind, np.ndarray]:
        """Each row as a number and as a date in days, NaN where it is none or has two readings."""
        numbers, dates = self._numbers(strict=False)[0], _days(self._dates(strict=False))
        return {"number": numbers[self._codes], "date": dates[self._codes]}

    def equals(self, codes: Sequence[str]) -> np.ndarray:
        """Which rows hold one of `codes`: the same number or date, or the same word in any case."""
        both, count = self.below(codes), len(codes)
        if is_numeric(self.array):
            values, wanted = np.asarray(self.array), both.settled()["number"]
            return np.isin(values, wanted.astype(values.dtype) if values.dtype == np.float32 else wanted)
        words = pc.utf8_lower(cells.trim(both.array.fill_null("")))
        found = np.array(pc.is_in(words, words[:count].combine_chunks()))
        # Sentences are spared the parsing: no number or date is long, or starts with two words.
        short = np.flatnonzero(~cells.matches(words, r"^[a-z]+ [a-z]|.{60}"))
        for values in Column(self.name, both.array.take(short), self.rows, self.habits).settled().values():
            found[short] |= np.isin(values, values[short < count])
        return np.asarray(found[count:][self._codes])

    def spellings(self, strict: bool) -> tuple[list[str], list[float]]:
        """Each distinct cell's level and sort key. Unless `strict`, an unsettled cell stays as written."""
        parsed = self._cells
        levels = parsed.text.to_pylist()
        for i in np.flatnonzero(cells.matches(parsed.text, "(?i)^(?:true|false)$")):
            levels[i] = levels[i].lower()
        (numbers, reading), dates = self._numbers(strict), self._dates(strict)
        for i in np.flatnonzero(np.isfinite(numbers)):
            long = abs(numbers[i]) >= cells.EXACT_INTEGERS and not parsed.percent[i]
            levels[i] = cells.spell_number(parsed.digits[reading[i]][i].as_py() if long else str(numbers[i]))
        is_date = ~np.isnat(dates)
        for i, iso in zip(np.flatnonzero(is_date), dates[is_date].astype(str).tolist(), strict=True):
            levels[i] = (
                iso[:7] if parsed.is_month[i] else iso.removesuffix(".000000").removesuffix("T00:00:00")
            )
        return levels, np.where(is_date, dates.astype(np.int64), numbers).tolist()

    def _numbers(self, strict: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each distinct cell's number, and which of its readings that is."""
        point, comma = self._cells.numbers
        reading = np.isnan(point).astype(int)
        unsettled = np.zeros(len(point), bool)
        if (torn := (point != comma) & ~np.isnan(point) & ~np.isnan(comma)).any():
            if mark := self._mark(torn):
                reading[torn] = MARKS.index(mark)
            elif strict:
                i = torn.argmax()
                raise ValueError(
                    f"{self._cite(torn)}, which may be {point[i]:g} or {comma[i]:g}. Pass --decimal . for "
                    "the first or --decimal , for the second."
                )
            else:
                unsettled = torn
        return np.where(unsettled, np.nan, np.where(reading, comma, point)), reading

    def _mark(self, torn: np.ndarray) -> str | None:
        if is_numeric(self.array):
            return "."
        if self.habits.format.decimal:
            return self.habits.format.decimal
        own, text = self._cells.marks(), self._cells.text.filter(torn)
        used = {mark for mark in MARKS if cells.matches(text, f"[{mark}]").any()}
        if own == used and len(own) == 1:
            return own.pop()
        # One slip such as 2,5 must not multiply a column by 1000, so the whole table has to agree.
        if shown := own | (self.habits.shown() & set(MARKS)):
            return shown.pop() if len(shown) == 1 else None
        return self.habits.usual_mark if used == {self.habits.usual_mark} else None

    def _dates(self, strict: bool) -> np.ndarray:
        dmy, mdy = self._cells.dates
        dates = np.where(np.isnat(dmy), mdy, dmy)
        torn = (dmy != mdy) & ~np.isnat(dmy) & ~np.isnat(mdy)
        if not torn.any():
            return dates
        own, flag = self._cells.orders(), self.habits.format.dates
        shown = own | {flag} if flag else own or self.habits.shown() & set(ORDERS)
        if not shown and cells.matches(self._cells.text.filter(torn), r"^\d+\.").all():
            shown = {"dmy"}  # Where dates are written with dots, the day comes first.
        if len(shown) == 1:
            return np.where(torn, dmy if "dmy" in shown else mdy, dates)
        if not strict:
            return np.where(torn, np.datetime64("NaT", "us"), dates)
        if own:
            order = flag or "dmy"
            misfit = np.isnat(self._cells.dates[ORDERS.index(order)]) & self._cells.is_date
            raise ValueError(
                f"{self._cite(misfit)}, which does not fit --dates {order}. Change that flag."
                if len(own) == 1
                else f"{self._cite(misfit)}, but other rows have day and month the other way round. Write "
                "every date in one way, such as 2024-01-31."
            )
        i = torn.argmax()
        raise ValueError(
            f"{self._cite(torn)}, which may be {dmy[i].astype('M8[D]')} or {mdy[i].astype('M8[D]')}. Pass "
            "--dates dmy for the first or --dates mdy for the second."
        )

    def _refuse_units(self) -> None:
        """Measurements with their unit typed beside them would otherwise pass for many categories."""
        parsed = self._cells
        enough = max(_FEW_AMOUNTS, parsed.is_word.sum() / 2)
        if cells.matches(parsed.text, r"^[-+]?\d").sum() <= enough:  # The full pattern is slow to compile.
            return
        amounts = pc.extract_regex(parsed.text, r"^[-+]?\d[\d.,]* ?(?P<unit>[\pL°][\pL/²³]{0,7})$")
        found = np.asarray(amounts.is_valid()) & parsed.is_word
        if found.sum() > enough and len(amounts.filter(found).field("unit").unique()) == 1:
            raise ValueError(
                f"{self._cite(found)}, a number with its unit. Remove the unit from the cells, or "
                f"{self._as_categories}."
            )

    def _refuse_currencies(self) -> None:
        signs = pc.extract_regex(self._cells.text, f"(?P<sign>{cells.CURRENCY})").drop_null().field("sign")
        if len(signs := signs.unique().to_pylist()) > 1:
            raise ValueError(
                f"{self._cite(cells.matches(self._cells.text, f'[{signs[1]}]'))}, but other rows are in "
                f"{signs[0]}. Convert them to one currency."
            )

    @property
    def _as_categories(self) -> str:
        name = self.name if re.fullmatch(r"[\w.-]+", self.name) else repr(self.name)
        return f"pass --categorical {name} to read a feature as categories"

    def _cite(self, distinct: np.ndarray) -> str:
        return self._cite_row(int(distinct[self._codes].argmax()))

    def _cite_row(self, i: int) -> str:
        value = str(self.array[i].as_py()).strip()
        value = value if len(value) <= 60 else value[:57] + "..."
        return f"Column {self.name!r} has {value!r} in row {self.rows[i]}"


def _days(dates: np.ndarray) -> np.ndarray:
    return np.asarray((dates - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def _natural(level: str) -> tuple[list[tuple[int, str]], str]:
    """Puts "site 2" before "site 10". Runs of digits compare by length, as int() refuses very long ones."""
    parts = re.split(r"([0-9]+)", level.casefold())
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in enumerate(parts)], level
