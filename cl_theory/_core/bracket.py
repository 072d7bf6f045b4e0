"""A search along log μ for the place where a rising function of the solution crosses zero."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from cl_theory._core.numerics import select


class End(NamedTuple):
    """A trial's log μ, the function there, the solution, and the quantity that the function is made from."""

    position: Array
    sign: Array
    params: Array
    value: Array


class Bracket(NamedTuple):
    """The nearest trials on each side of the crossing. A side not yet found has an infinite position."""

    below: End
    above: End

    @classmethod
    def between(cls, below: tuple[Array, Array], above: tuple[Array, Array]) -> "Bracket":
        """Begin with the solution and its value in the limits μ → 0 and μ → ∞."""
        far = jnp.full_like(below[1], jnp.inf)
        return cls(End(-far, -far, *below), End(far, far, *above))

    @property
    def width(self) -> Array:
        return self.above.position - self.below.position

    def add(self, end: End) -> "Bracket":
        return select(end.sign <= 0, self._replace(below=end), self._replace(above=end))

    def next_position(self, passes: Array) -> Array:
        """Interpolate between the ends. With one end only, stride away from it, further each time."""
        below, above = self
        share = jnp.nan_to_num(below.sign / (below.sign - above.sign), nan=0.5)
        inside = below.position + jnp.clip(share, 0.05, 0.95) * self.width
        known = select(jnp.isfinite(below.position), below, above)
        stride = jnp.minimum(jnp.maximum(1.25 * jnp.abs(known.sign), 0.1 * 2.0**passes), 4)
        outside = known.position + jnp.where(known.sign <= 0, stride, -stride)
        return jnp.where(jnp.isfinite(self.width), inside, outside).astype(below.position.dtype)
