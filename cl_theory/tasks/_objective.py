"""What training needs to know of a task. Solvers see every task through this, and probe none themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from cl_theory._core.losses import Loss, get_loss
from cl_theory._core.numerics import matmul
from cl_theory._core.parameters import Params

Rows = Any  # A pytree whose leaves share a leading axis.


def _indexed(x: Array, y: Array, positions: Array | None) -> Rows:
    return (x, y) if positions is None else (x[positions], y[positions])


class Objective(NamedTuple):
    """One loss a row, over any pytree of rows.

    Attributes:
        losses: Takes parameters, rows and a key, which is None when scoring. Gives the losses, and the
            parameters with their state as the pass leaves it.
        draw: Takes a key and n, and gives the x and y of a `Batch`.
        rows: Takes those and some positions, or None for all, and gives the rows.
        loss: The loss of a prediction and a label, if the rows are inputs and labels.
        predict: Those predictions.
        linear: Whether they are x @ params.
        plain: Whether `losses` is no more than the loss of those, which is a problem for `cl.solve`.
    """

    losses: Callable[[Params, Rows, Array | None], tuple[Array, Params]]
    draw: Callable[[Array, int], tuple[Any, Any]]
    rows: Callable[[Any, Any, Array | None], Rows] = _indexed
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
        return labelled(self)._replace(
            losses=lambda params, rows, key: self.training_loss(params, rows[0], rows[1], key)
        )


def objective_of(task: Any) -> Objective:
    return task._objective() if isinstance(task, HasObjective) else labelled(task)


def labelled(task: Any) -> Objective:
    """That of a task whose rows are inputs and labels, from the optional members of `Task`."""
    loss, own_predict, own_loss = (
        get_loss(task.loss),
        *(getattr(task, n, None) for n in ("predict", "training_loss")),
    )
    predict = own_predict or (lambda params, x: matmul(x, params))

    def losses(params: Params, rows: Rows, key: Array | None) -> tuple[Array, Params]:
        if own_loss is not None:
            return own_loss(params, *rows, jax.random.key(0) if key is None else key)
        p = predict(params, rows[0])
        return loss.value(p, loss.encode(rows[1], p)), params

    linear = own_predict is None
    return Objective(losses, task.sample, _indexed, loss, predict, linear, linear and own_loss is None)


def is_linear(task: Any) -> bool:
    return objective_of(task).linear


def has_plain_loss(task: Any) -> bool:
    return objective_of(task).plain
