"""Delimited text as numbered rows of cells. Arrow's parser does all of the splitting and unquoting.

The csv module would need less around it, but makes reading a large table about three times as slow.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cl_theory._tables.cells import Cells
from cl_theory._tables.format import MAX_LINE, check_size

_DELIMITERS = "\t;|,"  # A tie goes to the one that is rarer inside cells.
_QUOTED = '"(?:[^"]++|"")*+"'

Block = tuple[np.ndarray, pa.Table]  # Rows of one width as text, and the line that each starts on.


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True

    @classmethod
    def of(cls, lines: Iterable[str], delimiter: str) -> "Dialect":
        """Quotes between tabs are text if one is no valid quoting and every line with one is a whole row."""
        if delimiter != "\t":
            return cls(delimiter)
        most, tabs, stray = 0, set(), False
        for line in lines:
            most = max(most, line.count("\t"))
            if '"' in line:
                tabs.add(line.count("\t"))
                valid = _is_row(line.replace(" ", ""), delimiter)
                # A doubled quote, or two quoted cells side by side, shows a writer that does quote.
                if len(tabs) > 1 or (valid and re.search(r'(^|\t)"[^\t]*""|"\t"', line)):
                    return cls(delimiter)
                stray = stray or not valid
        return cls(delimiter, quoted=not (stray and tabs == {most}))


def find_delimiter(lines: list[str]) -> str:
    """The delimiter that splits the most lines, and splits them alike."""
    lines = [line for line in lines if line.strip() and not line.startswith("# ")]
    text = "".join(lines) or "\n"

    @functools.cache
    def widths(delimiter: str) -> list[int]:
        """Of the rows that have several cells."""
        return [row.actual_columns for row in _parse(text, Dialect.of(lines, delimiter), 1)[1]]

    def score(delimiter: str) -> int:
        return len(widths(delimiter)) + max(collections.Counter(widths(delimiter)).values(), default=0)

    best = max(_DELIMITERS, key=score)
    if best == "," and "," not in lines[0] and all(re.fullmatch(r"-?\d+(,\d+)?\s*", x) for x in lines[1:]):
        return ";"  # One column with decimal commas.
    if score(best) <= len(lines) < score(" ") == 2 * len(lines) > 2:  # Spaces that split every line alike.
        check_size(columns=widths(" ")[0])
        rows = _parse(text, Dialect(" "), widths(" ")[0])[0].to_pylist()
        above, below = (Cells(pa.array(rows[i].values())).is_number.sum() for i in (0, -1))
        if below >= 2 or below > above:  # Else it may be one column of names such as "site 2".
            return " "
    return best if score(best) else ","


def split(pieces: Iterable[str], dialect: Dialect, width: int, number: int) -> Iterator[list[Block]]:
    """The rows in each piece of whole lines, grouped by their width, which is usually `width`."""
    rest = ""
    for piece in pieces:
        # The last row is held back: it is the extra line, or has an open quote that swallowed that line.
        text = rest + piece.removesuffix("\n") + "\n\n"
        usual, others = _parse(text, dialect, width)
        tables, widths = {width: usual}, np.full(len(usual) + len(others), width)
        for count in {row.actual_columns for row in others}:
            check_size(columns=count)
            alike = [row for row in others if row.actual_columns == count]
            widths[[row.number - 1 for row in alike]] = count
            tables[count] = _parse("".join(row.text + "\n" for row in alike), dialect, count)[0]
        starts, rest = np.arange(len(widths)), ""
        if len(widths) < text.count("\n"):
            lines, breaks = text.split("\n"), np.zeros_like(starts)
            for count, table in tables.items():
                breaks[widths == count] = sum(np.asarray(pc.count_substring(cells, "\n")) for cells in table)
            starts += breaks.cumsum() - breaks
            # A stray quote would merge rows, so a row with line breaks has to be quoted exactly.
            for i in np.flatnonzero(breaks[:-1]):
                if not _is_row("\n".join(lines[starts[i] : starts[i + 1]]), dialect.delimiter):
                    raise _unclosed(number + starts[i])
            rest = "\n".join(lines[starts[-1] : -1])
        numbers = {count: number + starts[:-1][widths[:-1] == count] for count in tables}
        yield [(numbers[count], table[: len(numbers[count])]) for count, table in tables.items()]
        number += int(starts[-1])
        if len(rest) > MAX_LINE:
            break
    if rest:
        raise _unclosed(number)


def _parse(text: str, dialect: Dialect, width: int) -> tuple[pa.Table, list[Any]]:
    """The rows that have `width` cells, and Arrow's account of each other row."""
    delimiter, names, others = dialect.delimiter, [str(i) for i in range(width)], []

    def set_aside(row: Any) -> str:
        others.append(row)
        return "skip"

    # Arrow would take the spaces before a quote for text, and those that align columns for empty cells.
    start = f"(?<![^{re.escape(delimiter)}\n])"
    if delimiter == " " or (dialect.quoted and ' "' in text and re.search(f'{start} +"', text)):
        text = re.sub(f'{start}(?=[ "]) *({_QUOTED}?)?', r"\1", text)
    byte = delimiter if delimiter.isascii() else "\x1f"  # Arrow splits at a single byte.
    content = text.replace(delimiter, byte).encode()
    table = pyarrow.csv.read_csv(
        pa.py_buffer(content),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=byte,
            quote_char=dialect.quoted and '"',
            newlines_in_values='"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    if byte != delimiter:
        table = pa.table([pc.replace_substring(cells, byte, delimiter) for cells in table], names)
    return table, others


def _is_row(text: str, delimiter: str) -> bool:
    """Whether each quote that opens a cell also ends it, as RFC 4180 asks. Arrow does not check."""
    cell = f' *+(?:{_QUOTED}|(?!")[^{re.escape(delimiter)}\n]*+)'
    return bool(re.fullmatch(f"{cell}(?:{re.escape(delimiter)}{cell})*+\n?", text))


def _unclosed(number: int) -> ValueError:
    return ValueError(f'Row {number} opens a quote (") that is not closed properly. Correct that cell.')
