"""How a user describes a stage."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, get_args

import jax
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from cl_theory._core import checks
from cl_theory._core.parameters import Params, trainable
from cl_theory._core.pytree import as_array, as_leaf, assign, pytree, static
from cl_theory._curriculum.anchors import Curvature, Rescaled
from cl_theory._solvers.choices import CrossValidated, LeaveOneOut
from cl_theory._solvers.one_piece import AnySolver, as_trainer
from cl_theory._solvers.sources import Source
from cl_theory.samplers._base import Base, Sampler
from cl_theory.tasks import Mixture, SelfLabelled, Task
from cl_theory.tasks._base import check_task, input_size, params_like
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import has_plain_loss, is_linear, objective_of
from cl_theory.tasks._tables import available_rows, table_length

T = TypeVar("T")
MAX_ENTRIES = 2**31  # In one stage's examples: 8 GiB in float32.
Lending = Literal["updates", "updates and anchor"]
_TASK_STREAM = 1 << 16  # Sets the draws of a mixture's tasks apart, clear of any stage's position.


def _option() -> Any:
    return dataclasses.field(default=None, kw_only=True)


@pytree
class Stage:
    """Train on n examples of a task, anchored to the previous stage's solution with strength μ.

    With a the anchor, it minimises (1/n) Σ ℓ(zᵢ; w) + μ/2 · ‖w − a‖², as in
    [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Attributes:
        task: Gives the examples, and scores the result.
        n: The number of examples. None takes all the rows of a table. Zero skips the training, but still
            scores the anchor on this task. For a `Mixture` it is the number from each task, or a list of such
            numbers.
        mu: A number up to infinity, a `cl.CrossValidated` or a `cl.LeaveOneOut`. None is 1 for a linear
            model, and 0 for any other, whose first anchor may be random weights.
        solver: Overrides the solver given to `cl.run` or `cl.sweep`.
        anchor: `cl.Rescaled()` or `cl.Curvature()`. None is the paper's plain anchor.
        weights: A factor on each training row's loss, in the order of the task's rows. They are used as
            given, not normalised, and `jax.grad` reaches them. A mixture's tasks have theirs end to end.
        sampler: Chooses and weighs the rows of each update. See `cl.samplers`.
        source: A `cl.Source` of your own, which gives each update's rows in place of the task's.
        strengths: A factor on μ for each trainable leaf: a prefix of their tree, holding numbers or arrays
            that broadcast, or a function from a leaf's path, such as "head/kernel", to one.
        position: Draws what the stage at this position of a curriculum would. Controls set it.
        lends: For a skipped stage of a control. With "updates", its solver's updates are made on the rows of
            the next stage that trains, or else of the one before, under that stage's penalty. With "updates
            and anchor", they are made under this stage's own.

    Example:
        >>> easy, hard = (cl.tasks.GaussianMixture(dim=5, margin=margin) for margin in (3.0, 1.0))
        >>> print(cl.Stage(hard, n=40).mu, cl.Stage(cl.tasks.Mixture([easy, hard]), n=[100, 40]).examples)
        1.0 140
    """

    task: Task
    n: Any = static(default=None)
    mu: Any = None
    solver: AnySolver | None = None
    anchor: Rescaled | Curvature | None = _option()
    weights: Array | None = _option()
    sampler: Sampler | None = _option()
    source: Source | None = _option()
    strengths: Params = _option()
    position: int | tuple[int, ...] | None = static(default=None, kw_only=True)
    lends: Lending | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_task(self.task)
        if self.solver is not None:
            as_trainer(self.solver)
        if self.lends not in (None, *get_args(Lending)):
            raise ValueError(f"lends is {self.lends!r}. Choose one of {get_args(Lending)}, or None.")
        assign(self, n=self._checked_n(), mu=float(is_linear(self.task)) if self.mu is None else self.mu)
        assign(self, strengths=None if self.strengths is None else _for_each_leaf(self.strengths, self.task))
        self._check_anchor()
        self._check_sizes()
        self._check_weights()
        self._check_source()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The examples of each task: of the stage's own, or of each in its mixture."""
        return self.n if isinstance(self.n, tuple) else (self.n,) * len(members(self.task))

    @property
    def examples(self) -> int:
        """How many examples the stage trains on in all."""
        return sum(self.sizes)

    def _streams(self, index: int) -> tuple[int, ...]:
        """What decides each task's draw. A mixture's last task draws what it would on its own."""
        if isinstance(self.position, tuple):
            return self.position
        own = index if self.position is None else self.position
        return (*(own + _TASK_STREAM * number for number in range(1, len(self.sizes))), own)

    def _spans(self) -> list[slice]:
        """Where each task's rows lie in an array that has an entry for every training row."""
        lengths = (table_length(task) or n for task, n in zip(members(self.task), self.sizes, strict=True))
        return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(lengths, initial=0))))

    def _checked_n(self) -> int | tuple[int, ...]:
        tasks, n = members(self.task), self.n
        if n is None:
            n = [available_rows(task) or (None if self.source is None else 1) for task in tasks]
            if None in n:
                raise ValueError(
                    f"A {type(tasks[n.index(None)]).__name__} has no table of rows, so say how many to draw. "
                    "Pass n."
                )
            n = n if isinstance(self.task, Mixture) else n[0]
        if not isinstance(self.task, Mixture) or not isinstance(n, Iterable) or not np.ndim(n):  # type: ignore[arg-type]
            return checks.whole("n", n, 0)
        if len(sizes := tuple(checks.whole("n", each, 0) for each in n)) != len(tasks):
            raise ValueError(
                f"n has {len(sizes)} entries, but the mixture has {len(tasks)} tasks. Give one for each."
            )
        return sizes

    def _check_sizes(self) -> None:
        checks.whole("The number of examples", self.examples, 0)
        for task, n in zip(members(self.task), self.sizes, strict=True):
            if (rows := available_rows(task)) is not None and n > rows:
                raise ValueError(
                    f"n is {n}, but the data set has {rows} training rows. Use n ≤ {rows}, or leave n out."
                )
            # A FromLoss copies no rows.
            if objective_of(task).loss is not None and n * (dim := input_size(task)) > MAX_ENTRIES:
                raise ValueError(
                    f"{n:,} examples of {dim:,} features pass the limit of {MAX_ENTRIES:,} entries. Use a "
                    "smaller n."
                )
        shares = self.task.shares if isinstance(self.task, Mixture) else None
        drawable = shares is None or checks.is_traced(shares) or np.asarray(shares) @ np.sign(self.sizes)
        if self.examples and not drawable:
            raise ValueError("Every task that has a share has n = 0. Give one of them some examples.")

    def _check_weights(self) -> None:
        if self.weights is None:
            return
        weights, rows = (
            checks.non_negative("weights", checks.finite("weights", self.weights)),
            self._spans()[-1].stop,
        )
        if self.examples and weights.shape != (rows,):
            raise ValueError(
                f"weights has shape {weights.shape}, but there are {rows:,} training rows. Give one for "
                "each, in their order. A Dataset's are those of its own .x."
            )
        assign(self, weights=as_array(weights))

    def _check_source(self) -> None:
        chooses_mu = isinstance(self.mu, LeaveOneOut | CrossValidated)
        if isinstance(self.task, SelfLabelled) and (self.sampler is not None or chooses_mu):
            raise ValueError(
                "A self-labelled stage has no true labels to sample by or to choose mu by. Give it no "
                "sampler, and mu as a number."
            )
        if self.source is not None:
            checks.member("source", self.source, Source, "the one in the documentation of cl.Source")
            own_rows = self.sampler is not None or self.weights is not None or chooses_mu
            if own_rows or isinstance(self.task, Mixture | SelfLabelled):
                raise ValueError(
                    "A source gives all the stage's rows and weights. Use it with a plain task, no sampler, "
                    "no weights, and mu as a number."
                )
        if self.sampler is None:
            return
        checks.member("sampler", self.sampler, Sampler, "cl.samplers.SmallLoss()")
        if isinstance(self.mu, CrossValidated) or (
            isinstance(self.task, Mixture) and (self.task.shares is not None or any(self.task._kinds))
        ):
            raise ValueError(
                "A sampler makes its own draws from one table, so it cannot go with CrossValidated, with "
                "shares, as in mixed() or pooled(decay=), or with tasks of several shapes or losses. Leave "
                "one out."
            )
        if isinstance(self.sampler, Base) and any(map(np.ndim, jax.tree.leaves(self.sampler))):
            if None in map(table_length, members(self.task)):
                raise ValueError(
                    "This sampler has an entry for each row, so the stage needs a table of fixed rows. Use a "
                    "Dataset or a FromLoss."
                )
            jax.eval_shape(lambda sampler: sampler.init(self._spans()[-1].stop, 1), self.sampler)

    def _check_anchor(self) -> None:
        if not isinstance(self.mu, LeaveOneOut | CrossValidated):
            assign(self, mu=as_leaf(checks.non_negative("mu", checks.scalar("mu", self.mu))))
        if isinstance(self.mu, LeaveOneOut) and not all(
            task.loss == "squared" and has_plain_loss(task) for task in members(self.task)
        ):
            raise ValueError(
                "LeaveOneOut needs a linear model and the plain squared loss. Give mu as a number, or use "
                "cl.CrossValidated."
            )
        n = next((n for n in self.sizes[::-1] if n), 0)
        if isinstance(self.mu, CrossValidated) and 0 < n < self.mu.folds:
            raise ValueError(f"n = {n} cannot fill {self.mu.folds} folds. Raise n, or use fewer folds.")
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


def _for_each_leaf(strengths: Params, task: Task) -> Params:
    like = trainable(params_like(task))

    def checked(path: KeyPath, leaf: jax.ShapeDtypeStruct, strength: Any) -> Any:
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


def _name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_row(change: Callable[[Array], Array], tree: T, rows: int) -> T:
    """Change the leaves, such as a sampler's, that have an entry for each of so many training rows."""
    return jax.tree.map(lambda leaf: change(leaf) if np.shape(leaf)[:1] == (rows,) else leaf, tree)
