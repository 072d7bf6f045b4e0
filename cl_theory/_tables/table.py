"""A table whose columns are found by name and typed on demand."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cl_theory._tables import cells, frames
from cl_theory._tables.column import Categories, Column, Habits, Kind, is_numeric, is_text
from cl_theory._tables.format import Format, check_size

_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_SAMPLE = 1000


class Table:
    """Columns with names. `rows` holds each row's number in its file, and `notes` what was assumed.

    Args:
        header: A name for each array, or None.
        arrays: Columns of numbers or of text.
        written: Gives the same columns as they were written.
        marks: The decimal marks of the columns that a reader has already turned into numbers.
        usual_mark: How to read 1.234 when nothing in the table tells, or None to refuse it.
        ranks: For each array whose type gives an order, each row's place in it.
    """

    def __init__(
        self,
        header: Sequence[str] | None,
        arrays: Sequence[pa.ChunkedArray],
        rows: np.ndarray,
        written: Callable[[], pd.DataFrame],
        format: Format,
        notes: Iterable[str] = (),
        marks: Iterable[str] = (),
        usual_mark: str | None = ".",
        ranks: dict[int, np.ndarray] | None = None,
    ) -> None:
        if not len(rows):
            raise ValueError(
                "The table has column names but no rows of data. Choose another file, or pass --header 0 if "
                "its one row is data."
            )
        self.rows, self.notes, self.has_header = rows, list(notes), header is not None
        named = self._name(header, arrays)
        if not named:
            raise ValueError("The table has no columns of data. Choose another file.")
        self.names = list(named.values())
        self._kept, self._written = list(named), written
        kept = [arrays[i] for i in named]
        self._arrays = list(kept)  # A cell that is blanked here still shows the table's habits.
        self._habits = Habits(format, functools.cache(lambda: _shown(kept).union(marks)), usual_mark)
        self.ranks = ranks or {}
        self._last: tuple[int, Column] | None = None
        self._places: dict[str, list[int]] = {}
        for i, name in enumerate(self.names):
            self._places.setdefault(_loose(name), []).append(i)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, format: Format | None = None) -> "Table":
        """Every row of `frame`, numbered from 1. Its index is not a column."""
        if not isinstance(frame, pd.DataFrame):
            raise ValueError(f"The table is a {type(frame).__name__}. Pass a pandas DataFrame.")
        check_size(rows=len(frame), columns=frame.shape[1])
        if not len(frame):
            raise ValueError("The DataFrame has no rows. Pass one that has some.")
        header = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame]
        arrays = [frames.from_series(series) for _, series in frame.items()]
        written = functools.partial(frame.reset_index, drop=True)
        ranks = frames.ranks(dict(enumerate(series for _, series in frame.items())))
        return cls(header, arrays, np.arange(1, len(frame) + 1), written, format or Format(), ranks=ranks)

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: object) -> bool:
        return _loose(str(name)) in self._places

    def find(self, name: str) -> str:
        """The table's own spelling of a column's name."""
        return self.names[self._place(name)]

    def kind(self, name: str) -> Kind:
        return self._column(name).kind()

    def numbers(self, name: str) -> np.ndarray:
        """A new float64 array, NaN where a value is missing. Dates are days since 1970-01-01."""
        return self._column(name).numbers()

    def text(self, name: str) -> list[str]:
        """Each row's cell as stripped text, "" where it is empty."""
        return self._column(name).text()

    def categories(self, name: str) -> Categories:
        """Also adds to `notes` if two levels look like one value typed in two ways."""
        column = self._column(name)
        categories = column.categories()
        seen: dict[str, str] = {}
        for level in [] if categories.ordered else categories.levels[:_SAMPLE]:
            if (twin := seen.setdefault(_loose(level).rstrip("."), level)) != level:
                note = (
                    f"Column {column.name!r} has both {twin!r} and {level!r}, which count as different "
                    "values. If they are the same, spell them alike."
                )
                self.notes += [note] if note not in self.notes else []
                break
        return categories

    def level(self, name: str, typed: str) -> str:
        """The level of a column that a user means by `typed`."""
        column, typed = self._column(name), str(typed)
        levels = column.categories().levels
        if typed in levels:
            return typed
        meant = column.below([typed]).spellings(strict=False)[0][0]
        if meant in levels:
            return meant
        found = [level for level in levels if _loose(level) in (_loose(meant), _loose(typed))]
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(f"{typed!r} may be {_some(found)} in column {column.name!r}. Type one exactly.")
        raise ValueError(
            f"Column {column.name!r} has no value {typed!r}. {_suggest(meant, levels, 'values')}"
        )

    def number(self, name: str, typed: str) -> float:
        """The number, or the date in days since 1970-01-01, that a user means by `typed` in a column."""
        column, typed = self._column(name), str(typed)
        if (kind := column.kind()) == "text":
            raise ValueError(f"Column {column.name!r} holds text. Choose a column of numbers or dates.")
        if not np.isfinite(value := column.below([typed]).settled()[kind][0]):
            raise ValueError(
                f"Column {column.name!r} holds {kind}s, but {typed!r} is no {kind} or can be read in two "
                f"ways. Write it like {'2024-01-31' if kind == 'date' else '1234.5'}."
            )
        return float(value)

    def blank(self, name: str, codes: Sequence[str]) -> int:
        """From now on, a column's cells that equal one of `codes` are missing. Returns how many there are."""
        column = self._column(name)
        found = column.equals([codes] if isinstance(codes, str) else list(map(str, codes)))
        if found.any():
            self._arrays[self._place(name)], self._last = pc.if_else(found, None, column.array), None
        return int(found.sum())

    def ranking(self, name: str) -> list[str] | None:
        """A column's levels in their own order, if they have one, as an ordered pandas Categorical's do."""
        categories = self.categories(name)
        if (ranks := self.ranks.get(self._kept[self._place(name)])) is None:
            return categories.levels if categories.ordered else None
        codes = categories.codes[np.argsort(ranks, kind="stable")]
        return [categories.levels[code] for code in pd.unique(codes[codes >= 0])]

    def as_written(self) -> pd.DataFrame:
        """The cells as the file has them, with the table's rows and names."""
        return self._written().iloc[: len(self), self._kept].set_axis(self.names, axis=1)

    def _name(self, header: Sequence[str] | None, arrays: Sequence[pa.ChunkedArray]) -> dict[int, str]:
        """The columns to keep, by position. Those without a name go by their number."""
        if header is None:
            used = [i for i, array in enumerate(arrays) if not is_empty(array)] or [0, -1]
            return {i: str(i - used[0] + 1) for i in range(used[0], used[-1] + 1)}
        names: dict[int, str] = {}
        for i, (name, array) in enumerate(zip(header, arrays, strict=True)):
            name = " ".join(cells.tidy(name).split())
            if not name and is_empty(array):
                continue
            if (_INDEX.fullmatch(name) or not (name or names)) and _is_whole(array):
                self.notes.append(f"Left out column {i + 1}, which has no name and holds row numbers.")
                continue
            if not name:
                self.notes.append(f"Column {i + 1} has no name, so it is called 'column {i + 1}'.")
            names[i] = name or f"column {i + 1}"
        return names

    def _place(self, name: str) -> int:
        name = str(name)
        near = self._places.get(_loose(name), [])
        found = [i for i in near if self.names[i] == name] or near
        if len(found) == 1:
            return found[0]
        if found:
            places = " and ".join(str(self._kept[i] + 1) for i in found)
            raise ValueError(f"Columns {places} are each called {name!r}. Give them different names.")
        if not self.has_header:
            raise ValueError(
                f"There is no column {name!r}. The table was read without a header, so its columns go by "
                f"number, 1 to {len(self.names)}. If a row holds their names, give its number with --header."
            )
        raise ValueError(f"There is no column {name!r}. {_suggest(name, self.names, 'columns')}")

    def _column(self, name: str) -> Column:
        i = self._place(name)
        if self._last is None or self._last[0] != i:  # Keeping every parsed column would double the memory.
            self._last = i, Column(self.names[i], self._arrays[i], self.rows, self._habits)
        return self._last[1]


