"""Scores of how hard each training row is, for `paced` and for samplers. None of them reads a test row."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cl_theory._convex.folds import FOLDS, deal
from cl_theory._core import checks
from cl_theory._core.parameters import Params, float_type
from cl_theory._curriculum.draws import first_anchor, solver_key, threefry
from cl_theory._curriculum.prepare import check_stage
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.base import Batch, Solver
from cl_theory._solvers.batches import Source, only_first
from cl_theory._solvers.descent import is_stepwise
from cl_theory._solvers.descent_steps import Descending
from cl_theory.tasks import SelfLabelled, Task
from cl_theory.tasks._base import check_task
from cl_theory.tasks._objective import objective_of
from cl_theory.tasks._scoring import in_batches
from cl_theory.tasks._shapes import check_params
from cl_theory.tasks._tables import examples_at, table_length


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


def held_out_losses(task: Task, key: Array, solver: Solver, *, mu: float = 1e-4, folds: int = FOLDS) -> Array:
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
    return _held_out(task, key, solver, mu, rows, checks.whole("folds", folds, 2, rows))


def learning_times(
    task: Task, key: Array, solver: Solver, *, threshold: float = 0.693, checkpoints: int = 20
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
    if not is_stepwise(solver):
        raise ValueError("Only a descent learns rows one after another. Pass a cl.Descent without restarts.")
    count = min(checks.whole("checkpoints", checkpoints, 1), solver.steps)  # type: ignore[attr-defined]
    return _times(task, key, solver, checks.finite("threshold", threshold), rows, count)


def _rows(task: Task) -> int:
    check_task(task)
    if (rows := table_length(task)) is None or isinstance(task, SelfLabelled):
        raise ValueError(
            f"A {type(task).__name__} has no labelled rows to score. Use a Dataset or a FromLoss."
        )
    return rows


def _checked(task: Task, solver: Solver, mu: float) -> int:
    checks.member("solver", solver, Solver, "cl.Exact()")
    rows = _rows(task)
    check_stage(Stage(task, 2, mu), solver)
    return rows


def _batch(task: Task, numbers: Array, like: Params) -> Batch:
    return Batch(*examples_at(task, numbers), jnp.ones(len(numbers), float_type(like)))


@jax.jit
def _losses(task: Task, params: Params, numbers: Array) -> Array:
    objective = objective_of(task)
    return in_batches(
        lambda _, some: objective.losses(params, objective.rows(*examples_at(task, some), None), None)[0],
        numbers,
    )


@functools.partial(jax.jit, static_argnums=(4, 5))
def _held_out(task: Task, key: Array, solver: Solver, mu: Any, rows: int, folds: int) -> Array:
    order, anchor = jax.random.permutation(key, rows), first_anchor(task, None, key)
    fold = deal(order, None, folds)

    def add(number: Array, losses: Array) -> Array:
        held = fold == number
        numbers = order[jnp.argsort(held[order], stable=True)]
        batch = only_first(_batch(task, numbers, anchor), rows - jnp.sum(held))
        params = solver.fit(
            task, batch, anchor, jnp.asarray(mu, losses.dtype), solver_key(key, number)
        ).params
        return jnp.where(held, _losses(task, params, jnp.arange(rows)), losses)

    return lax.fori_loop(0, folds, add, jnp.zeros(rows, float_type(anchor)))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _times(task: Task, key: Array, solver: Any, threshold: Array, rows: int, count: int) -> Array:
    anchor, marks = first_anchor(task, None, key), np.arange(count + 2) * solver.steps // count
    source = Source(task, _batch(task, jnp.arange(rows), anchor), rows, solver.batch_size)
    descending = Descending(solver, (source,), solver_key(key, 0))

    def go_on(carry: tuple[Any, Array], span: tuple[Array, ...]) -> tuple[tuple[Any, Array], None]:
        state = descending.advance(carry[0], *span[:2])
        return (
            state,
            jnp.where(_losses(task, state.solution, jnp.arange(rows)) < threshold, carry[1], span[2]),
        ), None

    first = (
        descending.begin(anchor, anchor, jnp.zeros((), float_type(anchor))),
        jnp.full(rows, int(marks[1]), int),
    )
    return lax.scan(go_on, first, (marks[:-2], marks[1:-1], marks[2:]))[0][1]
