"""A stage's objective for solvers that only need its gradient, and so suit any model."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._losses import get_loss
from cl_theory._numerics import matmul
from cl_theory._solve import Fit
from cl_theory._solve.certificate import gap_at
from cl_theory._solve.problem import DEFAULT_TOL, make_problem
from cl_theory._solvers.base import Batch
from cl_theory.tasks._base import Task, is_linear


class StageObjective:
    """The mean loss plus the anchor's penalty. An infinite μ is set aside until `finish`."""

    def __init__(self, task: Task, batch: Batch, anchor: Array, mu: Array) -> None:
        self.task, self.batch, self.anchor, self.loss = task, batch, anchor, get_loss(task.loss)
        self.predict = getattr(task, "predict", lambda w, x: matmul(x, w))
        like = jax.eval_shape(self.predict, anchor, batch.x)
        self.y = self.loss.encode(batch.y, like)
        self.valid = (mu >= 0) & self.loss.accepts(batch.y, batch.weights > 0, like.shape[-1])
        self.pinned = mu == jnp.inf
        self.mu = jnp.where(self.pinned, 1, mu)

    def mean_loss(self, w: Array, rows: Array | None = None) -> Array:
        if rows is not None:
            return jnp.mean(self.loss.value(self.predict(w, self.batch.x[rows]), self.y[rows]))
        return jnp.average(self.loss.value(self.predict(w, self.batch.x), self.y), weights=self.batch.weights)

    def value(self, w: Array, rows: Array | None = None) -> Array:
        return self.mean_loss(w, rows) + self.mu / 2 * jnp.sum((w - self.anchor) ** 2)

    def stable(self, w: Array) -> Array:
        """Whether the objective is finite and at most about double the anchor's."""
        return self.value(w) <= 2 * self.value(self.anchor) + DEFAULT_TOL

    def gap(self, w: Array, radius: Array | None) -> Array:
        if not is_linear(self.task):
            return jnp.full_like(self.mu, jnp.nan)
        batch, anchor, w, mu, radius = lax.stop_gradient((self.batch, self.anchor, w, self.mu, radius))
        gap = gap_at(make_problem(self.loss, *batch, anchor, None)[0], w, mu, radius)
        return jnp.where(mu > 0, gap, jnp.nan) if radius is None else jnp.where(radius == 0, 0, gap)

    def finish(self, w: Array, gap: Array, converged: Array, steps: Array) -> Fit:
        w, gap = jnp.where(self.pinned, self.anchor, w), jnp.where(self.pinned, 0, gap)
        valid = self.valid & jnp.isfinite(self.value(self.anchor))
        return Fit(w, jnp.where(valid, gap, jnp.nan), valid & (self.pinned | converged), steps)
