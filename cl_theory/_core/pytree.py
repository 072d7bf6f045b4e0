"""Dataclasses as pytrees, and batches of pytrees that share a structure."""

import copy
import dataclasses
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

T = TypeVar("T")
_COPIES: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def static(**options: Any) -> Any:
    """A field that is part of the pytree's structure: changing it compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that is a pytree.

    JAX rebuilds pytrees around tracers and placeholders, so rebuilding skips `__init__` and its checks.
    """
    made: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fixed = [field.name for field in dataclasses.fields(made) if field.metadata.get("static")]
    leaves = [field.name for field in dataclasses.fields(made) if field.name not in fixed]

    keys, names = list(map(jax.tree_util.GetAttrKey, leaves)), (*fixed, *leaves)

    # Every call of a program flattens its arguments, so that takes no keys and no loop in Python.
    def flatten(node: T) -> tuple[Iterable[object], tuple[Hashable, ...]]:
        field = node.__getattribute__
        return map(field, leaves), tuple(map(field, fixed))

    def with_keys(node: T) -> tuple[list[tuple[object, object]], tuple[Hashable, ...]]:
        children, structure = flatten(node)
        return list(zip(keys, children, strict=True)), structure

    def rebuild(structure: tuple[Hashable, ...], children: Iterable[object]) -> T:
        node = object.__new__(made)
        vars(node).update(zip(names, (*structure, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(made, with_keys, rebuild, flatten)
    return made


def assign(node: object, **fields: object) -> None:
    """Set fields of a frozen dataclass while it is being made."""
    vars(node).update(fields)


def as_leaf(value: Any) -> Any:
    """A checked number in one canonical type, so that 1, 1.0 and np.float64(1) share a compiled program."""
    if value is None:
        return None
    return value.astype(float) if isinstance(value, jax.core.Tracer) else float(value)


def as_array(value: Any) -> jax.Array:
    """A JAX array of the default float type. It stays concrete if it was, and compiles nothing."""
    if isinstance(value, jax.core.Tracer):
        return value.astype(float)
    dtype = jax.dtypes.canonicalize_dtype(float)
    if isinstance(value, jax.Array) and value.dtype == dtype:
        return value
    return on_device(np.array(value, dtype))


def on_device(array: np.ndarray) -> jax.Array:
    """It stays concrete under jit."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(array)


def copied_once(array: jax.Array | np.ndarray) -> jax.Array:
    """A copy on the device. All who ask share it, while it is in use and the original is unchanged."""
    if isinstance(array, jax.core.Tracer):
        return array
    with jax.ensure_compile_time_eval():
        if (known := _COPIES.get(id(array))) is None or not _is_copy(known, array):
            known = _COPIES[id(array)] = jnp.array(array)
    return known


def _is_copy(known: jax.Array, array: jax.Array | np.ndarray) -> bool:
    if signature(known) != signature(array):
        return False
    if isinstance(array, jax.Array):
        return bool(jnp.array_equal(known, array))
    return np.array_equal(known, array.astype(known.dtype, copy=False))


def unchecked(node: T, **fields: object) -> T:
    """A copy of a frozen dataclass with other fields, which skips its constructor."""
    node = copy.copy(node)
    assign(node, **fields)
    return node


def signature(tree: object) -> Hashable:
    """What a compiled program depends on: the structure, shapes and dtypes."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(_shape_and_dtype, leaves))


def _shape_and_dtype(leaf: object) -> Hashable:
    """`jnp.result_type` takes several times as long."""
    dtype = getattr(leaf, "dtype", type(leaf))
    return getattr(leaf, "shape", ()), jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def identity(tree: object) -> Hashable:
    """Equal for pytrees that hold the same Python numbers and the very same arrays."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(leaf if isinstance(leaf, int | float) else (id(leaf),) for leaf in leaves)


@pytree
class Distinct(Generic[T]):
    """A pytree as a program's argument, with each array once and all its Python numbers static.

    `jit` would give an array that the tree holds twice two tracers, and nothing could tell they are one.
    """

    arrays: list[jax.Array | np.ndarray]
    places: tuple[int | tuple[type, Hashable], ...] = static()
    structure: PyTreeDef = static()

    @property
    def tree(self) -> T:
        return self.structure.unflatten(
            [self.arrays[at] if isinstance(at, int) else at[1] for at in self.places]
        )


def distinct(tree: T) -> Distinct[T]:
    leaves, structure = jax.tree.flatten(tree)
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)}
    places = {name: place for place, name in enumerate(arrays)}
    return Distinct(
        list(arrays.values()), tuple(places.get(id(leaf), (type(leaf), leaf)) for leaf in leaves), structure
    )


@pytree
class Stack(Generic[T]):
    """Pytrees of one signature, indexable by a traced index. An array that all hold is stored once."""

    leaves: list[Any]
    shared: tuple[bool, ...] = static()
    structure: PyTreeDef = static()
    size: int = static()

    def at(self, index: ArrayLike) -> T:
        pairs = zip(self.leaves, self.shared, strict=True)
        return self.structure.unflatten([leaf if shared else leaf[index] for leaf, shared in pairs])


def stack(trees: Sequence[T], by_value: bool = False) -> Stack[T]:
    """`by_value` stores equal numbers once too. The structure then depends on them, so it is for a trace."""
    columns = list(zip(*map(jax.tree.leaves, trees), strict=True))

    def is_same(one: ArrayLike, other: ArrayLike) -> bool:
        if by_value and not isinstance(one, Array) and not isinstance(other, Array):
            return np.array_equal(one, other)
        return one is other and (by_value or np.ndim(one) > 0)

    shared = tuple(all(is_same(leaf, column[0]) for leaf in column) for column in columns)

    def join(column: Sequence[Any]) -> Any:
        return (
            jnp.stack(column)
            if any(isinstance(leaf, jax.core.Tracer) for leaf in column)
            else np.stack(column)
        )

    # A task may stand in a tree more than once.
    distinct = {
        tuple(map(id, column)): column for column, same in zip(columns, shared, strict=True) if not same
    }
    joined = {name: join(column) for name, column in distinct.items()}
    leaves = [joined.get(tuple(map(id, column)), column[0]) for column in columns]
    return Stack(leaves, shared, jax.tree.structure(trees[0]), len(trees))
