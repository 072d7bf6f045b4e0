"""Raw features, and how rows of them become a matrix."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

_BLOCK_ENTRIES, _CACHED_ENTRIES = 1 << 20, 1 << 16
_SPREAD_RATIO = 4.0
_ROUNDINGS = 4 * np.finfo(float).eps
_FURTHEST = 1e9  # In standard deviations. It keeps a wild value's square finite in float32.


def float_type() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


class Features(NamedTuple):
    """Numbers (NaN if missing), and categories as codes (−1 if missing or unknown) with their counts."""

    numbers: np.ndarray
    codes: np.ndarray
    levels: tuple[int, ...] = ()

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> "Features":
        return cls(numbers, np.empty((len(numbers), 0), np.int32))

    @property
    def width(self) -> int:
        """Columns once encoded: the intercept, the numbers, and one for each category."""
        return 1 + self.numbers.shape[1] + sum(self.levels)

    def blocks(self, rows: np.ndarray, entries: int = _BLOCK_ENTRIES) -> Iterator[np.ndarray]:
        size = max(entries // self.width, 1)
        return (rows[start : start + size] for start in range(0, len(rows), size))


class Scaling(NamedTuple):
    """A number becomes (value − centre) / scale, with `fill` for a missing value.

    Categories need nothing fitted. One that no training row has gets a column of zeros there, so its
    weight stays at zero, just as if it had no column.
    """

    fill: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    def encode(self, features: Features, rows: np.ndarray, zeros: np.ndarray | None = None) -> np.ndarray:
        """Into `zeros`, if that is given."""
        x = np.zeros((len(rows), features.width), float_type()) if zeros is None else zeros
        x[:, 0], done, count = 1, 0, len(self.fill)
        firsts = 1 + count + np.cumsum((0, *features.levels))[:-1]
        for block in features.blocks(rows, _CACHED_ENTRIES):
            part, codes = x[done : done + len(block)], features.codes[block]
            scaled = features.numbers.take(block, axis=0).astype(float, copy=False)
            np.copyto(scaled, self.fill, where=np.isnan(scaled))
            scaled -= self.centre
            scaled /= self.scale
            np.clip(scaled, -_FURTHEST, _FURTHEST, out=part[:, 1 : 1 + count])
            row, column = np.nonzero(codes >= 0)
            part[row, firsts[column] + codes[row, column]] = 1
            done += len(block)
        return x

    def translate(self, params: np.ndarray, other: "Scaling") -> np.ndarray:
        """The parameters that give the same outputs under another scaling."""
        moved, numbers = params.astype(float), slice(1, 1 + len(self.scale))
        moved[0] += ((other.centre - self.centre) / self.scale) @ moved[numbers]
        moved[numbers] *= (other.scale / self.scale)[:, None]
        return moved.astype(params.dtype)


def fit_scaling(features: Features, rows: np.ndarray, standardize: bool) -> Scaling:
    """Centre and scale by these rows alone. Columns of zeros and ones are left as they are.

    Without `standardize`, columns keep their relative spread, which carries information in principal
    components or an embedding, but only up to a factor that one μ can still serve.
    """
    width = features.numbers.shape[1]
    count, total, squares = np.zeros((3, width))
    shift, binary = np.full(width, np.nan), np.ones(width, bool)
    for block in features.blocks(rows, _CACHED_ENTRIES):
        numbers = features.numbers.take(block, axis=0).astype(float, copy=False)
        missing = np.isnan(numbers)
        if binary.any():
            binary &= (missing | (numbers == 0) | (numbers == 1)).all(axis=0)
        # Sums are taken from one of the column's own values, so that an offset costs no digits.
        if np.isnan(shift).any():
            shift = np.where(np.isnan(shift), numbers[missing.argmin(axis=0), np.arange(width)], shift)
        offsets = np.subtract(numbers, shift, out=numbers)
        count += len(block)
        if missing.any():
            count, offsets[missing] = count - missing.sum(axis=0), 0
        total += offsets.sum(axis=0)
        squares += np.einsum("ij,ij->j", offsets, offsets)
    mean = total / np.maximum(count, 1)
    spread = np.sqrt(np.maximum(squares / np.maximum(count, 1) - mean**2, 0))
    fill = np.nan_to_num(shift) + mean

    # A spread of a few roundings, as between 0.1 + 0.2 and 0.3, is none.
    spread = np.where(binary | (spread > _ROUNDINGS * np.abs(fill)), spread, 0)
    scaled = ~binary & (spread > 0)
    scale = np.where(scaled, spread, np.maximum(np.abs(fill), 1))
    if not standardize and scaled.any():
        kept = np.clip(spread[scaled] / np.median(spread[scaled]), 1 / _SPREAD_RATIO, _SPREAD_RATIO)
        scale[scaled] *= np.sqrt(np.mean(kept**2)) / kept
    if features.levels or (binary & (spread > 0)).any():
        scale[scaled] *= 2  # An indicator's spread is at most ½, and one μ penalises both kinds.
    return Scaling(fill, np.where(binary & (spread > 0), 0, fill), scale)
