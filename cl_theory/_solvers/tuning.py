"""Validating a linear stage's μ and anchor on its own rows, for a `Stage` and for `compare`'s arms alike.

Parameters are (d, k). A job with an `own_share` has its intercept in row 0.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex import hessian
from cl_theory._convex.folds import fold_weights, held_out_loss
from cl_theory._convex.path import fit_path
from cl_theory._convex.problem import Fit, QuadraticPenalty
from cl_theory._convex.quasi_newton import SMALL
from cl_theory._convex.ridge import decompose, moments, sum_by_blocks
from cl_theory._core import linalg
from cl_theory._core.holdout import FOLDS
from cl_theory._core.losses import Loss, SmoothLoss
from cl_theory._core.numerics import any_lane, matmul, row_sums
from cl_theory._core.programs import program

RIDGES = (0.03, 0.3, 3.0, 30.0, 300.0)
MIN_MU = 1e-5  # float32 cannot certify much less on standardised features.
MANY_ROWS = 20_000  # Above this, one held-out fifth is validation enough.


class Rows(NamedTuple):
    """Examples, padded with weight 0. Those with a fold of 0 or more are the ones that tuning scores."""

    x: Any
    y: Any
    weights: Any
    fold: Any


class Plain(NamedTuple):
    """A stage anchored at `anchor` + `own_share` · (its own best constant), with μ chosen from `mus`."""

    rows: Rows
    anchor: Any
    own_share: Any
    mus: Any


class Path(NamedTuple):
    """As `Plain`, but nothing is validated or chosen: the result has a fit for each of `mus`."""

    rows: Rows
    anchor: Any
    own_share: Any
    mus: Any


class Past(NamedTuple):
    """The curvature of earlier stages as their rows, with each candidate's weight and curvature for each."""

    x: Any
    weights: Any
    curvature: Any


class Curved(NamedTuple):
    """A stage under the curvature anchor, for several candidates. `ridge` is μ times the number of rows.

    The ridge is centred on decay · anchor + (1 − decay) · own_share · (the stage's own best constant).
    `curvature` is a matrix for each candidate, or a `Past`. The result then has its own rows' alone.
    """

    rows: Rows
    anchor: Any
    own_share: Any
    ridge: Any
    decay: Any
    curvature: Any


Job = Plain | Path | Curved


class Tuned(NamedTuple):
    """`score` is the validation loss. `curvature` is what a curved stage passes on."""

    params: Any
    score: Any
    mu: Any
    converged: Any
    curvature: Any = None


def has_fallback(loss: Loss, job: Job) -> bool:
    """Whether to try a first-order solver, which saves compiling but wastes its time if it fails."""
    return isinstance(loss, SmoothLoss) and loss.name != "squared" and job.rows.x.size <= SMALL


def train(loss: Loss, job: Job, first_order: bool = False, folds: int | None = None) -> Tuned:
    """With `first_order`, `converged` says whether every fit did, and not only the one that is kept."""
    if isinstance(job, Path):
        return _path(loss, job, first_order)
    if loss.name == "squared":
        return _curved_squares(loss, job) if isinstance(job, Curved) else _plain_squares(loss, job)
    kept, held = fold_weights(
        job.rows.weights, job.rows.fold, folds or (1 if len(job.rows.x) > MANY_ROWS else FOLDS)
    )
    fit: Any = _curved if isinstance(job, Curved) else _plain
    return fit(loss, job, jnp.vstack([kept, job.rows.weights]), held, first_order)


def path_scores(loss: Loss, job: Plain, folds: int | None) -> Array:
    """The validation loss for each μ. With no `folds`, the squared loss leaves one row out at a time."""
    if loss.name == "squared" and folds is None:
        return _left_out(job, job.anchor, standardised=False)[0]
    return _in_folds(loss, job, *fold_weights(job.rows.weights, job.rows.fold, folds or FOLDS), False)[0]


@functools.partial(program, static_argnums=0)
def fold_scores(loss: Loss, rows: Rows, params: Array) -> Array:
    """The validation loss of each candidate, for parameters of shape (folds, candidates, d, k)."""
    y = rows.y if loss.name == "squared" else rows.y[:, 0]
    params = jax.vmap(jax.vmap(functools.partial(_for_solver, loss)))(params)
    return held_out_loss(loss, rows.x, y, fold_weights(rows.weights, rows.fold, len(params))[1], params)


def curvature_penalty(anchor: Array, curvature: Array, decay: Array, rows: Array) -> QuadraticPenalty:
    return QuadraticPenalty(decay / rows * curvature, anchor)


@functools.partial(program, static_argnums=0)
def summed_hessian(loss: Loss, rows: Rows, params: Array) -> Array:
    y, w = rows.y if loss.name == "squared" else rows.y[:, 0], _for_solver(loss, params)
    return hessian.dense(loss, rows.x, loss.encode(y, w), rows.weights, w)


