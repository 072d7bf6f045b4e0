"""The interval of a mean over seeds, which allows for test rows that all the seeds share."""

import numpy as np
from numpy.typing import ArrayLike

# Seed s also scores the half of the test rows that s mod this picks. A random half's mean differs from the
# whole's with the very variance that the whole's has. Seeds that share a half average their own noise out.
HALVES = 32


def rows_variance(sums: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, int]:
    """What the test rows add to a mean's variance, and its degrees of freedom.

    For each half, along the last axis, `sums` adds up (score on the half − score on all) over `counts` seeds.
    """
    means = sums[..., counts > 0] / counts[counts > 0]
    return np.mean(means**2, axis=-1), means.shape[-1]


def half_width(
    by_seeds: ArrayLike, seeds: int, by_rows: ArrayLike = 0.0, halves: int = 1, level: float = 0.95
) -> np.ndarray:
    """`student` for the two variances of a mean over seeds."""
    return student(level, (by_seeds, seeds - 1), (by_rows, halves))


def student(level: float, *terms: tuple[ArrayLike, ArrayLike]) -> np.ndarray:
    """Student's half-width from independent (variance, degrees of freedom) terms, by Satterthwaite's rule."""
    from scipy.special import stdtrit

    total = sum(np.asarray(variance, float) for variance, _ in terms)
    with np.errstate(invalid="ignore", divide="ignore"):
        parts = (np.where(total > 0, np.divide(variance, total), 1) ** 2 / each for variance, each in terms)
        freedom = np.divide(1, sum(parts))
    return stdtrit(freedom, (1 + level) / 2) * np.sqrt(total)
