"""Values that come with a type, from a DataFrame, Parquet or Excel, as arrays of numbers or of text."""

import datetime
import decimal
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from cl_theory._tables.column import is_numeric, is_text


def spell(value: object) -> str:
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)


def from_values(values: Iterable[object]) -> pa.ChunkedArray:
    """A mix of Python values as text. An exponent keeps the float 1.234 from being read as 1234."""

    def exact(value: object) -> str:
        text = spell(value)
        fraction = isinstance(value, float | np.floating | decimal.Decimal) and "." in text
        return text + "e0" if fraction and "e" not in text.lower() else text

    return pa.chunked_array([[exact(value) for value in values]], pa.large_string())


def from_arrow(array: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if pa.types.is_float16(array.type):
        return array.cast(pa.float32())
    if is_numeric(array) or is_text(array):
        return array
    if pa.types.is_duration(array.type):
        return pa.chunked_array([array.to_numpy() / np.timedelta64(1, "D")])
    if pa.types.is_timestamp(array.type):
        return array.cast(pa.timestamp("us"), safe=False).cast(pa.large_string())  # In UTC if it has a zone.
    if pa.types.is_boolean(array.type) or pa.types.is_date(array.type):
        return array.cast(pa.large_string())
    if isinstance(array.type, pa.BaseExtensionType):  # Such as pandas' periods, stored as integers.
        return from_values(array.to_pandas())
    return from_values(array.to_pylist())


def ranks(columns: dict[int, pd.Series]) -> dict[int, np.ndarray]:
    """The codes of those that are ordered categoricals."""
    return {
        i: each.cat.codes.to_numpy() for i, each in columns.items() if getattr(each.dtype, "ordered", False)
    }


def from_series(series: pd.Series) -> pa.ChunkedArray:
    if series.dtype != object:  # Arrow would give a mix of objects one type, and round long integers.
        try:
            return from_arrow(pa.table({"cells": pa.array(series)})["cells"])
        except (pa.ArrowException, TypeError):
            pass
    return from_values(series)