def _centred(loss: Loss, rows: Rows, weights: Array, anchor: Array, own_share: Array | None) -> Array:
    """Add to the intercept `own_share` times the constant that fits these rows: a mean, or a base rate."""
    if own_share is None:
        return anchor
    if loss.labels == "real":
        return anchor.at[0].add(own_share * matmul(weights, rows.y) / jnp.sum(weights))
    classes = jnp.arange(max(anchor.shape[1], 2), dtype=rows.y.dtype)
    logs = jnp.log(matmul(weights, (rows.y == classes).astype(weights.dtype)) + 0.5)
    constant = logs - jnp.mean(logs) if loss.labels == "classes" else jnp.diff(logs)
    # A hinge's margin ends at 1, so its constant is 2p − 1 and not the log odds.
    return anchor.at[0].add(own_share * (jnp.tanh(constant / 2) if "hinge" in loss.name else constant))


def _mean_shift(rows: Rows) -> Array:
    """How the mean of the labels changes when each row is left out."""
    share = rows.weights / jnp.sum(rows.weights)
    return (share / jnp.maximum(1 - share, 1e-6))[:, None] * (matmul(share, rows.y) - rows.y)


def _left_out(job: Plain, anchor: Array, standardised: bool) -> tuple[Array, Callable[[Array], Array]]:
    """The leave-one-out loss for each μ, and a function from μ to the solution."""
    x, y, weights, fold = job.rows
    residual, outputs, scored = y - matmul(x, anchor), y.shape[1], weights * (fold >= 0)
    if job.own_share is not None:
        # Leaving a row out also moves the mean that the anchor holds. The column of ones carries that along.
        residual = jnp.column_stack([residual, jnp.ones(len(x), x.dtype)])
    ridge = decompose(x, weights, residual, standardised)

    def squares(scored: Array, x: Array, residual: Array, shift: Array) -> Array:
        errors = ridge.left_out(x, scored, residual, job.mus)
        if job.own_share is not None:
            errors = errors[:, :-1] - job.own_share * shift[:, :, None] * errors[:, -1:]
        return matmul((scored > 0).astype(x.dtype), jnp.sum(errors**2, axis=1))

    arrays = scored, x, residual, _mean_shift(job.rows)
    total = sum_by_blocks(squares, *arrays) if ridge.basis is None else squares(*arrays)
    return total * ridge.total / jnp.sum(scored) / 2, lambda mu: anchor + ridge.step(mu)[:, :outputs]


def _path(loss: Loss, job: Path, first_order: bool) -> Tuned:
    x, y, weights, _ = job.rows
    anchor = _centred(loss, job.rows, weights, job.anchor, job.own_share)
    if loss.name == "squared":
        params = anchor + jax.vmap(decompose(x, weights, y - matmul(x, anchor), True).step)(job.mus)
        return Tuned(params, None, job.mus, jnp.isfinite(params).all(axis=(1, 2)))
    start = _for_solver(loss, anchor)
    fits = fit_path(loss, x, y[:, 0], weights, start, job.mus, None, None, first_order=first_order)
    return Tuned(fits.params.reshape(-1, *anchor.shape), None, job.mus, fits.converged)


def _plain_squares(loss: Loss, job: Plain) -> Tuned:
    scores, solve = _left_out(
        job, _centred(loss, job.rows, job.rows.weights, job.anchor, job.own_share), True
    )
    params = solve(mu := job.mus[jnp.argmin(scores)])
    return Tuned(params, jnp.min(scores), mu, jnp.all(jnp.isfinite(params)))


def _curved_squares(loss: Loss, job: Curved) -> Tuned:
    x, y, weights, fold = job.rows
    (gram, moment), scored, shift = moments(x, weights, y), weights * (fold >= 0), _mean_shift(job.rows)

    def one(candidate: tuple[Array, ...]) -> Tuned:
        anchor, ridge, decay, curvature = candidate
        own_share, total = _decayed(job.own_share, decay), gram + decay * curvature
        ridge = jnp.maximum(ridge, MIN_MU * jnp.sum(weights))
        lower = hessian.cholesky(total, ridge, jnp.bool_(True))
        offset = ridge * (_centred(loss, job.rows, weights, decay * anchor, own_share) - anchor)
        params = anchor + linalg.cho_solve(lower, moment - matmul(gram, anchor) + offset)

        def squares(inverse: Array, scored: Array, x: Array, y: Array, shift: Array) -> Array:
            solved, errors = matmul(x, inverse), y - matmul(x, params)
            errors -= 0 if own_share is None else own_share * ridge * shift * solved[:, :1]
            errors /= jnp.maximum(1 - scored * row_sums(x * solved), 1e-6)[:, None]
            return jnp.sum(scored[:, None] * errors**2)

        def left_out() -> Array:
            inverse = linalg.cho_solve(lower, jnp.eye(len(lower), dtype=x.dtype))
            return (
                sum_by_blocks(functools.partial(squares, inverse), scored, x, y, shift) / jnp.sum(scored) / 2
            )

        score = lax.cond(any_lane(scored > 0), left_out, lambda: jnp.zeros((), x.dtype))
        return Tuned(params, score, ridge / jnp.sum(weights), jnp.all(jnp.isfinite(params)), total)

    return lax.map(one, (job.anchor, job.ridge, job.decay, job.curvature))


