"""The search over whole runs, by CMA-ES, for when gradients mislead."""

import numpy as np

from cl_theory.design._search.gradients import MU_STEP, RATE_STEP
from cl_theory.design._search.limits import Limits
from cl_theory.design._search.space import Point
from cl_theory.design._search.trials import Trials

_SPREAD, _POPULATION, _GENERATIONS = 1.0, 8, 20
FEWEST_RUNS = 4
_FULL_COVARIANCE = 200  # With more numbers than this, only each one's own spread is learnt.


def evolve(trials: Trials, start: Point, limits: Limits, reserve: float, with_mu: bool) -> Point:
    """It moves the logarithms of the numbers. A generation shares its seed and its validation rows."""
    from cmaes import CMA, SepCMA

    runs = int(trials.left - reserve)
    size, count = min(max(_POPULATION, runs // _GENERATIONS), runs), start.shares.size

    def point(moves: np.ndarray) -> Point:
        return Point(
            limits.nearest(start.shares * np.exp(moves[:count].reshape(start.shares.shape))),
            start.factor * np.exp(RATE_STEP * moves[count]),
            start.mu * np.exp(MU_STEP * moves[count + 1 :]) if with_mu else start.mu,
        )

    strategy = (CMA if count <= _FULL_COVARIANCE else SepCMA)(
        np.zeros(count + 1 + with_mu * len(start.mu)), _SPREAD, seed=trials.seed, population_size=size
    )
    for _ in range(runs // size):
        moves = [strategy.ask() for _ in range(size)]
        risks = trials.risks(list(map(point, moves)), [trials.turn()], "evolution")[:, 0]
        strategy.tell(list(zip(moves, risks, strict=True)))
    return point(strategy.mean)
