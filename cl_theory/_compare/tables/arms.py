"""A table as a curriculum, and that curriculum's controls.

Every seed has other rows, in a scaling of its own. So a stage here holds one token row, and its position
says which of a seed's rows it stands for, just as a position decides any other stage's draw.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cl_theory._compare.curricula.arms import Variant
from cl_theory._curriculum import controls
from cl_theory._curriculum.anchors import SCALES, Curvature, Rescaled
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.stage import Stage
from cl_theory.tasks import Task

ARMS = (
    "curriculum",
    "rescaled",
    "curvature",
    "target_only",
    "sources_only",
    "pooled",
    "recency_pooled",
    "reversed",
    "shuffled",
    "constant",
    "all_on_target",
    "trees_target_only",
    "trees_pooled",
)
# These need further labels or another library, so none is called the best, or saved.
YARDSTICKS = ("all_on_target", "trees_target_only", "trees_pooled")
Arm = str | int  # A number stands for the curriculum without that source.


class Leg(NamedTuple):
    """The table's stages whose rows are trained on together, and a factor on each one's weights."""

    positions: tuple[int, ...]
    factors: tuple[float, ...] | None = None


def as_curriculum(task: Task, stages: int, mu: float | None = None) -> Curriculum:
    """The first stage of a network has no solution before it to be held to."""
    return Curriculum([Stage(task, 1), *[Stage(task, 1, mu)] * (stages - 1)])


def variants(
    arm: Arm, curriculum: Curriculum, order: Sequence[int], decays: Sequence[float]
) -> list[Variant]:
    """`order` is that of the arm "shuffled"."""
    *sources, target = stages = curriculum.stages
    if isinstance(arm, int):
        return [Variant(Curriculum(controls.without(stages, arm, True)), {})]
    if arm == "recency_pooled":
        return [Variant(curriculum.pooled(decay=decay), {"decay": decay}) for decay in decays]
    anchored = functools.partial(dataclasses.replace, target)
    makers: dict[str, Callable[[], Curriculum]] = {
        "curriculum": lambda: curriculum,
        "rescaled": lambda: Curriculum([*sources, anchored(anchor=Rescaled(SCALES, penalty=1.0))]),
        "curvature": lambda: Curriculum([anchored(anchor=Curvature(decays))] * len(stages)),
        "target_only": curriculum.target_only,
        "all_on_target": curriculum.target_only,
        "sources_only": curriculum.sources_only,
        "pooled": curriculum.pooled,
        "reversed": curriculum.reversed,
        "shuffled": lambda: Curriculum(controls.reordered(stages, lambda sources: order)),
    }
    return [Variant(makers[arm](), {})]


def legs(curriculum: Curriculum) -> tuple[Leg, ...]:
    """One for each stage that has rows."""
    return tuple(leg(stage, index) for index, stage in enumerate(curriculum) if stage.examples)


def leg(stage: Stage, index: int) -> Leg:
    shares = getattr(stage.task, "shares", None)
    return Leg(stage._streams(index), None if shares is None else tuple(np.asarray(shares).tolist()))


def is_target_alone(curriculum: Curriculum) -> bool:
    """Such an arm has a scaling of its own, so that no source can touch it."""
    return legs(curriculum) == (Leg((len(curriculum) - 1,)),)
