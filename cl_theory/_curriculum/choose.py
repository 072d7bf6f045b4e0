"""What a stage settles on its own examples before it trains: μ, and its anchor's scale or decays."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.folds import negative_log_likelihood
from cl_theory._core import parameters
from cl_theory._core.holdout import FOLDS, deal
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import Count
from cl_theory._core.parameters import Params
from cl_theory._curriculum.anchors import Curvature, Rescaled
from cl_theory._solvers import tuning
from cl_theory._solvers.choices import CrossValidated, LeaveOneOut, Mu
from cl_theory._solvers.problem import Validation
from cl_theory._solvers.table import Table
from cl_theory.tasks._objective import objective_of

Fit = Callable[[Table, Array, Array], Params]  # Trains the stage on these rows, with this μ and this scale.


class Choice(NamedTuple):
    """A row for each μ that is reported. `Curvature` has a column for each decay, and the others have one."""

    mus: Array
    scales: Array
    shares: Array


def choose(
    mu: Mu,
    anchor: Rescaled | Curvature | None,
    table: Table,
    own: Count,
    previous: Params,
    curvature: Array | None,
    fit: Fit | None,
) -> Choice:
    """Only the table's last `own` rows are held out. Without `fit`, the certified solver validates."""
    dtype, tuned = parameters.float_type(previous), isinstance(mu, LeaveOneOut | CrossValidated)
    anchor = anchor or Rescaled(1.0)
    mus = jnp.asarray(mu.candidates if isinstance(mu, LeaveOneOut | CrossValidated) else mu, dtype).reshape(
        -1
    )
    scales = jnp.asarray(anchor.decay if isinstance(anchor, Curvature) else anchor.scales, dtype).reshape(-1)
    if not tuned and len(scales) == 1:
        return Choice(mus[:, None], jnp.broadcast_to(scales, (len(mus), 1)), jnp.ones((len(mus), 1), dtype))

    table, previous, curvature, candidates = lax.stop_gradient((table, previous, curvature, (mus, scales)))
    fold, folds = _folds(mu, table, own), mu.folds if isinstance(mu, CrossValidated) else None
    if fit is None or isinstance(mu, LeaveOneOut):
        curvature = curvature if isinstance(anchor, Curvature) else None
        scores = _by_solving(table, fold, folds, previous, curvature, *candidates)
    else:
        scores = lax.stop_gradient(_by_training(table, fold, folds or FOLDS, *candidates, fit))
    mus = jnp.broadcast_to(mus, scores.shape)
    if tuned:
        best = jnp.argmin(scores, axis=1, keepdims=True)
        mus, scores = (jnp.take_along_axis(each, best, axis=1) for each in (mus, scores))
    loss, places = objective_of(table.task).loss, jnp.arange(table.capacity)
    outputs = 1 if loss is None else table.take(places[:1])[0][1].size
    nll = negative_log_likelihood(loss, scores.T, jnp.sum((places < table.count) & (fold >= 0)), outputs)
    if isinstance(anchor, Curvature):
        return Choice(mus.T, jnp.broadcast_to(scales, mus.T.shape), anchor._shares(nll))
    best = (anchor._best(nll) if anchor.penalty is not None else jnp.argmin(scores, axis=0))[:, None]
    return Choice(jnp.take_along_axis(mus.T, best, axis=1), scales[best], jnp.ones(best.shape, dtype))


def _folds(mu: Mu, table: Table, own_rows: Count) -> Array:
    places, loss = jnp.arange(table.capacity), objective_of(table.task).loss
    if not isinstance(mu, CrossValidated):
        return places % FOLDS
    own = (places >= table.count - own_rows) & (places < table.count)
    if not mu.stratified or loss is None:
        return jnp.where(own, places % mu.folds, -1)
    y = table.take(places)[0][1]
    y = y.argmax(axis=1) if y.ndim > 1 else y > 0 if loss.labels == "binary" else y
    return jnp.where(own, deal(places, jnp.where(own, y, jnp.inf), mu.folds), -1)


def _by_solving(
    table: Table,
    fold: Array,
    folds: int | None,
    previous: Array,
    curvature: Array | None,
    mus: Array,
    scales: Array,
) -> Array:
    """The validation loss of each scale (rows) and μ (columns)."""
    loss, anchor = get_loss(table.task.loss), previous.reshape(len(previous), -1)
    batch = table.batch(anchor.dtype)
    rows = tuning.Rows(batch.x, batch.y.reshape(len(batch.x), -1).astype(anchor.dtype), batch.weights, fold)
    mus = mus / table.mean_weight(batch)
    if curvature is None:
        return lax.map(
            lambda c: tuning.path_scores(loss, tuning.Plain(rows, c * anchor, None, mus), folds), scales
        )
    each_mu, each_decay = (grid.ravel() for grid in jnp.meshgrid(mus, scales))
    anchors, curvatures = (lax.broadcast(each, each_mu.shape) for each in (anchor, curvature))
    ridges = jnp.minimum(each_mu, 1e20) * jnp.sum(batch.weights)
    job = tuning.Curved(rows, anchors, None, ridges, each_decay, curvatures)
    return tuning.train(loss, job, folds=folds).score.reshape(len(scales), -1)


def _by_training(table: Table, fold: Array, folds: int, mus: Array, scales: Array, fit: Fit) -> Array:
    """The same, by training once for each fold and candidate."""
    real = jnp.arange(table.capacity) < table.count

    def score(trial: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        number, mu, scale = trial
        held, size = real & (fold == number), -(-table.capacity // folds)
        # Solvers expect the rows that count to come first.
        order, places = jnp.argsort(~real | held, stable=True), jnp.argsort(~held, stable=True)[:size]
        params = fit(table.without_last(jnp.sum(held)).reordered(order), mu, scale)
        loss, failures = Validation(table, places, held[places]).loss(params)
        return jnp.where(jnp.any(held), jnp.sum(held) * loss, 0), failures

    pairs = [grid.ravel() for grid in jnp.meshgrid(mus, scales)]
    trials = jnp.tile(jnp.arange(folds), len(pairs[0])), *(jnp.repeat(each, folds) for each in pairs)
    losses, failures = (each.reshape(len(scales), -1, folds).sum(axis=2) for each in lax.map(score, trials))
    return jnp.where(failures > failures.min(), jnp.inf, losses / jnp.sum(real & (fold >= 0)))
