"""A gradient-free attack that is exact on a linear model of two classes, even behind rounding."""

import jax.numpy as jnp
from jax import Array, lax

from cl_theory.attacks._region import Region
from cl_theory.attacks._victim import Attempt, Victim, log_odds


def differences(victim: Victim, region: Region) -> Attempt:
    """Move each entry to its two extremes in turn, and take one full step along the slopes found.

    That takes two queries an entry. A random search needs many more to get every sign right.
    """
    shape, flat = region.centre.shape, region.centre.reshape(len(region.centre), -1)
    ends = jnp.clip(jnp.stack([flat - region.budget, flat + region.budget]), region.low, region.high)

    def value(query: Array) -> Array:
        end, entry = jnp.divmod(query, flat.shape[1])
        moved = jnp.where(jnp.arange(flat.shape[1]) == entry, ends[end], flat)
        return victim.attempt(log_odds, moved.reshape(shape)).value

    values = lax.map(value, jnp.arange(2 * flat.shape[1])).reshape(2, flat.shape[1], -1)
    slopes = (values[1] - values[0]).T / jnp.where(ends[1] > ends[0], ends[1] - ends[0], 1)
    return victim.attempt(log_odds, region.farthest(slopes.reshape(shape)))
