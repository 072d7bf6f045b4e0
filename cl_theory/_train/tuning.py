"""Choosing each arm's rate, variant and stopping point on validation rows, in the same way for every arm.

The first seeds find the range of an arm's rates, and its best variant. Then every seed chooses its own rate
and stopping point, by its own validation rows and those of the next seeds. One small split would choose
badly, and all of them would give every seed one choice, whose luck would not show in the spread over seeds.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

STEP = 3.0  # Between neighbouring factors.
MAX_POWER, SHORTLIST = 7, 3
MAX_VALIDATION = 1024  # Every run scores its validation rows at every mark.
_FEW_ROWS = 32
_WILD_FACTOR, _WILD_RISE = 10, 5  # Overfitting raises an arm's least risk by less than either.
_MIN_SCOUTS, _SCOUTED_ROWS, _MAX_SPLITS = 2, 40, 3


class Trial(NamedTuple):
    """A run on validation rows. Its factor is STEP to the `power`."""

    arm: str
    variant: int
    power: int
    seed: int


class Choice(NamedTuple):
    variant: int
    power: int
    stop: int


class Tuned(NamedTuple):
    """A choice for each seed, and the first seeds' validation error for each factor."""

    choices: list[Choice]
    errors: dict[float, float]
    at_the_limit: bool


# Gives each trial's validation scores, (3, marks): those of `scores.Guided`.
Run = Callable[[list[Trial]], list[np.ndarray]]


def most_held(trained: int) -> int:
    """The validation rows for a run that trains on so many, counting repeats."""
    return min(max(trained // 2, _FEW_ROWS), MAX_VALIDATION)


def scout_count(seeds: int, held: int | None) -> int:
    """The seeds that find the ranges. If each holds out few rows, it takes more of them."""
    return min(seeds, max(_MIN_SCOUTS, -(-_SCOUTED_ROWS // (held or _SCOUTED_ROWS))))


def split_count(seeds: int) -> int:
    """The seeds whose validation rows make each seed's choice. Three see nearly all of the target's rows."""
    return min(max(seeds // 2, 1), _MAX_SPLITS)


def planned_runs(variants: dict[str, int], seeds: int, scouts: int, tunable: bool) -> int:
    """Unless a range has to be widened."""
    return sum(seeds * (SHORTLIST if tunable else 1) + scouts * (count - 1) for count in variants.values())


def tune(
    variants: dict[str, int], seeds: Sequence[int], scouts: Sequence[int], run: Run, tunable: bool
) -> dict[str, Tuned]:
    """`variants` has each arm's number of them."""
    known: dict[Trial, np.ndarray] = {}
    least_risks: dict[tuple[str, int], float] = collections.defaultdict(lambda: np.inf)

    def ensure(wanted: list[tuple[str, int, int]], seeds: Sequence[int]) -> None:
        trials = [trial for seed in seeds for each in wanted if (trial := Trial(*each, seed)) not in known]
        for trial, scores in zip(trials, run(trials), strict=True):
            known[trial], own = np.nan_to_num(scores, nan=np.inf, posinf=np.inf), (trial.arm, trial.seed)
            least_risks[own] = min(least_risks[own], known[trial][1].min())

    def curve(trial: Trial) -> np.ndarray:
        """A rate near chaos may get a few rows right by luck, and only its risk gives it away."""
        least = least_risks[trial.arm, trial.seed]
        is_wild = known[trial][1] > max(_WILD_FACTOR * abs(least), least + _WILD_RISE)
        return np.where(is_wild, np.inf, known[trial])

    def scouted(arm: str, variant: int, power: int) -> np.ndarray:
        """The least of each score along the mean curve."""
        return np.mean([curve(Trial(arm, variant, power, seed)) for seed in scouts], axis=0).min(axis=1)

    def ranking(scores: list[np.ndarray]) -> np.ndarray:
        guides, risks, _ = np.transpose(scores)
        return np.lexsort((risks, guides))

    def widened(arm: str, variant: int, powers: list[int]) -> list[int]:
        scores = [scouted(arm, variant, power) for power in powers]
        first, second, *_ = ranking(scores)
        clear = (scores[first] != scores[second]).any()
        lower = (clear and first == 0) or not np.isfinite(scores).any()
        return list(range(powers[0] - lower, powers[-1] + 1 + (clear and first == len(powers) - 1)))

    def find_ranges() -> None:
        """Widen each range for as long as its best factor is at an edge."""
        while True:
            ensure([(arm, best[arm], power) for arm in variants for power in ranges[arm]], scouts)
            wider = {arm: widened(arm, best[arm], ranges[arm]) if tunable else [0] for arm in variants}
            limited.update(arm for arm in variants if max(map(abs, wider[arm])) > MAX_POWER)
            wider = {arm: [power for power in wider[arm] if abs(power) <= MAX_POWER] for arm in variants}
            if wider == ranges:
                return
            ranges.update(wider)

    def ranked_powers(arm: str) -> list[int]:
        return [
            ranges[arm][index] for index in ranking([scouted(arm, best[arm], each) for each in ranges[arm]])
        ]

    splits = split_count(len(seeds))
    best, limited = dict.fromkeys(variants, 0), set[str]()
    ranges = {arm: [-1, 0, 1] if tunable else [0] for arm in variants}
    find_ranges()
    leading = {arm: ranked_powers(arm)[0] for arm in variants}
    ensure([(arm, variant, leading[arm]) for arm in variants for variant in range(variants[arm])], scouts)
    for arm, count in variants.items():
        if variant := int(ranking([scouted(arm, variant, leading[arm]) for variant in range(count)])[0]):
            best[arm], ranges[arm] = (
                variant,
                [leading[arm] + step for step in ([-1, 0, 1] if tunable else [0])],
            )
    find_ranges()
    shortlists = {arm: ranked_powers(arm)[:SHORTLIST] for arm in variants}
    ensure([(arm, best[arm], power) for arm in variants for power in shortlists[arm]], seeds)

    def choice(arm: str, index: int) -> Choice:
        near = [seeds[(index + step) % len(seeds)] for step in range(splits)]
        curves = [
            np.mean([curve(Trial(arm, best[arm], power, seed)) for seed in near], axis=0)
            for power in shortlists[arm]
        ]
        place, stop = divmod(int(ranking(list(np.hstack(curves).T))[0]), curves[0].shape[1])
        return Choice(best[arm], shortlists[arm][place], stop)

    return {
        arm: Tuned(
            [choice(arm, index) for index in range(len(seeds))],
            {STEP**power: float(scouted(arm, best[arm], power)[2]) for power in ranges[arm]},
            arm in limited,
        )
        for arm in variants
    }
