"""Pytrees of rows, on the device or left on the host."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core.numerics import at_index
from cl_theory._runtime import sharding
from cl_theory.tasks._objective import Rows

_SHARE_OF_MEMORY = 1 / 4


@jax.tree_util.register_static
class HostRows:
    """Rows that a compiled program fetches by their numbers. `numbers` picks out some of the arrays' rows."""

    def __init__(self, arrays: Rows, numbers: np.ndarray | None = None) -> None:
        self.arrays, self.numbers = arrays, numbers

    @property
    def shapes(self) -> Rows:
        return self._like((count_rows("train", self.arrays),))

    def take(self, numbers: Array) -> Rows:
        return jax.pure_callback(self._read, self._like(numbers.shape), numbers, vmap_method="expand_dims")

    def _read(self, numbers: Any) -> Rows:
        numbers = np.asarray(numbers) if self.numbers is None else self.numbers[np.asarray(numbers)]
        distinct, places = np.unique(numbers, return_inverse=True)  # HDF5 reads only rising numbers.
        return jax.tree.map(
            lambda array: np.asarray(array[distinct], _dtype(array))[places.reshape(numbers.shape)],
            self.arrays,
        )

    def _like(self, leading: tuple[int, ...]) -> Rows:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((*leading, *a.shape[1:]), _dtype(a)), self.arrays)


def take(rows: Rows, numbers: Array) -> Rows:
    return rows.take(numbers) if isinstance(rows, HostRows) else at_index(rows, numbers)


def subset(rows: Rows, numbers: np.ndarray) -> Rows:
    if not isinstance(rows, HostRows):
        return at_index(rows, numbers)
    return HostRows(rows.arrays, numbers if rows.numbers is None else rows.numbers[numbers])


def count_rows(name: str, rows: Rows) -> int:
    lengths, rows = {}, rows.arrays if isinstance(rows, HostRows) else rows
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


def stays_on_host(rows: Rows) -> bool:
    leaves = [leaf for leaf in jax.tree.leaves(rows) if not isinstance(leaf, jax.Array)]
    size = sum(math.prod(leaf.shape) * _dtype(leaf).itemsize for leaf in leaves)
    lazy = any(type(leaf) is not np.ndarray for leaf in leaves)
    return lazy or size > _SHARE_OF_MEMORY * sharding.memory(sharding.local_devices())


def on_device(rows: Rows) -> Rows:
    def put(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.array(leaf[:], _dtype(leaf))
        if jnp.issubdtype(array.dtype, jnp.integer) and not np.array_equal(array, leaf[:]):
            raise ValueError("Some rows hold integers beyond 32 bits. Number them from 0, or enable float64.")
        with jax.ensure_compile_time_eval():
            return jax.device_put(array)

    return jax.tree.map(put, rows)


def _dtype(array: Any) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(array.dtype).newbyteorder("=")))
