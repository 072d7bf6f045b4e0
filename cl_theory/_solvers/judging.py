"""Whether training succeeded, for trainers that have no certificate of their own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._convex.certificate import gap_at
from cl_theory._convex.problem import DEFAULT_TOL, make_problem
from cl_theory._core import parameters
from cl_theory._core.losses import Loss
from cl_theory._core.numerics import safe_divide, select
from cl_theory._core.parameters import Params, is_finite
from cl_theory._solvers.problem import Problem
from cl_theory._solvers.sources import SamplerSource
from cl_theory._solvers.table import Table
from cl_theory.tasks._base import frozen_in
from cl_theory.tasks._objective import Losses, has_plain_loss, objective_of
from cl_theory.tasks._scoring import in_batches

PROBE_ROWS = 256  # Enough to tell a diverged network, at the cost of a step or two.
_PROBE_WORK, _FEWEST_PROBE_ROWS = 1 << 29, 4  # Rows times weights, so a large model gets fewer.


class Ending(NamedTuple):
    """How a stage ended. `carry` is for a next stage that goes on from it."""

    params: Params
    gap: Array
    converged: Array
    diverged: Array
    carry: Any = None


class _Probe(NamedTuple):
    """Of each row that stands for a table. The losses are at several points."""

    weights: Array
    losses: list[Losses]
    labels: Array | None
    predictions: Array | None


def judge(
    problem: Problem,
    params: Params,
    last: Params | None = None,
    radius: ArrayLike | None = None,
    tol: ArrayLike | None = None,
) -> Ending:
    """`last` is where the updates ended, if early stopping has gone back from there to `params`."""
    fixed, answer, end = lax.stop_gradient((problem, params, params if last is None else last))
    usual, reached, valid, collapsed = 0.0, fixed.penalty(end), jnp.asarray(fixed.mu >= 0), jnp.bool_(False)
    for table, share in fixed._tables():
        weights, (before, after), y, p = _probe(fixed, table, [fixed.anchor, end], answer)
        # A row that has no loss at the anchor, such as one with no token to score, tells nothing.
        scored = (weights > 0) & jnp.isfinite(before.sums)
        weights, objective, floor = jnp.where(scored, weights, 0), objective_of(table.task), -jnp.inf
        valid &= jnp.any(scored)
        # Noisy steps can double a loss that began near zero, so predicting nothing sets a floor.
        if (loss := objective.loss) is None:
            floor = jnp.maximum(jnp.abs(_mean(before, weights)), 1)  # type: ignore[assignment]
        elif y is not None and p is not None:
            valid &= loss.accepts(y, scored, p.shape[-1])
            if not objective.linear:
                floor = _mean(Losses(loss.value(zero := jnp.zeros_like(p), loss.encode(y, zero))), weights)  # type: ignore[assignment]
                collapsed = _has_collapsed(loss, p, y, scored)
        usual += share * jnp.maximum(_mean(before, weights), floor)  # type: ignore[assignment]
        reached += share * _mean(after, weights)
    stable = is_finite(end)
    # A sampler may rightly leave some rows with a large loss, so their mean tells nothing.
    if fixed._tables() and not isinstance(fixed._source, SamplerSource):
        stable &= reached <= 2 * usual + DEFAULT_TOL
    gap, pinned = _gap(fixed, answer, radius), problem.mu == jnp.inf
    succeeded = stable & ~collapsed if tol is None else gap <= tol
    return Ending(
        select(pinned, problem.anchor, params),
        jnp.where(valid, jnp.where(pinned, 0, gap), jnp.nan),
        valid & (pinned | succeeded),
        ~valid | ~(pinned | stable),
    )


def objective_value(problem: Problem, params: Params) -> Array:
    """For comparing results: the same rows, dropout and attack for all parameters."""
    probes = [(share, _probe(problem, table, [params])) for table, share in problem._tables()]
    return problem.penalty(params) + sum(
        share * _mean(each.losses[0], each.weights) for share, each in probes
    )


def _probe(problem: Problem, table: Table, points: list[Params], answer: Params | None = None) -> _Probe:
    objective = objective_of(table.task)

    def probe(_: Array | None, positions: Array) -> _Probe:
        rows, weights = table.take(positions)
        losses = [objective.losses(point, rows, jax.random.key(0))[0] for point in points]
        if objective.loss is None or answer is None:
            return _Probe(table.weighed(positions, weights), losses, None, None)
        return _Probe(table.weighed(positions, weights), losses, rows[1], objective.predict(answer, rows[0]))

    if table.is_copied and (problem._batch_size is None or objective.plain):
        return probe(None, jnp.arange(table.capacity))
    count = PROBE_ROWS
    if objective.loss is None:  # It needs no count of classes, and one row of it may be a whole text.
        weights = parameters.count((points[0], frozen_in(table.task)))
        count = min(max(_PROBE_WORK // weights, _FEWEST_PROBE_ROWS), count)
    spread = (jnp.arange(count) / count * table.count).astype(int)
    return in_batches(probe, spread)


def _mean(losses: Losses, weights: Array) -> Array:
    """Of weight times loss, over the rows that have a weight."""
    used = weights > 0
    counts = 1 if losses.counts is None else losses.counts
    mean = safe_divide(jnp.sum(jnp.where(used, weights * losses.sums, 0)), jnp.sum(weights * counts))
    return mean * safe_divide(jnp.sum(weights), jnp.sum(used))


def _has_collapsed(loss: Loss, p: Array, y: Array, real: Array) -> Array:
    """Whether a network gives every row one class, and not merely because it has yet to learn."""
    if loss.labels == "real":
        return jnp.bool_(False)
    p, y = (p, y) if loss.labels == "classes" else (jnp.stack([0 * p, p], axis=1), y > 0)
    predicted = jnp.argmax(p[0])
    margins = p[:, predicted] - jnp.max(jnp.where(jnp.arange(p.shape[1]) == predicted, -jnp.inf, p), axis=1)
    margins = jnp.where(real, margins, margins[0])
    min_margin, spread = jnp.min(margins), jnp.ptp(margins)
    # A useful network may rank a rare class well, and still never name it.
    wrong = jnp.mean(y != predicted, where=real)
    return (min_margin >= jnp.minimum(2 * spread, 2)) & (wrong > 0.1 * (spread > 1e-4 * min_margin))


def has_gap(problem: Problem) -> bool:
    whole = len(problem._tables()) == 1 and problem._table.is_copied
    return whole and has_plain_loss(problem.task) and problem._strengths is None


def _gap(problem: Problem, w: Array, radius: ArrayLike | None) -> Array:
    if not has_gap(problem) or (loss := objective_of(problem.task).loss) is None:
        return jnp.full_like(problem.mu, jnp.nan)
    batch, radius = problem.batch, None if radius is None else lax.stop_gradient(jnp.asarray(radius))
    mu, scale = jnp.where(problem.mu == jnp.inf, 1, problem.mu), problem._table.mean_weight(batch)
    gap = scale * gap_at(make_problem(loss, *batch, problem.anchor, None)[0], w, mu / scale, radius)
    return jnp.where(mu > 0, gap, jnp.nan) if radius is None else jnp.where(radius == 0, 0, gap)
