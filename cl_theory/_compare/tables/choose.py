"""Which kind of model, and which arms, a study has."""

from collections.abc import Callable, Sequence

import numpy as np

from cl_theory._compare.data.draws import Draw
from cl_theory._compare.data.splits import Data
from cl_theory._compare.tables.arms import ARMS, Arm
from cl_theory._compare.tables.fits import Fitted, Learner, Trained
from cl_theory._compare.tables.folded import FoldedLinear
from cl_theory._compare.tables.linear import Linear, curvature_size
from cl_theory._compare.tables.networks import Networks
from cl_theory._compare.tables.neural import Neural
from cl_theory._compare.tables.trees import train_trees


def trainer(
    data: Data,
    neural: Neural | None,
    draws: Sequence[Draw],
    *,
    stages: int | None = None,
    start: Fitted | None = None,
    alone: bool = False,
    advance: Callable[[float], None] = lambda rows: None,
) -> Callable[[Arm], list[Trained]]:
    """A function that trains an arm on each draw.

    `stages` is for draws of the target alone that stand for a longer curriculum. `start` is a model to go on
    from. `alone` is for a single model, which would leave a vectorised call's other lanes empty. `advance`
    hears of the rows that have been trained on.
    """
    stages = stages or len(draws[0].stages)
    learner: Learner
    if neural is not None:
        learner = Networks(draws, stages, start, advance, neural, data)
    elif data.groups is not None or data.times is not None or data.labels.metric.steers:
        learner = FoldedLinear(draws, stages, start, advance, alone, data.groups is not None)
    else:
        learner = Linear(draws, stages, start, advance, alone)

    def train(arm: Arm) -> list[Trained]:
        if arm == "constant":
            return [Trained(Fitted.given(draw.constant, np.inf), {}) for draw in draws]
        if isinstance(arm, str) and arm.startswith("trees"):
            return [train_trees(arm, draw, data.features.width) for draw in draws]
        return learner.train(arm)

    return train


def arms_of(data: Data, neural: Neural | None, whole_budget: bool = False, trees: bool = False) -> list[str]:
    possible = {
        "rescaled": neural is None,
        "curvature": neural is None and curvature_size(data.labels, data.features.width),
        "all_on_target": whole_budget,
        "trees_target_only": trees,
        "trees_pooled": trees,
    }
    return [name for name in ARMS if possible.get(name, True)]
