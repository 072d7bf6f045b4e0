"""A user's table, or several that are a stage each, read as one."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from cl_theory._tables import Categories, Table


def is_file(x: object) -> bool:
    """A path, or a table that a command has read from one."""
    return isinstance(x, str | os.PathLike) or hasattr(x, "as_written")


def as_table(source: Any, **format: Any) -> "Table":
    from cl_theory._tables import Format, Table, read_table  # It loads pandas, which arrays do not need.

    if isinstance(source, Table):
        return source
    read = read_table if isinstance(source, str | os.PathLike) else Table.from_frame
    return read(source, Format(**format))


def one_column(name: str, cells: Sequence[object]) -> "Table":
    import pandas as pd

    return as_table(pd.DataFrame({name: pd.Series(cells, dtype=object)}))


class Files:
    """Offers what a `Table` does. Each file keeps its own decimal marks and dates, and errors name the file.

    Attributes:
        titles: The stages' names: the files' own, or for DataFrames their places.
        of_row: Each row's file.
    """

    def __init__(self, sources: Sequence[object], **format: Any) -> None:
        self.titles, self.tables = _titles(sources), list["Table"]()
        for title, source in zip(self.titles, sources, strict=True):
            with _naming(title):
                self.tables.append(as_table(source, **format))
        last = self.tables[-1]
        self.names, self.has_header, self.find = last.names, last.has_header, last.find
        self.rows = np.concatenate([table.rows for table in self.tables])
        self.of_row = np.repeat(np.arange(len(sources)), [len(table) for table in self.tables])

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: object) -> bool:
        return name in self.tables[-1]

    @property
    def notes(self) -> list[str]:
        about: dict[str, list[str]] = {}
        for title, table in zip(self.titles, self.tables, strict=True):
            for note in table.notes:
                about.setdefault(note, []).append(title)
        return [f"In {', '.join(titles)}: {note}" for note, titles in about.items()]

    def check_columns(self, ignored: Sequence[str] | None) -> None:
        """All files must have the same columns, other than these. None ignores all."""
        for title, table in zip(self.titles, self.tables, strict=True):
            for (has, full), (lacks, short) in (
                pair := [(title, table), (self.titles[-1], self.tables[-1])],
                pair[::-1],
            ):
                if ignored is not None and (
                    extra := [n for n in full.names if n not in short and n not in ignored]
                ):
                    raise ValueError(
                        f"The files' columns differ: {has} has {extra[0]!r}, but {lacks} does not. Give all "
                        "the same columns, or name those that they share with --features."
                    )

    def kind(self, name: str) -> str:
        kinds = dict(zip(self._each("kind", name), self.titles, strict=True))
        if len(kinds) > 1:  # An empty column has no kind of its own.
            pairs = zip(self._each("kind", name), self.titles, self._each("categories", name), strict=True)
            kinds = {kind: title for kind, title, own in pairs if own.levels} or kinds
        if len(kinds) > 1:
            held = ", and ".join(f"{kind} values in {title}" for kind, title in kinds.items())
            raise ValueError(f"Column {name!r} has {held}. Correct it, or pass --categorical {name}.")
        return next(iter(kinds))

    def numbers(self, name: str) -> np.ndarray:
        return np.concatenate(self._each("numbers", name))

    def text(self, name: str) -> list[str]:
        return [cell for cells in self._each("text", name) for cell in cells]

    def blank(self, name: str, codes: Sequence[str]) -> int:
        return sum(table.blank(name, codes) for table in self.tables if name in table)

    def number(self, name: str, typed: str) -> float:
        return self.tables[-1].number(name, typed)

    def categories(self, name: str) -> "Categories":
        own = self._each("categories", name)
        merged = self._levels(name, own).categories(name)
        starts = np.cumsum([0, *(len(each.levels) for each in own)])
        codes = [
            np.where(c.codes < 0, -1, merged.codes[start + c.codes])
            for start, c in zip(starts, own, strict=False)
        ]
        return merged._replace(codes=np.concatenate(codes))

    def level(self, name: str, typed: str) -> str:
        return self._levels(name, self._each("categories", name)).level(name, typed)

    def ranking(self, name: str) -> list[str] | None:
        return merged.levels if (merged := self.categories(name)).ordered else None

    def _levels(self, name: str, own: list["Categories"]) -> "Table":
        return one_column(name, [*(level for each in own for level in each.levels), None])

    def _each(self, method: str, name: str) -> list[Any]:
        found = []
        for title, table in zip(self.titles, self.tables, strict=True):
            with _naming(title):
                found.append(getattr(table, method)(name))
        return found


def _titles(sources: Sequence[object]) -> list[str]:
    """The shortest kind of name that tells the files apart."""
    paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    if len(paths) < len(sources):
        return [f"table {place}" for place in range(1, len(sources) + 1)]
    if len({path.expanduser().resolve() for path in paths}) < len(paths):
        raise ValueError("A file is named twice, so its rows would both train and test. List each once.")
    names = ([path.stem for path in paths], [path.name for path in paths], list(map(str, paths)))
    return next(each for each in names if len(set(each)) == len(paths))


@contextlib.contextmanager
def _naming(title: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {title}: {error}") from None