def _decayed(own_share: Array | None, decay: Array) -> Array | None:
    return None if own_share is None else (1 - decay) * own_share


def _for_solver(loss: Loss, params: Array) -> Array:
    return params if loss.name in ("softmax", "squared") else params[:, 0]


def _in_folds(loss: Loss, job: Plain, kept: Array, held: Array, first_order: bool) -> tuple[Array, Fit]:
    """The validation loss for each μ, and the fits with each row of `kept` as weights."""
    x, y = job.rows.x, job.rows.y if loss.name == "squared" else job.rows.y[:, 0]

    def fit(weights: Array) -> Fit:
        anchor = _for_solver(loss, _centred(loss, job.rows, weights, job.anchor, job.own_share))
        return fit_path(loss, x, y, weights, anchor, job.mus, None, None, first_order=first_order)

    fits = jax.vmap(fit)(kept)
    return held_out_loss(loss, x, y, held, fits.params[: len(held)]), fits


def _plain(loss: Loss, job: Plain, kept: Array, held: Array, first_order: bool) -> Tuned:
    """The last row of `kept` is for the fit to all rows."""
    scores, fits = _in_folds(loss, job, kept, held, first_order)
    best = jnp.argmin(scores)
    params = fits.params[-1, best].reshape(job.anchor.shape)
    return Tuned(
        params, scores[best], job.mus[best], fits.converged.all() if first_order else fits.converged[-1, best]
    )


def _curved(loss: Loss, job: Curved, kept: Array, held: Array, first_order: bool) -> Tuned:
    x, y = job.rows.x, job.rows.y[:, 0]
    # A stage that nothing scores is fitted once, to all its rows.
    first = jnp.where(any_lane(job.rows.fold >= 0), 0, len(held))
    past = job.curvature if isinstance(job.curvature, Past) else None

    def one(candidate: tuple[Any, ...]) -> Tuned:
        anchor, ridge, decay, curvature = candidate

        def quadratic(count: Array) -> Any:
            if past is None:
                return curvature_penalty(_for_solver(loss, anchor), curvature, decay, count)
            weights, each = curvature
            return hessian.FactoredPenalty(
                loss, past.x, decay / count * weights, _for_solver(loss, each), _for_solver(loss, anchor)
            )

        def fit(fold: Array, done: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            weights, count = kept[fold], jnp.sum(kept[fold])
            centre = _for_solver(
                loss, _centred(loss, job.rows, weights, decay * anchor, _decayed(job.own_share, decay))
            )
            mu = jnp.maximum(ridge / count, MIN_MU)
            found = fit_path(
                loss, x, y, weights, centre, mu[None], None, None, quadratic(count), first_order=first_order
            )
            return (
                done[0].at[fold].set(found.params[0]),
                mu,
                found.converged[0] & (done[2] | (not first_order)),
            )

        blank = jnp.zeros((len(kept), *_for_solver(loss, anchor).shape), x.dtype)
        params, mu, converged = lax.fori_loop(first, len(kept), fit, (blank, ridge, jnp.bool_(True)))
        score = held_out_loss(loss, x, y, held, params[:-1, None])[0]
        whole = params[-1].reshape(anchor.shape)
        if past is None:
            return Tuned(
                whole, score, mu, converged, decay * curvature + summed_hessian(loss, job.rows, whole)
            )
        own = hessian.row_curvature(loss, x, loss.encode(y, params[-1]), params[-1])
        return Tuned(whole, score, mu, converged, own.reshape(len(x), -1))

    candidates = job.anchor, job.ridge, job.decay, job.curvature if past is None else past[1:]
    if past is None:
        return lax.map(one, candidates)
    # Candidates of one ridge take about as many iterations, so they share their products with the past rows.
    by_ridge = jax.tree.map(
        lambda leaf: leaf.reshape(-1, len(RIDGES), *leaf.shape[1:]).swapaxes(0, 1), candidates
    )
    fits = lax.map(jax.vmap(one), by_ridge)
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1).reshape(-1, *leaf.shape[2:]), fits)
