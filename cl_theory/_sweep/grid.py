"""A sweep's axes, and the curriculum at each of their points."""

import hashlib
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from cl_theory._core import checks
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.step import Outcome
from cl_theory._store.layout import COORDINATES

MAX_POINTS = 100_000
_RESERVED = (
    "seed",
    "stage",
    "feature",
    "output",
    "mean",
    "low",
    "high",
    "sem",
    "component",
    *Outcome._fields,
    *COORDINATES,
)


class Axis(NamedTuple):
    values: list[object]  # What `build` is given.
    labels: np.ndarray  # What the result is indexed by.


def read_axes(grid: Mapping[str, Iterable[object]] | None, taken: tuple[str, ...] = ()) -> dict[str, Axis]:
    if not isinstance(grid, Mapping | None):
        raise ValueError("grid must map names to values, as in grid={'mu': [0.1, 1.0]}.")
    axes = {name: _read_axis(name, values, taken) for name, values in (grid or {}).items()}
    points = math.prod(len(axis.values) for axis in axes.values())
    if points > MAX_POINTS:
        raise ValueError(f"The grid has {points:,} points, above the limit of {MAX_POINTS:,}. Split it up.")
    return axes


def _read_axis(name: str, given: Iterable[object], taken: tuple[str, ...]) -> Axis:
    if name in (*_RESERVED, *taken):
        raise ValueError(f"The result already uses the name {name!r}. Give that grid axis another one.")
    if isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise ValueError(f"Grid axis {name!r} is {given!r}. Pass a list of values, such as [{given!r}].")
    if getattr(given, "ndim", None) == 1:
        labels = np.asarray(given)
        values = labels.tolist()
    else:
        values = list(itertools.islice(given, MAX_POINTS + 1))
        values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        plain = any(all(isinstance(value, kind) for value in values) for kind in (str, int | float))
        labels = np.array(values) if plain else np.fromiter(map(_label, values), object, len(values))
    if not values:
        raise ValueError(f"Grid axis {name!r} is empty. Give it at least one value.")
    if labels.dtype != object and len(set(values)) < len(values):
        raise ValueError(f"Grid axis {name!r} repeats a value, so its labels are ambiguous. List each once.")
    return Axis(values, labels)


def _label(value: object) -> object:
    """Labels must be hashable, so lists and arrays become tuples."""
    value = value.tolist() if isinstance(value, np.ndarray | jax.Array) else value
    if isinstance(value, list | tuple):
        return tuple(map(_label, value))
    return value if isinstance(value, Hashable) else repr(value)


def build_points(build: Callable[..., Curriculum] | Curriculum, axes: dict[str, Axis]) -> list[Curriculum]:
    """The curriculum at each point, in row-major order. Arrays with equal contents become one object."""
    make = (lambda: build) if isinstance(build, Curriculum) else build
    try:
        inspect.signature(make).bind(**axes)
    except TypeError as error:
        raise ValueError(
            f"build cannot be called with the grid's axes {list(axes)}: {error}. "
            "Pass a function that takes one keyword for each axis and returns a Curriculum."
        ) from None

    pool = _ArrayPool()
    curricula = []
    for values in itertools.product(*(axis.values for axis in axes.values())):
        point = dict(zip(axes, values, strict=True))
        try:
            curriculum = make(**point)
        except ValueError as error:
            if point:
                error.add_note(f"This was at the grid point {point}.")
            raise
        if not isinstance(curriculum, Curriculum):
            raise ValueError(f"build returned a {type(curriculum).__name__}. Return cl.Curriculum(stages).")
        if checks.is_traced(curriculum):
            raise ValueError("sweep runs on the host and cannot be traced. Under jit or vmap, use cl.run.")
        curricula.append(jax.tree.map(pool.unique, curriculum))
    return curricula


class _ArrayPool:
    """Keeps one copy of each array, however often `build` makes it anew."""

    def __init__(self) -> None:
        self._by_content: dict[Hashable, object] = {}
        self._kept: set[int] = set()

    def unique(self, leaf: object) -> object:
        if isinstance(leaf, int | float) or id(leaf) in self._kept:
            return leaf
        array = np.asarray(leaf, order="C")
        digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
        kept = self._by_content.setdefault((array.shape, array.dtype, digest), leaf)
        self._kept.add(id(kept))
        return kept
