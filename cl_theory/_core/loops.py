"""`lax`'s control flow, for code that may run inside `shard_map`.

There a loop's state must vary over the same mesh axes before and after a step, which a state that begins with
constants does not. These make all of it vary as any part of it does. Elsewhere they are `lax`'s own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

P = ParamSpec("P")
T = TypeVar("T")


def varying_alike(tree: T, *others: object) -> T:
    """Every leaf, marked as varying over all the axes that any leaf here or in `others` varies over."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree

    def axes(leaf: Any) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    def cast(leaf: Any) -> Any:
        missing = tuple(sorted(wanted - axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    wanted = frozenset[str]().union(*map(axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(cast, tree)


def while_loop(condition: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    return lax.while_loop(condition, lambda state: varying_alike(step(state), state), varying_alike(state))


def fori_loop(first: Any, last: Any, step: Callable[[Any, T], T], state: T) -> T:
    return lax.fori_loop(
        first, last, lambda i, state: varying_alike(step(i, state), state), varying_alike(state)
    )


def replayed(step: Callable[[Array, T], T], state: T, first: int | Array, count: int, levels: int) -> T:
    """`fori_loop`, whose reverse derivative keeps about levels · count^(1/levels) states."""
    if count == 1:
        return jax.checkpoint(step)(jnp.asarray(first, jnp.int32), state)
    # A number of pieces that divides the count leaves no remainder, which would be compiled apart.
    ideal = count ** (1 / levels)
    near = range(max(math.ceil(ideal / 1.5), 2), math.floor(ideal * 1.5) + 1)
    pieces = min(near, key=lambda each: (count % each > 0, abs(each - ideal)), default=count)
    if count <= levels * ideal + 1:  # So few states cost no more than replaying would.
        pieces = count
    length, rest = divmod(count, pieces)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def piece(state: T, start: Array) -> tuple[T, None]:
        return step(start, state) if length == 1 else replayed(step, state, start, length, levels - 1), None

    state = scan(piece, state, first + length * jnp.arange(pieces, dtype=jnp.int32))[0]
    return replayed(step, state, first + count - rest, rest, max(levels - 1, 1)) if rest else state


def recomputed(function: Callable[P, T]) -> Callable[P, T]:
    """`jax.checkpoint`, for a loop's body. A derivative uses one up, so a second derivative gets its own."""
    return jax.checkpoint(jax.checkpoint(function, prevent_cse=False), prevent_cse=False)


def repeat(times: int, step: Callable[[Any], Any], state: Any) -> Any:
    """A compiled loop for a JAX array, and Python's own for NumPy's, which keeps its float64."""
    if isinstance(state, jax.Array):
        return fori_loop(0, times, lambda _, state: step(state), state)
    for _ in range(times):
        state = step(state)
    return state


def scan(step: Callable[[T, Any], tuple[T, Any]], state: T, xs: Any) -> tuple[T, Any]:
    return lax.scan(lambda state, x: varying_alike(step(state, x), state), varying_alike(state, xs), xs)


def cond(holds: bool | Array, then: Callable[..., T], otherwise: Callable[..., T], *operands: object) -> T:
    return lax.cond(holds, _branch(then, holds), _branch(otherwise, holds), *operands)


def switch(index: int | Array, branches: Sequence[Callable[..., T]], *operands: object) -> T:
    return lax.switch(index, [_branch(each, index) for each in branches], *operands)


def _branch(function: Callable[..., T], choice: object) -> Callable[..., T]:
    return lambda *operands: varying_alike(function(*operands), choice, operands)
