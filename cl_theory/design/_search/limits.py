"""The schedules that a search may choose among."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.text import did_you_mean

PerSource = ArrayLike | Mapping[str, float] | None
_ROUNDS, _HALVINGS, _REACH, _TINY = 30, 60, 120.0, 1e-12


class Limits(NamedTuple):
    """For each source: its least and greatest share in any stage, and its greatest over the whole run."""

    low: np.ndarray
    high: np.ndarray
    overall: np.ndarray

    @classmethod
    def of(
        cls, names: Sequence[str], epochs: np.ndarray, low: PerSource, high: PerSource, repeats: PerSource
    ) -> "Limits":
        """`epochs` is how often a source's rows would be drawn if it had the whole run."""
        limits = cls(
            _for_each("min_share", low, names, 0.0),
            _for_each("max_share", high, names, 1.0),
            _for_each("max_repeats", repeats, names, np.inf) / epochs,
        )
        if (clash := limits.low > limits._most).any():
            raise ValueError(
                f"The min_share of {names[int(clash.argmax())]!r} is more than its max_share or max_repeats "
                "allows. Loosen one of them."
            )
        if limits.low.sum() > 1 + 1e-9:
            raise ValueError(f"The least shares add up to {limits.low.sum():.3g}. Lower min_share.")
        if limits._most.sum() < 1 - 1e-9:
            raise ValueError(
                f"Within max_share and max_repeats the sources can fill only {limits._most.sum():.0%} of the "
                "run. Raise those, or make fewer updates."
            )
        return limits

    @property
    def _most(self) -> np.ndarray:
        return np.minimum(self.high, self.overall)

    def with_floor(self, floor: float) -> "Limits":
        """Every source that may be drawn at all is drawn a little, since only drawn rows have a gradient."""
        room = np.maximum(np.minimum(floor, self._most / 2) - self.low, 0)
        return self._replace(
            low=self.low + room * np.clip((1 - self.low.sum()) / (2 * room.sum() + _TINY), 0, 1)
        )

    def nearest(self, shares: ArrayLike) -> np.ndarray:
        """The allowed schedule, (stages, sources), that is nearest in relative entropy."""
        wanted, factors = np.asarray(shares, float) + _TINY, np.ones(len(self.low))
        for _ in range(_ROUNDS if np.isfinite(self.overall).any() else 0):
            last, factors = factors, np.minimum(self._by_source(wanted * self._by_stage(wanted * factors)), 1)
            if (factors == last).all():
                break
        found = self._clipped(wanted * factors * self._by_stage(wanted * factors))
        return self._within(np.where(found < np.sqrt(_TINY), self.low, found))

    def _by_stage(self, shares: np.ndarray) -> np.ndarray:
        """The factors that make each stage's shares add up to 1."""
        return _root(lambda by: self._clipped(by[:, None] * shares).sum(axis=1) - 1, len(shares))[:, None]

    def _by_source(self, shares: np.ndarray) -> np.ndarray:
        """The factors that bring each source to its limit over the whole run."""
        return _root(lambda by: self._clipped(by * shares).mean(axis=0) - self.overall, len(self.low))

    def _clipped(self, shares: np.ndarray) -> np.ndarray:
        return np.clip(shares, self.low, self.high)

    def _within(self, shares: np.ndarray) -> np.ndarray:
        """The rounds leave a small excess, which a blend with a schedule that is surely allowed removes."""
        shares, slack = shares / shares.sum(axis=1, keepdims=True), self._most - self.low
        safe = self.low + slack * (1 - self.low.sum()) / max(slack.sum(), _TINY)
        over = (used := shares.mean(axis=0)) > self.overall + 1e-9
        blend = ((used - self.overall)[over] / (used - safe)[over]).max(initial=0)
        return (1 - blend) * shares + blend * safe


def _root(rising: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """The positive factors at which so many rising functions cross zero, by bisection of their logarithms."""
    logs = np.zeros(count)
    for width in _REACH / 2.0 ** np.arange(1, _HALVINGS):
        logs -= width * np.sign(rising(np.exp(logs)))
    return np.exp(logs)


def _for_each(name: str, given: PerSource, sources: Sequence[str], usual: float) -> np.ndarray:
    if isinstance(given, Mapping):
        if unknown := [str(each) for each in given if each not in sources]:
            raise ValueError(
                f"{name} names {unknown[0]!r}, which is no source.{did_you_mean(unknown[0], sources)} "
                f"The names are {', '.join(sources)}."
            )
        given = [given.get(source, usual) for source in sources]
    values = np.asarray(checks.non_negative(name, usual if given is None else given), float)
    if values.shape not in ((), (len(sources),)) or (name != "max_repeats" and (values > 1).any()):
        raise ValueError(
            f"{name} is {given!r}. Give one number, {len(sources)} with the target's last, or a dictionary "
            "by name. A share is at most 1."
        )
    return np.broadcast_to(values, len(sources))
