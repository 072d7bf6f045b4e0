"""Scoring a stage's result."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cl_theory._core import parameters
from cl_theory._core.holdout import Numbers
from cl_theory._core.intervals import HALVES
from cl_theory._core.losses import Loss
from cl_theory._core.parameters import Params
from cl_theory.tasks import Score, Task
from cl_theory.tasks._base import is_built_in
from cl_theory.tasks._objective import objective_of
from cl_theory.tasks._scoring import is_scored_by_row
from cl_theory.tasks._shuffle import mix


class Scores(NamedTuple):
    error: Array
    risk: Array
    excess_risk: Array
    anchor_distance: Array


class Guided(NamedTuple):
    """What tuning goes by, the risk that breaks its ties, and the error itself."""

    guide: Array
    risk: Array
    error: Array


def guided(task: Task, params: Params) -> Guided:
    if not (is_built_in(task) and is_scored_by_row(task) and gives_chances(objective_of(task).loss)):
        error, risk, _ = evaluate(task, params)
        return Guided(error, risk, error)
    rows = task.score_rows(params)  # type: ignore[attr-defined]
    error, risk, _ = rows.mean()
    return Guided(softened(error, rows.loss, rows.loss_weights), risk, error)


def softened(error: Numbers, losses: Numbers, weights: Numbers) -> Numbers:
    """A few rows' error is coarse, so the chance that is given to a wrong class has an equal say.

    The risk itself would stop training too soon: it rises with confidence, long before the error does.
    """
    wrong = -losses.__array_namespace__().expm1(-losses)
    return (error + (weights * wrong).sum(axis=-1) / weights.sum()) / 2


def gives_chances(loss: Loss | None) -> bool:
    return loss is not None and loss.name in ("logistic", "softmax")


def evaluate(task: Task, params: Params) -> Score:
    return Score(*(value.astype(parameters.float_type(params)) for value in task.evaluate(params)))


def score(task: Task, params: Params, previous: Params) -> Scores:
    return Scores(*evaluate(task, params), parameters.distance(params, previous))


def score_with_half(task: Task, params: Params, previous: Params, seed: Array) -> Array:
    """The fields of `Scores`, and then the error and the risk on this seed's half of the test rows."""
    if not is_scored_by_row(task):
        scores = score(task, params, previous)
        return jnp.stack([*scores, *scores[:2]])
    rows = task.score_rows(params)  # type: ignore[attr-defined]
    salt = mix(seed.astype(jnp.uint32) % HALVES + 1)
    half, whole = rows.mean(mix(jnp.arange(len(rows.loss), dtype=jnp.uint32) + salt) >> 31 == 1), rows.mean()
    own = whole if is_built_in(task) else task.evaluate(params)
    # A half of very few rows may have none.
    halves = [own[i] + jnp.nan_to_num(half[i] - whole[i]) for i in range(2)]
    return jnp.stack(
        [*own, parameters.distance(params, previous), *halves], dtype=parameters.float_type(previous)
    )
