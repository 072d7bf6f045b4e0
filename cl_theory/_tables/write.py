"""CSV that a spreadsheet can open safely."""

import re
from typing import Any

import pandas as pd

from cl_theory._tables.frames import spell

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


def printable_csv(csv: bytes) -> bytes:
    """A table's own text must not steer the terminal. Tabs and line ends stay."""
    return re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]", "\ufffd".encode(), csv)


def _as_text(series: pd.Series) -> pd.Series:
    if isinstance(series.dtype, pd.StringDtype) and series.str.fullmatch(_HARMLESS, na=True).all():
        return series
    return series.astype(object).map(_defuse, na_action="ignore")


def _defuse(value: Any) -> str:
    text = spell(value)
    return f"'{text}" if _FORMULA.match(text) and (text[0] in "\t\r" or not _NUMBER.fullmatch(text)) else text
