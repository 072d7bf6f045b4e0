"""How a user describes a stage."""

import dataclasses
from typing import Any

import jax
import numpy as np

from cl_theory._core import checks
from cl_theory._core.parameters import trainable
from cl_theory._core.pytree import as_array, as_leaf, assign, pytree, static
from cl_theory._curriculum.anchors import Curvature, Rescaled, check_decay
from cl_theory._solvers.base import Solver
from cl_theory._solvers.choices import CrossValidated, LeaveOneOut
from cl_theory.samplers._base import Base, Sampler
from cl_theory.tasks import Dataset, FromLoss, SelfLabelled, Task
from cl_theory.tasks._base import check_task, innermost, input_size, params_like
from cl_theory.tasks._objective import has_plain_loss, objective_of
from cl_theory.tasks._tables import table_length

MAX_ENTRIES = 2**31  # In one stage's examples: 8 GiB in float32.


def _option(default: Any = None) -> Any:
    return dataclasses.field(default=default, kw_only=True)


@pytree
class Stage:
    """Train on n examples of a task, anchored to the previous stage's solution with strength μ.

    With a the anchor, it minimises (1/n) Σ ℓ(zᵢ; w) + μ/2 · ‖w − a‖², as in
    [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Attributes:
        task: Gives the examples, and scores the result.
        n: The number of examples. Zero skips the training, but still scores the anchor on this task.
        mu: A number up to infinity, a `cl.CrossValidated` or a `cl.LeaveOneOut`.
        solver: Overrides the solver given to `cl.run` or `cl.sweep`.
        replay: Stages whose examples are trained on as well. The i-th draws just what the i-th stage of
            a curriculum would. This and the last four attributes are set by a `Curriculum`'s controls.
        anchor: `cl.Rescaled()` or `cl.Curvature()`. None is the paper's plain anchor.
        sampler: Chooses and weighs the rows of each update of `cl.Descent`. See `cl.samplers`.
        strengths: For `cl.Descent`, a factor on μ for each trainable leaf: a prefix of their tree, holding
            numbers or arrays that broadcast, or a function from a leaf's path, such as "head/kernel", to one.
        decay: Weighs a replayed example by decay^(its stage's age).
        mixed: Weighs each replayed stage by its updates, not by its examples.
        updates_of: The solvers of other stages, whose updates this one makes too. None is the run's solver.
        position: Draws what the stage at this position of a curriculum would.

    Example:
        >>> easy = cl.Stage(cl.tasks.GaussianMixture(dim=5, margin=3.0), n=100, mu=0.1)
        >>> cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40, replay=[easy]).examples
        140
    """

    task: Task
    n: int = static()
    mu: Any = 1.0
    solver: Solver | None = None
    replay: tuple["Stage", ...] = _option(())
    anchor: Rescaled | Curvature | None = _option()
    sampler: Sampler | None = _option()
    strengths: Any = _option()
    decay: Any = _option()
    mixed: bool | None = static(default=None, kw_only=True)
    updates_of: tuple[Solver | None, ...] = _option(())
    position: int | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_task(self.task)
        if self.solver is not None:
            checks.member("solver", self.solver, Solver, "cl.Exact()")
        assign(
            self, n=checks.whole("n", self.n, 0), replay=tuple(self.replay), updates_of=tuple(self.updates_of)
        )
        assign(
            self,
            decay=None if self.decay is None else as_leaf(check_decay(checks.scalar("decay", self.decay))),
        )
        assign(self, strengths=None if self.strengths is None else _for_each_leaf(self.strengths, self.task))
        self._check_anchor()
        self._check_rows()

        dim, data = input_size(self.task), innermost(self.task)
        rows = data.rows if isinstance(data, Dataset | FromLoss) else self.n
        if not checks.is_traced(rows) and self.n > rows:
            raise ValueError(f"n is {self.n}, but the data set has {rows} training rows. Use n ≤ {rows}.")
        if self.examples * dim > MAX_ENTRIES:
            raise ValueError(
                f"{self.examples:,} examples of {dim:,} features pass the limit of {MAX_ENTRIES:,} entries. "
                "Use a smaller n."
            )
        if any(objective_of(stage.task).loss != objective_of(self.task).loss for stage in self.replay):
            raise ValueError(f"Pooled stages need one loss. Give every task loss={self.task.loss!r}.")

    @property
    def examples(self) -> int:
        """How many examples the stage trains on, replayed ones included."""
        return self.n + sum(stage.n for stage in self.replay)

    def _check_rows(self) -> None:
        unlabelled = any(isinstance(stage.task, SelfLabelled) for stage in (self, *self.replay))
        if unlabelled and (
            self.replay or self.sampler is not None or isinstance(self.mu, LeaveOneOut | CrossValidated)
        ):
            raise ValueError(
                "A self-labelled stage has no true labels to pool, to sample by or to choose mu by. Give it "
                "all the rows as one task, no sampler, and mu as a number."
            )
        if self.sampler is None:
            return
        checks.member("sampler", self.sampler, Sampler, "cl.samplers.SmallLoss()")
        if isinstance(self.mu, CrossValidated) or self.mixed or self.decay is not None:
            raise ValueError(
                "A sampler cannot share a stage's rows with the folds or weights of CrossValidated, mixed() "
                "or pooled(decay=). Leave one of them out."
            )
        if isinstance(self.sampler, Base) and any(map(np.ndim, jax.tree.leaves(self.sampler))):
            if (rows := table_length(self.task)) is None or self.replay:
                raise ValueError(
                    "This sampler has an entry for each row, so the stage needs one table of fixed rows. Use "
                    "a Dataset or a FromLoss, and no pooling."
                )
            jax.eval_shape(lambda sampler: sampler.init(rows, 1), self.sampler)

    def _check_anchor(self) -> None:
        if not isinstance(self.mu, LeaveOneOut | CrossValidated):
            assign(self, mu=as_leaf(checks.non_negative("mu", checks.scalar("mu", self.mu))))
        if isinstance(self.mu, LeaveOneOut) and not (
            self.task.loss == "squared" and has_plain_loss(self.task)
        ):
            raise ValueError(
                "LeaveOneOut needs a linear model and the plain squared loss. Give mu as a number, or use "
                "cl.CrossValidated."
            )
        if isinstance(self.mu, CrossValidated) and 0 < self.n < self.mu.folds:
            raise ValueError(f"n = {self.n} cannot fill {self.mu.folds} folds. Raise n, or use fewer folds.")
        if not isinstance(self.anchor, Rescaled | Curvature | None):
            raise ValueError(
                "A stage's anchor is cl.Rescaled(), cl.Curvature() or None. To start from given parameters, "
                "pass them to cl.run or cl.sweep as init."
            )
        if isinstance(self.anchor, Curvature) and isinstance(self.mu, LeaveOneOut):
            raise ValueError(
                "LeaveOneOut does not cover the curvature anchor. Give mu as a number, or use "
                "cl.CrossValidated."
            )


