"""Excel workbooks."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
import openpyxl
import pandas as pd
from openpyxl.worksheet.worksheet import Worksheet

from cl_theory._tables import frames, layout
from cl_theory._tables.format import MAX_COLUMNS, Format, check_size
from cl_theory._tables.table import Table, is_empty


def read_excel(stream: IO[bytes], format: Format) -> Table:
    with _readable(), zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
    check_size(size=sum(member.file_size for member in members))
    if not any(member.filename.startswith("xl/") and "workbook.xml" in member.filename for member in members):
        raise ValueError(
            "The file is a zip archive or a spreadsheet other than .xlsx. Unpack it, or save the table as "
            ".xlsx or CSV."
        )
    with _readable():
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    with contextlib.closing(book):
        sheet, notes = _choose(book.worksheets, format.sheet)
        found = _rows(sheet)
    width = max((len(row) for _, row in found), default=0)
    check_size(rows=len(found), columns=width)

    found = [(number, row) for number, row in found if number >= (format.header or 1)]
    top = layout.find_top(
        [(n, list(map(frames.spell, row))) for n, row in found[: layout.HEAD]], format.header
    )
    body = {number: row + [None] * (width - len(row)) for number, row in found if number >= top.start}
    rows = np.array(list(body), int)
    columns = list(zip(*body.values(), strict=True))
    arrays = [frames.from_values(column) for column in columns]
    end, below = layout.find_bottom(arrays, rows)
    gaps = np.setdiff1d(np.arange(rows[0], rows[-1]), rows) if body else rows
    notes += top.notes + layout.note_empty(gaps) + below
    header = top.header and top.header + [""] * (width - len(top.header))
    notes += [
        f"Column {name!r} is empty. If it holds formulas, save the workbook from a spreadsheet program, "
        "which stores their results."
        for name, array in zip(header or [], arrays, strict=False)
        if name.strip() and is_empty(array)
    ]

    def written() -> pd.DataFrame:
        return pd.DataFrame({i: list(map(frames.spell, column)) for i, column in enumerate(columns)})

    return Table(header, [array[:end] for array in arrays], rows[:end], written, format, notes)


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which hold no values.
            yield
    except MemoryError:
        raise
    except Exception as error:  # Damage surfaces as almost any error of zipfile, zlib, XML or openpyxl.
        raise ValueError(
            f"The workbook is damaged or cut short ({error}). Save it again, as .xlsx or CSV."
        ) from None


def _rows(sheet: Worksheet, most: int | None = None) -> list[tuple[int, list[object]]]:
    """The rows that are not empty, with their numbers and without the empty cells at their ends."""
    sheet.reset_dimensions()  # Some programs record the wrong ones.

    def filled() -> Iterator[tuple[int, list[object]]]:
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            row = list(values)
            while row and (row[-1] is None or not str(row[-1]).strip()):
                row.pop()
            if row:
                yield number, row
            if len(row) > MAX_COLUMNS:
                return  # That row is enough for the sheet to be refused.

    with _readable():
        return list(itertools.islice(filled(), most))


def _choose(sheets: list[Worksheet], wanted: str | int | None) -> tuple[Worksheet, list[str]]:
    def titles(some: list[Worksheet]) -> str:
        return ", ".join(repr(sheet.title) for sheet in some)

    if wanted is not None:
        key = str(wanted).strip().casefold()
        found = [sheet for sheet in sheets if sheet.title.strip().casefold() == key]
        found += [sheet for number, sheet in enumerate(sheets, 1) if str(number) == key]
        if not found:
            raise ValueError(f"The workbook has no sheet {wanted!r}. Give --sheet one of {titles(sheets)}.")
        return found[0], []

    def rank(sheet: Worksheet) -> int:
        """2 for a table, 1 for lines of notes or one column, and 0 for nothing to see."""
        rows = _rows(sheet, layout.HEAD) if sheet.sheet_state == "visible" else []
        return bool(rows) + (sum(len(row) - row.count(None) > 1 for _, row in rows) > 1)

    ranks = [rank(sheet) for sheet in sheets]
    if not any(ranks):
        raise ValueError("The workbook is empty. Choose a file that holds a table.")
    best = [sheet for sheet, value in zip(sheets, ranks, strict=True) if value == max(ranks)]
    if len(best) > 1:
        raise ValueError(f"Several sheets hold data: {titles(best)}. Choose one with --sheet.")
    note = f"Read the sheet {best[0].title!r}. To read another, pass --sheet."
    return best[0], [note] if sum(map(bool, ranks)) > 1 else []
