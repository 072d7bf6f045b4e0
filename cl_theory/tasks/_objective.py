"""What training needs to know of a task. Trainers see every task through this, and probe none themselves."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._core.losses import Loss, get_loss
from cl_theory._core.numerics import matmul, safe_divide
from cl_theory._core.parameters import Params

if TYPE_CHECKING:
    from cl_theory.tasks._base import Task

Rows = Any  # A pytree whose leaves share a leading axis: (x, y), or whatever a `FromLoss` was given.


class Losses(NamedTuple):
    """One loss a row. With `counts` it is a sum over so many tokens, and means are over all the tokens."""

    sums: Array
    counts: Array | None = None

    @property
    def per_row(self) -> Array:
        return self.sums if self.counts is None else safe_divide(self.sums, self.counts)

    def mean(self, weights: Array | None = None) -> Array:
        """The mean of weight times loss. The weights are not normalised, so doubling them doubles it."""
        total = jnp.mean(self.sums if weights is None else weights * self.sums)
        if self.counts is None:
            return total
        if weights is None:
            return safe_divide(total, jnp.mean(self.counts))
        return safe_divide(total * jnp.mean(weights), jnp.mean(weights * self.counts))


class Objective(NamedTuple):
    """A task's loss.

    Attributes:
        losses: Takes parameters, rows and a key, which is None when scoring. Gives the losses, and the
            parameters with their state as the pass leaves it.
        loss: The loss of a prediction and a label, if the rows are inputs and labels.
        predict: Those predictions.
        linear: Whether they are x @ params.
        plain: Whether `losses` is no more than the loss of those, which is a problem for `cl.solve`.
    """

    losses: Callable[[Params, Rows, Array | None], tuple[Losses, Params]]
    loss: Loss | None = None
    predict: Any = None
    linear: bool = False
    plain: bool = False


class HasObjective:
    """A task that states its own objective."""

    def _objective(self) -> Objective:
        raise NotImplementedError


class HasTrainingLoss(HasObjective):
    """One of our tasks whose `training_loss` takes a key of None for evaluation mode."""

    training_loss: Callable[..., tuple[Array, Params]]

    def _objective(self) -> Objective:
        def losses(params: Params, rows: Rows, key: Array | None) -> tuple[Losses, Params]:
            values, params = self.training_loss(params, rows[0], rows[1], key)
            return Losses(values), params

        return labelled(self)._replace(losses=losses)


def objective_of(task: "Task") -> Objective:
    return task._objective() if isinstance(task, HasObjective) else labelled(task)


def labelled(task: Any) -> Objective:
    """That of a task whose rows are inputs and labels, from the optional members of `Task`."""
    loss = get_loss(task.loss)
    own_predict, own_loss = getattr(task, "predict", None), getattr(task, "training_loss", None)
    predict = own_predict or (lambda params, x: matmul(x, params))

    def losses(params: Params, rows: Rows, key: Array | None) -> tuple[Losses, Params]:
        if own_loss is not None:
            values, params = own_loss(params, *rows, jax.random.key(0) if key is None else key)
            return Losses(values), params
        p = predict(params, rows[0])
        return Losses(loss.value(p, loss.encode(rows[1], p))), params

    linear = own_predict is None
    return Objective(losses, loss, predict, linear, linear and own_loss is None)


def is_linear(task: "Task") -> bool:
    return objective_of(task).linear


def has_plain_loss(task: "Task") -> bool:
    return objective_of(task).plain