def _for_each_leaf(strengths: Any, task: Task) -> Any:
    like = trainable(params_like(task))

    def checked(path: Any, leaf: Any, strength: Any) -> Any:
        name = f"The strength of {_name(path) or 'the parameters'}"
        strength = checks.non_negative(name, checks.finite(name, strength))
        if strength.ndim > leaf.ndim or any(
            a not in (1, b) for a, b in zip(strength.shape[::-1], leaf.shape[::-1], strict=False)
        ):
            raise ValueError(f"{name} has shape {strength.shape}. Give one number, or shape {leaf.shape}.")
        return as_array(strength) if np.ndim(strength) else as_leaf(strength)

    if callable(strengths) and jax.tree_util.all_leaves([strengths]):
        return jax.tree.map_with_path(lambda path, leaf: checked(path, leaf, strengths(_name(path))), like)
    try:
        whole = jax.tree.broadcast(strengths, like)
    except ValueError:
        names = [_name(path) for path, _ in jax.tree.leaves_with_path(like)]
        raise ValueError(
            f"strengths is no prefix of the trainable parameters, which are {', '.join(names[:8])}"
            f"{', …' * bool(names[8:])}. Name every branch, or pass a function of the path."
        ) from None
    return jax.tree.map_with_path(checked, like, whole)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
