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
    """Student's, from the two variances of the mean, with Satterthwaite's degrees of freedom."""
    from scipy.special import stdtrit

    total = np.add(by_seeds, by_rows)
    with np.errstate(invalid="ignore", divide="ignore"):
        share = np.where(total > 0, by_rows / total, 0)
        freedom = 1 / ((1 - share) ** 2 / (seeds - 1) + share**2 / halves)
    return stdtrit(freedom, (1 + level) / 2) * np.sqrt(total)
