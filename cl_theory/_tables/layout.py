"""Where the data lie in a file's rows: below titles and a header, and above totals and footnotes."""

import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cl_theory._tables.cells import SPACES, Cells
from cl_theory._tables.column import is_numeric

HEAD = 100  # The header is looked for in this many rows,
_WIDTH = 500  # and columns.
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt(summe)?)\b.{0,20}")

Record = tuple[int, list[str]]  # A row's number in its file, and its cells.


class Top(NamedTuple):
    header: list[str] | None
    start: int  # The number of the first row that may hold data.
    notes: list[str]


def filled(row: Iterable[str]) -> int:
    return sum(bool(cell.strip(SPACES)) for cell in row)


def listed(numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"row {numbers[0]}"
    return f"rows {', '.join(map(str, numbers[:5]))}" + (
        f" and {len(numbers) - 5:,} more" * (len(numbers) > 5)
    )


def find_top(head: list[Record], header: int | None) -> Top:
    """Read the first rows of a file, or those from the row that `header` gives."""
    records = [record for record in head if filled(record[1])]
    if header:
        if not records or records[0][0] != header:
            raise ValueError(
                f"--header is {header}, but that row is empty. Give the row of the column names."
            )
        return Top(records[0][1], head[1][0] if len(head) > 1 else header + 1, [])
    if not records:
        raise ValueError(
            "The file is empty, or starts with many empty rows. Choose a file that holds a table, or give "
            "the row of its column names with --header."
        )
    if header == 0:
        return Top(None, records[0][0], [])

    numbers, rows = zip(*records, strict=True)
    width = min(max(map(len, rows)), _WIDTH)
    grid = np.array([[*row[:width], *[""] * (width - len(row))] for row in rows], object)
    parsed = Cells(pa.array(grid.ravel(), pa.string()))
    word, typed = parsed.is_word.reshape(grid.shape), (parsed.is_number | parsed.is_date).reshape(grid.shape)
    worded = word | parsed.filler.reshape(grid.shape)
    first = _first_row(numbers, rows, word, typed)
    values = parsed.numbers[0].reshape(grid.shape)
    if _is_header(grid[first:], word[first:], typed[first:], values[first:]):
        names, notes = rows[first], []
        last = first
        if _is_units(grid[first + 1 :], worded[first + 1 :], typed[first + 1 :]):
            last += 1
            notes.append(f"Skipped row {numbers[last]}, which holds units such as {_quote(rows[last])}.")
        start = next((number for number, _ in head if number > numbers[last]), numbers[last] + 1)
    else:
        while first and typed[first - 1].any():  # Sparse rows of data are not titles.
            first -= 1
        names, start = None, numbers[first]
        notes = [
            f"Row {start} looks like data, so the columns go by number. If it holds their names, pass "
            f"--header {start}."
        ]
    if first:
        notes.insert(0, f"Skipped {listed(numbers[:first])} above the table, from {_quote(rows[0])}.")
    return Top(names, start, notes)


def _first_row(numbers: Sequence[int], rows: Sequence[list[str]], word: np.ndarray, typed: np.ndarray) -> int:
    """The table's first row, below any titles, export details and names of groups of columns."""
    counts = [filled(row) for row in rows]
    usual = statistics.median_high(counts)
    # pandas leaves the first name blank.
    indexed = [not row[0].strip() and n == len(row) - 1 for row, n in zip(rows, counts, strict=True)]
    first = next(i for i, count in enumerate(counts) if 2 * (count + indexed[i]) > usual)
    for i in range(first + 1, len(rows) - 1):
        above = max(counts[:i])
        if word[i].sum() < min(counts[i], _WIDTH) or rows[i] == rows[first]:
            continue
        heads_values = (word[i] & typed[i + 1] & (typed[i + 1 :].sum(0) > word[i + 1 :].sum(0))).any()
        # Pairs such as "Exported, 2024-01-31" are as wide as a table of two columns.
        details = numbers[i] > numbers[i - 1] + 1 and above <= min(2, counts[i]) and typed[:i].sum() <= 4
        comments = all(row[0].startswith("# ") for row in rows[:i])
        if heads_values and (counts[i] > above or details or comments):
            return i
        if counts[i] >= 2 * above and not indexed[first] and (above == 1 or heads_values):
            return i
    return first


def _is_header(grid: np.ndarray, word: np.ndarray, typed: np.ndarray, values: np.ndarray) -> bool:
    if len(grid) == 1:
        return bool(word[0].any())
    columns = typed[1:].sum(0) > word[1:].sum(0)
    if (word[0] & columns).any():
        return True
    if not (typed[0] & columns).any():
        if filled(grid[0, columns]):  # Such as "?" above numbers.
            return False
        # Words above words are names, unless they come again below.
        again = (grid[1:] == grid[0]) & word[0]
        return bool(2 * again[~again.all(1)].any(0).sum() <= word[0].sum())
    # Numbers are names if they count 0, 1, 2 as pandas' do, or run through years, and no other row does.
    named = values[:, typed[0] & columns]
    runs = (np.diff(named) == 1).all(1) & ((named[:, 0] == 0) | ((named[:, 0] > 1900) & (named[:, 0] < 2100)))
    return bool(named.shape[1] >= 2 + (named[0, 0] == 0) and runs[0] and not runs[1:].any())


def _is_units(grid: np.ndarray, worded: np.ndarray, typed: np.ndarray) -> bool:
    """Whether the first row has nothing but short labels, each above a column of numbers."""
    if len(grid) < 3 or not 2 <= worded[0].sum() == filled(grid[0]):
        return False
    short = all(re.fullmatch(r"\D{1,12}[23]?\W?", cell.strip()) for cell in grid[0, worded[0]])
    return short and bool((typed[1:, worded[0]].any(0) & ~worded[1:, worded[0]].any(0)).all())


def find_bottom(arrays: Sequence[pa.ChunkedArray], rows: np.ndarray) -> tuple[int, list[str]]:
    """How many of the rows are data, and notes on the footnotes and the totals below them."""

    def row(i: int) -> list[str]:
        return ["" if (cell := array[i].as_py()) is None else str(cell) for array in arrays]

    end, notes = len(rows), []
    # Footnotes are lone remarks that an empty row sets apart from the table.
    for i in itertools.takewhile(lambda i: is_remark(row(i)), range(end - 1, max(end - HEAD, 0), -1)):
        if rows[i] > rows[i - 1] + 1 and filled(row(i - 1)) > 1:
            end = i
            notes.append(f"Skipped {listed(rows[i:].tolist())} below the table, from {_quote(row(i))}.")
    if end > 2 and _TOTAL.fullmatch(label := next((c.strip() for c in row(end - 1) if c.strip()), "")):
        if any(_ends_in_sum(array[:end]) for array in arrays):
            end -= 1
            notes.append(f"Skipped row {rows[end]}, {label!r}, which adds up the rows above it.")
        else:
            notes.append(f"Row {rows[end - 1]}, {label!r}, was read as data. Remove it if it is a summary.")
    return end, notes


def is_remark(row: Sequence[str]) -> bool:
    return filled(row) == 1 and bool(Cells(pa.array(["".join(row)])).is_word[0])


def _ends_in_sum(array: pa.ChunkedArray) -> bool:
    if is_numeric(array):
        readings = np.asarray(array)[None]
    else:
        readings = Cells(array.cast(pa.large_string()).combine_chunks()).numbers
    with np.errstate(all="ignore"):
        return bool((abs(np.nansum(readings[:, :-1], axis=1) / readings[:, -1] - 1) < 1e-3).any())


def note_empty(rows: np.ndarray) -> list[str]:
    return [f"Skipped empty {listed(rows.tolist())}."] if len(rows) else []


def _quote(row: Sequence[str]) -> str:
    return repr(next(cell.strip() for cell in row if cell.strip())[:60])
