"""What a user chose in making one of this package's objects, or a network, without how it is built inside."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from cl_theory._solvers.descent import Descent
from cl_theory.tasks import Dataset, Network

FLAX_NAMES = ("_pytree_", "_object_", "_state", "_parent_ref")  # Flax's bookkeeping in a user's class.


def arguments(value: Any) -> dict[str, Any]:
    """The fields that the constructor names. Empty ones are left out, so that a later release can add one."""
    kind: type = type(value)
    named = _parameters(kind)
    found = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.name in named}
    if isinstance(value, Descent):
        found["settings"] = value.settings | dict(value._options)
    if isinstance(value, Dataset):
        found["shape"] = value.shape
    if isinstance(value, Network):
        found |= {"model": None, "start": value.start}  # `architecture` stands for the model.
    return {name: each for name, each in found.items() if each is not None and not _is_empty(each)}


def architecture(network: Network, is_users: Callable[[type], bool]) -> list[Any]:
    """The weights' shapes, each layer's class and settings, and the function that builds the model."""
    from flax import nnx  # Imported here to keep `import cl_theory` light.

    weights = jax.eval_shape(lambda: network.init(jax.random.key(0)))
    shapes = jax.tree.map(lambda leaf: f"{leaf.dtype}{leaf.shape}", weights)
    module = network.module(weights)
    if not isinstance(module, nnx.Module):
        return [shapes, module.unbind()[0]]

    stateful = nnx.Module | nnx.Variable | nnx.Rngs | nnx.RngStream | jax.ShapeDtypeStruct

    def is_setting(name: str, value: Any) -> bool:
        parts = jax.tree.leaves(value, is_leaf=lambda part: isinstance(part, stateful))
        return not name.startswith(FLAX_NAMES) and not any(isinstance(part, stateful) for part in parts)

    layers: dict[Any, list[Any]] = {}
    for path, layer in nnx.iter_graph(module):
        if not isinstance(layer, nnx.Module):
            continue
        held = {str(name): value for name, value in vars(layer).items() if is_setting(str(name), value)}
        if isinstance(layer, nnx.List | nnx.Dict):  # It may hold activations between its layers.
            layers[path] = [{name: value for name, value in held.items() if not name.startswith("_")}]
        else:
            layers[path] = [held if is_users(type(layer)) else unusual(type(layer), held), type(layer)]
    return [shapes, layers, network.model.make]


def unusual(kind: type, held: dict[str, Any]) -> dict[str, Any]:
    """A library object's arguments that are not at their defaults. Its next version may well have more."""
    named = _parameters(kind)
    return {
        name: value for name, value in held.items() if name in named and not _same(value, named[name].default)
    }


@functools.cache
def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.__init__).parameters  # type: ignore[misc]


def _same(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _is_empty(value: Any) -> bool:
    return isinstance(value, tuple | dict) and not value
