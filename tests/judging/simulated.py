"""Simulated runs, which need no training."""

import numpy as np

from cl_theory._compare.runs import Arm, Runs, StageRuns
from cl_theory._compare.study import study_of

STEPS = np.arange(0, 1001, 50)


def arm(scores, seeds=None, **more):
    return Arm(
        "an arm", list(range(len(scores)) if seeds is None else seeds), np.array(scores, float), **more
    )


def judged(ours, base, **more):
    return study_of(Runs({"curriculum": ours, "target_only": base}, "loss", **more))


def learning(rng, final, pace, seeds=6, **more):
    """Runs that fall from `final` + 2 to `final`, by a factor of e in `pace` updates."""
    curves = final + 2 * np.exp(-STEPS / pace) + 0.01 * rng.normal(size=(seeds, len(STEPS)))
    return arm(curves[:, -1], steps=STEPS, curves=curves, **more)


def whole(replay=1.2, source="web"):
    """A curriculum that gains 0.3 from its data and 0.2 from its order, and forgets its first stage."""
    rng = np.random.default_rng(0)
    finals = {"curriculum": 1.0, "target_only": 1.5, "mixed": 1.2, "replay": replay}
    arms = {
        name: learning(
            rng,
            final,
            150,
            chosen={"factor": best},
            tuning={rate: final + 0.05 * np.log(rate / best) ** 2 for rate in (0.1, 0.3, 1.0, 3.0, 10.0)},
        )
        for (name, final), best in zip(finals.items(), (1.0, 0.3, 1.0, 3.0), strict=True)
    }
    stages = [
        StageRuns(source, 9000, 9000, 0.0, 400, {source: 1.0}, rng.normal(0.4, 0.02, 6)),
        StageRuns("code", 800, 800, 0.0, 300, {source: 0.2, "code": 0.8}, np.linspace(-0.1, 0.1, 6)),
        StageRuns("maths", 100, 100, 0.1, 300, {source: 0.1, "code": 0.1, "maths": 0.8}),
    ]
    parts = {
        "data": ("having the sources' rows", "mixed", "target_only"),
        "order": ("their order", "curriculum", "mixed"),
        "anchor": ("the anchor", "curriculum", "curriculum"),
    }
    return Runs(
        arms, "loss", parts=parts, plain=("replay",), tuned="factor on the learning rate", stages=stages
    )
