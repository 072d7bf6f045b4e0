"""Codes such as −200 or 9999, which stand for a missing value."""

import re
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cl_theory._core.text import count, listed

if TYPE_CHECKING:
    from cl_theory._tables import Table

_USUAL_CODE = re.compile(r"-1|-9|-?9{2,}(\.9+)?|-?9+[78]|-?[78]{3,}|-[1-9]00+")
_SAMPLE = 100_000


def read_codes(table: "Table", missing: Any) -> dict[str, tuple[str, ...]]:
    """Each column's codes. A code is for every column, unless it is written as COLUMN=CODE."""
    codes: dict[str, tuple[str, ...]] = {}
    for text in spelt_codes(missing):
        name, _, code = text.rpartition("=")
        for column in [table.find(name)] if name else table.names:
            codes[column] = (*codes.get(column, ()), code)
    return codes


def spelt_codes(missing: Any) -> list[str]:
    if isinstance(missing, Mapping):
        return [f"{name}={code}" for name, codes in missing.items() for code in listed(codes)]
    return listed(missing)


def find_codes(columns: Mapping[str, np.ndarray]) -> list[str]:
    """A warning for each value that recurs at one end of some columns, far from all their other values."""
    found: dict[str, list[str]] = {}
    for name, values in columns.items():
        values = values[:: len(values) // _SAMPLE + 1]
        for sign in (1, -1):
            if _ends_in_code(signed := sign * values[~np.isnan(values)], sign):
                found.setdefault(f"{sign * signed.max():.12g}", []).append(name)
    return [
        f"{code} lies far from all other values of {', '.join(map(repr, names[:4]))}"
        + f" and {count(len(names) - 4, 'more column')}" * (len(names) > 4)
        + ". If it stands for a missing value, "
        + f"pass --missing {shlex.quote(f'{names[0]}=' * (len(names) == 1) + code)}."
        for code, names in found.items()
    ]


def _ends_in_code(values: np.ndarray, sign: int) -> bool:
    top = values.max(initial=-np.inf)
    rest, usual = values[values < top], _USUAL_CODE.fullmatch(f"{sign * top:.12g}")
    if top == 0 or len(rest) < 10 or (len(values) - len(rest) < 3 and not usual):
        return False
    low, high = np.quantile(rest, [0.25, 0.75])
    gap, spread = top - rest.max(), np.ptp(rest)
    if not usual:
        return bool(top % 1 == 0 and gap > 5 * spread and len(np.unique(rest)) >= 10)
    # The other values' own tail may reach a round number once, but not often and not across a gap.
    recurs = len(values) - len(rest) >= 3 and gap > max(0.75 * (high - low), 1) and high > low
    return bool(recurs or gap > 3 * spread > 0)
