"""Pytrees of rows, on the device or left on the host."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.numerics import at_index
from cl_theory._core.pytree import on_device
from cl_theory._runtime import sharding
from cl_theory.tasks._objective import Rows

_SHARE_OF_MEMORY = 1 / 4
_MIN_BLOCK, _BLOCKS = 256, 4096  # A pass over all the rows reads them in this many blocks.


@jax.tree_util.register_static
class HostRows:
    """Rows that a compiled program fetches by their numbers. `numbers` picks out some of the arrays' rows."""

    def __init__(self, arrays: Rows, numbers: np.ndarray | None = None) -> None:
        self.arrays, self.numbers = arrays, numbers

    def __len__(self) -> int:
        return jax.tree.leaves(self.arrays)[0].shape[0] if self.numbers is None else len(self.numbers)

    @property
    def shapes(self) -> Rows:
        return self._like((len(self),))

    def take(self, numbers: Array) -> Rows:
        return jax.pure_callback(self._read, self._like(numbers.shape), numbers, vmap_method="expand_dims")

    def blocks(self) -> Iterator[Rows]:
        """All the rows in order, a few at a time."""
        size = max(_MIN_BLOCK, len(self) // _BLOCKS)
        for start in range(0, len(self), size):
            numbers = np.arange(start, min(start + size, len(self)))
            yield self._at(numbers) if self.numbers is None else self._read(numbers)

    def _read(self, numbers: np.ndarray) -> Rows:
        numbers = np.asarray(numbers) if self.numbers is None else self.numbers[np.asarray(numbers)]
        distinct, places = np.unique(numbers, return_inverse=True)  # HDF5 reads only rising numbers.
        return at_index(self._at(distinct), places.reshape(numbers.shape))

    def _at(self, numbers: np.ndarray) -> Rows:
        return jax.tree.map(lambda array: _narrowed(array[numbers]), self.arrays)

    def _like(self, leading: tuple[int, ...]) -> Rows:
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((*leading, *a.shape[1:]), _dtype(a.dtype)), self.arrays
        )


def take(rows: Rows, numbers: Array) -> Rows:
    return rows.take(numbers) if isinstance(rows, HostRows) else at_index(rows, numbers)


def by_position(rows: Rows) -> Rows:
    """pandas and xarray index by label, which after a shuffle would give each x another row's y."""
    return jax.tree.map(lambda leaf: leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf, rows)


def count_rows(name: str, rows: Rows) -> int:
    if isinstance(rows, HostRows):
        return len(rows)
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(rows):
        where, dtype = name + jax.tree_util.keystr(path), getattr(leaf, "dtype", None)
        if not getattr(leaf, "shape", ()) or dtype is None or getattr(dtype, "kind", "O") in "OUSMm":
            raise ValueError(
                f"{where} is not an array of numbers with an axis of rows. Convert it with numpy.asarray, or "
                "if it is the same for all rows, let the loss refer to it."
            )
        lengths[where] = leaf.shape[0]
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{where} has {length:,}" for where, length in lengths.items())
        raise ValueError(
            f"The leaves differ in their numbers of rows: {found}. Give all the same leading axis."
        )
    if not 0 < (count := next(iter(lengths.values()), 0)) < 2**31:
        raise ValueError(f"{name} has {count:,} rows. Pass from 1 to {2**31 - 1:,}.")
    return count


def placed(rows: Rows) -> Rows:
    """On the device, unless they are read lazily or would fill much of it."""
    leaves = [leaf for leaf in jax.tree.leaves(rows) if not isinstance(leaf, jax.Array)]
    size = sum(math.prod(leaf.shape) * _dtype(leaf.dtype).itemsize for leaf in leaves)
    lazy = any(type(leaf) is not np.ndarray for leaf in leaves)
    if not lazy and size <= _SHARE_OF_MEMORY * sharding.memory(sharding.local_devices()):
        return all_on_device(rows)
    if wide := [leaf for leaf in leaves if leaf.dtype.kind in "iu" and leaf.dtype != _dtype(leaf.dtype)]:
        for _ in HostRows(wide).blocks():  # Reading refuses what does not fit, and it is better done now.
            pass
    return HostRows(rows)


def all_on_device(rows: Rows) -> Rows:
    return jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, jax.Array) else on_device(np.array(_narrowed(leaf[:]))), rows
    )


def _narrowed(array: np.ndarray) -> np.ndarray:
    narrow = np.asarray(array, _dtype(array.dtype))
    if jnp.issubdtype(narrow.dtype, jnp.integer):
        checks.fits("Some rows", np.asarray(array), narrow.dtype)
    return narrow


def _dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(dtype).newbyteorder("=")))
