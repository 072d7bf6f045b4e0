"""How a user describes a curriculum."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from cl_theory._core import checks
from cl_theory._core.losses import get_loss
from cl_theory._core.pytree import as_leaf, assign, pytree, static
from cl_theory._curriculum.anchors import Curvature, Rescaled, check_curvature
from cl_theory._solvers.base import Solver
from cl_theory._solvers.leave_one_out import LeaveOneOut
from cl_theory.tasks import Dataset, Task
from cl_theory.tasks._base import check_task, has_plain_loss, innermost, input_size
from cl_theory.tasks._shapes import common_params

MAX_ENTRIES = 2**31  # In one stage's examples: 8 GiB in float32.


@pytree
class Stage:
    """Train on n examples of a task, anchored to the previous stage's solution with strength μ.

    Attributes:
        task: Gives the examples, and scores the result.
        n: The number of examples. Zero skips the training, but still scores the anchor on this task.
        mu: A number up to infinity, or a `cl.LeaveOneOut`.
        solver: Overrides the solver given to `cl.run` or `cl.sweep`.
        replay: Stages whose examples are trained on as well. The i-th draws just what the i-th stage of
            a curriculum would. `Curriculum.pooled` sets this.
        anchor: `cl.Rescaled()` or `cl.Curvature()`. None is the paper's plain anchor.
    """

    task: Task
    n: int = static()
    mu: Any = 1.0
    solver: Solver | None = None
    replay: tuple["Stage", ...] = dataclasses.field(default=(), kw_only=True)
    anchor: Rescaled | Curvature | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_task(self.task)
        dim, data = input_size(self.task), innermost(self.task)
        if self.solver is not None:
            checks.member("solver", self.solver, Solver, "cl.Exact()")
        assign(self, n=checks.whole("n", self.n, 0), replay=tuple(self.replay))
        loss = get_loss(self.task.loss)
        if not isinstance(self.mu, LeaveOneOut):
            assign(self, mu=as_leaf(checks.non_negative("mu", checks.scalar("mu", self.mu))))
        elif loss.name != "squared" or not has_plain_loss(self.task):
            raise ValueError(
                "LeaveOneOut needs a linear model and the plain squared loss. Give mu as a number."
            )
        if not isinstance(self.anchor, Rescaled | Curvature | None):
            raise ValueError(
                "A stage's anchor is cl.Rescaled(), cl.Curvature() or None. To start from given parameters, "
                "pass them to cl.run or cl.sweep as init."
            )
        if isinstance(self.anchor, Curvature) and isinstance(self.mu, LeaveOneOut):
            raise ValueError("LeaveOneOut does not cover the curvature anchor. Give mu as a number.")

        rows = data.rows if isinstance(data, Dataset) else self.n
        if not checks.is_traced(rows) and self.n > rows:
            raise ValueError(f"n is {self.n}, but the data set has {rows} training rows. Use n ≤ {rows}.")
        if self.examples * dim > MAX_ENTRIES:
            raise ValueError(
                f"{self.examples:,} examples of {dim:,} features pass the limit of {MAX_ENTRIES:,} entries. "
                "Use a smaller n."
            )
        if any(get_loss(stage.task.loss) != loss for stage in self.replay):
            raise ValueError(f"Pooled stages need one loss. Give every task loss={self.task.loss!r}.")

    @property
    def examples(self) -> int:
        """How many examples the stage trains on, replayed ones included."""
        return self.n + sum(stage.n for stage in self.replay)


@pytree
class Curriculum:
    """Stages in the order they are trained. The last one's task is the target.

    A stage's examples depend on the run's key and on its position alone. The controls below keep every
    position, so they see the curriculum's own examples and can be compared with it seed by seed.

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

    def target_only(self) -> "Curriculum":
        """Skip every stage but the last."""
        return Curriculum([*map(_skipped, self.stages[:-1]), dataclasses.replace(self.stages[-1], replay=())])

    def sources_only(self) -> "Curriculum":
        """Skip the last stage, so that its anchor is scored on the target."""
        return Curriculum([*self.stages[:-1], _skipped(self.stages[-1])])

    def pooled(self) -> "Curriculum":
        """Train once, with the last stage's μ, on the examples of all the stages together."""
        *sources, target = self.stages
        if target.replay:
            return self
        return Curriculum([*map(_skipped, sources), dataclasses.replace(target, replay=tuple(sources))])


def _skipped(stage: Stage) -> Stage:
    return dataclasses.replace(stage, n=0, replay=())


def check_curriculum(value: Any) -> Curriculum:
    if not isinstance(value, Curriculum):
        raise ValueError(f"Expected a Curriculum, not a {type(value).__name__}. Use cl.Curriculum(stages).")
    return value
