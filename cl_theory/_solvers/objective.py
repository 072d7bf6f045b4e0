"""A stage's objective for solvers that only need its gradient, and so suit any model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex import Fit
from cl_theory._convex.certificate import gap_at
from cl_theory._convex.problem import DEFAULT_TOL, make_problem
from cl_theory._core.numerics import select
from cl_theory._core.parameters import Params, float_type, is_finite, squared_distance
from cl_theory._solvers.base import Batch
from cl_theory.tasks._base import Task
from cl_theory.tasks._objective import objective_of
from cl_theory.tasks._scoring import in_batches

PROBE_ROWS = 256  # Enough to tell a diverged network, at the cost of a step or two.


class StageObjective:
    """The mean loss plus the anchor's penalty. An infinite μ is set aside until `finish`.

    `probe` is the number of rows, evenly spread, that stand for the batch when a result is judged.
    """

    def __init__(
        self,
        task: Task,
        batch: Batch,
        anchor: Params,
        mu: Array,
        probe: int | None = None,
        strengths: Any = None,
    ) -> None:
        self.task, self.batch, self.anchor, self.strengths = objective_of(task), batch, anchor, strengths
        self.pinned = mu == jnp.inf
        self.mu = jnp.where(self.pinned, 1, mu)
        self.examples = jnp.sum(batch.weights > 0)
        self.probe = None if probe is None else self._spread(probe)

    def mean_loss(self, params: Params, rows: Array | None, key: Array) -> tuple[Array, Params]:
        """On some rows or all, with the parameters' state as the forward pass leaves it."""
        losses, params = self.task.losses(params, self.task.rows(*self.batch[:2], rows), key)
        return jnp.average(losses, weights=self.batch.weights if rows is None else None), params

    def value(self, params: Params) -> Array:
        """For judging a result: the same rows, dropout and attack for all parameters."""
        loss = self.mean_loss(params, self.probe, jax.random.key(0))[0]
        return loss + self.mu / 2 * squared_distance(params, self.anchor, self.strengths)

    @functools.cached_property
    def at_anchor(self) -> Array:
        return self.value(self.anchor)

    @functools.cached_property
    def output(self) -> Any:
        return jax.eval_shape(self.task.predict, self.anchor, self.batch.x[:1])

    def stable(self, params: Params) -> Array:
        """Whether the objective is finite and at most about double the anchor's."""
        usual, loss = self.at_anchor, self.task.loss
        # Noisy steps can double a loss that began near zero, so predicting nothing sets a floor.
        if loss is None:
            usual = jnp.maximum(jnp.abs(usual), 1)
        elif not self.task.linear:
            y, weights = self.batch[1:] if self.probe is None else (self.batch.y[self.probe], None)
            zero = jnp.zeros((len(y), *self.output.shape[1:]), self.output.dtype)
            usual = jnp.maximum(usual, jnp.average(loss.value(zero, loss.encode(y, zero)), weights=weights))
        return is_finite(params) & (self.value(params) <= 2 * usual + DEFAULT_TOL)

    def collapsed(self, params: Params) -> Array:
        """Whether a network gives every row one class, and not merely because it has yet to learn."""
        if self.task.linear or (loss := self.task.loss) is None or loss.labels == "real":
            return jnp.bool_(False)
        x, y = self.task.rows(*self.batch[:2], self._spread(PROBE_ROWS))
        p = self.task.predict(params, x)
        p, y = (p, y) if loss.labels == "classes" else (jnp.stack([0 * p, p], axis=1), y > 0)
        predicted = jnp.argmax(p[0])
        margins = p[:, predicted] - jnp.max(
            jnp.where(jnp.arange(p.shape[1]) == predicted, -jnp.inf, p), axis=1
        )
        min_margin, spread = jnp.min(margins), jnp.ptp(margins)
        # A useful network may rank a rare class well, and still never name it.
        return (min_margin >= jnp.minimum(2 * spread, 2)) & (
            jnp.mean(y != predicted) > 0.1 * (spread > 1e-4 * min_margin)
        )

    def gap(self, w: Any, radius: Array | None) -> Array:
        if not self.task.plain or self.task.loss is None or self.strengths is not None:
            return jnp.full_like(self.mu, jnp.nan)
        batch, anchor, w, mu, radius = lax.stop_gradient((self.batch, self.anchor, w, self.mu, radius))
        gap = gap_at(make_problem(self.task.loss, *batch, anchor, None)[0], w, mu, radius)
        return jnp.where(mu > 0, gap, jnp.nan) if radius is None else jnp.where(radius == 0, 0, gap)

    def finish(self, params: Params, gap: Array, converged: Array, steps: Array) -> Fit:
        params, gap = select(self.pinned, self.anchor, params), jnp.where(self.pinned, 0, gap)
        valid = (self.mu >= 0) & jnp.isfinite(self.at_anchor)
        if self.task.loss is not None:
            valid &= self.task.loss.accepts(self.batch.y, self.batch.weights > 0, self.output.shape[-1])
        return Fit(params, jnp.where(valid, gap, jnp.nan), valid & (self.pinned | converged), steps)

    def _spread(self, count: int) -> Array:
        return (jnp.arange(count) / count * self.examples).astype(int)


def held_out_loss(task: Task, batch: Batch, params: Params, positions: Array, weights: Array) -> Array:
    """The weighted mean loss of some of a batch's rows, without dropout or batch statistics. NaN is ∞."""
    task, batch, params = lax.stop_gradient((task, batch, params))
    objective = objective_of(task)
    losses = in_batches(
        lambda _, some: objective.losses(params, objective.rows(*batch[:2], some), None)[0], positions
    )
    mean = jnp.sum(jnp.where(weights > 0, weights * losses, 0), dtype=float_type(params)) / jnp.sum(weights)
    return jnp.where(jnp.isnan(mean), jnp.inf, mean).astype(float_type(params))
