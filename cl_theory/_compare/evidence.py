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
        mean, steps = self._means()[arm], self._half_width({arm: 1}) * _ENDS
        return Estimate(*(mean * np.exp(steps) if self.by_ratio else np.clip(mean + steps, 0, 1)).tolist())

    def difference(self, arm: int, baseline: int) -> Estimate:
        """In the metric's own units. Below zero, `arm` is the better one."""
        if arm == baseline:
            return Estimate(0.0, 0.0, 0.0)
        means, steps = self._means(), self._half_width({arm: 1, baseline: -1}) * _ENDS
        if not self.by_ratio:
            return Estimate(*np.clip(means[arm] - means[baseline] + steps, -1, 1).tolist())
        sign, larger, smaller = (1, arm, baseline) if means[arm] > means[baseline] else (-1, baseline, arm)
        ends = sign * (means[larger] - means[smaller] * np.exp(-sign * steps))
        # The ratio settles each end's sign. Its size is also as uncertain as the larger RMSE is.
        sizes = ends * np.expm1(np.sign(ends) * _ENDS * self._half_width({larger: 1}))
        return Estimate(*(ends[0] + _ENDS * np.hypot(ends - ends[0], sizes)).tolist())

    def _means(self) -> np.ndarray:
        return np.mean(self._scores, axis=0)

    def _half_width(self, signs: dict[int, int]) -> float:
        """Of a signed sum of arms, or of their logarithms."""
        means, slope = self._means(), np.zeros(len(self._across_rows))
        for arm, sign in signs.items():
            slope[arm] = sign / means[arm] if self.by_ratio and means[arm] > 0 else sign
        splits = len(self._scores)
        from_splits = np.var(np.array(self._scores) @ slope, ddof=1) / splits
        # One row's worth of doubt always remains, even between arms that never disagreed.
        from_rows = max(slope @ self._across_rows @ slope / splits, 0) / self.rows + 1 / self.rows**2
        variance = from_rows + from_splits
        freedom = variance**2 / (from_rows**2 / (self.rows - 1) + from_splits**2 / (splits - 1))
        return float(stdtrit(freedom, (1 + self.level) / 2) * np.sqrt(variance))
