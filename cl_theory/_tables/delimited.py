"""CSV and its relatives: which rows of the text belong to the table, and which columns are numbers."""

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
from cl_theory._tables.split import Block, Dialect, find_delimiter, split
from cl_theory._tables.table import Table

_BLOCK = 2**22


def read_delimited(stream: IO[str], notes: list[str], format: Format) -> Table:
    def at(start: int) -> IO[str]:
        stream.seek(0)
        for _ in range(start - 1):
            stream.readline()
        return stream

    def blocks() -> Iterator[list[Block]]:
        return split(
            at(top.start), dialect, len(body[0]) if body else width, top.start, max(_BLOCK, width * 2**12)
        )

    declared = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t ]*\n', at(1).readline())
    first = format.header or (2 if declared else 1)
    delimiter = (
        format.delimiter
        or (declared and declared[1])
        or find_delimiter([*itertools.islice(at(first), layout.HEAD)])
    )
    dialect = Dialect.of(at(first), delimiter)
    if not dialect.quoted:
        notes.append("Quotation marks were read as text, with one row on each line.")
    opening = itertools.takewhile(lambda row: row[0] < first + layout.HEAD, dialect.rows(at(first), first))
    head = [(number, row) for number, _, row in opening]
    check_size(columns=max((len(row) for _, row in head), default=0))
    top = layout.find_top(head, format.header)
    body = [row for number, row in head if number >= top.start and layout.filled(row)]
    width = len(top.header or body[0])
    while top.header and not top.header[width - 1].strip() and all(len(row) < width for row in body):
        width -= 1  # Only the header ends in a delimiter.

    def text(columns: list[int]) -> list[pa.ChunkedArray]:
        """Split the rows again, which spares keeping the text of every number in memory."""
        data = _data(blocks(), width, delimiter, set(), [])
        return list(pa.concat_tables(block.select(columns) for _, block in data).columns)

    remarks: set[int] = set()
    empty, found = [np.empty(0, int)], [np.empty(0, int)]
    gathered = [_Gatherer(format.decimal) for _ in range(width)]
    for numbers, block in _data(blocks(), width, delimiter, remarks, empty):
        found.append(numbers)
        check_size(rows=sum(map(len, found)), columns=width)
        for gatherer, column in zip(gathered, block.columns, strict=True):
            gatherer.add(column)
    rows = np.concatenate(found)
    arrays = [pa.chunked_array(g.chunks, pa.float64() if g.numeric else pa.string()) for g in gathered]
    if late := [i for i, array in enumerate(arrays) if len(array) < len(rows)]:
        for i, array in zip(late, text(late), strict=True):
            arrays[i] = array

    end, below = layout.find_bottom(arrays, rows)
    notes += top.notes + layout.note_empty(np.sort(np.concatenate(empty))) + below
    if remarks:
        notes.append(f"Skipped the remarks in {layout.listed(sorted(remarks))}.")
    return Table(
        top.header and top.header[:width],
        [array[:end] for array in arrays],
        rows[:end],
        lambda: pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowStringArray, text(list(range(width))))))),
        format,
        notes,
        marks={g.mark for g in gathered if g.numeric and g.mark},
        usual_mark=None if delimiter in ";\t" else ".",  # What spreadsheets use where 1.234 is a thousand.
    )


def _records(blocks: Iterable[Block]) -> list[Record]:
    return sorted(
        (number, [cell.lstrip(" ") for cell in row])
        for numbers, block in blocks
        if len(numbers)
        for number, *row in zip(numbers.tolist(), *block.to_pydict().values(), strict=True)
    )


def _data(
    pieces: Iterable[list[Block]], width: int, delimiter: str, remarks: set[int], empty: list[np.ndarray]
) -> Iterator[Block]:
    """The rows of data. Comments and closing remarks go to `remarks`, and any other misfit is refused."""
    closing: list[Record] = []
    for blocks in pieces:
        kept, misfits = [], []
        for numbers, block in blocks:
            blank = _blank_rows(block, 0)
            fits = ~blank & _blank_rows(block, width) & (block.num_columns >= width)
            empty.append(numbers[blank])
            misfits.append((numbers[~blank & ~fits], block.filter(~blank & ~fits)))
            if fits.any():
                whole = block if fits.all() else block.filter(fits)
                kept.append((numbers[fits], whole.select(range(width))))
        last = max((numbers[-1] for numbers, _ in kept), default=0)
        for number, row in closing[:1] + _records(misfits):
            remarks.add(number)
            if len(row) < width and row[0].startswith("# "):
                continue
            if number < last or len(row) > 1 or not layout.is_remark(row):
                number, row = closing[0] if closing else (number, row)
                raise ValueError(
                    f"Row {number} has {len(row)} cell{'s' * (len(row) > 1)} where the table has {width}: "
                    f"{delimiter.join(row)[:60]!r}. Give each row every cell, and put quotes around a cell "
                    f"that holds {delimiter!r}. If the table is laid out otherwise, pass --delimiter or "
                    "--header."
                )
            closing.append((number, row))
        if len(kept) > 1:  # Only some of the rows end in a delimiter.
            order = np.argsort(numbers := np.concatenate([each for each, _ in kept]))
            kept = [(numbers[order], pa.concat_tables(block for _, block in kept).take(order))]
        yield from kept


def _blank_rows(block: pa.Table, start: int) -> np.ndarray:
    """Which rows are empty from the column `start` on."""
    left = np.arange(len(block))
    for i in range(start, block.num_columns):
        if left.size:
            left = left[np.asarray(pc.equal(cells.trim(block[i].take(left)), ""))]
    return np.bincount(left, minlength=len(block)) > 0


class _Gatherer:
    """Collects a column's blocks, as floats until that would lose something, and from there on as text."""

    def __init__(self, decimal: str | None) -> None:
        self.chunks: list[pa.Array] = []
        self.numeric, self.mark = True, decimal

    def add(self, text: pa.ChunkedArray) -> None:
        if self.numeric and (floats := self._floats(text)) is not None:
            self.chunks += floats.chunks
            return
        if self.numeric:
            self.chunks, self.numeric = [], False
        self.chunks += text.chunks

    def _floats(self, text: pa.ChunkedArray) -> pa.ChunkedArray | None:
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
