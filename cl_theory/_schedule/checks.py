"""Checks that turn a schedule's arguments into plain, hashable values."""

import math
import numbers
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

# Within these limits, every place in a run fits in 64 bits.
MAX_SOURCE = 10**15
MAX_UPDATES = 10**12
MAX_BATCH = 10**6


def whole(name: str, value: object, low: int, high: int) -> int:
    value = value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number from {low:,} to {high:,}, but it is {value!r}.")
    return int(value)


def sources(given: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
        raise ValueError(
            "sources must be a dictionary from each source's name to its number of rows, with the target "
            "last, such as {'web': 90_000, 'maths': 500}."
        )
    return {str(name): whole(f"The size of {name!r}", size, 1, MAX_SOURCE) for name, size in given.items()}


def shares(given: ArrayLike, sources: int) -> tuple[tuple[float, ...], ...]:
    table = amounts("shares", given)
    if table.ndim != 2 or not len(table) or table.shape[1] != sources:
        raise ValueError(
            f"shares must hold a list for each stage, with a share for each of the {sources} sources, "
            f"but its shape is {table.shape}."
        )
    for stage, row in enumerate(table):
        # Shares copied from a printed table miss 1 by a little. More is a slip, or a transposed table.
        if abs((total := math.fsum(row)) - 1) > 0.02:
            raise ValueError(f"shares[{stage}] adds up to {total:g}. Make each stage's shares add up to 1.")
        if abs(total - 1) > 1e-12:  # Scaling a second time would make a loaded schedule differ.
            row /= total
    return tuple(map(tuple, table.tolist()))


def steps(given: ArrayLike, stages: int) -> tuple[int, ...]:
    each = _for_each_stage("steps", np.asarray(given), stages).tolist()
    counts = tuple(whole("steps", count, 1, MAX_UPDATES) for count in each)
    whole("The sum of the steps", sum(counts), 1, MAX_UPDATES)
    return counts


def mu(given: ArrayLike, stages: int) -> tuple[float, ...]:
    return tuple(_for_each_stage("mu", amounts("mu", given), stages).tolist())


def rate_factor(given: ArrayLike) -> float:
    factor = amounts("rate_factor", given)
    if factor.ndim or factor == 0:
        raise ValueError(f"rate_factor must be one number above 0, but it is {given!r}.")
    return float(factor)


def amounts(name: str, given: ArrayLike) -> np.ndarray:
    try:
        values = np.array(given, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold only numbers, in lists of equal length.") from None
    if (bad := values[~np.isfinite(values) | (values < 0)]).size:
        raise ValueError(f"{name} must be finite and at least 0, but it holds {bad[0]}.")
    return values


def _for_each_stage(name: str, values: np.ndarray, stages: int) -> np.ndarray:
    if values.shape not in ((), (stages,)):
        raise ValueError(
            f"{name} must be one number, or one for each of the {stages} stages, but its shape is "
            f"{values.shape}."
        )
    return np.broadcast_to(values, stages)
