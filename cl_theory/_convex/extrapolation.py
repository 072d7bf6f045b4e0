"""Where the next μ's solution lies, guessed from the last few moves along the path.

The path is smooth, so a Newton step within the span of those moves covers most of the way. How each move
changed the loss's gradient stands in for the Hessian, so finding the step does not read X. This is
Anderson's acceleration, across values of μ.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cl_theory._core.numerics import matmul

_MOVES = 3
# Successive moves are nearly parallel. This keeps their system solvable in float32.
_RIDGE = 1e-5


class History(NamedTuple):
    """The latest changes in the parameters and in the gradient, flattened and stacked, the newest first."""

    moves: Array
    changes: Array

    @classmethod
    def empty(cls, w: Array) -> "History":
        none = jnp.zeros((_MOVES, w.size), w.dtype)
        return cls(none, none)

    def after(self, move: Array, change: Array) -> "History":
        pairs = zip((move, change), self, strict=True)
        return History(*(jnp.concatenate([new.reshape(1, -1), old[:-1]]) for new, old in pairs))

    def direction(self, gradient: Array, mu: Array, diagonal: Array) -> Array:
        """A guess at −H⁻¹·gradient, for a Hessian that is otherwise a multiple of `diagonal`."""
        shape, gradient, diagonal = (
            gradient.shape,
            gradient.ravel(),
            jnp.broadcast_to(diagonal, gradient.shape).ravel(),
        )
        changes = self.changes + mu * self.moves
        columns = jnp.concatenate([changes, gradient[None], diagonal * self.moves[:1]])
        products = matmul(self.moves[:, None] * columns, jnp.ones_like(gradient))
        coefficients = _solve(products[:, :-1])
        # What the moves leave of the gradient is taken to meet the latest move's curvature.
        step_size = products[0, -1] / products[0, 0] / diagonal
        step = step_size * gradient + sum(
            coefficients[i] * (self.moves[i] - step_size * changes[i]) for i in range(_MOVES)
        )
        usable = (products[0, 0] > 0) & jnp.isfinite(coefficients[0])
        return -jnp.where(usable, step, gradient / diagonal).reshape(shape)


def _solve(rows: Array) -> Array:
    """Gauss–Jordan on [A | b]: at this size a call to LAPACK costs more. Moves of zero get no weight."""
    identity = jnp.eye(_MOVES, _MOVES + 1, dtype=bool)
    rows = jnp.where(identity, jnp.where(rows > 0, (1 + _RIDGE) * rows, 1), rows)
    for i in range(_MOVES):
        pivot = rows[i] / rows[i, i]
        rows = jnp.where(identity[:, i, None], pivot, rows - rows[:, i, None] * pivot)
    return rows[:, -1]
