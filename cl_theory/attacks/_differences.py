"""A gradient-free attack that is exact on a linear model of two classes, even behind rounding."""

import jax.numpy as jnp
from jax import Array, lax

from cl_theory.attacks._region import Region
from cl_theory.attacks._victim import Attempt, Victim, log_odds


def differences(victim: Victim, region: Region) -> Attempt:
    """Move each entry to its two extremes in turn, and take one full step along the slopes found.

    That takes two queries an entry, or one where a bound holds it. A random search needs many more to get
    every sign right.
    """
    shape, flat = region.centre.shape, region.centre.reshape(len(region.centre), -1)
    ends = jnp.clip(jnp.stack([flat - region.budget, flat + region.budget]), region.low, region.high)
    # An example's queries are those that move an entry, and then the others, which all ask the same.
    moves = jnp.concatenate(ends != flat, axis=1)
    order, examples = jnp.argsort(~moves, axis=1), jnp.arange(len(flat))
    count = jnp.minimum(jnp.max(jnp.sum(moves, axis=1)) + 1, moves.shape[1])

    def ask(index: Array, values: Array) -> Array:
        end, entry = jnp.divmod(order[:, index], flat.shape[1])
        moved = jnp.where(
            jnp.arange(flat.shape[1]) == entry[:, None], ends[end, examples, entry][:, None], flat
        )
        return values.at[index].set(victim.attempt(log_odds, moved.reshape(shape)).value)

    answers = lax.fori_loop(0, count, ask, jnp.zeros(moves.shape[::-1], flat.dtype))
    values = jnp.take_along_axis(answers.T, jnp.minimum(jnp.argsort(order, axis=1), count - 1), axis=1)
    low, high = jnp.split(values, 2, axis=1)
    slopes = (high - low) / jnp.where(ends[1] > ends[0], ends[1] - ends[0], 1)
    return victim.attempt(log_odds, region.farthest(slopes.reshape(shape)))
