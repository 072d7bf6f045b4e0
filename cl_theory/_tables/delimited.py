"""CSV and its relatives. Arrow splits tidy blocks of lines, and the csv module those with any quirk."""

import collections
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cl_theory._tables import cells, layout
from cl_theory._tables.format import Format, check_size
from cl_theory._tables.layout import Record
from cl_theory._tables.table import Table

_BLOCK = 2**22
_MAX_LINE = 2**24
_DELIMITERS = "\t;|,"  # A tie goes to the one that is rarer inside cells.

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


def read_delimited(open_bytes: Opener, format: Format) -> Table:
    encoding, length, notes = _scan(open_bytes, format.encoding)

    @contextlib.contextmanager
    def open_at(number: int) -> Iterator[IO[str]]:
        with open_bytes() as raw, io.TextIOWrapper(raw, encoding) as stream:
            collections.deque(itertools.islice(stream, number - 1), maxlen=0)
            yield stream

    with open_at(1) as stream:
        declared = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t ]*\n', stream.readline())
    first = format.header or (2 if declared else 1)
    with open_at(first) as stream:
        lines = list(itertools.islice(stream, layout.HEAD))
    delimiter = format.delimiter or (declared[1] if declared else _delimiter(lines))
    with open_at(first) as stream:
        quoted = delimiter != "\t" or not _has_bare_quotes(stream.read())
    notes += ["Quotation marks were read as text, with one row on each line."] * (not quoted)
    with open_at(first + len(lines)) as stream:
        head = list(_records(lines, stream, delimiter, first, quoted))
    check_size(rows=length - layout.HEAD, columns=max((len(row) for _, row in head), default=0))
    top = layout.find_top(head, format.header)
    body = [row for number, row in head if number >= top.start and layout.filled(row)]
    width = len(top.header or body[0])
    while top.header and not top.header[width - 1].strip() and all(len(row) < width for row in body):
        width -= 1  # Only the header ends in a delimiter.

    def blocks(remarks: list[int], empty: list[np.ndarray]) -> Iterator[tuple[np.ndarray, pa.Table]]:
        with open_at(top.start) as stream:
            for numbers, block in _blocks(stream, delimiter, width, top.start, remarks, quoted):
                blank = _blank_rows(block)
                empty.append(numbers[blank])
                yield (numbers[~blank], block.filter(~blank)) if blank.any() else (numbers, block)

    def text(columns: list[int]) -> list[pa.ChunkedArray]:
        """Read the file again, which spares keeping the text of every number in memory."""
        return list(pa.concat_tables(block.select(columns) for _, block in blocks([], [])).columns)

    remarks: list[int] = []
    empty = [np.empty(0, int)]
    found, gathered = [np.empty(0, int)], [_Gatherer(format.decimal) for _ in range(width)]
    for numbers, block in blocks(remarks, empty):
        found.append(numbers)
        for gatherer, column in zip(gathered, block.columns, strict=True):
            gatherer.add(column)
    rows = np.concatenate(found)
    arrays = [pa.chunked_array(g.chunks, pa.float64() if g.numeric else pa.string()) for g in gathered]
    if late := [i for i, array in enumerate(arrays) if len(array) < len(rows)]:
        for i, array in zip(late, text(late), strict=True):
            arrays[i] = array

    end, below = layout.find_bottom(arrays, rows)
    notes += top.notes + layout.note_empty(np.concatenate(empty)) + below
    if remarks:
        notes.append(f"Skipped the remarks in {layout.listed(remarks)}.")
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


def _scan(open_bytes: Opener, given: str | None) -> tuple[str, int, list[str]]:
    """An encoding that reads the whole file, its number of lines, and notes. It stops at the limits."""
    with open_bytes() as raw:
        start = raw.read(4096)
    marked = json.detect_encoding(start)  # UTF-8, -16 or -32, with or without a byte-order mark.
    if given and marked == "utf-8-sig" and "é".encode(given, "replace") == "é".encode():
        given = marked
    sample = start.decode(given or marked, "replace")
    if not given and len(re.findall("[\1-\b\x0e-\x19]|\0{64}", sample)) > 1 + len(sample) // 100:
        raise ValueError("The file is not text, Excel (.xlsx) or Parquet. Save the table as one of those.")
    if re.match(r'(?i)\s*(<(!doctype|html|table|\?xml)|\[?\s*\{\s*"|\[\s*\[|%PDF)', sample):
        raise ValueError("The file holds HTML, XML, JSON or PDF. Save the table as CSV, .xlsx or Parquet.")
    tried = [given] if given else [marked, "cp1252"] if marked == "utf-8" else [marked]
    for encoding in tried:
        lines = 0
        with (
            contextlib.suppress(UnicodeError),
            open_bytes() as raw,
            io.TextIOWrapper(raw, encoding) as stream,
        ):
            while block := stream.read(_MAX_LINE):
                if len(block) == _MAX_LINE and "\n" not in block:
                    raise ValueError("The file has a line of over 16 MiB. Save it with one row on each line.")
                lines += block.count("\n")
                check_size(rows=lines - layout.HEAD, size=raw.tell())
            assumed = (
                "The file is not UTF-8, so it was read as Windows-1252. If names look wrong, pass --encoding."
            )
            return encoding, lines, [assumed] * (encoding != tried[0])
    raise ValueError(
        f"The file is not valid {' or '.join(tried)} text. Save it as UTF-8, or name its encoding with "
        "--encoding, such as cp1251 or shift_jis."
    )


