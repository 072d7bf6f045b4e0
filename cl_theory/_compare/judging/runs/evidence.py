"""The evidence of runs that share their test rows, and may or may not share their seeds."""

import math
from typing import NamedTuple

import numpy as np

from cl_theory._compare.judging.evidence import Estimate, Evidence
from cl_theory._compare.runs import Arm, Runs
from cl_theory._core.intervals import student

MOST_LOST = 1 / 3  # Of an arm's runs. Beyond it, those that are left may be just the lucky ones.
_ROUNDING = 1e-6  # Scores this close, as a share of their size, differ by the order of float32 sums.

Term = tuple[float, float]  # A variance and its degrees of freedom.


class Doubt(NamedTuple):
    """What makes a mean uncertain. `lost` is the most that the runs which are lacking could move it."""

    seeds: list[Term]
    rows: list[Term]
    lost: float


def paired(*arms: Arm) -> bool:
    """Whether the arms were meant to have the same seeds, although each may lack a few."""
    seeds = {seed for arm in arms for seed in arm.seeds}
    lacking = [len(seeds) - len(arm.seeds) for arm in arms]
    return max(lacking) <= MOST_LOST * len(seeds) and 2 * sum(lacking) < len(seeds)


def overlap(count: int, window: int) -> Term:
    """The variance of a mean that the usual formula misses, as a multiple of the sample variance.

    Each of `count` values, round a circle, follows from a choice that is made on `window` neighbours' rows.
    A choice is a threshold on a sum, so two of them correlate as the arcsine of the share that they overlap.
    """
    apart = np.arange(count)
    common = np.maximum(window - apart, 0) + np.maximum(window - (count - apart), 0)
    mean, *others = np.fft.fft(np.arcsin(common / window)).real
    return (mean / np.mean(others) - 1) / count, np.sum(others) ** 2 / np.sum(np.square(others))


def reliable(arm: Arm) -> bool:
    return bool(np.sum(~arm.finished) <= MOST_LOST * len(arm.seeds))


