"""Where the next μ's solution lies, guessed from the last few moves along the path.

The path is smooth, so a Newton step within the span of those moves covers most of the way. How each move
changed the loss's gradient stands in for the Hessian, so finding the step does not read X. This is
Anderson's acceleration, across values of μ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex.problem import Problem
from cl_theory._core.numerics import total

MOVES = 3
# Successive moves are nearly parallel. This keeps their system solvable in float32.
_RIDGE = 1e-5


class Trail(NamedTuple):
    """The latest changes in the parameters and in the gradient of the mean loss, stacked."""

    w: Array
    pull: Array

    @classmethod
    def empty(cls, w: Array) -> "Trail":
        none = jnp.zeros((MOVES, *w.shape), w.dtype)
        return cls(none, none)

    def after(self, w: Array, pull: Array) -> "Trail":
        return Trail(jnp.concatenate([w[None], self.w[:-1]]), jnp.concatenate([pull[None], self.pull[:-1]]))

    def newton(self, problem: Problem, gradient: Array, mu: Array) -> Array:
        """A guess at H⁻¹·gradient, or the gradient itself where the guess does not lead downhill."""
        changes = self.pull + jax.vmap(problem.resistance, (0, None))(self.w, mu)
        columns = jnp.concatenate([changes, gradient[None]])
        system = jax.vmap(jax.vmap(total))(self.w[:, None] * columns)
        shares = _solve(system)
        # What the moves leave of the gradient is taken to meet the latest move's curvature.
        reach = total(self.w[0] ** 2) / system[0, 0]
        step = reach * gradient + sum(shares[i] * (self.w[i] - reach * changes[i]) for i in range(MOVES))
        descent = total(step * gradient)
        return jnp.where((descent > 0) & jnp.isfinite(descent), step, gradient)


def _solve(rows: Array) -> Array:
    """Gauss–Jordan on [A | b]: at this size a call to LAPACK costs more. Moves of zero get no share."""
    identity = jnp.eye(MOVES, MOVES + 1, dtype=bool)
    rows = jnp.where(identity, jnp.where(rows > 0, (1 + _RIDGE) * rows, 1), rows)
    for i in range(MOVES):
        pivot = rows[i] / rows[i, i]
        rows = jnp.where(identity[:, i, None], pivot, rows - rows[:, i, None] * pivot)
    return rows[:, -1]
