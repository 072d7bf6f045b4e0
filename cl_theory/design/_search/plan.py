"""The search's course: plain recipes, a checked descent, and a last trial of the simpler candidates."""

from collections.abc import Sequence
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
_DIVERGED = 100
_FOR_RECIPES, _MOST_FOR_RECIPES, _MOST_TURNS = 0.13, 24, 6


class Ending(NamedTuple):
    """What was chosen, and how.

    Attributes:
        risks: Each last candidate's mean validation risk, on seeds that no step of the search had used.
        fault: Why the gradients were of no use, if they were not.
        errors: If the target alone was chosen though its risk is higher, its error and the other's.
        sound_factor: A factor on the rate at which the gradients passed that check.
    """

    chosen: Candidate
    method: str
    risks: dict[str, float]
    errors: tuple[float, float] | None = None
    fault: str = ""
    worth: np.ndarray | None = None
    sound_factor: float | None = None


def search(
    trials: Trials,
    limits: Limits,
    mu: np.ndarray,
    with_mu: bool,
    tunable: bool,
    method: str,
    suspects: Sequence[str],
) -> Ending:
    """`suspects` are the sources that have NaN in their rows, which a loss may or may not mask."""
    turns, kept = int(np.clip(trials.budget // 30, 1, _MOST_TURNS)), 1 + (trials.budget >= 50)
    reserve = turns * (3 + kept)
    allowance = np.clip(_FOR_RECIPES * trials.budget, min(6, trials.budget), _MOST_FOR_RECIPES)
    if trials.budget - allowance - reserve < gradients.CHECK_COST:
        allowance = trials.budget
    unanchored = with_mu and trials.space.takes_steps  # An exact solver cannot do without μ.
    plain = recipes.ranked(trials, limits, mu * (not unanchored), int(allowance), tunable)
    first, alone = plain[0].point, next(each for each in plain if each.name == "target_only")
    rivals = [*[each for each in plain if each is not alone][: kept - 1], alone] if kept > 1 else plain[:1]
    # What looks like a gain over the target alone may be only the better rate that the search finds.
    is_close = tunable and any(each is alone for each in plain[:kept])
    reserve -= turns * (not is_close)
    even = next((each for each in plain if each.name == "equal"), plain[0])
    if suspects and not np.isfinite(even.risk):
        raise ValueError(
            f"No run that drew from every source had a finite loss, and {suspects[0]!r} has NaN or infinity "
            "in its rows. Drop or fill in those rows."
        )
    if trials.left - reserve < gradients.CHECK_COST:
        return Ending(plain[0], "recipes", {})

    # A start close to a recipe would take most of the budget to revive the sources that it leaves out.
    inside = limits.with_floor(floor := FLOOR / first.shares.shape[1])
    blend = FROM_RECIPE * first.shares + (1 - FROM_RECIPE) / first.shares.shape[1]
    factor = (
        even.point.factor
        if even.risk <= _DIVERGED * abs(plain[0].risk)
        else min(each.point.factor.item() for each in plain)
    )
    start, worth = Point(inside.nearest(blend), np.asarray(factor), mu), None
    check = None if method == "runs" else gradients.checked(trials, start, inside, reserve)
    if check is not None and check.slope is not None:
        point, worth = gradients.descend(trials, check, inside, reserve, with_mu)
    elif trials.left - reserve < evolution.FEWEST_RUNS:
        return Ending(plain[0], "recipes", {}, fault=check.fault if check else "")
    else:
        point = evolution.evolve(trials, start, inside, reserve, with_mu)

    ordered = point._replace(shares=limits.nearest(point.shares * (point.shares > PRUNED * floor)))
    fixed = ordered._replace(shares=np.broadcast_to(ordered.shares.mean(axis=0), ordered.shares.shape))
    searched = [Candidate("fixed", fixed), Candidate("ordered", ordered)][: len(point.shares)]
    if is_close:
        rivals.append(alone._replace(point=alone.point._replace(factor=point.factor)))
    ending = _simplest(trials, rivals, searched, turns)
    if check is None or worth is None:
        return ending._replace(fault=check.fault if check else "")
    return ending._replace(method="gradients", worth=worth, sound_factor=float(check.point.factor))


def _simplest(trials: Trials, plain: list[Candidate], searched: list[Candidate], turns: int) -> Ending:
    """An order must gain a standard error over the fixed mixture, and the winner must beat every recipe.

    Noise lowers a classifier's risk too, by making it less sure. So the target alone is also kept if it is
    ahead by the scores that a study goes by.
    """
    candidates = [*plain, *searched]
    table = trials.scores(
        [each.point for each in candidates], [trials.turn() for _ in range(turns)], "choice"
    )
    (guides, risks, errors), best = table.mean(axis=2), len(plain)
    if searched[1:] and np.isfinite(table[1, -1]).all():
        gains = table[1, -2] - table[1, -1]
        doubt = gains.std(ddof=1) / np.sqrt(turns) if turns > 1 and np.isfinite(gains).all() else 0
        best += int(gains.mean() > doubt)
    recipe = int(risks[: len(plain)].argmin())
    chosen = next((each for each in (best, len(candidates) - 1) if risks[each] < risks[recipe]), recipe)
    by_risk = np.argsort(risks, stable=True).tolist()
    by_name = {candidates[each].name: float(risks[each]) for each in by_risk[::-1]}
    for each in by_risk:
        is_ahead = guides[each] < guides[chosen] and errors[each] <= errors[chosen]
        if candidates[each].name == "target_only" != candidates[chosen].name and is_ahead:
            own = {"target_only": float(risks[each])}
            return Ending(candidates[each], "runs", by_name | own, (errors[each], errors[chosen]))
    return Ending(candidates[chosen], "runs", by_name)
