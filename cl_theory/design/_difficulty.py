"""Scores of how hard each training row is, for `paced` and for samplers. None of them reads a test row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cl_theory._core import checks
from cl_theory._core.holdout import FOLDS, deal
from cl_theory._core.parameters import Params, float_type
from cl_theory._curriculum.draws import first_anchor, solver_key, threefry
from cl_theory._curriculum.prepare import check_stage
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers import base
from cl_theory._solvers.base import Running, Trainer
from cl_theory._solvers.one_piece import AnySolver, as_trainer, takes_steps
from cl_theory._solvers.table import Drawn, Table
from cl_theory._solvers.validation import problem_for
from cl_theory.tasks import SelfLabelled, Task
from cl_theory.tasks._base import check_task
from cl_theory.tasks._objective import is_linear, objective_of
from cl_theory.tasks._scoring import in_batches
from cl_theory.tasks._shapes import check_params
from cl_theory.tasks._tables import rows_at, table_length


def teacher_losses(task: Task, params: Params) -> Array:
    """Each training row's loss under a given model, as in [Hacohen and Weinshall (2019)](https://arxiv.org/abs/1904.03626).

    Args:
        task: A `Dataset`, a `Network` on one, or a `FromLoss`. Its model is the teacher's, not the student's.
        params: The teacher, best trained on other rows.

    Returns:
        One loss for each of the task's training rows, in their order.

    Example:
        >>> task = cl.tasks.Dataset([[1.0], [2.0]], [1.0, 0.0], [[0.0]], [0.0], loss="squared")
        >>> print(cl.design.teacher_losses(task, jnp.ones(1)))
        [0. 2.]
    """
    return _losses(task, check_params("params", params, [task]), np.arange(_rows(task)))


def held_out_losses(
    task: Task, key: Array, solver: AnySolver, *, mu: float = 1e-4, folds: int = FOLDS
) -> Array:
    """Each training row's loss under a model that was trained on the other folds. Wrong labels stand out.

    Args:
        task: A `Dataset`, a `Network` on one, or a `FromLoss`.
        key: Decides the folds and the training.
        solver: Trains each fold's model, from the task's first anchor.
        mu: That anchor's strength.
        folds: Their number.

    Returns:
        One loss for each of the task's training rows, in their order.

    Example:
        >>> x = jnp.linspace(-1, 1, 20)[:, None]
        >>> task = cl.tasks.Dataset(x, (x[:, 0] > 0).at[1].set(True), x, x[:, 0] > 0)
        >>> print(cl.design.held_out_losses(task, jax.random.key(0), cl.Exact()).argmax())
        1
    """
    rows, key = _checked(task, solver, mu), threefry(checks.key(key))
    return _held_out(task, key, as_trainer(solver), mu, rows, checks.whole("folds", folds, 2, rows))


def learning_times(
    task: Task, key: Array, solver: AnySolver, *, threshold: float = 0.693, checkpoints: int = 20
) -> Array:
    """When each training row is learnt: the update from which its loss stays below a threshold.

    This is the learning speed of [Jiang et al. (2021)](https://arxiv.org/abs/2002.03206).

    Args:
        task: A `Dataset`, a `Network` on one, or a `FromLoss`.
        key: Decides the training.
        solver: A `cl.Descent`, which trains one model on all the rows with no anchor.
        threshold: The default is log 2, below which the right class has over half of the probability.
        checkpoints: How often the rows are scored.

    Returns:
        For each of the task's training rows, a number of updates. One that is never learnt gets one
        interval more than there are.

    Example:
        >>> task = cl.tasks.Dataset([[2.0], [0.5], [1.0]], [1, 1, 0], [[1.0]], [1])
        >>> solver = cl.Descent(optax.sgd(0.1), 100)
        >>> print(cl.design.learning_times(task, jax.random.key(0), solver, threshold=0.6, checkpoints=10))
        [ 10  30 110]
    """
    rows, key = _checked(task, solver, 0.0), threefry(checks.key(key))
    if not takes_steps(trainer := as_trainer(solver)):
        raise ValueError("Only a descent learns rows one after another. Pass a cl.Descent.")
    count = min(checks.whole("checkpoints", checkpoints, 1), trainer.steps)
    return _times(task, key, trainer, checks.finite("threshold", threshold), rows, count)


def _rows(task: Task) -> int:
    check_task(task)
    if (rows := table_length(task)) is None or isinstance(task, SelfLabelled):
        raise ValueError(
            f"A {type(task).__name__} has no labelled rows to score. Use a Dataset or a FromLoss."
        )
    return rows


def _checked(task: Task, solver: AnySolver, mu: float) -> int:
    rows = _rows(task)
    check_stage(Stage(task, 2, mu), as_trainer(solver))
    return rows


def _table(task: Task, numbers: Array, trainer: Trainer, like: Params) -> Table:
    if getattr(trainer, "batch_size", None):
        return Table(task, (Drawn(None, numbers),), len(numbers), len(numbers))
    rows = rows_at(task, numbers)
    rows = (rows[0].astype(float_type(like)), rows[1]) if is_linear(task) else rows
    return Table(task, (Drawn(rows),), len(numbers), len(numbers))


@jax.jit
def _losses(task: Task, params: Params, numbers: Array) -> Array:
    objective = objective_of(task)
    return in_batches(lambda _, some: objective.losses(params, rows_at(task, some), None)[0].per_row, numbers)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _held_out(task: Task, key: Array, trainer: Trainer, mu: float, rows: int, folds: int) -> Array:
    order, anchor = jax.random.permutation(key, rows), first_anchor(task, None, key)
    fold = deal(order, None, folds)

    def add(number: Array, losses: Array) -> Array:
        held = fold == number
        table = _table(task, order[jnp.argsort(held[order], stable=True)], trainer, anchor)
        table = table.without_last(jnp.sum(held)).reordered()
        problem = problem_for(trainer, table, anchor, jnp.asarray(mu, losses.dtype), solver_key(key, number))
        params = base.solution(trainer, problem, base.train(trainer, problem))
        return jnp.where(held, _losses(task, params, jnp.arange(rows)), losses)

    return lax.fori_loop(0, folds, add, jnp.zeros(rows, float_type(anchor)))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _times(task: Task, key: Array, trainer: Trainer, threshold: Array, rows: int, count: int) -> Array:
    anchor, marks = first_anchor(task, None, key), np.arange(count + 2) * trainer.steps // count
    table, mu = _table(task, jnp.arange(rows), trainer, anchor), jnp.zeros((), float_type(anchor))
    problem = problem_for(trainer, table, anchor, mu, solver_key(key, 0), validates=False)

    def go_on(
        carry: tuple[Running, Array], span: tuple[np.ndarray, ...]
    ) -> tuple[tuple[Running, Array], None]:
        running = base.advance(trainer, problem, carry[0], *map(jnp.asarray, span[:2]))
        losses = _losses(task, base.solution(trainer, problem, running), jnp.arange(rows))
        return (running, jnp.where(losses < threshold, carry[1], span[2])), None

    first = base.begin(trainer, problem), jnp.full(rows, int(marks[1]), int)
    return lax.scan(go_on, first, (marks[:-2], marks[1:-1], marks[2:]))[0][1]
