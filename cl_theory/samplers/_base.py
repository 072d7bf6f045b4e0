"""What a sampler must offer, and what ours share."""

import warnings
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.pytree import as_leaf, pytree, static

MAX_GROUPS = 100_000

SamplerState = Any  # A pytree of arrays.
Number = float | Array  # A setting. It is an array while it is traced.
Own = TypeVar("Own")


@runtime_checkable
class Sampler(Protocol):
    """A pytree with these pure methods.

    A stage draws its n rows in another order for each seed. So in a stage, each leaf that has an entry for
    every one of the task's training rows is put in that order, and `rows` is n, less any for validation.

    Example:
        >>> @jax.tree_util.register_static
        ... class InOrder:
        ...     def init(self, rows, steps):
        ...         return jnp.int32(0), jnp.int32(rows)
        ...     def sample(self, state, key, batch_size):
        ...         return (state[0] + jnp.arange(batch_size)) % state[1]
        ...     def update(self, state, chosen, losses):
        ...         return jnp.ones_like(losses), (chosen[-1] + 1, state[1])
        >>> isinstance(InOrder(), cl.samplers.Sampler)
        True
    """

    def init(self, rows: int, steps: int) -> SamplerState:
        """The first state, a pytree of arrays, for so many rows and updates."""

    def sample(self, state: SamplerState, key: Array, batch_size: int) -> Array:
        """The numbers of `batch_size` rows, or of a fixed multiple of that for `update` to choose from."""

    def update(self, state: SamplerState, chosen: Array, losses: Array) -> tuple[Array, SamplerState]:
        """A weight for each of those rows, which carries no gradient, and the next state."""


class State(NamedTuple, Generic[Own]):
    """The updates so far and in all, the rows, each class's share of them, and what a sampler adds."""

    step: Array
    steps: Array
    rows: Array
    shares: Array | None
    own: Own

    @property
    def progress(self) -> Array:
        """From 0 at the first update to 1 at the last."""
        return jnp.minimum(self.step / jnp.maximum(self.steps - 1, 1), 1)


@pytree
class Labelled:
    """A group for each row, numbered from 0."""

    of_row: Array
    count: int = static()


class Base:
    """Draws uniformly and weighs all rows alike, unless `_start`, `sample` and `_weigh` say otherwise."""

    classes: Labelled | None

    def init(self, rows: int, steps: int) -> State:
        """The first state, for so many rows and updates."""
        rows = checks.whole("rows", rows, 1)
        steps = steps if checks.is_traced(steps) else checks.whole("steps", steps, 1)
        for path, leaf in jax.tree.leaves_with_path(self):
            if np.ndim(leaf) and len(leaf) != rows:
                raise ValueError(
                    f"{path[0].name} has {len(leaf):,} entries, but there are {rows:,} training rows. Give "
                    "one for each, in their order. A Dataset's are those of its own .x."
                )
        shares = (
            None
            if self.classes is None
            else jnp.bincount(self.classes.of_row, length=self.classes.count) / rows
        )
        return State(jnp.int32(0), jnp.asarray(steps, "int32"), jnp.int32(rows), shares, self._start(rows))

    def sample(self, state: State, key: Array, batch_size: int) -> Array:
        """The numbers of `batch_size` rows, drawn uniformly with replacement."""
        return jax.random.randint(key, (batch_size,), 0, state.rows)

    def update(self, state: State, chosen: ArrayLike, losses: ArrayLike) -> tuple[Array, State]:
        """A weight for each chosen row, which carries no gradient, and the next state."""
        chosen, losses = jnp.asarray(chosen), lax.stop_gradient(jnp.asarray(losses, float))
        if losses.shape != chosen.shape:
            raise ValueError(
                f"losses has shape {losses.shape}. Give one for each chosen row: {chosen.shape}."
            )
        finite = jnp.isfinite(losses)
        weights, own = self._weigh(state, chosen, jnp.where(finite, losses, jnp.inf))
        weights = lax.stop_gradient(
            self._balanced(state, chosen, jnp.where(finite, weights, 0).astype(losses.dtype))
        )
        if not checks.is_traced(weights):
            warn_if_none_kept(self, weights)
        return weights, state._replace(step=state.step + 1, own=own)

    def _start(self, rows: int) -> object:
        return None

    def _weigh(self, state: State, chosen: Array, losses: Array) -> tuple[Array, object]:
        """Losses that are not finite arrive as infinity."""
        return jnp.ones_like(losses), state.own

    def _classes_of(self, chosen: Array) -> Array | None:
        return None if self.classes is None else self.classes.of_row[chosen]

    def _balanced(self, state: State, chosen: Array, weights: Array) -> Array:
        if self.classes is None or state.shares is None:
            return weights
        classes = self.classes.of_row[chosen]
        totals = jnp.bincount(classes, weights, length=self.classes.count)
        return weights * (state.shares * jnp.sum(weights) / jnp.where(totals > 0, totals, 1))[classes]


