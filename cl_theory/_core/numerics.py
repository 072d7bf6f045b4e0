"""Small array helpers that the numeric core shares."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

S = TypeVar("S")
T = TypeVar("T")
Count = int | Array  # A whole number. It is an array while it is traced.


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision. Accelerators default to a format too coarse for a gap of 1e-5."""
    return jnp.matmul(a, b, precision="highest")


def totals(*terms: Array) -> tuple[Array, ...]:
    """The sum of each of several arrays of one size, as one product with ones. It rounds a little more.

    On a CPU, XLA compiles two or three kernels for every `jnp.sum`, and two for all of these together.
    """
    # XLA would turn the product of a single row back into a sum.
    stacked = lax.concatenate([term.reshape(1, -1) for term in (terms if terms[1:] else terms * 2)], 0)
    return jnp.unstack(matmul(stacked, jnp.ones(stacked.shape[1], stacked.dtype)))[: len(terms)]


def row_sums(matrix: Array) -> Array:
    """As a product with ones, which a CPU makes several times as fast as a sum along short rows."""
    return matmul(matrix, jnp.ones(matrix.shape[1], matrix.dtype))


def count_of(*masks: Array) -> Array:
    """How many entries of all these masks are set, as a float."""
    return totals(jnp.concatenate([mask.ravel() for mask in masks]).astype(jnp.float32))[0]


def root(square: Any) -> Any:
    """The square root, with a derivative of zero at zero. NumPy's numbers stay NumPy's."""
    xp = jnp if isinstance(square, jax.Array) else np
    return xp.where(square == 0, 0, xp.sqrt(xp.where(square == 0, 1, square)))[()]


def safe_divide(value: Array, by: Array) -> Array:
    """For a `value` that is zero where `by` is. The derivative is finite there too."""
    return value / jnp.where(by == 0, 1, by)


def flat_at_zero(value: Array) -> Array:
    """The same, with a derivative of zero where it is zero."""
    return jnp.where(value == 0, 0, value)


def norm(vector: Array) -> Array:
    """The ℓ2 norm, with a derivative of zero at zero, where every curriculum starts."""
    return root(jnp.sum(vector**2))


def per_row(values: Array, like: Array) -> Array:
    """Shape one value a row so that it broadcasts against `like`, which is (n,) or (n, k)."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def select(condition: bool | Array, new: T, old: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def select_rows(condition: Array, new: T, old: T) -> T:
    """`select`, with a condition for each row."""
    return jax.tree.map(lambda a, b: jnp.where(per_row(condition, b), a, b), new, old)


def at_index(stacked: T, index: object) -> T:
    """Index every leaf alike."""
    return jax.tree.map(lambda leaf: leaf[index], stacked)


def vectorised(function: Callable[[S], T], stacked: S) -> T:
    """`vmap`, but a batch of one is a plain call, which takes less time to trace and to compile."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(stacked)
    only = function(at_index(stacked, 0))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], only)


def each(function: Callable[[S], T], stacked: S, linear: bool) -> T:
    """Map over μ or seeds."""
    several = len(jax.tree.leaves(stacked)[0]) > 1
    return lax.map(function, stacked) if several and is_looped(linear) else vectorised(function, stacked)


def is_looped(linear: bool) -> bool:
    """On a CPU a loop over networks is faster than a batch of them."""
    return not linear and jax.default_backend() == "cpu"


@jax.custom_jvp
def change_in(value: Array) -> Array:
    """Zero, with the derivative of `value`. Unless it is differentiated, `value` is never computed."""
    return jnp.zeros_like(value)


change_in.defjvp(lambda primals, tangents: (change_in(*primals), tangents[0]))


def without_derivative(tree: T, message: str) -> T:
    """The same values. Differentiating them raises `ValueError`, where JAX would give a silent zero."""

    @jax.custom_jvp
    def guarded(leaf: Array) -> Array:
        return leaf

    def rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        if not isinstance(tangents[0], SymbolicZero):
            raise ValueError(message)
        return primals[0], tangents[0]

    guarded.defjvp(rule, symbolic_zeros=True)
    return jax.tree.map(
        lambda leaf: guarded(leaf) if isinstance(leaf, jax.core.Tracer) and leaf.dtype.kind == "f" else leaf,
        tree,
    )


@custom_vmap
def any_lane(flag: Array) -> Array:
    """Whether `flag` is set in any lane of the enclosing vmaps.

    The answer is the same in all lanes, so a `cond` on it stays a real branch, and a `while_loop` on
    it needs no copy of its state to mask finished lanes. The loop's body must leave those unchanged.
    """
    return jnp.any(flag)


@any_lane.def_vmap
def _any_lane_batched(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_lane(flag), False
