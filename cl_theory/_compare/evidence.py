"""Intervals that allow for every split coming from one table."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_ENDS = np.array([0, -1, 1])


class Estimate(NamedTuple):
    """A value with the two ends of its interval."""

    mean: float
    low: float
    high: float


class Evidence:
    """Collects each split's errors, (test rows, arms), and gives intervals for arms and their differences.

    Two things make the mean over splits uncertain, and more seeds remove only the second:

    - Which N rows the table has. That is the variance across one split's test rows, over N. Averaging each
      row over the splits first would leave out how the models vary with their training rows.
    - Which splits were drawn: their variance over their number.

    RMSEs are compared by their ratio, whose logarithm is far closer to normal than their difference is.
    """

    def __init__(self, metric: str, rows: int, level: float) -> None:
        self.by_ratio, self.rows, self.level = metric == "rmse", rows, level
        self._scores: list[np.ndarray] = []
        self._across_rows: np.ndarray = np.zeros(())

    def add(self, errors: np.ndarray) -> None:
        """`errors` are squared errors, or mistakes."""
        scores = errors.mean(axis=0)
        if self.by_ratio:
            scores = np.sqrt(scores)
            errors = errors / np.where(scores > 0, 2 * scores, 1)  # A row's effect on the root.
        self._scores.append(scores)
        self._across_rows = self._across_rows + np.cov(errors, rowvar=False)

    def arm(self, arm: int) -> Estimate:
        return self._estimate({arm: 1})

    def difference(self, arm: int, baseline: int) -> Estimate:
        """In the metric's own units. Below zero, `arm` is the better one."""
        return Estimate(0.0, 0.0, 0.0) if arm == baseline else self._estimate({arm: 1, baseline: -1})

    def _estimate(self, signs: dict[int, int]) -> Estimate:
        means = np.mean(self._scores, axis=0)
        mean, *baseline = means[list(signs)]
        slope = np.zeros(len(means))
        for arm, sign in signs.items():
            slope[arm] = sign / means[arm] if self.by_ratio and means[arm] > 0 else sign
        steps = self._half_width(slope) * _ENDS
        if self.by_ratio:
            return Estimate(*(mean * np.exp(steps) - sum(baseline)).tolist())
        return Estimate(*np.clip(mean - sum(baseline) + steps, -len(baseline), 1).tolist())

    def _half_width(self, slope: np.ndarray) -> float:
        splits = len(self._scores)
        from_splits = np.var(np.array(self._scores) @ slope, ddof=1) / splits
        # One row's worth of doubt always remains, even between arms that never disagreed.
        from_rows = max(slope @ self._across_rows @ slope / splits, 0) / self.rows + 1 / self.rows**2
        variance = from_rows + from_splits
        freedom = variance**2 / (from_rows**2 / (self.rows - 1) + from_splits**2 / (splits - 1))
        return float(stdtrit(freedom, (1 + self.level) / 2) * np.sqrt(variance))