class RunEvidence(Evidence):
    """`Evidence` whose arms are each run on their own seeds, and scored on one set of test rows.

    Paired arms are compared on the seeds that both finished. Otherwise all finished runs count, and the
    seeds that the arms do share still cancel: with none, this is Welch's interval.

    A run may have been lost because it was going badly. So the interval is widened on each side by what the
    lost runs would add if they all lay at that end of a single run's prediction interval.
    """

    def __init__(self, runs: Runs) -> None:
        self.runs, self.names, self.arms = runs, list(runs.arms), list(runs.arms.values())
        tested = [arm.rows.shape[1] for arm in self.arms if arm.rows is not None]
        super().__init__(runs, max(tested, default=0), runs.level)
        self._finished = [
            {seed: run for run, seed in enumerate(arm.seeds) if np.isfinite(arm.scores[run])}
            for arm in self.arms
        ]

    def of_arm(self, name: str) -> Estimate:
        arm = self.names.index(name)
        return self.arm(arm) if self._enough({arm: 1}) else self._unbounded({arm: 1})

    def between(self, name: str, baseline: str) -> Estimate:
        signs = self._signs(name, baseline)
        if name == baseline or self._enough(signs):
            return self.difference(self.names.index(name), self.names.index(baseline))
        return self._unbounded(signs)

    def doubt(self, name: str, baseline: str) -> tuple[float, Doubt]:
        """The size of a difference and what makes it uncertain, on one scale."""
        signs = self._signs(name, baseline)
        means = self._means(signs)[list(signs)]
        gap = np.diff(np.log(means) if self.metric.root and means.all() else means).item()
        return abs(gap), self._doubt(signs)

    def pairs(self, name: str, baseline: str) -> int:
        return len(self._shared(self._signs(name, baseline))[self.names.index(name)])

    def _signs(self, name: str, baseline: str) -> dict[int, int]:
        return {self.names.index(name): 1, self.names.index(baseline): -1}

    def _paired(self, signs: dict[int, int]) -> bool:
        return paired(*(self.arms[arm] for arm in signs))

    def _shared(self, signs: dict[int, int]) -> dict[int, list[int]]:
        """Each arm's runs on the seeds that all of them finished, in one order."""
        first, *others = (self._finished[arm] for arm in signs)
        seeds = [seed for seed in first if all(seed in other for other in others)]
        return {arm: [self._finished[arm][seed] for seed in seeds] for arm in signs}

    def _counted(self, signs: dict[int, int]) -> dict[int, list[int]]:
        if self._paired(signs) and all((shared := self._shared(signs)).values()):
            return shared
        return {arm: list(self._finished[arm].values()) for arm in signs}

    def _enough(self, signs: dict[int, int]) -> bool:
        used = self._shared(signs) if self._paired(signs) else self._counted(signs)
        return not self.runs.withheld and all(
            len(used[arm]) > 1 and reliable(self.arms[arm]) for arm in signs
        )

    def _unbounded(self, signs: dict[int, int]) -> Estimate:
        means = self._means(signs)
        return Estimate(float(sum(sign * means[arm] for arm, sign in signs.items())), -math.inf, math.inf)

    def _floor(self, mean: float) -> float:
        return 0 if self.metric.share else -np.inf

    def _means(self, signs: dict[int, int]) -> np.ndarray:
        means = np.full(len(self.arms), np.nan)
        for arm, runs in self._counted(signs).items():
            if runs:
                means[arm] = self.arms[arm].scores[runs].mean(dtype=float)
        return means

    def _half_width(self, signs: dict[int, int]) -> float:
        doubt = self._doubt(signs)
        return float(student(self.level, *doubt.seeds, *doubt.rows)) + doubt.lost

    def _doubt(self, signs: dict[int, int]) -> Doubt:
        slope, counted = self._slope(signs), self._counted(signs)
        scores = {arm: slope[arm] * self.arms[arm].scores.astype(float) for arm in signs}
        size = np.abs(slope * self._means(signs))[list(signs)].max()
        rounding = np.sum(slope**2) * self.runs.resolution**2 / 12 / min(map(len, counted.values()))
        seeds = self._by_seeds(scores, signs)
        # Rounded scores can agree by chance, so their spread counts as at least that of the rounding.
        seeds[0] = (seeds[0][0] + max(rounding - sum(variance for variance, _ in seeds), 0), seeds[0][1])
        seeds += [((_ROUNDING * size) ** 2, math.inf), *self._by_tuning(scores, signs)]
        return Doubt(seeds, self._by_rows(signs), self._by_loss(scores, signs))

    def _by_seeds(self, values: dict[int, np.ndarray], signs: dict[int, int]) -> list[Term]:
        """Of the sum of the arms' means. Values that have an axis of rows add up their variances."""
        counted, shared = self._counted(signs), self._shared(signs)
        pairs = len(shared[next(iter(signs))])
        terms = []
        if pairs > 1:
            together = np.sum([values[arm][shared[arm]] / len(counted[arm]) for arm in signs], axis=0)
            terms.append((pairs * together.var(axis=0, ddof=1).sum(), pairs - 1.0))
        for arm, runs in counted.items():
            if alone := len(runs) - pairs * (pairs > 1):
                terms.append(
                    (alone * values[arm][runs].var(axis=0, ddof=1).sum() / len(runs) ** 2, len(runs) - 1)
                )
        return terms

    def _by_tuning(self, scores: dict[int, np.ndarray], signs: dict[int, int]) -> list[Term]:
        """Seeds that share validation rows share their luck, so their spread shows only a part of it."""
        if self.runs.splits == 1:
            return []
        slope, shared = self._slope(signs), self._shared(signs)
        expected = {arm: slope[arm] * np.asarray(self.arms[arm].expected) for arm in signs}
        # What the settings explain is at most all of the spread.
        spread = min(
            np.sum([values[arm][runs] for arm, runs in shared.items()], axis=0).var(ddof=1)
            for values in (expected, scores)
        )
        factor, freedom = overlap(len(self.arms[0].seeds), self.runs.splits)
        return [(spread * factor, freedom)]

    def _by_rows(self, signs: dict[int, int]) -> list[Term]:
        """What other test rows would change, however many seeds there were."""
        weights = np.ones(self.rows) if self.runs.row_weights is None else self.runs.row_weights.astype(float)
        weights, slope, influence = weights / weights.sum(), self._slope(signs), {}
        for arm in signs:
            if (rows := self.arms[arm].rows) is None:
                return []
            # A row that has no weight may have no error either, and a crashed run is never read.
            errors = np.where((weights > 0) & self.arms[arm].finished[:, None], rows, 0)
            means = (errors @ weights)[:, None]
            root = np.where(means > 0, 2 * np.sqrt(np.abs(means)), 1) if self.metric.root else 1
            influence[arm] = slope[arm] * weights * (errors - means) / root
        mean = np.sum(
            [influence[arm][runs].mean(axis=0) for arm, runs in self._counted(signs).items()], axis=0
        )
        # Part of each row's mean is the seeds' own noise, which their term already holds.
        noise = sum(variance for variance, _ in self._by_seeds(influence, signs))
        count = max(1 / np.sum(weights**2), 2)
        # One row's worth of doubt always remains, even between arms that never disagreed.
        return [(max(mean @ mean - noise, 0) * count / (count - 1) + self.metric.share / count**2, count - 1)]

    def _by_loss(self, scores: dict[int, np.ndarray], signs: dict[int, int]) -> float:
        counted = self._counted(signs)
        if self._paired(signs):
            planned = len({seed for arm in signs for seed in self.arms[arm].seeds})
            samples = [(np.sum([scores[arm][runs] for arm, runs in counted.items()], axis=0), planned)]
        else:
            samples = [(scores[arm][runs], len(scores[arm])) for arm, runs in counted.items()]
        return sum(
            (1 - len(each) / planned)
            * float(student(self.level, (each.var(ddof=1) * (1 + 1 / len(each)), len(each) - 1)))
            for each, planned in samples
        )
