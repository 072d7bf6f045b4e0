"""Delimited text as numbered rows of cells. The csv module does all of the splitting and unquoting."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from cl_theory._tables.cells import Cells
from cl_theory._tables.format import MAX_LINE
from cl_theory._tables.layout import Record

_DELIMITERS = "\t;|,"  # A tie goes to the one that is rarer inside cells.


def find_delimiter(lines: list[str]) -> str:
    """The delimiter that splits the most lines, and splits them alike."""
    lines = [line for line in lines if line.strip() and not line.startswith("# ")]

    def rows(delimiter: str) -> list[list[str]]:
        return list(_reader(lines, **find_dialect(lines, delimiter)))

    def score(delimiter: str) -> int:
        counts = collections.Counter(len(row) for row in rows(delimiter) if len(row) > 1)
        return counts.total() + max(counts.values(), default=0)

    best = max(_DELIMITERS, key=score)
    if best == "," and "," not in lines[0] and all(re.fullmatch(r"-?\d+(,\d+)?\s*", x) for x in lines[1:]):
        return ";"  # One column with decimal commas.
    if score(best) <= len(lines) < score(" ") == 2 * len(lines) > 2:  # Spaces that split every line alike.
        above, below = (Cells(pa.array(rows(" ")[i])).is_number.sum() for i in (0, -1))
        if below >= 2 or below > above:  # Else it may be one column of names such as "site 2".
            return " "
    return best if score(best) else ","


def find_dialect(lines: Iterable[str], delimiter: str) -> dict[str, Any]:
    """Quotes between tabs are text if one is no valid quoting and every line with one is a whole row."""
    most, tabs, stray, padded, quoted = 0, set(), False, delimiter == " ", delimiter != "\t"
    for line in lines:
        padded = padded or (' "' in line and bool(re.search(f'(^|{re.escape(delimiter)}) +"', line)))
        if not quoted:
            most = max(most, line.count("\t"))
            if '"' in line:
                tabs.add(line.count("\t"))
                valid = _is_quoted_exactly(line.replace(" ", ""))
                # A doubled quote, or two quoted cells side by side, shows a writer that does quote.
                quoted = len(tabs) > 1 or (valid and bool(re.search(r'(^|\t)"[^\t]*""|"\t"', line)))
                stray = stray or not valid
    quoting = csv.QUOTE_NONE if stray and not quoted and tabs == {most} else csv.QUOTE_MINIMAL
    return {"delimiter": delimiter, "skipinitialspace": padded, "quoting": quoting}


def split(lines: Iterable[str], dialect: dict[str, Any], number: int) -> Iterator[Record]:
    """Each row, with the number of the line that it starts on."""
    fed, kept = itertools.tee(itertools.chain(lines, [""]))  # An open quote swallows the extra line.
    reader, first = _reader(fed, **dialect), number
    try:
        for row in reader:
            taken = list(itertools.islice(kept, first + reader.line_num - number))
            if len(taken) > 1:  # A stray quote would merge rows, so one with line breaks has to be exact.
                next(_reader(taken, strict=True, **dialect))
            if taken[0]:
                yield number, row
            number += len(taken)
    except csv.Error:
        raise ValueError(
            f'Row {number} opens a quote (") that is not closed properly. Correct that cell.'
        ) from None


def _is_quoted_exactly(line: str) -> bool:
    try:
        return bool(next(_reader([line], delimiter="\t", strict=True)))
    except csv.Error:
        return False


def _reader(lines: Iterable[str], **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # It has no limit for one reader alone.
    return csv.reader(lines, **dialect)
