"""Descent on a schedule by gradients through training, once they have been checked against real changes."""

from typing import NamedTuple

import numpy as np

from cl_theory.design._search.limits import Limits
from cl_theory.design._search.space import Point
from cl_theory.design._search.trials import GRADIENT_COST, Trials

CHECK_COST = GRADIENT_COST + 2
FIRST_STEP, LAST_STEP, MOMENTUM, MEMORY = 0.5, 0.15, 0.5, 0.9  # Adam's, on the logarithms of the shares.
RATE_STEP, MU_STEP = 0.5, 1.5  # As multiples of that step.
AVERAGED, ROUNDS = 0.3, 16
# Below this share of the predicted change, pairs of whole runs tell more for their cost than gradients do.
_LEAST_AGREEMENT, _CHECK_STEP = 0.1, 0.7
# The best rate often lies at the edge of chaos, where gradients are useless. So they are tried below it.
SLOWER = (0.5, 0.15)
RATE_TRIAL, _ROUNDS_TO_CLIMB = (1.0, 1.8), 8
EXPLODED = 8.0  # Times the usual size of a stage's gradient.


class Checked(NamedTuple):
    """A gradient that has passed its check, and why any that was tried before it did not."""

    point: Point
    slope: Point | None = None
    fault: str = ""


class Descended(NamedTuple):
    """`worth` is the fall in risk for a unit of share."""

    point: Point
    worth: np.ndarray


def checked(trials: Trials, start: Point, limits: Limits, reserve: float) -> Checked:
    """The shares and the rate really are moved, each way along the gradient, so the draws change too."""
    fault = ""
    for slower in SLOWER:
        if trials.left - reserve < CHECK_COST:
            break
        turn, point = trials.turn(), start._replace(factor=start.factor * slower**trials.space.takes_steps)
        try:
            (slope,) = trials.gradients(point, [turn])
        except (ValueError, NotImplementedError) as error:  # The same run has been made without a derivative.
            return Checked(start, None, f"JAX could not take one ({str(error).split('. ')[0][:200]})")
        if not np.isfinite(sizes := _sizes(slope, point)).all() or not sizes.any():
            fault = "they were not finite" if sizes.any() else "they were zero"
            continue
        way = _CHECK_STEP * np.clip(slope.shares / np.maximum(sizes, 1e-30), -1, 1)
        faster = _CHECK_STEP * RATE_STEP * np.sign(np.nan_to_num(slope.factor))
        up, down = (
            Point(
                limits.nearest(point.shares * np.exp(sign * way)),
                point.factor * np.exp(sign * faster),
                point.mu,
            )
            for sign in (1, -1)
        )
        (above,), (below,) = trials.risks([up, down], [turn], "check").tolist()
        predicted = float(
            np.sum(slope.shares * (up.shares - down.shares)) + slope.factor * (up.factor - down.factor)
        )
        agreement = (above - below) / predicted if predicted else 1.0  # The limits may leave nothing to move.
        if _LEAST_AGREEMENT <= agreement <= 1 / _LEAST_AGREEMENT:
            return Checked(point, slope, fault)
        fault = f"a real change moved the loss by {agreement:.2g} times what they predicted"
    return Checked(start, None, fault)


def descend(trials: Trials, first: Checked, limits: Limits, reserve: float, with_mu: bool) -> Descended:
    """A large budget averages more gradients in each round, and takes them side by side.

    If chaos or a short descent has kept the rate low, its last runs try a faster one. They are too noisy to
    improve on a rate that the gradients were free to find.
    """
    assert first.slope is not None
    count, point = int((trials.left - reserve) // GRADIENT_COST), first.point
    batches = np.array_split(np.arange(count), min(count, ROUNDS)) if count else []
    adam, path, worths, sizes, ceiling = _Adam(), [], [], [_sizes(first.slope, point)], np.inf
    is_held_back = bool(first.fault) or len(batches) < _ROUNDS_TO_CLIMB
    for step, batch in zip(
        np.geomspace(FIRST_STEP, LAST_STEP, len(batches) + 1), [None, *batches], strict=True
    ):
        spare = trials.left - reserve - is_held_back * len(RATE_TRIAL)
        if batch is not None and not len(batch := batch[: max(int(spare // GRADIENT_COST), 0)]):
            break
        slopes = [first.slope] if batch is None else trials.gradients(point, [trials.turn() for _ in batch])
        own, usual = np.array([_sizes(each, point) for each in slopes]), np.median(sizes, axis=0)
        sizes += list(np.nan_to_num(own, nan=np.inf))
        # Chaos spoils the gradients of the stages before it, and leaves the later ones sound.
        sound = (own <= EXPLODED * usual) & np.isfinite(own)
        shares = np.where(sound, [each.shares for each in slopes], 0).mean(axis=0)
        factor, mu = (
            np.where(sound.all(), np.nan_to_num(np.mean([each[i] for each in slopes], axis=0)), 0)
            for i in (1, 2)
        )
        if not sound.all() and trials.space.takes_steps:
            ceiling, is_held_back = point.factor * np.exp(-step * RATE_STEP), True
        way = adam.way(Point(point.shares * shares, point.factor * factor, point.mu * mu))
        point = Point(
            limits.nearest(point.shares * np.exp(-step * way.shares)),
            np.minimum(point.factor * np.exp(-step * RATE_STEP * way.factor), ceiling),
            point.mu * np.exp(-step * MU_STEP * with_mu * way.mu),
        )
        path.append(point)
        worths.append(-shares)
    last = path[-max(round(AVERAGED * len(path)), 1) :]
    mean = Point(*(np.mean(each, axis=0) for each in zip(*last, strict=True)))
    if is_held_back and first.slope.factor and trials.left - reserve >= len(RATE_TRIAL):
        rates = [mean._replace(factor=mean.factor * each) for each in RATE_TRIAL]
        mean = rates[int(trials.risks(rates, [trials.turn()], "rate").argmin())]
    return Descended(mean, np.mean(worths, axis=0))


def _sizes(slope: Point, point: Point) -> np.ndarray:
    """Of each stage's gradient, (stages, 1)."""
    return np.sqrt(np.sum(point.shares * slope.shares**2, axis=1, keepdims=True))


class _Adam:
    """On the host in float64. optax's would compile its every operation, for a few dozen numbers."""

    def __init__(self) -> None:
        self.slopes: list[Point] = []

    def way(self, slope: Point) -> Point:
        self.slopes.append(slope)
        ages = np.arange(len(self.slopes))[::-1]

        def way(own: tuple[np.ndarray, ...]) -> np.ndarray:
            spread = np.sqrt(np.average(np.square(own), axis=0, weights=MEMORY**ages))
            return np.average(own, axis=0, weights=MOMENTUM**ages) / np.maximum(spread, 1e-30)

        return Point(*map(way, zip(*self.slopes, strict=True)))
