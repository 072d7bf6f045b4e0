"""The inputs that an attacker may choose from: a ball around each example, cut by bounds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks, loops
from cl_theory._core.numerics import any_lane, per_row
from cl_theory._core.pytree import pytree, static

Bounds = tuple[float | Array, float | Array] | None


@pytree
class Region:
    """Axis 0 of `centre` runs over the examples. `low` and `high` may be infinite."""

    centre: Array
    budget: Array
    low: Array
    high: Array
    norm: str = static()

    @jax.jit
    def project(self, x: Array) -> Array:
        """The nearest allowed point."""
        if self.norm == "linf":
            x = jnp.clip(x, self.centre - self.budget, self.centre + self.budget)
            return jnp.clip(x, self.low, self.high)
        # The answer is the offset, scaled and then clipped. Its squared length is concave in the squared
        # scale, so Newton's method from zero stays inside the ball, and ends when a step clips nothing more.
        offset = x - self.centre
        wanted, to_bound = (
            offset**2,
            jnp.where(offset > 0, self.high - self.centre, self.centre - self.low) ** 2,
        )

        def newton(state: tuple[Array, Array]) -> tuple[Array, Array]:
            scale = state[0]
            free = scale * wanted < to_bound
            moving, left = (
                total(jnp.where(free, wanted, 0)),
                self.budget**2 - total(jnp.where(free, 0, to_bound)),
            )
            proposal = jnp.minimum(left / jnp.where(moving > 0, moving, 1), 1)
            grows = (moving > 0) & (proposal > scale)
            return jnp.where(grows, proposal, scale), any_lane(grows)

        start = jnp.zeros_like(total(wanted)), jnp.bool_(True)
        scale, _ = loops.while_loop(lambda state: state[1], newton, start)
        return jnp.clip(self.centre + jnp.sqrt(scale) * offset, self.low, self.high)

    def random_point(self, key: Array) -> Array:
        """Uniform in an ℓ∞ ball, or on an ℓ2 sphere, before the bounds cut it."""
        shape, dtype = self.centre.shape, self.centre.dtype
        if self.norm == "linf":
            return self.project(self.centre + self.budget * jax.random.uniform(key, shape, dtype, -1, 1))
        return self.project(self.centre + self.budget * unit(jax.random.normal(key, shape, dtype)))

    def step(self, x: Array, gradient: Array, length: Array) -> Array:
        """Move `length` along the steepest ascent in this norm, and project. A zero gradient stays put."""
        gradient = jnp.nan_to_num(gradient)
        if self.norm == "linf":
            return self.project(x + length * jnp.sign(gradient))
        # Entries that a bound holds back would otherwise use up the step.
        blocked = jnp.where(gradient > 0, x >= self.high, x <= self.low)
        free = total(jnp.where(blocked, 0, unit(gradient)) ** 2)
        return self.project(x + length * unit(gradient) / jnp.sqrt(jnp.maximum(free, 1e-4)))

    def farthest(self, gradient: Array) -> Array:
        """The allowed point at which a linear function with this gradient is greatest."""
        return self.step(self.centre, gradient, self.budget * (1 if self.norm == "linf" else 1000))


def total(values: Array) -> Array:
    """Each example's sum, shaped to broadcast against it."""
    return per_row(values.reshape(len(values), -1).sum(axis=1), values)


def unit(vectors: Array) -> Array:
    """Each example scaled to length 1, however short it was. Zero stays zero."""
    largest = per_row(jnp.abs(vectors).reshape(len(vectors), -1).max(axis=1), vectors)
    vectors = vectors / jnp.where(largest > 0, largest, 1)
    return vectors / jnp.sqrt(jnp.where(largest > 0, total(vectors**2), 1))


def make_region(x: ArrayLike, budget: ArrayLike, norm: str, bounds: Bounds) -> Region:
    """Check the arguments that are concrete."""
    x = checks.finite("x", x)
    if x.ndim < 2 or 0 in x.shape:
        raise ValueError(f"x has shape {x.shape}. Pass a batch of one or more inputs, such as x[None].")
    budget, (low, high) = checks.size("budget", budget), check_bounds(bounds, x)
    x = jnp.asarray(x)
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    # A traced budget cannot be refused, so a negative one allows no change.
    budget, low, high = (jnp.asarray(value, x.dtype) for value in (jnp.maximum(budget, 0), low, high))
    return Region(x, budget, low, high, check_norm(norm))


def check_norm(norm: str) -> str:
    if not isinstance(norm, str) or norm not in ("linf", "l2"):
        raise ValueError(f"Unknown norm {norm!r}. Use 'linf' or 'l2'.")
    return norm


def check_bounds(bounds: Bounds, *inputs: ArrayLike) -> tuple[float | Array, float | Array]:
    """The two limits, which all of `inputs` must respect."""
    if bounds is None:
        return -np.inf, np.inf
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"bounds is {bounds!r}. Pass a pair such as (0.0, 1.0), or None for no limits.")
    low, high = (checks.scalar("Each bound", bound) for bound in bounds)
    if checks.is_traced((low, high)):
        return low, high
    if not float(low) < float(high):
        raise ValueError(f"bounds is {bounds!r}. Put the lower limit first, as in (0.0, 1.0).")
    for x in inputs:
        if checks.is_traced(x):
            continue
        lowest, highest = np.min(np.asarray(x)), np.max(np.asarray(x))
        if np.float32(lowest) < np.float32(low) or np.float32(highest) > np.float32(high):
            raise ValueError(
                f"The inputs run from {lowest:g} to {highest:g}, outside the bounds ({low:g}, {high:g}). "
                "Rescale them, or pass their true bounds (None for no limits) and a budget in the same units."
            )
    return low, high
