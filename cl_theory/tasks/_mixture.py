"""Several tasks of one model, drawn from by shares."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.losses import Loss
from cl_theory._core.numerics import select_rows
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import as_array, assign, identity, pytree, signature, static
from cl_theory.tasks._adversarial import Adversarial
from cl_theory.tasks._base import Score, Task, check_task, example_like
from cl_theory.tasks._from_loss import FromLoss
from cl_theory.tasks._network import Network
from cl_theory.tasks._objective import HasObjective, Objective, has_plain_loss, objective_of
from cl_theory.tasks._scoring import RowScores
from cl_theory.tasks._self_labelled import SelfLabelled
from cl_theory.tasks._shapes import common_params
from cl_theory.tasks._tables import available_rows

MAX_TASKS = 1000


@pytree
class Mixture(HasObjective):
    """Train on several tasks at once, each with its share of the rows drawn. It is scored on the last.

    Every batch holds each task's share of rows, rounded so that the shares are met over a few batches.
    Tasks whose rows have different shapes, or which have different losses, cannot share a batch, and take
    turns by the same shares. A solver that sees all the rows at once weighs them by their task's share.

    `jax.grad` of a run reaches the shares, and estimates the derivative of the expected risk.

    Args:
        tasks: Tasks of one model. A mixture among them is replaced by its own tasks.
        shares: One number for each task. They are divided by their sum. None gives every row the same chance.

    Example:
        >>> near, far = (cl.tasks.LinearRegression(jnp.full(2, slope), noise=0.0) for slope in (1.0, 3.0))
        >>> stage = cl.Stage(cl.tasks.Mixture([far, near], shares=[0.25, 0.75]), n=100, mu=0.0)
        >>> solver = cl.Descent(optax.sgd(0.1), steps=50, batch_size=8)
        >>> print(cl.run(cl.Curriculum([stage]), jax.random.key(0), solver).drawn)
        [[0.25 0.75]]
    """

    tasks: tuple[Task, ...]
    shares: Array | None
    # For each task, the first one with whose rows its own can share a batch.
    _kinds: tuple[int, ...] = static()

    def __init__(self, tasks: Iterable[Task], shares: ArrayLike | Sequence[ArrayLike] | None = None) -> None:
        given = tuple(tasks) if isinstance(tasks, Iterable) else ()
        if not given:
            raise ValueError(
                "A mixture needs a list of tasks, such as Mixture([source, target], [0.5, 0.5])."
            )
        for task in given:
            check_task(task)
        flat = tuple(each for task in given for each in members(task))
        checks.whole("The number of tasks in a mixture", len(flat), 1, MAX_TASKS)
        if any(isinstance(task, SelfLabelled) for task in flat):
            raise ValueError(
                "A self-labelled task has no true labels to mix or pool. Give it all the rows as one task."
            )
        common_params(flat)
        shares = None if shares is None else _checked(shares, len(given))
        assign(self, tasks=flat, shares=_flattened(given, shares), _kinds=kinds(flat))

    def __repr__(self) -> str:
        return f"Mixture({list(self.tasks)}, shares={self.shares})"

    @property
    def loss(self) -> str | Loss:
        """The last task's loss."""
        return self.tasks[-1].loss

    def init(self, key: Array) -> Params:
        """The last task's first anchor."""
        return self.tasks[-1].init(key)

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """n examples, each from a task that is drawn by the shares. Their rows must have one shape."""
        if len({signature(example_like(task)) for task in self.tasks}) > 1:
            raise ValueError("These tasks' rows differ in shape. Sample from each of its .tasks apart.")
        choice, *keys = jax.random.split(key, len(self.tasks) + 1)
        chosen = jax.random.categorical(choice, jnp.log(_shares_of(self)), shape=(n,))
        examples = self.tasks[0].sample(keys[0], n)
        for index, task in enumerate(self.tasks[1:], 1):
            examples = select_rows(chosen == index, task.sample(keys[index], n), examples)
        return examples

    def evaluate(self, params: Params) -> Score:
        """The last task's scores."""
        return self.tasks[-1].evaluate(params)

    @property
    def score_rows(self) -> Callable[[Params], RowScores]:
        """The last task's `score_rows`, if it has one."""
        return self.tasks[-1].score_rows  # type: ignore[attr-defined]

    def _objective(self) -> Objective:
        return objective_of(self.tasks[-1])


def members(task: Task) -> tuple[Task, ...]:
    """The tasks that a stage of this one draws from. The last scores it."""
    return task.tasks if isinstance(task, Mixture) else (task,)


def kinds(tasks: Sequence[Task], by_rows_alone: bool = False) -> tuple[int, ...]:
    """Tasks of one kind give the same losses for the same rows. `by_rows_alone` ignores attacks."""

    def kind(task: Task) -> Hashable:
        if isinstance(task, FromLoss):
            return task.loss, identity(task.frozen), signature(example_like(task))
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(example_like(task)))
        if by_rows_alone or has_plain_loss(task):
            return objective_of(task).loss, shapes
        if type(task) is Network:
            return task.model, identity(task.frozen), objective_of(task).loss, shapes
        if type(task) is Adversarial:
            return (
                kind(task.task),
                identity((task.budget, task.bounds, task.step_size)),
                task.norm,
                task.steps,
            )
        return identity(task)

    found = list(map(kind, tasks))
    return tuple(map(found.index, found))


def _checked(shares: ArrayLike | Sequence[ArrayLike], count: int) -> Array:
    array = checks.non_negative("shares", checks.finite("shares", shares))
    if array.shape != (count,):
        raise ValueError(f"shares has shape {array.shape}, but there are {count} tasks. Give one for each.")
    if not checks.is_traced(array) and not np.any(np.asarray(array)):
        raise ValueError("All the shares are zero, so no row would be drawn. Make at least one positive.")
    return as_array(array)


def _shares_of(task: Task) -> Array | np.ndarray:
    """With None for shares, a task that is no table counts as one row."""
    if isinstance(task, Mixture) and task.shares is not None:
        return task.shares if checks.is_traced(task.shares) else np.asarray(task.shares)
    return np.array([available_rows(each) or 1 for each in members(task)], float)


def _flattened(tasks: Sequence[Task], shares: Array | None) -> Array | None:
    inner = [task.shares for task in tasks if isinstance(task, Mixture)]
    if not inner or all(each is None for each in (shares, *inner)):
        return shares
    if shares is None:
        raise ValueError("A mixture that holds another with shares needs shares of its own. Pass shares=.")
    xp = jnp if checks.is_traced((shares, inner)) else np
    parts = zip(xp.asarray(shares), map(_shares_of, tasks), strict=True)
    return as_array(xp.concatenate([share * own / own.sum() for share, own in parts]))
