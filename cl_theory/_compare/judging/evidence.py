"""Intervals that allow for every split coming from one table, and for rows that depend on one another."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy import fft

from cl_theory._compare.data.splits import Data
from cl_theory._core.intervals import student

_ENDS = np.array([0, -1, 1])
_MAX_COSINES = 40


class Estimate(NamedTuple):
    """A value with the two ends of its interval."""

    mean: float
    low: float
    high: float


class Scale(Protocol):
    """Whether a metric is the root of a mean, and whether it lies between 0 and 1."""

    @property
    def root(self) -> bool: ...

    @property
    def share(self) -> bool: ...


class Dependence(Protocol):
    """How uncertain a mean is because of which rows the table has."""

    def add(self, centred: np.ndarray, rows: np.ndarray) -> None:
        """Take one split's errors, less their means, and the numbers of their rows."""

    def variance(self, slope: np.ndarray) -> tuple[float, float]:
        """Of this combination of the arms, summed over the splits, and its degrees of freedom."""


class Clusters:
    """Independent groups, or else independent rows. `units` is how many the target has.

    `freedom` may count fewer, when a rare class decides the metric.
    """

    def __init__(self, units: int, freedom: int, groups: np.ndarray | None = None) -> None:
        self.units, self.freedom, self.groups, self.covariance = units, freedom, groups, np.zeros(())

    def add(self, centred: np.ndarray, rows: np.ndarray) -> None:
        if self.groups is not None:
            centred = _totals(centred, self.groups[rows])
        self.covariance = self.covariance + centred.T @ centred / (len(centred) - 1)

    def variance(self, slope: np.ndarray) -> tuple[float, float]:
        return max(slope @ self.covariance @ slope, 0) / self.units, self.freedom


class Serial:
    """The long-run variance from the slowest cosines, as in Lazarus, Lewis, Stock and Watson (2018).

    A persistent series has fewer cosines that are slow enough, and so fewer degrees of freedom. So few
    can be small by chance, so the variance is at least that of a first-order autoregression.
    """

    def __init__(self, times: np.ndarray, freedom: int) -> None:
        self.times, self.freedom, self.length = times, freedom, 0
        self.powers = self.lagged = self.level = np.zeros(())

    def add(self, centred: np.ndarray, rows: np.ndarray) -> None:
        series = _totals(centred, self.times[rows])
        waves = fft.dct(series, axis=0, norm="ortho")[1 : 1 + _MAX_COSINES]
        waves, self.length = np.pad(waves, [(0, _MAX_COSINES - len(waves)), (0, 0)]), len(series)
        self.powers = self.powers + waves[:, :, None] * waves[:, None] / len(series)
        self.lagged, self.level = self.lagged + series[1:].T @ series[:-1], self.level + series.T @ series

    def variance(self, slope: np.ndarray) -> tuple[float, float]:
        level = max(slope @ self.level @ slope, 1e-300)
        # A short series can hide the persistence of a difference, which its arms' own errors still show.
        own = np.diag(self.lagged) / np.maximum(np.diag(self.level), 1e-300)
        rho = own[slope != 0].max(initial=slope @ self.lagged @ slope / level)
        rho = np.clip(rho + (1 + 3 * rho) / self.length, 0, 1)  # Kendall's correction for a short series.
        independent = max(self.length * (1 - rho) / (1 + rho), 2)
        count = int(np.clip(min(0.4 * self.length ** (2 / 3), independent / 3), 3, _MAX_COSINES))
        count = min(count, self.length - 1)
        by_cosines = slope @ self.powers[:count].mean(axis=0) @ slope
        return max(by_cosines, level / self.length / (independent - 1)), min(count, self.freedom)