def _delimiter(lines: list[str]) -> str:
    """The delimiter that splits the most lines, and splits them alike."""
    lines = [line for line in lines if line.strip() and not line.startswith("# ")]

    def split(delimiter: str) -> list[list[str]]:
        try:
            return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return []

    def score(delimiter: str) -> int:
        counts = collections.Counter(len(row) for row in split(delimiter) if len(row) > 1)
        return counts.total() + max(counts.values(), default=0)

    best = max(_DELIMITERS, key=score)
    if best == "," and "," not in lines[0] and all(re.fullmatch(r"-?\d+(,\d+)?\s*", x) for x in lines[1:]):
        return ";"  # One column with decimal commas.
    if (
        score(best) <= len(lines) < score(" ") == 2 * len(lines) > 2
    ):  # Spaces, if they split every line alike.
        top, bottom = (cells.Cells(pa.array(row)).is_number.sum() for row in split(" ")[:: len(lines) - 1])
        if bottom >= 2 or bottom > top:  # Else it may be one column of names such as "site 2".
            return " "
    return best if score(best) else ","


def _has_bare_quotes(text: str) -> bool:
    """Whether a quote that starts a tab-separated cell is left open, or would join lines that are rows."""
    opened = re.findall(r'(?<![^\t\n]) *"((?:[^"]|"")*+" *(?![^\t\n]))?', text) if '"' in text else []
    if not all(opened):
        return True
    joins = any("\n" in cell for cell in opened)
    return joins and len({line.count("\t") for line in text.split("\n") if line.strip()}) == 1


def _records(
    lines: list[str], rest: Iterable[str], delimiter: str, first: int, quoted: bool
) -> Iterator[Record]:
    """The rows that start in `lines`. The last may run on into `rest`, inside quotes."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in itertools.chain(lines, rest, ["\n"]):  # An open quote swallows the extra line.
            taken.append(line)
            yield line

    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    while reader.line_num < len(lines):
        number = first + reader.line_num
        try:
            row = next(reader)
            if len(taken) > 1:  # A stray quote would merge rows, so one with line breaks has to be exact.
                next(csv.reader(taken, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise ValueError(
                f'Row {number} opens a quote (") that is not closed properly, or has a cell of over '
                f"{csv.field_size_limit():,} characters. Correct that cell."
            ) from None
        yield number, row
        taken.clear()


def _blocks(
    stream: IO[str], delimiter: str, width: int, number: int, remarks: list[int], quoted: bool
) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """Blocks of rows as text, with their numbers. Comments and closing remarks go to `remarks`."""
    names = [str(i) for i in range(width)]
    closing: Record | None = None
    while text := stream.read(max(_BLOCK, width * 2**12)):
        text = (text + stream.readline()).removesuffix("\n") + "\n"
        if quoted and not closing and (block := _split_quickly(text, delimiter, names)) is not None:
            yield np.arange(number, number + len(block)), block
            number += len(block)
            continue
        numbers, rows = [], []
        for start, row in _records(io.StringIO(text).readlines(), stream, delimiter, number, quoted):
            number = start + 1 + "".join(row).count("\n")
            if (len(row) == 1 < width and layout.is_remark(row)) or _is_comment(row, width):
                remarks.append(start)
                closing = closing or (None if _is_comment(row, width) else (start, row))
                continue
            if (closing or len(row) < width or layout.filled(row[width:])) and layout.filled(row):
                start, row = closing or (start, row)
                raise ValueError(
                    f"Row {start} has {len(row)} cell{'s' * (len(row) > 1)} where the table has {width}: "
                    f"{delimiter.join(row)[:60]!r}. Give each row every cell, and put quotes around a cell "
                    f"that holds {delimiter!r}. If the table is laid out otherwise, pass --delimiter or "
                    "--header."
                )
            numbers.append(start)
            rows.append(row[:width] + [""] * (width - len(row)))
        if rows:
            yield (
                np.array(numbers),
                pa.table([pa.array(c, pa.string()) for c in zip(*rows, strict=True)], names),
            )


def _is_comment(row: list[str], width: int) -> bool:
    return 0 < len(row) < width and row[0].startswith("# ")


def _split_quickly(text: str, delimiter: str, names: list[str]) -> pa.Table | None:
    """The cells of `text` if each line is one whole row."""
    quoted = '"' in text
    if (
        delimiter == " "
        or not delimiter.isascii()
        or (quoted and re.search(f'(?m)(^|[\\{delimiter}]) +"', text))
    ):
        return None
    content = text.encode()
    try:
        block = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if quoted and (len(block) != text.count("\n") or "\n" in block[-1][-1].as_py()):
        return None
    return block


def _blank_rows(block: pa.Table) -> np.ndarray:
    left = np.arange(len(block))
    for column in block.itercolumns():
        left = left[np.asarray(pc.equal(cells.trim(column.take(left)), ""))]
        if not left.size:
            break
    return np.isin(np.arange(len(block)), left)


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
