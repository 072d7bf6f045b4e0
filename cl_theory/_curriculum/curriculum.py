"""Stages in order, and the controls to set them against."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.arms import source_order
from cl_theory._core.pytree import assign, pytree
from cl_theory._curriculum import controls
from cl_theory._curriculum.anchors import Curvature, check_curvature
from cl_theory._curriculum.leaks import copied_test_rows, without_all
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.choices import Mu
from cl_theory.tasks._mixture import members
from cl_theory.tasks._shapes import common_params


@pytree
class Curriculum:
    """Stages in the order they are trained. The last one's task is the target.

    A stage's examples depend on the run's key and on its position alone. The controls below keep every
    stage's draws, so they see the curriculum's own examples and can be compared with it seed by seed.

    With a solver that takes steps, a control makes all the curriculum's updates. Each stage that it skips
    still makes its own, by its own schedule, but on the control's rows. `equal_steps=False` turns that off.

    No stage trains on the target's test rows. Copies of them are taken out of every table, unless the target
    was given its own training rows to be scored on.

    Attributes:
        stages: One or more, whose tasks have parameters of one shape.

    Example:
        >>> easy = cl.tasks.GaussianMixture(dim=100, margin=3.0, noise=0.5)
        >>> hard = cl.tasks.GaussianMixture(dim=100, margin=1.0, noise=1.0)
        >>> curriculum = cl.Curriculum([cl.Stage(easy, n=100, mu=0.1), cl.Stage(hard, n=50, mu=1.0)])
        >>> [stage.n for stage in curriculum.target_only()]
        [0, 50]
    """

    stages: tuple[Stage, ...]

    def __init__(self, stages: Iterable[Stage]) -> None:
        assign(self, stages=tuple(stages) if isinstance(stages, Iterable) else ())
        if not self.stages or not all(isinstance(stage, Stage) for stage in self.stages):
            raise ValueError("A curriculum needs a list of stages, such as [cl.Stage(task, n=100, mu=1.0)].")
        common_params([stage.task for stage in self.stages])
        # It is no field, so it is no part of the pytree. `influence` lays its result out by it.
        dropped = copied_test_rows(self.stages)
        assign(self, stages=without_all(self.stages, dropped), _dropped=dropped)
        if any(isinstance(stage.anchor, Curvature) for stage in self.stages):
            check_curvature([task for stage in self.stages for task in members(stage.task)])

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages)

    def __len__(self) -> int:
        return len(self.stages)

    def target_only(self, *, equal_steps: bool = True, mu: Mu | None = None) -> "Curriculum":
        """Train on the target alone. A given `mu` holds it to the first weights throughout.

        Otherwise a linear model has the last stage's μ, and any other is anchored just as the curriculum is.
        """
        return Curriculum(controls.merged(self.stages, controls.target(self.stages[-1]), equal_steps, mu))

    def sources_only(self, *, equal_steps: bool = True) -> "Curriculum":
        """Leave out the last stage's rows, so that what the others teach is scored on the target."""
        return Curriculum(controls.without(self.stages, len(self) - 1, equal_steps))

    def pooled(
        self, *, decay: ArrayLike | None = None, equal_steps: bool = True, mu: Mu | None = None
    ) -> "Curriculum":
        """Train on the examples of all the stages together, each weighted by decay^(its stage's age)."""
        return Curriculum(controls.merged(self.stages, controls.pool(self.stages, decay), equal_steps, mu))

    def mixed(self, *, mu: Mu | None = None) -> "Curriculum":
        """The curriculum without its order: one mixture, in which each stage has its share of updates."""
        return Curriculum(controls.merged(self.stages, controls.pool(self.stages, by_updates=True), True, mu))

    def reversed(self) -> "Curriculum":
        """The sources in the opposite order, and then the target. Each position keeps its μ and anchor."""
        return Curriculum(controls.reordered(self.stages, source_order))

    def shuffled(self, seed: int = 0) -> "Curriculum":
        """The sources in another order than their own, if there is one. Sweep `seed` to try several."""
        rng = np.random.default_rng(checks.whole("seed", seed, 0))
        return Curriculum(controls.reordered(self.stages, lambda sources: source_order(sources, rng)))

    def unanchored(self) -> "Curriculum":
        """The same stages with μ = 0, so that each only starts from the one before. For `cl.Descent`."""
        return Curriculum(dataclasses.replace(stage, mu=0.0, anchor=None, strengths=None) for stage in self)


def check_curriculum(value: object) -> Curriculum:
    if not isinstance(value, Curriculum):
        raise ValueError(f"Expected a Curriculum, not a {type(value).__name__}. Use cl.Curriculum(stages).")
    return value
