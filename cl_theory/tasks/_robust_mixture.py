"""Exact adversarial risks of a linear model on the Gaussian mixture."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.robust_loss import dual_norm
from cl_theory._core.bracket import bisect
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import norm
from cl_theory.tasks._base import Score
from cl_theory.tasks._gaussian_mixture import TINY, GaussianMixture
from cl_theory.tasks._normal_risk import NORMAL_RISKS, ROBUST_RISKS, normal_cdf

_HALVINGS = 40


class RobustMixture(NamedTuple):
    """The margin y·⟨w, x⟩ is normal, and the adversary moves it by budget·‖w‖ in the dual norm."""

    task: GaussianMixture
    budget: Any
    norm: str

    def evaluate(self, w: Array) -> Score:
        mean, deviation, shift = self._moments(w, self.task.direction)
        risk = self._risk(w, self.task.direction)
        error = normal_cdf((shift - mean) / jnp.maximum(deviation, TINY * norm(w) + TINY**2))
        return Score(error, risk, risk - self.optimal_loss)

    @property
    def optimum(self) -> Array:
        return jnp.zeros(self.task.dim, float).at[:2].set(self._best_in_plane())

    @property
    def optimal_loss(self) -> Array:
        return self._risk(self._best_in_plane(), self.task.direction[:2])

    def _moments(self, w: Array, u: Array) -> tuple[Array, Array, Array]:
        shift = jnp.where(self.budget >= 0, self.budget, jnp.nan) * dual_norm(w, self.norm)
        return self.task.margin * jnp.sum(w * u), self.task.noise * norm(w), shift

    def _risk(self, w: Array, u: Array) -> Array:
        (mean, deviation, shift), loss = self._moments(w, u), self.task.loss
        if get_loss(loss).labels == "binary":
            return NORMAL_RISKS[loss](mean - shift, jnp.maximum(deviation, TINY))
        return ROBUST_RISKS[loss](mean, jnp.maximum(deviation, TINY), shift)

    def _best_in_plane(self) -> Array:
        """The class means span the first two axes, and weight on any other only helps the adversary."""
        fixed = lax.stop_gradient(self._replace(norm=None))._replace(norm=self.norm)  # type: ignore[arg-type]
        task, u = fixed.task, fixed.task.direction[:2]

        def best_along(direction: Array) -> Array:
            mean, deviation, shift = fixed._moments(direction, u)
            if task.loss == "logistic":
                return 2 * jnp.maximum(mean - shift, 0) / jnp.maximum(deviation, TINY) ** 2 * direction
            # The risk is convex along a ray, and these losses all change form at a margin of 1 or 2.
            longest = 8 / jnp.maximum(jnp.hypot(mean - shift, deviation), TINY)
            length = _minimiser(lambda length: fixed._risk(length * direction, u), longest)
            return jnp.where(mean > shift, length, 0) * direction

        def shrunk(threshold: Array) -> Array:
            kept = jnp.sign(u) * jnp.maximum(jnp.abs(u) - threshold, 0)
            return kept / jnp.maximum(norm(kept), TINY)

        if self.norm == "l2":
            return best_along(u)
        if get_loss(task.loss).labels == "binary":
            return best_along(shrunk(fixed.budget / jnp.maximum(task.margin, TINY)))

        # At the optimum, w is u soft-thresholded. The minimum risk along a ray is unimodal in the threshold.
        def risk_at(threshold: Array) -> Array:
            direction = shrunk(threshold)
            mean, _, shift = fixed._moments(direction, u)
            length = lax.stop_gradient(norm(best_along(direction)))
            return jnp.where(mean > shift, fixed._risk(length * direction, u), shift - mean)

        return best_along(shrunk(_minimiser(risk_at, jnp.min(jnp.abs(u)) * (u.size > 1))))


def _minimiser(function: Callable[[Array], Array], high: Array) -> Array:
    """The minimiser, between zero and `high`, of a function that falls and then rises."""
    return jnp.mean(bisect(lambda x: jax.grad(function)(x) > 0, jnp.array([0, 1]) * high, _HALVINGS))
