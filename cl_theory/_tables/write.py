"""CSV that a spreadsheet can open safely, and JSON Lines."""

import contextlib
import json
import re

import numpy as np
import pandas as pd

from cl_theory._tables.frames import spell
from cl_theory._tables.table import Table

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")
_NUMBER = re.compile(r"\s*[-+](?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+|%)?\s*")
_HARMLESS = r"(?:[0-9A-Za-z].*|-[0-9]+[.,]?[0-9]*(?:[eE][-+]?[0-9]+)?)?"  # Spares most columns a Python loop.


def to_csv(frame: pd.DataFrame) -> bytes:
    """`frame` as UTF-8, without its index. Text that would run as a formula gets a leading apostrophe."""
    columns = (series if series.dtype.kind in "biufM" else _as_text(series) for _, series in frame.items())
    safe = pd.DataFrame({i: column.array for i, column in enumerate(columns)})
    # With this line end, the csv module quotes a cell that holds either of its characters.
    text = safe.to_csv(index=False, header=[_defuse(name) for name in frame], lineterminator="\r\n")
    return bytes(text.encode(errors="backslashreplace"))


def to_json_lines(frame: pd.DataFrame) -> bytes:
    """An object for each row, as UTF-8. A missing value is null."""
    if frame.columns.has_duplicates:
        raise ValueError("Two columns have one name, which JSON cannot hold. Rename one, or write CSV.")
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    lines = (json.dumps(record, ensure_ascii=False, default=spell) + "\n" for record in records)
    return "".join(lines).encode(errors="backslashreplace")


def with_decimal_points(table: Table) -> pd.DataFrame:
    """The cells as they were written, but for decimal commas.

    Beside a column that is added with decimal points, 1,142 would be read back as 1142.
    """
    frame = table.as_written().copy(deep=False)
    for place, name in enumerate(table.names):
        with contextlib.suppress(ValueError):  # A column that was not used need not be readable.
            if frame.dtypes.iloc[place].kind == "O" and table.kind(name) == "number":
                frame.isetitem(place, _with_points(frame.iloc[:, place], table.numbers(name)))
    return frame


def _with_points(cells: pd.Series, values: np.ndarray) -> pd.Series:
    """Rewrite the cells whose values show that a comma was their decimal mark."""
    text = cells.astype("string")
    commas = text.str.contains(",", regex=False, na=False).to_numpy(bool)
    if not commas.any() and (values % 1 > 0).any():
        return cells
    pointed = text.str.replace(".", "").str.replace(",", ".")
    plain = pointed.str.replace(r"[^\d.]*([\d.]+(?:[eE][-+]?\d+)?)[^\d.]*", r"\1", regex=True)
    read = pd.to_numeric(plain, errors="coerce").to_numpy(float, na_value=np.nan)
    read = np.where(text.str.contains("%", regex=False, na=False), read / 100, read)
    return cells.mask(np.isclose(read, np.abs(values), 1e-9, 0) & (commas | (read > 0)), pointed)


def printable_csv(csv: bytes) -> bytes:
    """A table's own text must not steer the terminal. Tabs and line ends stay."""
    return re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]", "\ufffd".encode(), csv)


def _as_text(series: pd.Series) -> pd.Series:
    if isinstance(series.dtype, pd.StringDtype) and series.str.fullmatch(_HARMLESS, na=True).all():
        return series
    return series.astype(object).map(_defuse, na_action="ignore")


def _defuse(value: object) -> str:
    text = spell(value)
    return f"'{text}" if _FORMULA.match(text) and (text[0] in "\t\r" or not _NUMBER.fullmatch(text)) else text
