"""Shuffles that are computed for each place on its own, so that none is ever held in memory.

They use no random generator of NumPy's, whose streams may change: a saved schedule's rows must not.
"""

import hashlib

import numpy as np

_ROUNDS = 8


def key(*words: object) -> np.uint64:
    digest = hashlib.blake2b("/".join(map(str, words)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def mix(keys: np.ndarray | np.uint64, values: np.ndarray) -> np.ndarray:
    """Entry number `values` of the SplitMix64 stream that starts at `keys`."""
    bits = keys + values.astype(np.uint64, copy=False) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def permute(places: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """What stands at each place, in the shuffle of `range(size)` that its key chooses.

    A Feistel network permutes the cells of a square that holds at least `size` of them. A place that lands
    beyond `size` is permuted again until it is within, which keeps the map one to one.
    """
    # An odd side gives only even permutations, and a side of 2 mixes slowly. Both would bias a tiny source.
    sides = 2 * np.maximum(np.sqrt(sizes).astype(np.uint64) // 2 + 1, 2)
    left, right = np.divmod(places.astype(np.uint64), sides)
    for turn in range(_ROUNDS):
        left, right = right, (left + (mix(keys, right * _ROUNDS + turn) >> 1)) % sides
    found = (left * sides + right).astype(np.int64)
    if (beyond := found >= sizes).any():
        found[beyond] = permute(found[beyond], sizes[beyond], keys[beyond])
    return found
