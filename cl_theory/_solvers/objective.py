"""A stage's objective for solvers that only need its gradient, and so suit any model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex import Fit
from cl_theory._convex.certificate import gap_at
from cl_theory._convex.problem import DEFAULT_TOL, make_problem
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import select
from cl_theory._core.parameters import Params, is_finite, squared_distance
from cl_theory._solvers.base import Batch
from cl_theory.tasks._base import Task, has_plain_loss, is_linear, predict, training_loss

_COLLAPSE_ROWS = 256


class StageObjective:
    """The mean loss plus the anchor's penalty. An infinite μ is set aside until `finish`.

    `probe` is the number of rows, evenly spread, that stand for the batch when a result is judged.
    """

    def __init__(self, task: Task, batch: Batch, anchor: Params, mu: Array, probe: int | None = None) -> None:
        self.task, self.batch, self.anchor, self.loss = task, batch, anchor, get_loss(task.loss)
        self.output = jax.eval_shape(predict, task, anchor, batch.x[:1])
        self.valid = (mu >= 0) & self.loss.accepts(batch.y, batch.weights > 0, self.output.shape[-1])
        self.pinned = mu == jnp.inf
        self.mu = jnp.where(self.pinned, 1, mu)
        self.examples = jnp.sum(batch.weights > 0)
        self.probe = None if probe is None else (jnp.arange(probe) / probe * self.examples).astype(int)

    def mean_loss(self, params: Params, rows: Array | None, key: Array) -> tuple[Array, Params]:
        """On some rows or all, with the parameters' state as the forward pass leaves it."""
        x, y, weights = self.batch if rows is None else (self.batch.x[rows], self.batch.y[rows], None)
        losses, params = training_loss(self.task, params, x, y, key)
        return jnp.average(losses, weights=weights), params

    def penalised(self, params: Params, rows: Array | None, key: Array) -> tuple[Array, Params]:
        loss, after = self.mean_loss(params, rows, key)
        return loss + self.mu / 2 * squared_distance(params, self.anchor), after

    def value(self, params: Params) -> Array:
        """For judging a result: the same rows, dropout and attack for all parameters."""
        return self.penalised(params, self.probe, jax.random.key(0))[0]

    @functools.cached_property
    def at_anchor(self) -> Array:
        return self.value(self.anchor)

    def stable(self, params: Params) -> Array:
        """Whether the objective is finite and at most about double the anchor's."""
        usual = self.at_anchor
        if not is_linear(self.task):
            # Noisy steps can double a loss that began near zero, so predicting nothing sets a floor.
            y, weights = self.batch[1:] if self.probe is None else (self.batch.y[self.probe], None)
            zero = jnp.zeros((len(y), *self.output.shape[1:]), self.output.dtype)
            usual = jnp.maximum(
                usual, jnp.average(self.loss.value(zero, self.loss.encode(y, zero)), weights=weights)
            )
        return is_finite(params) & (self.value(params) <= 2 * usual + DEFAULT_TOL)

    def collapsed(self, params: Params) -> Array:
        """Whether a network gives every row one class, and not merely because it has yet to learn."""
        if is_linear(self.task) or self.loss.labels == "real":
            return jnp.bool_(False)
        rows = (jnp.arange(_COLLAPSE_ROWS) / _COLLAPSE_ROWS * self.examples).astype(int)
        p, y = predict(self.task, params, self.batch.x[rows]), self.batch.y[rows]
        p, y = (p, y) if self.loss.labels == "classes" else (jnp.stack([0 * p, p], axis=1), y > 0)
        said = jnp.argmax(p[0])
        lead = p[:, said] - jnp.max(jnp.where(jnp.arange(p.shape[1]) == said, -jnp.inf, p), axis=1)
        least, spread = jnp.min(lead), jnp.ptp(lead)
        # A useful network may rank a rare class well, and still never name it.
        return (least >= jnp.minimum(2 * spread, 2)) & (jnp.mean(y != said) > 0.1 * (spread > 1e-4 * least))

    def gap(self, w: Any, radius: Array | None) -> Array:
        if not has_plain_loss(self.task):
            return jnp.full_like(self.mu, jnp.nan)
        batch, anchor, w, mu, radius = lax.stop_gradient((self.batch, self.anchor, w, self.mu, radius))
        gap = gap_at(make_problem(self.loss, *batch, anchor, None)[0], w, mu, radius)
        return jnp.where(mu > 0, gap, jnp.nan) if radius is None else jnp.where(radius == 0, 0, gap)

    def finish(self, params: Params, gap: Array, converged: Array, steps: Array) -> Fit:
        params, gap = select(self.pinned, self.anchor, params), jnp.where(self.pinned, 0, gap)
        valid = self.valid & jnp.isfinite(self.at_anchor)
        return Fit(params, jnp.where(valid, gap, jnp.nan), valid & (self.pinned | converged), steps)
