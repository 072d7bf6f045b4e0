"""Finding where a rising function crosses zero: by bisection, or by regula falsi along log μ."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from cl_theory._core import loops
from cl_theory._core.numerics import any_lane, select

T = TypeVar("T")


def bisect(is_above: Callable[[Any], Any], ends: T, halvings: int) -> T:
    """Narrow `ends`, a NumPy or JAX array [low, high], around the point at which `is_above` turns true."""

    def halve(ends: Any) -> Any:
        xp, middle = ends.__array_namespace__(), ends.mean()
        return xp.where(xp.arange(2) == is_above(middle), middle, ends)

    return loops.repeat(halvings, halve, ends)


class End(NamedTuple):
    """A trial's log μ, the function there, the solution, and the quantity that the function is made from."""

    position: Array
    residual: Array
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
        return select(end.residual <= 0, self._replace(below=end), self._replace(above=end))

    def next_position(self, passes: Array) -> Array:
        """Interpolate between the ends. With one end only, stride away from it, further each time."""
        below, above = self
        share = jnp.nan_to_num(below.residual / (below.residual - above.residual), nan=0.5)
        inside = below.position + jnp.clip(share, 0.05, 0.95) * self.width
        known = select(jnp.isfinite(below.position), below, above)
        stride = jnp.minimum(jnp.maximum(1.25 * jnp.abs(known.residual), 0.1 * 2.0**passes), 4)
        outside = known.position + jnp.where(known.residual <= 0, stride, -stride)
        return jnp.where(jnp.isfinite(self.width), inside, outside).astype(below.position.dtype)


def run_trials(trial: Callable[[T, Array], T], start: T, limit: int) -> T:
    """Call `trial(state, trials so far)` while the state is `active` in any lane, up to `limit` times."""

    def unfinished(carry: tuple[Any, Array]) -> Array:
        return any_lane(carry[0].active) & (carry[1] < limit)

    return loops.while_loop(unfinished, lambda carry: (trial(*carry), carry[1] + 1), (start, jnp.int32(0)))[0]
