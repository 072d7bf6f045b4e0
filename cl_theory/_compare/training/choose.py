"""Which trainer, and which arms, a study has."""

from collections.abc import Sequence
from typing import Any

from cl_theory._compare.data.draws import Draw
from cl_theory._compare.data.splits import Data
from cl_theory._compare.training.arms import ARMS, Trainer
from cl_theory._compare.training.folded import FoldedTrainer
from cl_theory._compare.training.linear import LinearTrainer, curvature_size
from cl_theory._compare.training.networks import NetworkTrainer, Neural


def make_trainer(data: Data, neural: Neural | None, draws: Sequence[Draw], **options: Any) -> Trainer:
    if neural is not None:
        return NetworkTrainer(draws, neural=neural, inputs=data.features.width - 1, **options)
    if data.groups is not None or data.times is not None or data.labels.metric.steers:
        return FoldedTrainer(draws, grouped=data.groups is not None, **options)
    return LinearTrainer(draws, **options)


def arms_of(data: Data, neural: Neural | None, whole_budget: bool = False, trees: bool = False) -> list[str]:
    possible = {
        "rescaled": neural is None,
        "curvature": neural is None and curvature_size(data.labels, data.features.width),
        "all_on_target": whole_budget,
        "trees_target_only": trees,
        "trees_pooled": trees,
    }
    return [name for name in ARMS if possible.get(name, True)]
