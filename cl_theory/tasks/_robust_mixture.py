"""Exact adversarial risks of a linear model on the Gaussian mixture."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.robust_loss import dual_norm
from cl_theory._core import loops
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import norm
from cl_theory.tasks._base import Score
from cl_theory.tasks._gaussian_mixture import GaussianMixture
from cl_theory.tasks._normal_risk import NORMAL_RISKS, WIDENED_RISKS, normal_cdf

_TINY = 1e-9
_HALVINGS = 40


class RobustMixture(NamedTuple):
    """The margin y·⟨w, x⟩ is normal, and the adversary moves it by budget·‖w‖ in the dual norm."""

    task: GaussianMixture
    budget: Any
    norm: str

    def evaluate(self, w: Array) -> Score:
        mean, spread, reach = self._moments(w, self.task.direction)
        risk = self._risk(w, self.task.direction)
        error = normal_cdf((reach - mean) / jnp.maximum(spread, _TINY * norm(w) + _TINY**2))
        return Score(error, risk, risk - self.optimal_loss)

    @property
    def optimum(self) -> Array:
        return jnp.zeros(self.task.dim, float).at[:2].set(self._best_in_plane())

    @property
    def optimal_loss(self) -> Array:
        return self._risk(self._best_in_plane(), self.task.direction[:2])

    def _moments(self, w: Array, u: Array) -> tuple[Array, Array, Array]:
        reach = jnp.where(self.budget >= 0, self.budget, jnp.nan) * dual_norm(w, self.norm)
        return self.task.margin * jnp.sum(w * u), self.task.noise * norm(w), reach

    def _risk(self, w: Array, u: Array) -> Array:
        (mean, spread, reach), loss = self._moments(w, u), self.task.loss
        if get_loss(loss).labels == "binary":
            return NORMAL_RISKS[loss](mean - reach, jnp.maximum(spread, _TINY))
        return WIDENED_RISKS[loss](mean, jnp.maximum(spread, _TINY), reach)

    def _best_in_plane(self) -> Array:
        """The class means span the first two axes, and weight on any other only helps the adversary."""
        fixed = lax.stop_gradient(self._replace(norm=None))._replace(norm=self.norm)  # type: ignore[arg-type]
        task, u = fixed.task, fixed.task.direction[:2]

        def best_along(direction: Array) -> Array:
            mean, spread, reach = fixed._moments(direction, u)
            if task.loss == "logistic":
                return 2 * jnp.maximum(mean - reach, 0) / jnp.maximum(spread, _TINY) ** 2 * direction
            # The risk is convex along a ray, and these losses all bend at a margin of 1 or 2.
            longest = 8 / jnp.maximum(jnp.hypot(mean - reach, spread), _TINY)
            length = _least(lambda length: fixed._risk(length * direction, u), longest)
            return jnp.where(mean > reach, length, 0) * direction

        def shrunk(threshold: Array) -> Array:
            kept = jnp.sign(u) * jnp.maximum(jnp.abs(u) - threshold, 0)
            return kept / jnp.maximum(norm(kept), _TINY)

        if self.norm == "l2":
            return best_along(u)
        if get_loss(task.loss).labels == "binary":
            return best_along(shrunk(fixed.budget / jnp.maximum(task.margin, _TINY)))

        # At the optimum, w is u soft-thresholded. The least risk along a ray has one valley in the threshold.
        def risk_at(threshold: Array) -> Array:
            direction = shrunk(threshold)
            mean, _, reach = fixed._moments(direction, u)
            length = lax.stop_gradient(norm(best_along(direction)))
            return jnp.where(mean > reach, fixed._risk(length * direction, u), reach - mean)

        return best_along(shrunk(_least(risk_at, jnp.min(jnp.abs(u)) * (u.size > 1))))


def _least(function: Callable[[Array], Array], high: Array) -> Array:
    """The minimiser, between zero and `high`, of a function that falls and then rises."""

    def halve(_: int, ends: Array) -> Array:
        middle = jnp.mean(ends)
        return ends.at[(jax.grad(function)(middle) > 0).astype(int)].set(middle)

    return jnp.mean(loops.fori_loop(0, _HALVINGS, halve, jnp.array([0, 1]) * high))
