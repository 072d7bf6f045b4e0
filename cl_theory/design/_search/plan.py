"""The search's course: plain recipes, a checked descent, and a last trial of the simpler candidates."""

from typing import NamedTuple

import numpy as np

from cl_theory.design._search import evolution, gradients, recipes
from cl_theory.design._search.limits import Limits
from cl_theory.design._search.recipes import Candidate
from cl_theory.design._search.space import Point
from cl_theory.design._search.trials import Trials

MIN_BUDGET = 3
FLOOR, PRUNED = 0.1, 1.5  # Of an equal share. What ends within so many floors is not worth drawing.
FROM_RECIPE = 0.1
_FASTER = (1.0, 1.8)
_FOR_RECIPES, _MOST_FOR_RECIPES, _MOST_TURNS = 0.13, 24, 6


class Ending(NamedTuple):
    """What was chosen, and how.

    Attributes:
        risks: Each last candidate's mean validation risk, on seeds that no step of the search had used.
        agreement: The real change in risk as a share of what the gradients predicted.
        sound_factor: A factor on the rate at which the gradients passed that check.
    """

    chosen: Candidate
    method: str
    risks: dict[str, float]
    agreement: float | None = None
    worth: np.ndarray | None = None
    sound_factor: float | None = None


def search(
    trials: Trials, limits: Limits, mu: np.ndarray, with_mu: bool, tunable: bool, method: str = "auto"
) -> Ending:
    allowance = np.clip(_FOR_RECIPES * trials.budget, min(6, trials.budget), _MOST_FOR_RECIPES)
    unanchored = with_mu and trials.space.takes_steps  # An exact solver cannot do without μ.
    plain = recipes.ranked(trials, limits, mu * (not unanchored), int(allowance), tunable)
    turns, rivals = int(np.clip(trials.budget // 30, 1, _MOST_TURNS)), plain[: 1 + (trials.budget >= 50)]
    reserve, first = turns * (2 + len(rivals)) + len(_FASTER), plain[0].point
    if trials.left - reserve < gradients.CHECK_COST:
        return Ending(plain[0], "recipes", {})

    # A start close to a recipe would take most of the budget to revive the sources that it leaves out.
    even = next((each.point for each in plain if each.name == "equal"), first)
    inside = limits.with_floor(floor := FLOOR / first.shares.shape[1])
    blend = FROM_RECIPE * first.shares + (1 - FROM_RECIPE) / first.shares.shape[1]
    start, worth = Point(inside.nearest(blend), even.factor, mu), None
    check = None if method == "runs" else gradients.checked(trials, start, inside, reserve)
    if check is not None and check.slope is not None:
        point, worth = gradients.descend(trials, check, inside, reserve, with_mu)
    else:
        point = evolution.evolve(trials, start, inside, reserve, with_mu)
    if tunable:  # Gradients keep to a rate at which they are sound, which may be too low.
        rates = [point._replace(factor=point.factor * each) for each in _FASTER]
        point = rates[int(trials.risks(rates, [trials.turn()], "rate").argmin())]

    ordered = point._replace(shares=limits.nearest(point.shares * (point.shares > PRUNED * floor)))
    fixed = ordered._replace(shares=np.broadcast_to(ordered.shares.mean(axis=0), ordered.shares.shape))
    searched = [Candidate("fixed", fixed), Candidate("ordered", ordered)][: len(point.shares)]
    chosen, risks = _simplest(trials, rivals, searched, turns)
    if check is None or worth is None:
        return Ending(chosen, "runs", risks, check and check.agreement)
    return Ending(chosen, "gradients", risks, check.agreement, worth, float(check.point.factor))


def _simplest(
    trials: Trials, plain: list[Candidate], searched: list[Candidate], turns: int
) -> tuple[Candidate, dict[str, float]]:
    """An order must gain a standard error over the fixed mixture, and the winner must beat every recipe."""
    candidates = [*plain, *searched]
    table = trials.risks([each.point for each in candidates], [trials.turn() for _ in range(turns)], "choice")
    risks = dict(zip((each.name for each in candidates), table.mean(axis=1).tolist(), strict=True))
    best = searched[0]
    if searched[1:] and np.isfinite(table[-1]).all():
        gains = table[-2] - table[-1]
        doubt = gains.std(ddof=1) / np.sqrt(turns) if turns > 1 and np.isfinite(gains).all() else 0
        best = searched[int(gains.mean() > doubt)]
    return min([*plain, best], key=lambda each: risks[each.name]), risks
