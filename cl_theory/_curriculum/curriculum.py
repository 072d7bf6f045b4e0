"""Stages in order, and the controls to set them against."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cl_theory._core import checks
from cl_theory._core.pytree import assign, pytree
from cl_theory._curriculum.anchors import Curvature, check_curvature
from cl_theory._curriculum.stage import Stage
from cl_theory.tasks._shapes import common_params


@pytree
class Curriculum:
    """Stages in the order they are trained. The last one's task is the target.

    A stage's examples depend on the run's key and on its position alone. The controls below keep every
    stage's draws, so they see the curriculum's own examples and can be compared with it seed by seed.

    With `cl.Descent`, a control that merges stages needs `equal_steps=True` to be a fair one. It then makes
    all the curriculum's updates in one stage, so give the solver `carry_state` and one schedule for them all.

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
        if any(isinstance(stage.anchor, Curvature) for stage in self.stages):
            check_curvature([stage.task for stage in self.stages])

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages)

    def __len__(self) -> int:
        return len(self.stages)

    def target_only(self, *, equal_steps: bool = False, mu: Any = None) -> "Curriculum":
        """Skip every stage but the last. `mu` replaces its μ, which now holds it to the first weights."""
        return self._merged(equal_steps, mu, replay=(), decay=None, mixed=None)

    def sources_only(self) -> "Curriculum":
        """Skip the last stage, so that its anchor is scored on the target."""
        return Curriculum([*self.stages[:-1], _skipped(self.stages[-1])])

    def pooled(self, *, decay: Any = None, equal_steps: bool = False, mu: Any = None) -> "Curriculum":
        """Train once on the examples of all the stages together, each weighted by decay^(its stage's age)."""
        return self._merged(equal_steps, mu, replay=self._sources(), decay=decay, mixed=None)

    def mixed(self, *, mu: Any = None) -> "Curriculum":
        """The curriculum without its order: all its updates in one stage, each task with its share."""
        return self._merged(True, mu, replay=self._sources(), decay=None, mixed=True)

    def reversed(self) -> "Curriculum":
        """The sources in the opposite order, and then the target. Each position keeps its μ and anchor."""
        return self._reordered(source_order(len(self) - 1))

    def shuffled(self, seed: int = 0) -> "Curriculum":
        """The sources in a random order, which all runs share. Make `seed` an axis, to try several."""
        rng = np.random.default_rng(checks.whole("seed", seed, 0))
        return self._reordered(source_order(len(self) - 1, rng))

    def unanchored(self) -> "Curriculum":
        """The same stages with μ = 0, so that each only starts from the one before. For `cl.Descent`."""
        return Curriculum(dataclasses.replace(stage, mu=0.0, anchor=None, strengths=None) for stage in self)

    def _sources(self) -> tuple[Stage, ...]:
        return self.stages[-1].replay or self.stages[:-1]

    def _merged(self, equal_steps: bool, mu: Any, **changes: Any) -> "Curriculum":
        *sources, target = self.stages
        if equal_steps:
            earlier = [
                each for stage in sources if stage.examples for each in (stage.solver, *stage.updates_of)
            ]
            changes["updates_of"] = (*earlier, *target.updates_of)
        changes |= {} if mu is None else {"mu": mu}
        return Curriculum([*map(_skipped, sources), dataclasses.replace(target, **changes)])

    def _reordered(self, order: Sequence[int]) -> "Curriculum":
        def moved(place: Stage, index: int) -> Stage:
            stage, kept = (
                self.stages[index],
                {name: getattr(place, name) for name in ("mu", "anchor", "strengths")},
            )
            return dataclasses.replace(
                stage, position=index if stage.position is None else stage.position, **kept
            )

        return Curriculum(map(moved, self.stages, order))


def source_order(sources: int, rng: np.random.Generator | None = None) -> list[int]:
    """Every stage's index: the sources reversed, or shuffled if there is a generator, and the target last."""
    return [*(range(sources)[::-1] if rng is None else rng.permutation(sources).tolist()), sources]


def _skipped(stage: Stage) -> Stage:
    return dataclasses.replace(stage, n=0, replay=(), updates_of=(), decay=None, mixed=None)


def check_curriculum(value: Any) -> Curriculum:
    if not isinstance(value, Curriculum):
        raise ValueError(f"Expected a Curriculum, not a {type(value).__name__}. Use cl.Curriculum(stages).")
    return value
