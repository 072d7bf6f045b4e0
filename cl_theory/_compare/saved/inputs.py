"""New rows for a model: those to predict for, and those of a further stage."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cl_theory._compare.data.columns import Columns, read_ties
from cl_theory._compare.data.files import as_table, one_column
from cl_theory._compare.data.missing import Ranges, taken_for_missing
from cl_theory._compare.data.stages import Condition, meets
from cl_theory._core.text import count

if TYPE_CHECKING:
    from cl_theory._tables import Table


def read_rows(x: Any, columns: Columns, labelled: bool, options: Mapping[str, str | int]) -> "Table":
    """A model of one text column also predicts for a list of sentences, or a file with one on each line."""
    if not (labelled or columns.numbers or columns.categories) and len(columns.texts) == 1:
        if isinstance(x, str | os.PathLike):
            x = _table_or_lines(x, columns, options)
        if np.ndim(x) == 1:
            x = one_column(columns.texts[0], list(x))
    return columns.blanked(as_table(x, **options))


def without_codes(
    numbers: np.ndarray, names: Sequence[str], ranges: Ranges | None, notes: list[str]
) -> np.ndarray:
    """These rows, with NaN for each code that stands for a missing value."""
    if ranges is None:
        return numbers
    places = {name: place for place, name in enumerate(names) if name not in ranges.trusted}
    found = {
        name: codes for name, place in places.items() if (codes := ranges.codes_in(place, numbers[:, place]))
    }
    numbers = numbers.copy() if found else numbers
    for name, codes in found.items():
        numbers[np.isin(numbers[:, places[name]], codes), places[name]] = np.nan
    notes += taken_for_missing(found)
    return numbers


def real_labels(values: np.ndarray, name: str, ranges: Ranges | None, notes: list[str]) -> np.ndarray:
    """Which rows have a label, and not a code for a missing one."""
    if (
        ranges
        and name not in ranges.trusted
        and values.dtype.kind in "if"
        and (codes := ranges.codes_in(-1, values))
    ):
        notes += taken_for_missing({name: codes})
        return np.isin(values, codes).reshape(len(values), -1).sum(axis=1) == 0
    return np.ones(len(values), bool)


def rows_to_learn(table: "Table", columns: Columns, notes: list[str]) -> np.ndarray:
    """Those that meet the conditions which the model's rows met."""
    spelt, remedy = _spelt(columns), "Give other conditions with --where, or --where '' to take all rows."
    if absent := [name for name, *_ in columns.where if name not in table]:
        raise ValueError(
            f"The model is for rows with {spelt}, but there is no column {absent[0]!r}. {remedy}"
        )
    kept = meets(table, map(Condition._make, columns.where), strict=False)
    if not kept.any():
        raise ValueError(f"The model is for rows with {spelt}, and this table has none. {remedy}")
    notes += [f"Left out {count(np.sum(~kept), 'row')} by the model's {spelt}."] * (not kept.all())
    return np.flatnonzero(kept)


def beyond_conditions(table: "Table", columns: Columns) -> list[str]:
    """A note on the rows that are not of the kind that the model learnt from."""
    with contextlib.suppress(ValueError):  # A prediction needs no such column, so it need not be readable.
        conditions = [Condition._make(each) for each in columns.where if each[0] in table]
        if others := np.sum(~meets(table, conditions, strict=False)):
            return [
                f"The model learnt only from rows with {_spelt(columns)}, unlike {count(others, 'row')} here."
            ]
    return []


def ties_of(
    table: "Table", columns: Columns, rows: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The groups and the times to tune by. A column that the user never asked for may be absent."""
    names = {"--group": columns.group, "--time": columns.time}
    for flag, name in names.items():
        if name and name not in table and not all(part in table for part in name.split(":")):
            if name not in columns.detected:
                raise ValueError(f"The model was trained with {flag} {name}, to tune by. Add that column.")
            names[flag] = None
    groups, times = read_ties(table, names["--group"], names["--time"], rows)
    if groups is not None and len(np.unique(groups)) < 2:
        groups = None  # One group cannot be dealt into folds.
    return None if groups is None else groups + 1, None if times is None else np.nan_to_num(times)


def _spelt(columns: Columns) -> str:
    return " ".join(f"--where {''.join(each)}" for each in columns.where)


def _table_or_lines(path: Any, columns: Columns, options: Mapping[str, str | int]) -> Any:
    """Commas within sentences may pass for a delimiter, so only a table like training's counts as one."""
    with contextlib.suppress(ValueError):
        table = as_table(path, **options)
        if columns.texts[0] in table and (table.has_header or len(table.names) == columns.unnamed):
            return table
    lines = as_table(path, **{"delimiter": "tab", "header": 0, **options})
    # A model that knows its column's name takes no bare lines, which could be a table with other names.
    return lines.text(lines.names[0]) if len(lines.names) == 1 and columns.unnamed else path
