"""What a stage settles on its own examples before it trains: μ, and its anchor's scale or decays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.folds import FOLDS, deal, negative_log_likelihood
from cl_theory._core import parameters
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params
from cl_theory._curriculum.anchors import Curvature, Rescaled
from cl_theory._solvers import tuning
from cl_theory._solvers.base import Batch
from cl_theory._solvers.batches import only_first
from cl_theory._solvers.choices import CrossValidated, LeaveOneOut
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.objective import held_out_loss
from cl_theory.tasks._objective import has_plain_loss, objective_of


class Choice(NamedTuple):
    """A row for each μ that is reported. `Curvature` has a column for each decay, and the others have one."""

    mus: Array
    scales: Array
    shares: Array


def choose(
    step: Any, batch: Batch, previous: Params, curvature: Any, fit: Callable[[Batch, Array, Array], Params]
) -> Choice:
    """`fit(batch, mu, scale)` trains the stage, for a solver that has no quicker way through the folds."""
    dtype, tuned = parameters.float_type(previous), isinstance(step.mu, LeaveOneOut | CrossValidated)
    anchor = step.anchor or Rescaled(1.0)
    mus = jnp.asarray(step.mu.candidates if tuned else step.mu, dtype).reshape(-1)
    scales = jnp.asarray(anchor.decay if isinstance(anchor, Curvature) else anchor.scales, dtype).reshape(-1)
    if not tuned and len(scales) == 1:
        return Choice(mus[:, None], jnp.broadcast_to(scales, (len(mus), 1)), jnp.ones((len(mus), 1), dtype))

    fold = _folds(step, batch)
    scores = lax.stop_gradient(_scores(step, batch, fold, previous, curvature, mus, scales, fit))
    mus = jnp.broadcast_to(mus, scores.shape)
    if tuned:
        best = jnp.argmin(scores, axis=1, keepdims=True)
        mus, scores = (jnp.take_along_axis(each, best, axis=1) for each in (mus, scores))
    loss, outputs = objective_of(step.task).loss, 1 if batch.y is None else batch.y[0].size
    nll = negative_log_likelihood(loss, scores.T, jnp.sum(batch.weights * (fold >= 0)), outputs)
    if isinstance(anchor, Curvature):
        return Choice(mus.T, jnp.broadcast_to(scales, mus.T.shape), anchor._shares(nll))
    best = (anchor._best(nll) if anchor.penalty is not None else jnp.argmin(scores, axis=0))[:, None]
    return Choice(jnp.take_along_axis(mus.T, best, axis=1), scales[best], jnp.ones(best.shape, dtype))


def _folds(step: Any, batch: Batch) -> Array:
    places, loss = jnp.arange(len(batch.x)), objective_of(step.task).loss
    if not isinstance(step.mu, CrossValidated):
        return places % FOLDS
    own = (places >= step.examples - step.own) & (places < step.examples)
    if not step.mu.stratified or loss is None:
        return jnp.where(own, places % step.mu.folds, -1)
    y = batch.y.argmax(axis=1) if batch.y.ndim > 1 else batch.y > 0 if loss.labels == "binary" else batch.y
    return jnp.where(own, deal(places, jnp.where(own, y, jnp.inf), step.mu.folds), -1)


def _scores(
    step: Any,
    batch: Batch,
    fold: Array,
    previous: Params,
    curvature: Any,
    mus: Array,
    scales: Array,
    fit: Any,
) -> Array:
    """The validation loss of each scale (rows) and μ (columns)."""
    batch, previous, curvature, mus, scales = lax.stop_gradient((batch, previous, curvature, mus, scales))
    folds = step.mu.folds if isinstance(step.mu, CrossValidated) else None
    pairs = tuple(grid.ravel() for grid in jnp.meshgrid(mus, scales))
    certified = isinstance(step.solver, Exact) and step.solver.radius is None and has_plain_loss(step.task)
    if not certified and not isinstance(step.mu, LeaveOneOut):
        return _by_training(step.task, batch, fold, folds or FOLDS, pairs, fit).reshape(len(scales), -1)

    loss, anchor = get_loss(step.task.loss), previous.reshape(len(previous), -1)
    rows = tuning.Rows(batch.x, batch.y.reshape(len(batch.x), -1).astype(anchor.dtype), batch.weights, fold)
    if not isinstance(step.anchor, Curvature):
        return lax.map(
            lambda c: tuning.path_scores(loss, tuning.Plain(rows, c * anchor, None, mus), folds), scales
        )
    anchors, curvatures = (lax.broadcast(each, pairs[0].shape) for each in (anchor, curvature))
    job = tuning.Curved(
        rows, anchors, None, jnp.minimum(pairs[0], 1e20) * jnp.sum(batch.weights), pairs[1], curvatures
    )
    return tuning.train(loss, job, folds=folds).score.reshape(len(scales), -1)


def _by_training(task: Any, batch: Batch, fold: Array, folds: int, pairs: Any, fit: Any) -> Array:
    def score(trial: tuple[Array, Array, Array]) -> Array:
        number, mu, scale = trial
        held, size = fold == number, -(-len(fold) // folds)
        # Solvers expect the rows that count to come first.
        kept = (batch.weights > 0) & ~held
        order, places = jnp.argsort(~kept, stable=True), jnp.argsort(~held, stable=True)[:size]
        params = fit(only_first(at_index(batch, order), jnp.sum(kept)), mu, scale)
        weights = batch.weights[places] * held[places]
        return jnp.sum(weights) * held_out_loss(task, batch, params, places, weights)

    count = len(pairs[0])
    trials = jnp.tile(jnp.arange(folds), count), *(jnp.repeat(each, folds) for each in pairs)
    return lax.map(score, trials).reshape(count, folds).sum(axis=1) / jnp.sum(batch.weights * (fold >= 0))
