"""Leaves of a model that are no arrays, such as an Equinox layer's activation, cannot pass through `jit`.

They are hidden in the tree's structure, in wrappers that behave as they do, so that the model still runs.
"""

from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath, register_static

from cl_theory._core.parameters import Params


class _Hidden:
    value: Any

    def __eq__(self, other: object) -> bool:
        return bool(self.value == (other.value if isinstance(other, _Hidden) else other))

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


@register_static
class _Object(_Hidden):
    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self.value(*arguments, **keywords)


# With `_Object` alone, a result with Equinox's Dropout or MultiheadAttention gave wrong outputs when it was
# called, since their `inference=False` read as true. `eqx.partition` is no help: a result must be one pytree
# that passes through `jit`, and can be called.
_WRAPPERS: dict[type, Any] = {
    kind: register_static(type(kind.__name__, (_Hidden, kind), {})) for kind in (int, float, str)
}


def with_constants_hidden(tree: Params) -> Params:
    """A Python float is a parameter in a dict, list or tuple, and a setting as an object's attribute."""

    def hide(path: KeyPath, leaf: Params) -> Params:
        is_attribute = bool(path) and isinstance(path[-1], GetAttrKey) and not isinstance(tree, tuple)
        if isinstance(leaf, jax.Array | np.ndarray | np.generic) or (
            type(leaf) is float and not is_attribute
        ):
            return leaf
        hidden = next((made(leaf) for kind, made in _WRAPPERS.items() if isinstance(leaf, kind)), _Object())
        hidden.value = leaf
        return hidden

    return jax.tree.map_with_path(hide, tree)


def with_constants_shown(tree: Params) -> Params:
    is_hidden = _Hidden.__instancecheck__
    return jax.tree.map(lambda node: node.value if is_hidden(node) else node, tree, is_leaf=is_hidden)
