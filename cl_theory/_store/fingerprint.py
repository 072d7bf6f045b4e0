"""Digests that tell one experiment from another, alike in every process and on every device.

Stores outlive releases, so a digest holds none of this package's code, module paths or private names.
A test pins some digests: a change to those stops existing stores from resuming.
"""

import dataclasses
import functools
import hashlib
import inspect
import re
import site
import sys
import sysconfig
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from cl_theory._core.losses import Loss
from cl_theory._store import choices
from cl_theory._store.source import code_text, names_used
from cl_theory.tasks import Network

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)
_FOLLOWED = (int, float, str, tuple, dict, np.generic, np.ndarray, jax.Array)


def fingerprint(parts: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each part without its arrays' contents, and one named "data" of all of them with."""
    models: dict[int, Any] = {}
    outline, whole = _Walk(models, contents=False), _Walk(models, contents=True)
    return {name: _digest(outline.text(part)) for name, part in parts.items()} | {"data": whole.text(parts)}


def plain_repr(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class _Walk:
    """Writes an object as text. An optimiser is a closure, so functions are followed to what they hold."""

    def __init__(self, models: dict[int, Any], contents: bool) -> None:
        self._models, self._contents = models, contents
        self._seen: dict[int, tuple[Any, str]] = {}

    def text(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float):
            return f"{value:.12g}"  # Maths libraries differ in the last digit.
        if value is None or isinstance(value, int | str | bytes | np.dtype):
            return repr(value)
        if isinstance(value, list | tuple):
            return f"({','.join(map(self.text, value))})"
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            is_array = isinstance(value, np.ndarray | jax.Array)
            self._seen[id(value)] = value, self._array(value) if is_array else _digest(self._parts(value))
        return self._seen[id(value)][1]

    def _array(self, value: Any) -> str:
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if value.dtype == object or value.ndim == 0:
            return self.text(np.asarray(value).tolist())
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data if self._contents else b""
        return f"{value.dtype}{value.shape}{hashlib.sha256(data).hexdigest()}"

    def _parts(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return repr(sorted((self.text(key), self.text(each)) for key, each in value.items()))
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.text, value)))
        if isinstance(value, types.CodeType):
            return self.text(code_text(value))
        if isinstance(value, types.ModuleType):
            return value.__name__.partition("._")[0]
        if isinstance(value, functools.partial):
            return self.text([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.text([value.__func__, value.__self__])
        if isinstance(value, type):
            own = [self._members(vars(base)) for base in value.__mro__ if _is_users(base)]
            return self.text([value.__name__, [members for members in own if members]])
        if (inner := _unwrapped(value)) is not value:
            return self._parts(inner)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, Loss):
            return self.text(value.definition)
        if dataclasses.is_dataclass(value):
            return self.text([type(value), self._fields(value)])
        children, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
        if (node := structure.node_data()) is not None:  # type: ignore[attr-defined]
            return self.text([type(value), node[1], children])
        if getattr(value, "__dict__", None):
            return self.text([type(value), vars(value)])
        return plain_repr(value)

    def _fields(self, value: Any) -> dict[str, Any]:
        found = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if not _is_ours(type(value)):
            return found if _is_users(type(value)) else choices.unusual(type(value), found)
        found = choices.arguments(value)
        if isinstance(value, Network):
            if id(value.model) not in self._models:
                self._models[id(value.model)] = choices.architecture(value, _is_users)
            found["model"] = self._models[id(value.model)]
        return found

    def _function(self, function: types.FunctionType) -> str:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        if not _is_users(function):
            # The function that made it, such as `scale_by_adam`, and the values that this was given.
            maker = function.__qualname__.partition(".<locals>")[0]
            if not _is_ours(function):
                return self.text([maker, held])
            public = maker in sys.modules[function.__module__.partition("._")[0]].__all__
            return self.text([maker if public else "", sorted(map(self.text, held.values()))])
        used = names_used(function.__code__) & function.__globals__.keys()
        held |= {name: function.__globals__[name] for name in used}
        return self.text(
            [function.__code__, function.__defaults__, function.__kwdefaults__, self._members(held)]
        )

    def _members(self, members: Mapping[str, Any]) -> dict[str, Any]:
        """Those that can shape a result. Lists and other objects are more often logs, so they stay out."""
        found = {
            name: _unwrapped(getattr(value, "fget", getattr(value, "__func__", value)))
            for name, value in members.items()
        }
        return {name: value for name, value in found.items() if _can_matter(name, value)}


def _can_matter(name: str, value: Any) -> bool:
    if name.startswith("__"):
        # Python writes some of a class's methods itself, differently in each version.
        return inspect.isfunction(value) and _is_users(value) and not _is_generated(name, value)
    if inspect.isfunction(value):
        return _is_users(value) or not name.startswith("_")
    if name.startswith(choices.FLAX_NAMES):
        return False
    return isinstance(value, _FOLLOWED) or callable(value) or dataclasses.is_dataclass(value)


def _is_generated(name: str, function: types.FunctionType) -> bool:
    code = function.__code__
    return name.startswith("__annotate") or "__create_fn__" in code.co_qualname or code.co_name == "<lambda>"


def _unwrapped(value: Any) -> Any:
    """A function without a library's wrappers, such as jit and custom_jvp."""
    while callable(value) and hasattr(value, "__wrapped__") and not isinstance(value, type):
        if _is_users(value if inspect.isfunction(value) else type(value)):
            break
        value = value.__wrapped__
    return value


def _is_ours(thing: Any) -> bool:
    return (thing.__module__ or "").partition(".")[0] == "cl_theory"


def _is_users(thing: Any) -> bool:
    """Whether its code is the user's own, and so may change between runs without a new version."""
    module = thing.__module__ or ""
    if _is_ours(thing) or module.partition(".")[0] in sys.builtin_module_names:
        return False
    if inspect.isfunction(thing):  # A library's wrapper takes on the module of what it wraps.
        return not thing.__code__.co_filename.startswith(_LIBRARIES)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or not file.startswith(_LIBRARIES)
