"""Delimited text as numbered rows of cells.

The csv module says what a row is. Arrow splits the usual stretch, with one whole row on each line, because
the csv module alone makes reading a large table about three times as slow.
"""

import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from cl_theory._tables.cells import Cells
from cl_theory._tables.format import MAX_LINE, check_size

_DELIMITERS = "\t;|,"  # A tie goes to the one that is rarer inside cells.

Block = tuple[np.ndarray, pa.Table]  # Rows of one width as text, and the line that each starts on.


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True

    @classmethod
    def of(cls, lines: Iterable[str], delimiter: str) -> "Dialect":
        """Quotes between tabs are text if one is no valid quoting and every line with one is a whole row."""
        quoted = cls(delimiter)
        if delimiter != "\t":
            return quoted
        most, tabs, stray = 0, set(), False
        for line in lines:
            most = max(most, line.count("\t"))
            if '"' in line:
                tabs.add(line.count("\t"))
                valid = quoted.is_exact([line.replace(" ", "")])
                # A doubled quote, or two quoted cells side by side, shows a writer that does quote.
                if len(tabs) > 1 or (valid and re.search(r'(^|\t)"[^\t]*""|"\t"', line)):
                    return quoted
                stray = stray or not valid
        return cls(delimiter, quoted=not (stray and tabs == {most}))

    def reader(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # Its own limit is a few pages of text.
        quote = '"' if self.quoted else None
        return csv.reader(
            lines, delimiter=self.delimiter, quotechar=quote, skipinitialspace=True, strict=strict
        )

    def is_exact(self, lines: list[str]) -> bool:
        """Whether each quote that opens a cell also ends it, as RFC 4180 asks."""
        try:
            list(self.reader(lines, strict=True))
        except csv.Error:
            return False
        return True

    def rows(self, lines: Iterable[str], number: int) -> Iterator[tuple[int, int, list[str]]]:
        """Each row's first line, the line after its last, and its cells. The lines count from `number`."""
        taken: list[str] = []

        def remembered() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line

        try:
            for row in self.reader(remembered()):
                # A stray quote would merge rows, so a cell with a line break has to be quoted exactly.
                if (len(taken) > 1 or (row and "\n" in row[-1])) and not self.is_exact(taken):
                    raise csv.Error
                yield number, (number := number + len(taken)), row or [""]
                taken.clear()
        except csv.Error:
            raise ValueError(
                f'Row {number} opens a quote (") that is not closed properly, or has a cell of over 16 MiB. '
                "Correct that cell."
            ) from None


def find_delimiter(lines: list[str]) -> str:
    """The delimiter that splits the most lines, and splits them alike."""
    lines = [line[: MAX_LINE // len(lines)] for line in lines if line.strip() and not line.startswith("# ")]

    @functools.cache
    def rows(delimiter: str) -> list[list[str]]:
        """Those that have several cells."""
        return [row for row in Dialect.of(lines, delimiter).reader(lines) if len(row) > 1]

    def score(delimiter: str) -> int:
        return len(rows(delimiter)) + max(collections.Counter(map(len, rows(delimiter))).values(), default=0)

    best = max(_DELIMITERS, key=score)
    if best == "," and "," not in lines[0] and all(re.fullmatch(r"-?\d+(,\d+)?\s*", x) for x in lines[1:]):
        return ";"  # One column with decimal commas.
    if score(best) <= len(lines) < score(" ") == 2 * len(lines) > 2:  # Spaces that split every line alike.
        check_size(columns=len(rows(" ")[0]))
        above, below = (Cells(pa.array(rows(" ")[i])).is_number.sum() for i in (0, -1))
        if below >= 2 or below > above:  # Else it may be one column of names such as "site 2".
            return " "
    return best if score(best) else ","


def split(stream: IO[str], dialect: Dialect, width: int, number: int, size: int) -> Iterator[list[Block]]:
    """The rows in each stretch of about `size` characters, grouped by width, which is usually `width`."""
    while piece := stream.read(size) + stream.readline():
        end = number + piece.count("\n")
        if (table := _by_arrow(piece, dialect, width)) is not None and len(table) == end - number + 1:
            yield [(np.arange(number, end), table[:-1])]
            number = end
            continue
        starts, cells = collections.defaultdict(list), collections.defaultdict(list)
        # The last row may go on beyond the piece.
        for start, number, row in dialect.rows(itertools.chain(io.StringIO(piece), stream), number):  # noqa: B020
            starts[len(row)].append(start)
            cells[len(row)].extend(row)
            if number >= end:
                break
        check_size(columns=max(starts))
        yield [
            (np.array(starts[n]), pa.table({str(i): pa.array(flat[i::n], pa.string()) for i in range(n)}))
            for n, flat in cells.items()
        ]


def _by_arrow(piece: str, dialect: Dialect, width: int) -> pa.Table | None:
    """The rows and then an empty one, which an open quote would swallow. None if they need the csv module."""
    delimiter, names = dialect.delimiter, [str(i) for i in range(width)]
    # Arrow would take the spaces before a quote for text, and those that align columns for empty cells.
    hint, after = (" ", "") if delimiter == " " else (' "', ' *"')
    padded = hint in piece and re.search(f" (?<![^{re.escape(delimiter)}\n] ){after}", piece)
    if padded or not delimiter.isascii():
        return None
    content = f"{piece}\n".encode()
    try:
        return pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=dialect.quoted and '"', ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:  # A row has another width.
        return None
