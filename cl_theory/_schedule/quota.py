"""How many rows each source gives to each batch of a stage, in closed form.

This is systematic sampling. The stage's rows lie on a line, source after source, and a batch takes every
`steps`-th of them from an offset of its own, so it holds each source's share rounded up or down. Update t has
the offset t · stride mod steps. The stride has no factor in common with `steps`, so each row is taken once.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np


def apportion(shares: Sequence[float], rows: int) -> list[int]:
    """Whole numbers that add up to `rows`, by the largest remainder."""
    total = sum(map(Fraction, shares))
    exact = [Fraction(share) * rows / total for share in shares]
    counts = [math.floor(each) for each in exact]
    by_remainder = sorted(range(len(exact)), key=lambda source: counts[source] - exact[source])
    for source in by_remainder[: rows - sum(counts)]:
        counts[source] += 1
    return counts


def per_batch(totals: Sequence[int], steps: int, start: int, stop: int) -> np.ndarray:
    """The rows of each source in the stage's updates from `start` to `stop`: (updates, sources)."""
    stride = _stride(steps)
    offsets = (start * stride % steps + np.arange(stop - start) * stride) % steps
    return np.diff((np.cumsum([0, *totals]) + offsets[:, None]) // steps)


def before(totals: Sequence[int], steps: int, update: int) -> np.ndarray:
    """The sum of `per_batch` over the stage's updates before `update`, without visiting them."""
    edges = itertools.accumulate(totals, initial=0)
    sums = [_floor_sum(update, _stride(steps), edge, steps) for edge in edges]
    return np.array([high - low for low, high in itertools.pairwise(sums)])


@functools.lru_cache
def _stride(steps: int) -> int:
    """A stride near the golden section, which spreads a rare source's rows evenly over the stage."""
    golden = (math.isqrt(5 * steps**2) - steps) // 2
    near = [each for each in range(max(golden - 64, 1), golden + 65) if math.gcd(each, steps) == 1]
    return min(near, key=lambda stride: _unevenness(stride, steps))


def _unevenness(stride: int, steps: int) -> int:
    """The sum of the continued fraction's terms, which bounds how far a source can run ahead of its share."""
    total = 0
    while steps:
        total, stride, steps = total + stride // steps, steps, stride % steps
    return total


def _floor_sum(count: int, slope: int, offset: int, divisor: int) -> int:
    """The sum of (slope · t + offset) // divisor over t in range(count), by Euclid's algorithm."""
    if not count:
        return 0
    whole = slope // divisor * (count * (count - 1) // 2) + offset // divisor * count
    slope, offset = slope % divisor, offset % divisor
    # What is left counts the lattice points under a line, and they are as many with the axes swapped.
    height, rest = divmod(slope * count + offset, divisor)
    return whole + _floor_sum(height, divisor, rest, slope)
