"""CSV and its relatives: which rows of the text belong to the table, and which columns are numbers."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cl_theory._tables import cells, layout
from cl_theory._tables.format import Format, check_size
from cl_theory._tables.layout import Record
from cl_theory._tables.split import find_delimiter, find_dialect, split
from cl_theory._tables.table import Table

_BLOCK = 2**18  # So many cells are Python strings at a time.


def read_delimited(stream: IO[str], notes: list[str], format: Format) -> Table:
    def lines(start: int, count: int | None = None) -> Iterator[str]:
        stream.seek(0)
        for _ in range(start - 1):
            stream.readline()
        return itertools.islice(stream, count)

    declared = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t ]*\n', next(lines(1), ""))
    first = format.header or (2 if declared else 1)
    delimiter = format.delimiter or (declared and declared[1]) or find_delimiter([*lines(first, layout.HEAD)])
    dialect = find_dialect(lines(first), delimiter)
    if dialect["quoting"] == csv.QUOTE_NONE:
        notes.append("Quotation marks were read as text, with one row on each line.")
    records = itertools.takewhile(lambda r: r[0] < first + layout.HEAD, split(lines(first), dialect, first))
    head = [(number, [cell.lstrip(" ") for cell in row]) for number, row in records]
    check_size(columns=max((len(row) for _, row in head), default=0))
    top = layout.find_top(head, format.header)
    body = [row for number, row in head if number >= top.start and layout.filled(row)]
    width = len(top.header or body[0])
    while top.header and not top.header[width - 1].strip() and all(len(row) < width for row in body):
        width -= 1  # Only the header ends in a delimiter.

    def blocks(remarks: list[int], empty: list[int]) -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
        data = _data(split(lines(top.start), dialect, top.start), width, delimiter, remarks, empty)
        while records := list(itertools.islice(data, -(-_BLOCK // min(width, 512)))):
            numbers, rows = zip(*records, strict=True)
            block = pa.array(rows, pa.list_(pa.string())).flatten()
            yield np.array(numbers), [block.take(np.arange(i, len(block), width)) for i in range(width)]

    def text(columns: Iterable[int]) -> list[pa.ChunkedArray]:
        """Split the rows again, which spares keeping the text of every number in memory."""
        chunks = ([block[i] for i in columns] for _, block in blocks([], []))
        return [pa.chunked_array(column) for column in zip(*chunks, strict=True)]

    remarks: list[int] = []
    empty: list[int] = []
    found, gathered = [np.empty(0, int)], [_Gatherer(format.decimal) for _ in range(width)]
    for numbers, block in blocks(remarks, empty):
        found.append(numbers)
        check_size(rows=sum(map(len, found)), columns=width)
        for gatherer, column in zip(gathered, block, strict=True):
            gatherer.add(column)
    rows = np.concatenate(found)
    arrays = [pa.chunked_array(g.chunks, pa.float64() if g.numeric else pa.string()) for g in gathered]
    if late := [i for i, array in enumerate(arrays) if len(array) < len(rows)]:
        for i, array in zip(late, text(late), strict=True):
            arrays[i] = array

    end, below = layout.find_bottom(arrays, rows)
    notes += top.notes + layout.note_empty(empty) + below
    if remarks:
        notes.append(f"Skipped the remarks in {layout.listed(remarks)}.")
    return Table(
        top.header and top.header[:width],
        [array[:end] for array in arrays],
        rows[:end],
        lambda: pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowStringArray, text(range(width)))))),
        format,
        notes,
        marks={g.mark for g in gathered if g.numeric and g.mark},
        usual_mark=None if delimiter in ";\t" else ".",  # What spreadsheets use where 1.234 is a thousand.
    )


def _data(
    records: Iterable[Record], width: int, delimiter: str, remarks: list[int], empty: list[int]
) -> Iterator[Record]:
    """The rows of data. Comments and closing remarks go to `remarks`, and any other misfit is refused."""
    closing: Record | None = None
    for number, row in records:
        if not (row and row[0].strip(cells.SPACES)) and not layout.filled(row):
            empty.append(number)
        elif not closing and (len(row) == width or (len(row) > width and not layout.filled(row[width:]))):
            yield number, row if len(row) == width else row[:width]
        elif len(row) < width and row[0].lstrip(" ").startswith("# "):
            remarks.append(number)
        elif len(row) == 1 and layout.is_remark(row):
            remarks.append(number)
            closing = closing or (number, row)
        else:
            number, row = closing or (number, row)
            raise ValueError(
                f"Row {number} has {len(row)} cell{'s' * (len(row) > 1)} where the table has {width}: "
                f"{delimiter.join(row)[:60]!r}. Give each row every cell, and put quotes around a cell that "
                f"holds {delimiter!r}. If the table is laid out otherwise, pass --delimiter or --header."
            )


class _Gatherer:
    """Collects a column's blocks, as floats until that would lose something, and from there on as text."""

    def __init__(self, decimal: str | None) -> None:
        self.chunks: list[pa.Array] = []
        self.numeric, self.mark = True, decimal

    def add(self, text: pa.Array) -> None:
        if self.numeric and (floats := self._floats(text)) is not None:
            self.chunks.append(floats)
            return
        if self.numeric:
            self.chunks, self.numeric = [], False
        self.chunks.append(text)

    def _floats(self, text: pa.Array) -> pa.Array | None:
        def holds(mark: str) -> bool:
            return bool(pc.any(pc.match_substring(text, mark)).as_py())

        if self.mark is None and (used := next(filter(holds, cells.MARKS), None)):
            # A fraction that cannot be a group of thousands, as 1.234 can, shows the decimal mark.
            proof = rf"[{used}](\d\d?|\d{{4,}}|\d+[eE].*)\s*$|(^|[^\d])(0?|\d{{4,}})[{used}]\d"
            if not cells.matches(text, proof).any():
                return None
            self.mark = used
        if self.mark == ",":
            if holds("."):
                return None
            text = pc.replace_substring(text, ",", ".")
        try:
            text[:20].cast(pa.float64())  # A cast is slow to fail on many cells.
            floats = text.cast(pa.float64())
        except pa.ArrowInvalid:
            text = cells.trim(text)
            try:
                floats = pc.if_else(pc.is_in(text, cells.MISSING), None, text).cast(pa.float64())
            except pa.ArrowInvalid:
                return None
        return None if (pc.max(pc.abs(floats)).as_py() or 0) >= cells.EXACT_INTEGERS else floats
