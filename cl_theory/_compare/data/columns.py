"""Which columns of a table are a model's features, and how they are read."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cl_theory._compare.data.features import Features
from cl_theory._compare.data.text import Encoder, embed
from cl_theory._core.text import count

if TYPE_CHECKING:
    from cl_theory._tables import Table

LARGEST = 1e100  # Squares of larger numbers could overflow.
Level = tuple[str, ...]
_TRUTHS: dict[Level, Level] = {("0",): ("false",), ("1",): ("true",)}


class Category(NamedTuple):
    """A column, or several crossed, and the values that get a feature each."""

    columns: tuple[str, ...]
    levels: tuple[Level, ...] = ()

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    def found(self, table: "Table", rows: np.ndarray) -> tuple[np.ndarray, list[Level]]:
        """As `crossed`, but 0 and 1 stand for false and true if training saw only those."""
        codes, levels = crossed(table, self.columns, rows)
        truths = self.levels and set(self.levels) <= set(_TRUTHS.values())
        return codes, [_TRUTHS.get(level, level) for level in levels] if truths else levels


class Columns(NamedTuple):
    """A table's features: its numbers, then its texts' embeddings, then its categories.

    Attributes:
        dates: Those of `numbers` that count days.
        unnamed: The width of a table without a header.
        dimensions: Of each text's embedding.
        missing: For some columns, the codes that stand for a missing value.
        group: The column of the rows' groups, which is no feature. `time` is that of their times.
        detected: Those of these two columns that the study found by itself.
        where: The conditions that its rows met, each as a column, a sign and a value.
    """

    numbers: tuple[str, ...]
    dates: tuple[str, ...]
    categories: tuple[Category, ...]
    unnamed: int | None = None
    texts: tuple[str, ...] = ()
    encoder: Encoder | None = None
    dimensions: int = 0
    missing: tuple[tuple[str, tuple[str, ...]], ...] = ()
    group: str | None = None
    time: str | None = None
    detected: tuple[str, ...] = ()
    where: tuple[tuple[str, str, str], ...] = ()

    @property
    def scaled(self) -> list[str]:
        """The encoded columns that are no categories."""
        return [*self.numbers, *(f"{name}[{i}]" for name in self.texts for i in range(self.dimensions))]

    @property
    def names(self) -> list[str]:
        """One for each encoded column after the intercept."""
        levels = (f"{each.name}={':'.join(level)}" for each in self.categories for level in each.levels)
        return [*self.scaled, *levels]

    def blanked(self, table: "Table") -> "Table":
        """The same table, in which the codes for a missing value now count as that."""
        for name, codes in self.missing:
            if name in table:
                table.blank(name, codes)
        return table

    def grown(self, table: "Table", rows: np.ndarray) -> "Columns":
        """With any further categories that these rows have, after the known ones."""
        categories = (
            each._replace(levels=tuple(dict.fromkeys([*each.levels, *each.found(table, rows)[1]])))
            for each in self.categories
        )
        return self._replace(categories=tuple(categories))

    def read(self, table: "Table", rows: np.ndarray) -> tuple[Features, list[str]]:
        """The features of these rows, with notes on what is missing or unknown."""
        if self.unnamed not in (None, len(table.names)) and not table.has_header:
            raise ValueError(
                f"The model knows its columns by their places in a table of {self.unnamed}, but this one has "
                f"{len(table.names)}. Keep every column in its place, even if it is empty."
            )
        numbers = np.empty((len(rows), len(self.numbers)))
        for place, name in enumerate(self.numbers):
            numbers[:, place] = values = read_numbers(table, name, rows)
            if (table.kind(name) == "date") != (name in self.dates) and not np.isnan(values).all():
                wanted = "dates" if name in self.dates else "numbers"
                raise ValueError(
                    f"Column {name!r} held {wanted} in training, but not here. Give it {wanted}."
                )

        gaps, notes = np.isnan(numbers), []
        counts, any_gap = dict(zip(self.numbers, gaps.sum(axis=0), strict=True)), gaps.any(axis=1)
        codes = np.empty((len(rows), len(self.categories)), np.int32)
        for place, category in enumerate(self.categories):
            found, levels = category.found(table, rows)
            known = {level: code for code, level in enumerate(category.levels)}
            codes[:, place] = np.array([*(known.get(level, -1) for level in levels), -1])[found]
            counts[category.name], any_gap = np.sum(found < 0), any_gap | (found < 0)
            if new := [":".join(level) for level in levels if level not in known]:
                notes.append(
                    f"{count(np.sum((codes[:, place] < 0) & (found >= 0)), 'row')} had a value of "
                    f"{category.name!r} that training never saw, such as {new[0]!r}. It counts as no "
                    "category."
                )
        for name in self.texts:
            assert self.encoder is not None
            vectors = embed(self.encoder, np.array(table.text(name), object)[rows])
            counts[name], any_gap = np.isnan(vectors[:, 0]).sum(), any_gap | np.isnan(vectors[:, 0])
            numbers = np.hstack([numbers, vectors])
        if any_gap.any():
            where = [f"{name!r} ({number:,})" for name, number in counts.items() if number]
            notes.append(
                f"Filled in {count(any_gap.sum(), 'row')} with missing values, in {', '.join(where[:6])}"
                f"{' and more' if where[6:] else ''}: a number takes the training mean, and text no category."
            )
        return Features(numbers, codes, tuple(len(each.levels) for each in self.categories)), notes


def choose_columns(
    table: "Table", rows: np.ndarray, names: Sequence[str], categorical: Sequence[str]
) -> Columns:
    """Text columns and crossed ones, such as `hour:weekday`, are categories. The others are numbers."""
    numbers, dates, categories = [], list[str](), []
    for columns in dict.fromkeys(parts(table, name) for name in names):
        kind = "text" if len(columns) > 1 or columns[0] in categorical else table.kind(columns[0])
        if kind != "text":
            numbers.append(columns[0])
            dates += columns * (kind == "date")
            continue
        codes, levels = crossed(table, columns, rows)
        present = np.sum(codes >= 0)
        if present >= 10 and len(levels) > 0.9 * present:
            raise ValueError(
                f"Column {':'.join(columns)!r} has {len(levels):,} different values in {present:,} rows, "
                "like a name or an identifier, so nothing can be learnt from it. Leave it out with "
                "--exclude or --features, or if it holds sentences, embed it with --text and --encoder."
            )
        categories.append(Category(columns, tuple(levels)))
    return Columns(
        tuple(numbers), tuple(dates), tuple(categories), None if table.has_header else len(table.names)
    )


def parts(table: "Table", name: str) -> tuple[str, ...]:
    """The columns that a name means: one, or several joined by colons."""
    return tuple(map(table.find, [name] if name in table else str(name).split(":")))


def crossed(table: "Table", columns: Sequence[str], rows: np.ndarray) -> tuple[np.ndarray, list[Level]]:
    """Each row's code, −1 if a value is missing, and in order the combinations that these rows have."""
    codes, levels = np.zeros(len(rows), np.int64), list[Level]([()])
    for name in columns:
        own = table.categories(name)
        size, present = len(own.levels), (codes >= 0) & (own.codes[rows] >= 0)
        used, inverse = np.unique((codes * size + own.codes[rows])[present], return_inverse=True)
        codes = np.full(len(rows), -1)
        codes[present] = inverse
        levels = [(*levels[code // size], own.levels[code % size]) for code in used.tolist()]
    return codes, levels


def read_numbers(table: "Table", name: str, rows: np.ndarray) -> np.ndarray:
    values = table.numbers(name)[rows]
    if (huge := np.abs(values) > LARGEST).any():
        raise ValueError(
            f"Column {name!r} has {values[huge][0]:g} in row {table.rows[rows[huge][0]]}, and the limit is "
            f"{LARGEST:g}. Rescale it, or leave the cell empty if it stands for a missing value."
        )
    return values


def read_ties(
    table: "Table", group: str | None, time: str | None, rows: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Each row's group, −1 if it is missing, and its time. A column that is not given is None."""
    if time is not None and (time not in table or table.kind(time) == "text"):
        raise ValueError(
            f"The time {time!r} is no column of dates or numbers. Choose one that is, such as 2024-01-31 or "
            "a count of days."
        )
    groups = None if group is None else crossed(table, parts(table, group), rows)[0]
    return groups, None if time is None else read_numbers(table, time, rows)


def read_label(table: "Table", name: str, rows: np.ndarray, text: bool) -> tuple[np.ndarray, np.ndarray]:
    """The labels that are present, and their rows."""
    if text:
        codes, levels = crossed(table, [name], rows)
        classes = np.array([level for (level,) in levels], object)
        classes = classes == "true" if set(levels) <= set(_TRUTHS.values()) else classes
        return classes[codes[codes >= 0]], rows[codes >= 0]
    if table.kind(name) == "date":
        raise ValueError(f"The label {name!r} holds dates. Choose a column of numbers or of classes.")
    values = read_numbers(table, name, rows)
    values, rows = values[~np.isnan(values)], rows[~np.isnan(values)]
    whole = (values % 1 == 0).all() and (np.abs(values) < 2**53).all()
    return values.astype(np.int64) if whole else values, rows