def _totals(centred: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each key in order, the sum of its rows over the mean number of rows a key."""
    distinct, places = np.unique(keys, return_inverse=True)
    return np.column_stack([np.bincount(places, arm) for arm in centred.T]) * len(distinct) / len(keys)


class Evidence:
    """Collects each split's errors, (test rows, arms), and gives intervals for arms and their differences.

    Two things make the mean over splits uncertain, and more seeds remove only the second:

    - Which rows the table has. That comes from the spread within each split's test rows. Averaging each
      row over the splits first would leave out how the models vary with their training rows.
    - Which splits were drawn: their variance over their number.

    With several kinds of dependence, the widest interval stands. RMSEs are compared by their ratio, whose
    logarithm is far closer to normal than their difference is.
    """

    def __init__(self, metric: Scale, rows: int, level: float, *dependences: Dependence) -> None:
        self.metric, self.rows, self.level = metric, rows, level
        self.dependences = dependences or (Clusters(rows, rows - 1),)
        self._scores: list[np.ndarray] = []

    @classmethod
    def of(cls, data: Data, tested: np.ndarray, level: float) -> "Evidence":
        """`tested` are the rows that some split may test on."""
        rows, metric, dependences = len(tested), data.labels.metric, list[Dependence]()
        if metric.by_class:
            counts = np.unique(data.y[tested], return_counts=True)[1]
            rows = int(len(counts) ** 2 / np.sum(1 / counts))
        if data.groups is not None:
            groups = len(np.unique(data.groups[tested]))
            dependences.append(Clusters(groups, min(groups, rows) - 1, data.groups))
        else:
            dependences.append(Clusters(len(tested), rows - 1))
        if data.times is not None:
            dependences.append(Serial(data.times, rows - 1))
        return cls(metric, rows, level, *dependences)

    def add(self, errors: np.ndarray, rows: np.ndarray) -> None:
        scores = errors.mean(axis=0)
        centred = errors - scores
        if self.metric.root:
            scores = np.sqrt(scores)
            centred /= np.where(scores > 0, 2 * scores, 1)  # A row's effect on the root.
        self._scores.append(scores)
        for dependence in self.dependences:
            dependence.add(centred, rows)

    def arm(self, arm: int) -> Estimate:
        mean, steps = self._means({arm: 1})[arm], self._half_width({arm: 1}) * _ENDS
        if self.metric.root:
            return Estimate(*(mean * np.exp(steps)).tolist())
        bounds = self._floor(mean), 1 if self.metric.share else np.inf
        return Estimate(*np.clip(mean + steps, *bounds).tolist())

    def difference(self, arm: int, baseline: int) -> Estimate:
        """In the metric's own units. Below zero, `arm` is the better one."""
        if arm == baseline:
            return Estimate(0.0, 0.0, 0.0)
        signs = {arm: 1, baseline: -1}
        means, steps = self._means(signs), self._half_width(signs) * _ENDS
        if not self.metric.root:
            bound = 1 if self.metric.share else np.inf
            return Estimate(*np.clip(means[arm] - means[baseline] + steps, -bound, bound).tolist())
        sign, larger, smaller = (1, arm, baseline) if means[arm] > means[baseline] else (-1, baseline, arm)
        ends = sign * (means[larger] - means[smaller] * np.exp(-sign * steps))
        # The ratio settles each end's sign. Its size is also as uncertain as the larger RMSE is.
        sizes = ends * np.expm1(np.sign(ends) * _ENDS * self._half_width({larger: 1}))
        return Estimate(*(ends[0] + _ENDS * np.hypot(ends - ends[0], sizes)).tolist())

    def _floor(self, mean: float) -> float:
        return 0 if mean >= 0 else -np.inf

    def _means(self, signs: dict[int, int]) -> np.ndarray:
        """Each arm's, when these ones are compared."""
        return np.mean(self._scores, axis=0)

    def _slope(self, signs: dict[int, int]) -> np.ndarray:
        """What each arm's score adds to a signed sum of arms, or of their logarithms."""
        means = self._means(signs)
        slope = np.zeros(len(means))
        for arm, sign in signs.items():
            slope[arm] = sign / means[arm] if self.metric.root and means[arm] > 0 else sign
        return slope

    def _half_width(self, signs: dict[int, int]) -> float:
        means, slope, splits = self._means(signs), self._slope(signs), len(self._scores)
        from_splits = np.var(np.array(self._scores) @ slope, ddof=1) / splits
        # One row's worth of doubt always remains, even between arms that never disagreed.
        row = 1 if self.metric.root or self.metric.share else max(np.abs(means[list(signs)]).max(), 1e-30)
        from_rows = [
            (summed / splits + (row / self.rows) ** 2, freedom)
            for summed, freedom in (dependence.variance(slope) for dependence in self.dependences)
        ]
        return max(float(student(self.level, each, (from_splits, splits - 1))) for each in from_rows)
