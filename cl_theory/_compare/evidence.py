"""Intervals that allow for every split coming from one table."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A value with the two ends of its interval."""

    mean: float
    low: float
    high: float


class Evidence:
    """Collects each split's errors, (test rows, arms), and gives intervals for arms and their differences.

    Three things make the mean over splits uncertain, and more seeds remove only the last:

    - Which N rows the table has to test on. That is the variance across rows over N.
    - Which rows it has to train on. Splits share those, and so show only a part of their effect. For
      a sum over rows, the variance of the rest is that of the part shown, times trained / (N − trained).
    - Which splits were drawn: their variance over their number.

    Squared errors are compared by their ratio, whose logarithm is far closer to normal than a difference.
    """

    def __init__(self, metric: str, rows: int, trained: int, level: float) -> None:
        self.squared, self.rows, self.trained, self.level = metric == "rmse", rows, trained, level
        self._means: list[np.ndarray] = []
        self._across_rows: np.ndarray = np.zeros(())
        self._tested = 0

    def add(self, errors: np.ndarray) -> None:
        self._means.append(errors.mean(axis=0))
        self._across_rows = self._across_rows + np.cov(errors, rowvar=False)
        self._tested = len(errors)

    def arm(self, arm: int) -> Estimate:
        mean, half = self._means_over_splits()[arm], self._half_width({arm: 1})
        if self.squared:
            return Estimate(*(np.sqrt(mean) * np.exp(np.array([0, -half, half]) / 2)).tolist())
        return Estimate(*np.clip([mean, mean - half, mean + half], 0, 1).tolist())

    def difference(self, arm: int, baseline: int) -> Estimate:
        """In the metric's own units. Below zero, `arm` is the better one."""
        if arm == baseline:
            return Estimate(0.0, 0.0, 0.0)
        (mean, base), half = (
            self._means_over_splits()[[arm, baseline]],
            self._half_width({arm: 1, baseline: -1}),
        )
        if self.squared:
            return Estimate(
                *(np.sqrt(mean) * np.exp(np.array([0, -half, half]) / 2) - np.sqrt(base)).tolist()
            )
        return Estimate(*np.clip(mean - base + np.array([0, -half, half]), -1, 1).tolist())

    def _means_over_splits(self) -> np.ndarray:
        return np.mean(self._means, axis=0)

    def _half_width(self, signs: dict[int, int]) -> float:
        means, splits = self._means_over_splits(), len(self._means)
        slope = np.zeros(len(means))
        for arm, sign in signs.items():
            slope[arm] = sign / means[arm] if self.squared and means[arm] > 0 else sign
        across_rows = max(slope @ self._across_rows @ slope / splits, 0)
        across_splits = np.var(np.array(self._means) @ slope, ddof=1)

        by_training = max(across_splits - across_rows * (1 / self._tested - 1 / self.rows), 0)
        from_splits = across_splits / splits + by_training * self.trained / (self.rows - self.trained)
        # One row's worth of doubt always remains, even between arms that never disagreed.
        from_rows = across_rows / self.rows + 1 / self.rows**2
        variance = from_rows + from_splits
        freedom = variance**2 / (from_rows**2 / (self.rows - 1) + from_splits**2 / (splits - 1))
        return float(stdtrit(freedom, (1 + self.level) / 2) * np.sqrt(variance))
