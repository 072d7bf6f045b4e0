"""What each training row did to a loss, by one gradient through training."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import Distinct, as_array, distinct, pytree, unchecked
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.run import check_run, trained_params
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.one_piece import AnySolver
from cl_theory.tasks import Dataset, Score, Task
from cl_theory.tasks._base import example_like
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import Losses, Rows, objective_of
from cl_theory.tasks._rows import all_on_device, by_position, count_rows
from cl_theory.tasks._scoring import in_batches
from cl_theory.tasks._tables import table_of


def influence(
    curriculum: Curriculum,
    rows: Rows,
    key: Array,
    solver: AnySolver | None = None,
    *,
    init: Params | None = None,
) -> list[Array]:
    """The derivative of the mean loss on `rows` by each training row's weight, for one run.

    A row below zero helped, and one above zero did harm. Dropping some rows changes the loss by about the
    sum of their values, with the sign turned. A row that the run never drew has zero, as has a copy of a test
    row. The derivative is exact, and costs about five runs. With ReLU, small batches or a long run it can be
    exact and yet say little about dropping the row.

    It is the metagradient of [Engstrom et al. (2025)](https://arxiv.org/abs/2503.13751).

    Args:
        curriculum: The stages. Any weights that they have are the point at which the derivative is taken.
        rows: Examples of the last task, as `(x, y)` or as a `FromLoss`'s own pytree. If the result is to
            choose what is trained on, these must not be test rows.
        key: As in `cl.run`.
        solver: As in `cl.run`.
        init: As in `cl.run`.

    Returns:
        An array for each stage, laid out as `Stage(weights=)` takes them. It suits a sampler's `difficulty`
        as it is, and `effect < 0` gives weights that keep the helpful rows.

    Example:
        >>> x, y = jnp.ones((3, 1)), jnp.array([1.0, 1.0, -5.0])
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.Dataset(x, y, 2 * x, y, loss="squared"))])
        >>> (effect,) = cl.design.influence(curriculum, (x[:1], y[:1]), jax.random.key(0))
        >>> print(effect > 0)
        [False False  True]
    """
    key, init = check_run(curriculum, key, init)
    if any(stage.source is not None for stage in curriculum):
        raise ValueError(
            "A source of your own has no rows to weigh. Differentiate cl.run by its own numbers."
        )
    target = members(curriculum.stages[-1].task)[-1]
    effects = effects_on(_MeanLoss(target, _as_taken(target, rows)), curriculum, key, solver, init)
    if (dropped := getattr(curriculum, "_dropped", None)) is None:
        return effects
    return list(map(_as_given, effects, curriculum, dropped))


def _as_given(effect: Array, stage: Stage, dropped: list[np.ndarray | None]) -> Array:
    """With a zero for each row that the curriculum has left out, so that the user's own numbers hold."""
    places = [
        span.start + own - np.arange(len(own))
        for span, own in zip(stage._spans(), dropped, strict=True)
        if own is not None
    ]
    return jnp.insert(effect, np.concatenate(places), 0) if places else effect


@pytree
class _MeanLoss:
    task: Task
    rows: Rows

    def evaluate(self, params: Params) -> Score:
        def losses(_: Array, positions: Array) -> Losses:
            return objective_of(self.task).losses(params, at_index(self.rows, positions), None)[0]

        mean = in_batches(losses, jnp.arange(count_rows("rows", self.rows))).mean()
        return Score(mean, mean, jnp.full_like(mean, jnp.nan))


def effects_on(
    scoring: Task | _MeanLoss,
    curriculum: Curriculum,
    key: Array,
    solver: AnySolver | None,
    init: Params | None,
) -> list[Array]:
    weights = [
        np.ones(stage._spans()[-1].stop) if stage.weights is None else stage.weights for stage in curriculum
    ]
    return _effects(list(map(as_array, weights)), distinct((scoring, curriculum, solver, init)), key)


@jax.jit
@jax.grad
def _effects(weights: list[Array], fixed: Distinct, key: Array) -> Array:
    scoring, curriculum, solver, init = fixed.tree
    stages = tuple(unchecked(stage, weights=own) for stage, own in zip(curriculum, weights, strict=True))
    return scoring.evaluate(trained_params(unchecked(curriculum, stages=stages), key, solver, init)).risk


def _as_taken(task: Task, rows: Rows) -> Rows:
    """In the form that the task's loss takes."""
    like = example_like(task)
    if objective_of(task).loss is None:
        rows, like = by_position(rows), like[0]
        count_rows("rows", rows)
    elif not isinstance(rows, tuple | list) or len(rows) != 2:
        raise ValueError("rows must be a pair (x, y) of the last task's examples.")
    else:
        x, y = checks.table(rows[0], rows[1], flat=False)
        fits = np.prod(x.shape[1:]) == np.prod(like[0].shape[1:])
        x, y = x.reshape(len(x), *like[0].shape[1:]) if fits else x, y.astype(like[1].dtype)
        rows = (
            x.astype(like[0].dtype),
            table._targets(y) if isinstance(table := table_of(task), Dataset) else y,
        )
    found, wanted = (jax.tree.map(lambda leaf: leaf.shape[1:], each) for each in (rows, like))
    if found != wanted:
        raise ValueError(
            f"Each of rows has the shapes {found}, but the last task's have {wanted}. Pass its own."
        )
    return all_on_device(rows)
