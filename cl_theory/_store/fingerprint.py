"""Digests of an experiment's settings and data, alike in every process and on every device.

A user's code and models are left out: `_runtime.identity` judges those by their behaviour. Stores outlive
releases, so a digest holds none of this package's module paths or private names, and a test pins some.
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
from cl_theory._runtime.behaviour import bytes_of
from cl_theory._solvers.descent import Descent
from cl_theory.tasks import Dataset, FromLoss, Mixture, Network, Text
from cl_theory.tasks._rows import HostRows

# Arguments that stored digests are without while they have their defaults. Any new one whose default is not
# None belongs here.
_OPTIONAL = ("carry_state", "replace", "update_frozen")
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)


def fingerprint(parts: Mapping[str, object]) -> dict[str, str]:
    """A digest of each part without its arrays' contents, and one named "data" of all of them with."""
    outline, whole = _Walk(contents=False), _Walk(contents=True)
    return {name: _digest(outline.text(part)) for name, part in parts.items()} | {"data": whole.text(parts)}


def is_judged_by_behaviour(part: object, version: int) -> bool:
    """Whether a store of this format gave the same part another digest, so that only results can tell.

    Version 0 is a store of format 1 that has no digest of its programs, and took in the syntax of any code.
    """
    walk = _Walk(contents=False)
    walk.text(part)
    return (version == 0 and walk.met_code) or (version < 3 and walk.met_later)


def plain_repr(value: object) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class _Walk:
    """Writes an object as text. An optimiser keeps its settings in closures, so a library's are followed."""

    def __init__(self, contents: bool) -> None:
        self._contents, self.met_code, self.met_later = contents, False, False
        self._seen: dict[int, tuple[object, str]] = {}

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
        data = bytes_of(value) if self._contents else b""
        return f"{value.dtype}{value.shape}{hashlib.sha256(data).hexdigest()}"

    def _parts(self, value: object) -> str:
        if isinstance(value, Mapping):
            return repr(sorted((self.text(key), self.text(each)) for key, each in value.items()))
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.text, value)))
        if isinstance(value, types.ModuleType):
            return value.__name__.partition("._")[0]
        if isinstance(value, HostRows):
            self.met_later, digest = True, hashlib.sha256()
            for block in value.blocks() if self._contents else ():
                for leaf in jax.tree.leaves(block):
                    digest.update(bytes_of(leaf))
            return f"{value.shapes}{digest.hexdigest()}"
        if _is_users(value):
            # Its leaves are a program's arguments. All else that it holds is part of the program.
            self.met_code = True
            return self.text(
                [leaf for leaf in jax.tree.leaves(value) if not callable(leaf) and leaf is not value]
            )
        if isinstance(value, functools.partial):
            return self.text([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.text([value.__func__, value.__self__])
        if isinstance(value, type):
            return self.text([value.__name__, []])
        if callable(value) and hasattr(value, "__wrapped__"):  # Such as by jit or custom_jvp.
            return self._parts(value.__wrapped__)
        if isinstance(value, types.FunctionType):
            return self._closure(value)
        if isinstance(value, Loss):
            return self.text(value.definition)
        if dataclasses.is_dataclass(value):
            self.met_code |= isinstance(value, Network)
            self.met_later |= isinstance(value, Mixture) or (
                isinstance(value, Network) and bool(value.frozen)
            )
            self.met_later |= isinstance(value, Dataset) and value.x.dtype.kind == "i"
            return self.text([type(value), _arguments(value)])
        children, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
        if (node := structure.node_data()) is not None:  # type: ignore[attr-defined]
            return self.text([type(value), node[1], children])
        if getattr(value, "__dict__", None):
            return self.text([type(value), vars(value)])
        return plain_repr(value)

    def _closure(self, function: types.FunctionType) -> str:
        """The function that made it, such as `scale_by_adam`, and the values that this was given."""
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        maker = function.__qualname__.partition(".<locals>")[0]
        if not _is_ours(function):
            return self.text([maker, held])
        public = maker in sys.modules[function.__module__.partition("._")[0]].__all__
        return self.text([maker if public else "", sorted(map(self.text, held.values()))])


def _arguments(value: Any) -> dict[str, Any]:
    """What a dataclass was made from. Defaults are left out, so that a later release can add an argument."""
    # A Text keeps the rows that it has read, and not the arguments that it read them by.
    named = _parameters(FromLoss if isinstance(value, Text) else type(value))  # type: ignore[arg-type]
    found = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.name in named}
    if not _is_ours(type(value)):
        return {name: each for name, each in found.items() if not _same(each, named[name].default)}
    if isinstance(value, Descent):
        found |= {"settings": value.settings | dict(value._options), "checkpoint_levels": None}
    if isinstance(value, Dataset):
        found["shape"] = value.shape
    if isinstance(value, Network):
        found |= {"model": None, "start": tuple(jax.tree.leaves((value.start, value.frozen)))}
    found = {
        name: each for name, each in found.items() if name not in _OPTIONAL or each != named[name].default
    }
    return {name: each for name, each in found.items() if each is not None and not _is_empty(each)}


@functools.cache
def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.__init__).parameters  # type: ignore[misc]


def _same(value: object, default: object) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _is_empty(value: object) -> bool:
    return isinstance(value, tuple | dict) and not value


def _is_ours(thing: object) -> bool:
    return (thing.__module__ or "").partition(".")[0] == "cl_theory"


def _is_users(value: object) -> bool:
    """Whether its code is the user's own, and so may change between runs without a new version."""
    if isinstance(value, functools.partial | types.MethodType):
        return _is_users(getattr(value, "func", None) or value.__func__)  # type: ignore[union-attr]
    thing = value if isinstance(value, type | types.FunctionType) else type(value)
    module = thing.__module__ or ""
    if _is_ours(thing) or module.partition(".")[0] in sys.builtin_module_names:
        return False
    if inspect.isfunction(thing):  # A library's wrapper takes on the module of what it wraps.
        return not thing.__code__.co_filename.startswith(_LIBRARIES)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or not file.startswith(_LIBRARIES)
