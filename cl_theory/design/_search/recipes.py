"""The plain ways to use the sources, each with a tuned learning rate. A search starts from the best."""

from typing import NamedTuple

import numpy as np

from cl_theory._core.arms import REPLAY, replayed
from cl_theory._train import tuning
from cl_theory.design._search.limits import Limits
from cl_theory.design._search.space import Point
from cl_theory.design._search.trials import Trials


class Candidate(NamedTuple):
    """`limited` is whether the limits have moved a recipe from what its name says."""

    name: str
    point: Point
    risk: float = np.nan
    limited: bool = False


def recipes(stages: int, sources: int, targets: int) -> dict[str, list[np.ndarray]]:
    """Each one's variants. Fine-tuning has the sources in equal shares, and the last stage for the target."""
    even, is_target = np.ones(sources), np.arange(sources) >= sources - targets
    before = [replayed(even, is_target, 1.0)] * (stages - 1)
    return {
        "target_only": [np.array([replayed(even, is_target, 0.0)] * stages)],
        "replay": [np.array([*before, replayed(even, is_target, share)]) for share in REPLAY[:3]],
        "equal": [np.full((stages, sources), 1 / sources)],
    }


def ranked(
    trials: Trials, limits: Limits, mu: np.ndarray, allowance: float, tunable: bool
) -> list[Candidate]:
    """Each recipe at its best, the best first, by about `allowance` runs.

    It takes more while the best of them is the slowest, since a rate that diverges tells nothing.
    """
    space, turn, end = trials.space, trials.turn(), trials.cost + allowance
    plain = recipes(space.stages, len(space.tasks), space.targets)
    shares = {name: list(map(limits.nearest, variants)) for name, variants in plain.items()}
    risks: dict[tuning.Trial, float] = {}

    centre = 0

    def point(trial: tuning.Trial) -> Point:
        return Point(shares[trial.arm][trial.variant], np.asarray(tuning.STEP ** (centre + trial.power)), mu)

    def risk(trial: tuning.Trial) -> float:
        return trials.risks([point(trial)], [turn], "recipe").item()

    # A small budget would otherwise go on every recipe's divergence.
    alone = tuning.Trial(arm="target_only", variant=0, power=0, seed=turn)
    risks[alone] = risk(alone)
    while tunable and not np.isfinite(risks[alone]) and trials.left >= 1 and centre > -tuning.MAX_POWER:
        centre -= 2
        risks[alone] = risk(alone)

    def run(wanted: list[tuning.Trial]) -> list[np.ndarray]:
        """If the allowance runs out, every recipe has been tried at the same rates as nearly as can be."""
        new = [trial for trial in wanted if trial not in risks]
        made = sorted(new, key=lambda each: (abs(each.power), -each.power))[: max(int(end - trials.cost), 0)]
        risks.update(zip(made, trials.risks(list(map(point, made)), [turn], "recipe")[:, 0], strict=True))
        return [np.full((3, 1), risks.get(trial, np.inf)) for trial in wanted]

    tuning.tune({name: len(each) for name, each in shares.items()}, [turn], [turn], run, tunable)
    while tunable and trials.left >= 1:
        first = min(risks, key=lambda each: (risks[each], each.power))
        if (slower := first._replace(power=first.power - 1)) in risks or slower.power < -tuning.MAX_POWER:
            break
        risks[slower] = risk(slower)
    if not np.isfinite(min(risks.values())):
        raise ValueError(
            "No plain recipe trained to a finite validation loss, at any learning rate that was tried. Look "
            "for NaN in the rows or the loss, or give the solver a far lower rate or the search a larger "
            "budget."
        )
    best: dict[str, Candidate] = {}
    for trial in sorted(risks, key=risks.__getitem__):
        limited = not np.allclose(point(trial).shares, plain[trial.arm][trial.variant], atol=1e-3)
        best.setdefault(trial.arm, Candidate(trial.arm, point(trial), risks[trial], limited))
    return list(best.values())