def warn_if_none_kept(sampler: Sampler, weights: Array | np.ndarray) -> None:
    if not weights.any():
        warnings.warn(
            f"{type(sampler).__name__} kept no row of this batch. Loosen it, or look for NaN.", stacklevel=3
        )


class Ranks(NamedTuple):
    """Each row's rank in its class, that class's size, and where it begins among the ordered values."""

    rank: Array
    size: Array
    first: Array
    ordered: Array


def ranked(values: Array, classes: Array | None) -> Ranks:
    """From the least value up. Ties go by position."""
    places = jnp.arange(len(values))
    if classes is None:
        ordered, order = lax.sort((values, places), num_keys=1)
        first, size = jnp.zeros_like(places), jnp.full_like(places, len(values))
    else:
        in_order, ordered, order = lax.sort((classes, values, places), num_keys=2)
        first, end = (jnp.searchsorted(in_order, classes, side) for side in ("left", "right"))
        size = end - first
    return Ranks(
        jnp.zeros_like(places).at[order].set(places, unique_indices=True) - first, size, first, ordered
    )


def kept(share: Array, size: Array) -> Array:
    """That share of so many rows, but at least one. float32 cannot hold a large size, so all is exact."""
    return jnp.where(share >= 1, size, jnp.clip(jnp.floor(share * size + 0.5).astype(int), 1, size))


def share(name: str, value: Number, zero: bool = False) -> Number:
    number = checks.scalar(name, value)
    if not checks.is_traced(number) and not (0 < number <= 1 or (zero and number == 0)):
        wanted = "from 0 to 1" if zero else "above 0, or no row would be kept, and at most 1"
        raise ValueError(f"{name} is {value}. Pass a share {wanted}.")
    return as_leaf(number)


def positive(name: str, value: Number) -> Number:
    number = checks.size(name, value)
    if not checks.is_traced(number) and number == 0:
        raise ValueError(f"{name} is 0. Pass a positive number.")
    return as_leaf(number)


def for_each_row(name: str, values: npt.ArrayLike) -> Array | np.ndarray:
    array = checks.finite(name, values)
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}. Give one number for each training row.")
    return array


def labelled(name: str, values: npt.ArrayLike | Labelled | None) -> Labelled | None:
    """Numbers, text or dates become 0, 1, … in sorted order."""
    if values is None or isinstance(values, Labelled):
        return values
    if checks.is_traced(values):
        raise ValueError(
            f"{name} sets an array's shape, so it cannot be traced. Make the sampler outside jit."
        )
    import pandas as pd  # It is slow to import, and most samplers have no groups.

    array = np.asarray(values)
    if array.dtype.kind in "US" and not isinstance(values, np.ndarray):
        array = np.asarray(values, object)  # NumPy would turn a NaN among text into the group "nan".
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}. Give one number or text for each training row.")
    numbers, distinct = pd.factorize(array.astype(float) if array.dtype.kind == "V" else array, sort=True)
    if (missing := np.flatnonzero(numbers < 0)).size:
        raise ValueError(
            f"{name} is missing for {missing.size:,} of {len(array):,} rows, first at position {missing[0]}. "
            'Drop those rows, or give them a value of their own, such as "unknown".'
        )
    with jax.ensure_compile_time_eval():
        of_row = jax.device_put(numbers.astype(np.int32))
    return Labelled(of_row, checks.whole(f"The number of {name}", len(distinct), 1, MAX_GROUPS))