def is_empty(array: pa.ChunkedArray) -> bool:
    if is_numeric(array):
        return bool(array.null_count == len(array))
    return not cells.matches(cells.trim(array.drop_null()), "(?s).").any()


def _is_whole(array: pa.ChunkedArray) -> bool:
    if is_numeric(array):
        return bool((np.asarray(array) % 1 == 0).all())
    return bool(cells.matches(array.fill_null(""), r"^\s*\d+\s*$").all())


def _shown(arrays: Iterable[pa.ChunkedArray]) -> set[str]:
    """The decimal marks and date orders that the first distinct cells of each column show."""
    shown: set[str] = set()
    for array in filter(is_text, arrays):
        sample = cells.Cells(array.unique()[:_SAMPLE])
        if sample.is_word.sum() <= (sample.is_number | sample.is_date).sum():
            shown |= sample.marks() | sample.orders()
    return shown


def _loose(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _some(choices: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(choices) - most:,} more" if len(choices) > most else ""
    return ", ".join(repr(choice[:60]) for choice in choices[:most]) + rest


def _suggest(wrong: str, choices: Sequence[str], what: str) -> str:
    loose = {_loose(choice): choice for choice in choices[:10_000]}
    nearest = difflib.get_close_matches(_loose(wrong), loose, n=1, cutoff=0.5)
    guess = f"Did you mean {loose[nearest[0]]!r}? " if nearest else ""
    return f"{guess}The {what} are {_some(choices)}." if choices else "It is empty."
