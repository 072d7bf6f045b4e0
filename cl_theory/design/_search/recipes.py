"""The plain ways to use the sources, each with a tuned learning rate. A search starts from the best."""

from typing import NamedTuple

import numpy as np

from cl_theory._core.arms import REPLAY, replayed
from cl_theory._train import tuning
from cl_theory.design._search.limits import Limits
from cl_theory.design._search.space import Point
from cl_theory.design._search.trials import Trials


class Candidate(NamedTuple):
    name: str
    point: Point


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
    """Each recipe at its best, the best first, by no more runs than `allowance`."""
    space, turn, end = trials.space, trials.turn(), trials.cost + allowance
    plain = recipes(space.stages, len(space.tasks), space.targets)
    shares = {name: list(map(limits.nearest, variants)) for name, variants in plain.items()}
    risks: dict[tuning.Trial, float] = {}

    def point(trial: tuning.Trial) -> Point:
        return Point(shares[trial.arm][trial.variant], np.asarray(tuning.STEP**trial.power), mu)

    def run(wanted: list[tuning.Trial]) -> list[np.ndarray]:
        """If the allowance runs out, every recipe has been tried at the same rates as nearly as can be."""
        made = sorted(wanted, key=lambda each: (abs(each.power), -each.power))[: int(end - trials.cost)]
        risks.update(zip(made, trials.risks(list(map(point, made)), [turn], "recipe")[:, 0], strict=True))
        return [np.full((3, 1), risks.get(trial, np.inf)) for trial in wanted]

    tuning.tune({name: len(each) for name, each in shares.items()}, [turn], [turn], run, tunable)
    if not np.isfinite(min(risks.values())):
        raise ValueError(
            "No plain recipe trained to a finite validation loss, at any learning rate that was tried. Look "
            "for NaN in the rows or the loss, or give the solver a far lower rate."
        )
    best: dict[str, Candidate] = {}
    for trial in sorted(risks, key=risks.__getitem__):
        best.setdefault(trial.arm, Candidate(trial.arm, point(trial)))
    return list(best.values())
