"""Round sizes up to a few common ones, so that fewer programs are compiled."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ALIGNMENT = 64  # XLA reads a NumPy array in place only if it begins at such an address.


def round_up(size: int, waste: float, step: int = 1) -> int:
    """To a multiple of `step`, or of a larger power of two that adds less than the share `waste`."""
    step = max(step, 1 << max(int(size * waste).bit_length() - 1, 0))
    return -(-size // step) * step


def padded(array: Any, lengths: tuple[int, ...], dtype: Any) -> Any:
    """A copy whose first axes are lengthened with zeros. On the host that compiles nothing."""
    shape = (*lengths, *array.shape[len(lengths) :])
    if isinstance(array, jax.core.Tracer) or (isinstance(array, jax.Array) and not _is_on_host(array)):
        return jnp.pad(
            array.astype(dtype), [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
        )
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)  # Fresh pages are zero already.
    start = -memory.ctypes.data % _ALIGNMENT
    whole = memory[start : start + size].view(dtype).reshape(shape)
    with np.errstate(over="ignore"):
        whole[tuple(map(slice, array.shape))] = array
    return whole


def is_read_in_place(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0


def _is_on_host(array: jax.Array) -> bool:
    return all(device.platform == "cpu" for device in array.devices())


def padded_sizes(sizes: Sequence[int], kinds: Sequence[Hashable], waste: float, free: int = 0) -> list[int]:
    """Raise each size to one of the same kind, multiplying a group's total by at most about `waste`.

    Sizes below `free` count as that size, and zero stays zero.
    """
    members = defaultdict(list)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if sizes[index]:
            members[kinds[index]].append(index)

    padded = [0] * len(sizes)
    for indices in members.values():
        capacity = count = total = 0
        for index in indices:
            cost = max(sizes[index], free)
            count, total = count + 1, total + cost
            if capacity == 0 or (capacity * count > waste * total and capacity > waste * cost):
                capacity, count, total = sizes[index], 1, cost
            padded[index] = capacity
    return padded
