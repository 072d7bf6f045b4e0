"""Solving from the host, where nearby sizes can share a program and a fallback waits until it is needed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from cl_theory._core.numerics import per_row
from cl_theory._core.padding import is_read_in_place, padded, round_up

T = TypeVar("T")
_MIN_PATH = 16
_SMALL_PATH = 1 << 20  # Entries. Room for more values of μ costs only memory.


class Arrays(NamedTuple):
    """A problem's data, in `fit_path`'s order. Each may have a leading axis of data sets."""

    x: Any
    y: Any
    weights: Any
    anchor: Any


class Padding(NamedTuple):
    """Rows of weight zero and columns of zeros leave a solution as it was."""

    rows: int
    columns: int

    @classmethod
    def of(cls, rows: int, columns: int, waste: float) -> "Padding":
        width, length = round_up(columns, 1 / 8, 8), round_up(rows, waste, 16)
        # A wide problem stays wide, since it is factorised in the span of its rows, which is more accurate.
        return cls(min(length, width - 1) if rows < columns else length, width)

    def apply(self, arrays: Arrays, dtype: np.dtype, sets: tuple[int, ...] = ()) -> Arrays:
        """`sets` is the length of the leading axis, if there is one."""
        inner = Arrays((self.rows, self.columns), (self.rows,), (self.rows,), (self.columns,))

        def fitted(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
            fits = array.shape[: len(shape)] == shape and array.dtype == dtype
            return array if fits and is_read_in_place(array) else padded(array, shape, dtype)

        return Arrays(*(fitted(a, (*sets, *shape)) for a, shape in zip(arrays, inner, strict=True)))


def padded_path(mus: np.ndarray, entries: int, dtype: np.dtype) -> np.ndarray:
    """Lengthen a path with μ = ∞, which takes no iteration. `entries` are those of one solution."""
    length = round_up(len(mus), 1, _MIN_PATH)
    spare = length - len(mus) if length * entries <= _SMALL_PATH else 0
    with np.errstate(over="ignore"):
        return np.concatenate([mus, np.full(spare, np.inf)], dtype=dtype)


def finished(fits: Any) -> np.ndarray:
    """Whether a fallback could add nothing to the fits along the last axis: each converged or is invalid."""
    return np.all(fits.converged | np.isnan(fits.gap), axis=-1)


def with_fallback(attempt: Callable[[bool], T], done: Callable[[T], np.ndarray] = finished) -> T:
    """Try `attempt(first_order=True)`, and the whole solver only if some lane is not finished.

    The result is made of NumPy arrays. A finished lane keeps its own, whatever its neighbours need.
    """
    first = jax.device_get(attempt(True))
    kept = np.asarray(done(first))
    if kept.all():
        return first
    second = jax.device_get(attempt(False))
    return jax.tree.map(lambda a, b: np.where(per_row(kept, a), a, b), first, second)  # type: ignore[arg-type]
