"""The first n entries of a random permutation, at a cost that does not depend on its length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import loops
from cl_theory._core.numerics import Count
from cl_theory._core.programs import DRAWING, program
from cl_theory._core.pytree import pytree

_ROUNDS = 64


@pytree
class Shuffled:
    """A random permutation of the numbers below `size`, which may be traced. Past its end it repeats.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012): each round pairs i with
    pivot − i, and a coin that belongs to the pair decides whether the two swap.
    """

    key: Array
    size: Count

    def __getitem__(self, places: Array) -> Array:
        size = jnp.asarray(self.size, jnp.uint32)
        pivots, salts = jax.random.bits(self.key, (2, _ROUNDS), jnp.uint32)
        return _swap_or_not(places.astype(jnp.uint32) % size, size, pivots % size, salts)


@functools.partial(program, on_cpu=DRAWING, static_argnums=1)
def shuffled_prefix(key: Array, n: int, size: Count) -> Array:
    return Shuffled(key, size)[jnp.arange(n, dtype=jnp.uint32)]


def in_epochs(key: Array, places: Array, size: Count, series: Count = 0) -> Array:
    """The entries at these places of an endless series of permutations. Each may have its own series."""
    size = jnp.asarray(size, jnp.uint32)
    words = jax.random.bits(key, (2, _ROUNDS // 2, 1), jnp.uint32)
    pivots, salts = mix(words + mix(places // size + mix(jnp.asarray(series, jnp.uint32))))
    return _swap_or_not(places % size, size, pivots % size, salts).astype(jnp.int32)


def _swap_or_not(index: Array, size: Array, pivots: Array, salts: Array) -> Array:
    def swap(index: Array, pivot_and_salt: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = pivot_and_salt
        partner = jnp.where(index <= pivot, pivot - index, pivot + size - index)
        return jnp.where(mix(jnp.maximum(index, partner) ^ salt) >> 31 == 1, partner, index), None

    return loops.scan(swap, index, (pivots, salts))[0]


def mix(word: Array) -> Array:
    """MurmurHash3's finaliser."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
