"""Eager checks of arguments. Traced values pass: a lane of a vmap cannot raise."""

import contextlib
import itertools
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_SEEDS = 100_000_000
MAX_STUDY_SEEDS = 10_000


def is_traced(value: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def numbers(name: str, value: object) -> Any:
    """`value` as an array of real numbers. It stays concrete if it was, even under jit."""
    if is_traced(value):
        array = jnp.asarray(value)
    elif isinstance(value, jax.Array):
        array = value
    else:
        try:
            array = np.asarray(value)  # type: ignore[assignment]
        except ValueError:
            raise ValueError(f"{name} has rows of unequal length. Pass a rectangular array.") from None
        if array.dtype == object and not any(
            entry is None or isinstance(entry, str) for entry in np.ravel(array)
        ):
            with contextlib.suppress(TypeError, ValueError):  # A data frame of mixed number types.
                array = array.astype(float)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype} values. Convert it to numbers.")
    return array


def finite(name: str, value: object) -> Any:
    """`value` as an array that is finite in the precision JAX will give it."""
    array = numbers(name, value)
    if is_traced(array) or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if isinstance(array, jax.Array) and len(array.devices()) > 1:  # Reading it would gather it.
        with jax.core.eval_context():
            if jnp.isfinite(array).all():
                return array
    with np.errstate(over="ignore"):
        good = np.isfinite(np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype)))
    if not good.all():
        where = f", first at index {np.argwhere(~good)[0].tolist()}" if array.ndim else ""
        raise ValueError(
            f"{name} holds NaN, infinity or a number too large for its precision{where}. "
            "Drop, fill in or rescale those values."
        )
    return array


def non_negative(name: str, value: object) -> Any:
    """`value` as an array with no negative or NaN entry. Infinity is allowed."""
    array = numbers(name, value)
    if not is_traced(array):
        values = np.asarray(array)
        bad = values[~(values >= 0)]
        if bad.size:
            raise ValueError(f"{name} must not be negative or NaN, but got {bad[0]}. Use zero or more.")
    return array


def scalar(name: str, value: object) -> Any:
    array = numbers(name, value)
    if array.ndim:
        raise ValueError(
            f"{name} must be one number, but has shape {array.shape}. To try several, use cl.sweep or vmap."
        )
    return array


def whole(name: str, value: Any, minimum: int, maximum: int = 2**31 - 1) -> int:
    """`value` as a Python int in a range. These set array shapes, so they cannot be traced."""
    if is_traced(value):
        raise ValueError(f"{name} sets an array's shape, so it cannot be traced. Pass a Python int.")
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a whole number, but got {value!r}. Pass an int.") from None
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} is {number:,}. Choose a value from {minimum:,} to {maximum:,}.")
    return number


def table(x: Any, y: Any, x_name: str = "x", y_name: str = "y", flat: bool = True) -> tuple[Any, Any]:
    """Finite features, (n, d) or with more axes unless `flat`, and a label or outputs for each row."""
    x, y = finite(x_name, x), finite(y_name, y)
    if x.ndim < 2 or (flat and x.ndim > 2):
        raise ValueError(
            f"{x_name} must have shape (rows, features), but has {x.shape}. Reshape it, for example with "
            f"{x_name}.reshape(len({x_name}), -1), or use vmap for a batch of data sets."
        )
    if 0 in x.shape:
        missing = "rows" if x.shape[0] == 0 else "columns"
        raise ValueError(f"{x_name} has no {missing}: its shape is {x.shape}. Pass at least one.")
    if y.shape[:1] != x.shape[:1] or 0 in y.shape:
        raise ValueError(
            f"{x_name} has {x.shape[0]} rows but {y_name} has shape {y.shape}. Give one label for each row."
        )
    return x, y


def size(name: str, value: object) -> Any:
    """One finite number that is not negative."""
    return non_negative(name, finite(name, scalar(name, value)))


def fits(name: str, integers: np.ndarray, dtype: np.dtype) -> None:
    """JAX would wrap them round without a word."""
    if np.can_cast(integers.dtype, dtype) or not integers.size:
        return
    if integers.min() < np.iinfo(dtype).min or integers.max() > np.iinfo(dtype).max:
        raise ValueError(
            f"{name} hold integers beyond 32 bits. Number identifiers from 0, convert quantities with "
            "astype(float), or enable float64."
        )


def key(value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray):
        raise ValueError(f"{value!r} is not a random key. Make one with jax.random.key(seed).")
    return value


def folder(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} is {value!r}. Pass the path of a folder.")
    return Path(value).expanduser()


def coverage(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level is {level}. Pass a coverage between 0 and 1, such as 0.95.")


def member(name: str, value: object, protocol: type, example: str) -> None:
    """A pytree of numbers that follows a protocol."""
    if isinstance(value, type) or not isinstance(value, protocol):
        raise ValueError(f"{value!r} is not a {name}. Pass one such as {example}.")
    numeric = (int, float, np.number, np.ndarray, jax.Array)
    if not all(isinstance(leaf, numeric) for leaf in jax.tree.leaves(value)):
        raise ValueError(
            f"A {name} must be a pytree of numbers, and {type(value).__name__} is not. Register it with "
            "jax.tree_util.register_dataclass, and mark fields that are not numbers as static."
        )


def read_seeds(seeds: int | Iterable[int]) -> np.ndarray:
    if not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0:
        return np.arange(whole("seeds", seeds, 1, MAX_SEEDS))
    if isinstance(seeds, range):
        whole("The number of seeds", len(seeds[: MAX_SEEDS + 1]), 1, MAX_SEEDS)
        chosen = np.arange(seeds.start, seeds.stop, seeds.step)
    else:
        chosen = np.array(list(itertools.islice(seeds, MAX_SEEDS + 1)))
    integers = chosen.ndim == 1 and chosen.dtype.kind in "iu" and chosen.size > 0
    if not integers or chosen.min() < 0 or chosen.max() >= 2**32 or len(np.unique(chosen)) < len(chosen):
        raise ValueError("seeds must be a count, or distinct whole numbers from 0 to 2³² − 1.")
    return chosen


def readable_format(what: object, version: object, latest: int) -> None:
    if isinstance(version, int) and version > latest:
        raise ValueError(
            f"{what} has format version {version}, and this release reads up to {latest}. Upgrade cl-theory."
        )


def study_seeds(seeds: int | Iterable[int]) -> np.ndarray:
    """Those of a study, whether of a table or of a curriculum."""
    if not 2 <= len(chosen := read_seeds(seeds)) <= MAX_STUDY_SEEDS:
        raise ValueError(f"There are {len(chosen):,} seeds. An interval needs from 2 to {MAX_STUDY_SEEDS:,}.")
    return chosen
