"""Digests that tell one experiment from another, alike in every process and on every device."""

import dataclasses
import functools
import hashlib
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_FOLLOWED = (int, float, str, tuple, dict, np.generic, np.ndarray, jax.Array)


def fingerprint(parts: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each part, and one named "data" of the contents of all their arrays."""
    walk = _Walk()
    return {
        **{name: _digest(walk.text(part)) for name, part in parts.items()},
        "data": walk.data.hexdigest()[:32],
    }


def plain_repr(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class _Walk:
    """Writes an object as text. An optimiser is a closure, so functions are followed to what they hold."""

    def __init__(self) -> None:
        self.data = hashlib.sha256()
        self._seen: dict[int, tuple[Any, str]] = {}

    def text(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float):
            return f"{value:.12g}"  # Maths libraries differ in the last digit.
        if value is None or isinstance(value, int | str | bytes | np.dtype):
            return repr(value)
        if isinstance(value, np.ndarray | jax.Array):
            return self._array(value)
        if isinstance(value, list | tuple):
            return f"({','.join(map(self.text, value))})"
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            self._seen[id(value)] = value, _digest(self._parts(value))
        return self._seen[id(value)][1]

    def _array(self, value: Any) -> str:
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if value.dtype == object or value.ndim == 0:
            return self.text(np.asarray(value).tolist())
        if id(value) not in self._seen:
            contents = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            self._seen[id(value)] = value, hashlib.sha256(contents).hexdigest()
        self.data.update(self._seen[id(value)][1].encode())
        return f"{value.dtype}{value.shape}"

    def _parts(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return self.text([(key, value[key]) for key in sorted(value, key=plain_repr)])
        if isinstance(value, set | frozenset):
            return self.text(sorted(value, key=plain_repr))
        if isinstance(value, types.CodeType):
            return self.text([value.co_code, value.co_consts, value.co_names])
        if isinstance(value, functools.partial):
            return self.text([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.text([value.__func__, value.__self__])
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            own = [vars(base) for base in value.__mro__ if _is_users(base)]
            return self.text([value.__name__, [self._members(members) for members in own]])
        if callable(value) and hasattr(value, "__wrapped__"):  # Under jit or custom_jvp.
            return self.text(value.__wrapped__)
        if dataclasses.is_dataclass(value):
            # A field at its default is left out, so that a later release can add one.
            fields = {
                field.name: (getattr(value, field.name, None), field.default)
                for field in dataclasses.fields(value)
            }
            return self.text(
                [type(value), {name: now for name, (now, usual) in fields.items() if not _same(now, usual)}]
            )
        if isinstance(value, types.ModuleType):
            return value.__name__
        leaves, structure = jax.tree.flatten(value)
        if not jax.tree_util.treedef_is_leaf(structure):
            return self.text([type(value), plain_repr(structure), leaves])
        return (
            self.text([type(value), vars(value)]) if getattr(value, "__dict__", None) else plain_repr(value)
        )

    def _function(self, function: types.FunctionType) -> str:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        if not _is_users(function):
            return self.text([function.__qualname__, held])
        held |= {
            name: function.__globals__[name]
            for name in _names(function.__code__) & function.__globals__.keys()
        }
        return self.text(
            [function.__code__, function.__defaults__, function.__kwdefaults__, self._members(held)]
        )

    def _members(self, members: Mapping[str, Any]) -> dict[str, Any]:
        """Those that can shape a result. Lists and other objects are more often logs, so they stay out."""
        found = {
            name: getattr(value, "fget", getattr(value, "__func__", value)) for name, value in members.items()
        }
        return {
            name: value
            for name, value in found.items()
            if (inspect.isfunction(value) and (_is_users(value) or not name.startswith("_")))
            or (
                not name.startswith("__")
                and (isinstance(value, _FOLLOWED) or callable(value) or dataclasses.is_dataclass(value))
            )
        }


def _same(value: Any, default: Any) -> bool:
    return isinstance(value, tuple | None) and not value and type(value) is type(default) and not default


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_users(thing: Any) -> bool:
    """Whether its code is the user's own, and so may change between runs without a new version."""
    module = thing.__module__ or ""
    if module.partition(".")[0] in ("cl_theory", *sys.builtin_module_names):
        return False
    file = (
        thing.__code__.co_filename
        if inspect.isfunction(thing)
        else getattr(sys.modules.get(module), "__file__", "")
    )
    return module == "__main__" or not (file or "").startswith((*_LIBRARIES, "<frozen"))
