"""JSON Lines: an object on each line, whose keys are the columns. One array of such objects is read too.

Arrow's reader would refuse a column that mixes numbers and text, turn text into dates, and name no line.
"""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa

from cl_theory._tables import frames, layout
from cl_theory._tables.format import Format, check_size
from cl_theory._tables.table import Table

Cell = str | int | float | None
_SURROGATE = re.compile("[\ud800-\udfff]")  # Half of an emoji, which is left when text was cut short.
_REMEDY = "Correct it, or save it as JSON Lines, with one whole object on each line."
_MAX_ARRAY, _PIECE = 1 << 30, 1 << 20
_REMARK = "#|//|```"  # Comments, and the fence of a code block.


def is_json(start: str) -> bool:
    return bool(re.match(rf'(\s*+({_REMARK}).*+)*+\s*+(\[\s*+)?\{{\s*["}}]', start))


def read_json(stream: IO[str], notes: list[str], format: Format) -> Table:
    columns: dict[str, list[Cell]] = collections.defaultdict(list)
    rows: list[int] = []
    for number, record in records(stream, remarks := list[int]()):
        for name, cell in _flat(record, ""):
            column = columns[name]
            if len(column) > len(rows):
                raise ValueError(f"Row {number} has two fields called {name!r}. Rename one.")
            column += [None] * (len(rows) - len(column))
            column.append(cell)
        rows.append(number)
        if len(rows) % 1000 == 1:  # Rows with keys of their own would soon fill the memory.
            check_size(rows=len(rows), columns=len(columns))
    check_size(rows=len(rows), columns=len(columns))
    cells = [column + [None] * (len(rows) - len(column)) for column in columns.values()]

    def written() -> pd.DataFrame:
        return pd.DataFrame({i: pd.Series(column, dtype=object) for i, column in enumerate(cells)})

    notes = notes + ([f"Skipped the remarks in {layout.listed(remarks)}."] if remarks else [])
    return Table(list(columns), list(map(_array, cells)), np.array(rows), written, format, notes)


def records(stream: IO[str], remarks: list[int]) -> Iterator[tuple[int, dict[str, object]]]:
    """Each object, with the number of its line, or its place in an array."""
    first = True
    for number, line in enumerate(stream, 1):
        line = line.strip().lstrip("\ufeff")  # Files that were joined keep their marks.
        if first and line.startswith("["):
            # One read of the limit's size would set that much memory aside, however small the file.
            pieces = itertools.islice(iter(lambda: stream.read(_PIECE), ""), _MAX_ARRAY // _PIECE)
            if len(text := "".join([line, "\n", *pieces])) > _MAX_ARRAY:
                raise ValueError(
                    f"It is one JSON array of over {_MAX_ARRAY:,} characters, which cannot be read a part at "
                    "a time. Save it as JSON Lines, with one whole object on each line."
                )
            array = _parse(text, number)
            assert isinstance(array, list)
            yield from ((place, _object(value, place)) for place, value in enumerate(array, 1))
        elif re.match(_REMARK, line):
            remarks.append(number)
        elif line == "{":
            raise ValueError(f"The object in line {number} goes on over several lines. {_REMEDY}")
        elif line:
            first = False
            yield number, _object(_parse(line, number), number)


def _parse(text: str, number: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        number += error.lineno - 1
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
    except (ValueError, RecursionError):
        cause = "it is nested too deeply, or holds a huge number"
    raise ValueError(f"Line {number} is not valid JSON ({cause}). {_REMEDY}")


def _object(value: object, number: int) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ValueError(f"Row {number} is not a JSON object. {_REMEDY}")
    return value


def _flat(record: dict[str, object], prefix: str) -> Iterator[tuple[str, Cell]]:
    """A nested field is the column parent.child, and a list stays JSON text."""
    for key, value in record.items():
        name = prefix + whole_characters(key)
        if isinstance(value, dict):
            yield from _flat(value, f"{name}.")
        elif value is None or isinstance(value, int | float):
            yield name, value
        else:
            yield (
                name,
                whole_characters(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)),
            )


def whole_characters(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _array(cells: list[Cell]) -> pa.ChunkedArray:
    if set(map(type, cells)) <= {int, float, type(None)}:
        try:
            return pa.chunked_array([pa.array(cells, pa.float64(), from_pandas=True)])
        except (pa.ArrowInvalid, OverflowError):  # A float would round a long code.
            pass
    return frames.from_values(cells)
