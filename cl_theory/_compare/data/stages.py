"""Which rows of a table are used, and which stage each belongs to."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cl_theory._compare.data.columns import Level, crossed
from cl_theory._compare.data.order import natural_order
from cl_theory._compare.data.splits import check_size
from cl_theory._core.text import count, listed

if TYPE_CHECKING:
    from cl_theory._tables import Table

PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "quarter": "%Y-Q", "year": "%Y"}
Where = Mapping[str, object] | Iterable[str] | None
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(NamedTuple):
    column: str
    sign: str
    value: str


class Staged(NamedTuple):
    """The rows of the chosen stages, each one's place in the order, and the stages' names."""

    rows: np.ndarray
    codes: np.ndarray
    names: list[str]


def read_conditions(table: "Table", where: Where) -> list[Condition]:
    if isinstance(where, Mapping):
        return [Condition(str(name), "=", str(value)) for name, value in where.items()]
    return [_read_condition(table, text) for text in listed(where) if text]


def _read_condition(table: "Table", text: str) -> Condition:
    """A column's own name, or a value, may hold a sign too."""
    name, equals, value = text.partition("=")
    if equals and name in table:
        return Condition(name, "=", value)
    found = [
        Condition(text[: sign.start()].strip(), sign[0], text[sign.end() :].strip())
        for sign in re.finditer("[!<>]=|[<>=]", text)
    ]
    if not found:
        raise ValueError(
            f"--where {text!r} has no sign. Write COLUMN=VALUE, such as year=2011, or use !=, <, <=, > or >= "
            "inside quotes."
        )
    return next((each for each in found if each.column in table), found[0])


def meets(table: "Table", conditions: Iterable[Condition], strict: bool = True) -> np.ndarray:
    """An empty cell meets != and nothing else. If `strict`, a value that no row has is taken for a slip."""
    keep = np.ones(len(table), bool)
    for name, sign, value in conditions:
        if sign in _ORDERINGS:
            bound = table.number(name, value)
            keep &= _ORDERINGS[sign](table.numbers(name), bound)
            continue
        codes, levels, *_ = table.categories(name)
        try:
            equal = codes == levels.index(table.level(name, value))
        except ValueError:
            if strict:
                raise
            equal = np.zeros(len(table), bool)
        keep &= equal == (sign == "=")
    return keep


def matching(table: "Table", conditions: Sequence[Condition], notes: list[str]) -> np.ndarray:
    keep = meets(table, conditions)
    if not keep.any():
        raise ValueError("No row meets all the conditions of --where. Drop one, or give each column once.")
    if not keep.all():
        notes.append(f"Left out {count(np.sum(~keep), 'row')} by --where.")
    return np.flatnonzero(keep)


def by_columns(
    table: "Table", columns: Sequence[str], rows: np.ndarray, order: list[str] | None, notes: list[str]
) -> Staged:
    codes, levels = crossed(table, columns, rows)
    if order is None:
        check_size(0, 0, len(levels))
        chosen = natural_order(table, columns, rows, codes, levels, notes)
    else:
        chosen = [_level(table, columns, typed) for typed in order]
    return _staged(":".join(columns), rows, codes, levels, chosen, notes)


def by_period(
    table: "Table",
    columns: Sequence[str],
    period: str,
    rows: np.ndarray,
    order: list[str] | None,
    notes: list[str],
) -> Staged:
    """Weeks are ISO's, from Monday to Sunday."""
    if period not in PERIODS:
        raise ValueError(f"Unknown period {period!r}. Choose one of: {', '.join(PERIODS)}.")
    if len(columns) != 1 or table.kind(columns[0]) != "date":
        raise ValueError(
            f"--period needs a column of dates, such as 2024-01-31, and {':'.join(columns)!r} is not one. "
            "Name one with --stage, or if it has a spreadsheet's day numbers, format them as dates."
        )
    days = np.floor(table.numbers(columns[0])[rows])
    distinct, places = np.unique(days[~np.isnan(days)], return_inverse=True)
    spelt = [
        day.strftime(PERIODS[period]) + str((day.month + 2) // 3) * (period == "quarter")
        for day in distinct.astype("M8[D]").tolist()
    ]
    names, of_day = np.unique(spelt, return_inverse=True)
    codes = np.full(len(rows), -1)
    codes[~np.isnan(days)] = of_day[places]
    return by_name(columns[0], rows, codes, names.tolist(), order, notes)


def by_name(
    title: str,
    rows: np.ndarray,
    codes: np.ndarray,
    names: list[str],
    order: list[str] | None,
    notes: list[str],
) -> Staged:
    if unknown := [typed for typed in order or () if typed not in names]:
        raise ValueError(f"There is no stage {unknown[0]!r}. They run from {names[0]!r} to {names[-1]!r}.")
    return _staged(title, rows, codes, [(name,) for name in names], [(n,) for n in order or names], notes)


def _staged(
    title: str,
    rows: np.ndarray,
    codes: np.ndarray,
    levels: list[Level],
    chosen: list[Level],
    notes: list[str],
) -> Staged:
    if missing := np.sum(codes < 0):
        notes.append(f"Dropped {count(missing, 'row')} with no stage.")
    if len(set(chosen)) < len(chosen):
        raise ValueError("The order names a stage twice. List each once, with the target last.")
    if len(chosen) < 2:
        raise ValueError(
            f"There is {'one stage only' if chosen else 'no stage'} in {title!r}. A curriculum needs a "
            "source and a target: choose another column or a shorter --period, or list more stages."
        )
    check_size(0, 0, len(chosen))
    place = {level: index for index, level in enumerate(chosen)}
    places = np.array([*(place.get(level, -1) for level in levels), -1], int)[codes]
    if outside := np.sum(places < 0) - missing:
        notes.append(f"Left out {count(outside, 'row')} of stages that are not in the order.")
    return Staged(rows[places >= 0], places[places >= 0], [":".join(level) for level in chosen])


def _level(table: "Table", columns: Sequence[str], typed: str) -> Level:
    values = typed.split(":", len(columns) - 1)
    if len(values) < len(columns):
        raise ValueError(
            f"The stage {typed!r} needs a value for each of {':'.join(columns)}. Join them with colons."
        )
    return tuple(map(table.level, columns, values))
