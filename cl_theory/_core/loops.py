"""`lax`'s control flow, for code that may run inside `shard_map`.

There a loop's state must vary over the same mesh axes before and after a step, which a state that begins with
constants does not. These make all of it vary as any part of it does. Elsewhere they are `lax`'s own.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def varying_alike(tree: T, *others: Any) -> T:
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


def repeat(times: int, step: Callable[[Any], Any], state: Any) -> Any:
    """A compiled loop for a JAX array, and Python's own for NumPy's, which keeps its float64."""
    if isinstance(state, jax.Array):
        return fori_loop(0, times, lambda _, state: step(state), state)
    for _ in range(times):
        state = step(state)
    return state


def scan(step: Callable[[T, Any], tuple[T, Any]], state: T, xs: Any) -> tuple[T, Any]:
    return lax.scan(lambda state, x: varying_alike(step(state, x), state), varying_alike(state, xs), xs)


def cond(holds: Any, then: Callable[..., T], otherwise: Callable[..., T], *operands: Any) -> T:
    return lax.cond(holds, _branch(then, holds), _branch(otherwise, holds), *operands)


def switch(index: Any, branches: Sequence[Callable[..., T]], *operands: Any) -> T:
    return lax.switch(index, [_branch(each, index) for each in branches], *operands)


def _branch(function: Callable[..., T], choice: Any) -> Callable[..., T]:
    return lambda *operands: varying_alike(function(*operands), choice, operands)
