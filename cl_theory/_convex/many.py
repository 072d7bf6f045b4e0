"""`solve_many`: a path for each of many data sets, on every core and device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._convex import api
from cl_theory._convex.path import fit_path
from cl_theory._convex.problem import Fit
from cl_theory._convex.staging import Arrays, Padding, T, padded_path, with_fallback
from cl_theory._core import checks
from cl_theory._core.losses import KinkedLoss, Loss, get_loss, output_shape
from cl_theory._core.programs import is_eager
from cl_theory._runtime import sharding
from cl_theory._runtime.executor import Executor, capped, fitting

_MAX_CPU_LANES = 32
# On a CPU one batch is too little work to be worth a call from Python, so a call runs several in turn.
_MAX_BATCHES, _CACHES_A_CALL = 16, 8
_UNPADDED = 1 << 14  # From so many entries, padding a data set would take a third as long as solving it.
_KINKED_WORK = 16  # Times the iterations of a smooth loss.


def solve_many(
    x: ArrayLike,
    y: ArrayLike,
    loss: str | Loss = "logistic",
    mus: ArrayLike | Sequence[float] = (0.1, 1.0),
    anchor: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    *,
    classes: int | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """`solve_path` for each of many data sets, a chunk at a time on every core and local device.

    A data set's result does not depend on the others. Under `jit`, `vmap` or `grad` this is a plain `vmap`.

    Args:
        x: Features, (sets, n, d). A memory-mapped array is read a chunk at a time.
        y: Labels, (sets, n), or (sets, n, k) for the squared loss.
        loss: As in `solve`.
        mus: The strengths of the anchor, the same for every data set.
        anchor: One for all the data sets, or a stack with one for each. None is zero.
        weights: (n,) or (sets, n). Give shorter data sets rows of zeros, of weight zero.
        tol: As in `solve`.
        classes: As in `solve`. All the data sets have the same number.
        chunk_size: Data sets vectorised together. None fits a core's cache or an accelerator's memory.
        progress: Whether to draw a progress bar. None does so for long work in a terminal or notebook.

    Returns:
        A `Fit` whose fields have the leading axes (sets, len(mus)).

    Example:
        >>> x, y = [[[1.0], [2.0]]] * 2, [[1.0, 2.0], [2.0, 4.0]]
        >>> print(cl.solve_many(x, y, loss="squared", mus=[2.5]).params[:, 0, 0].round(4))
        [0.5 1. ]
    """
    from cl_theory._runtime.progress import progress_bar  # It loads Rich.

    loss, mus, tol = get_loss(loss), api.check_path(mus), api.check_tol(tol)
    if chunk_size is not None:
        checks.whole("chunk_size", chunk_size, 1)
    arrays, classes = _stacked(
        loss, _gathered(x), _gathered(y), _gathered(weights), _gathered(anchor), classes
    )

    def alone(x: Array, y: Array, weights: Array, anchor: Array) -> Fit:
        return api.solve_path(x, y, loss, mus, anchor, weights, tol, classes=classes)

    if not is_eager():
        return jax.vmap(alone)(*arrays)

    (sets, rows, columns), shape = arrays.x.shape, arrays.anchor.shape[1:]
    dtype, devices = api.precision(arrays.x), sharding.local_devices()
    on_cpu = sharding.on_cpu(devices)
    padding = Padding(rows, columns) if rows * columns >= _UNPADDED else Padding.of(rows, columns, 1 / 8)
    path = padded_path(np.asarray(mus), math.prod(shape), dtype)
    common = path, None if tol is None else np.asarray(tol, dtype)
    outputs = math.prod(shape[1:])
    size = dtype.itemsize * (
        padding.rows * padding.columns + (8 * padding.rows + len(path) * columns) * outputs
    )
    lanes = fitting(2 * size, sets, devices, _MAX_CPU_LANES if on_cpu else sets * 64)
    lanes = lanes if chunk_size is None else capped(chunk_size, sets, devices)
    cost = lanes * size * outputs * (_KINKED_WORK if isinstance(loss, KinkedLoss) else 1)
    batches = fitting(cost // _CACHES_A_CALL, sets, devices, _MAX_BATCHES) if on_cpu else 1
    outer = (sets, len(mus))
    fits: Any = (
        np.empty((*outer, *shape), dtype),
        *(np.empty(outer, kind) for kind in (dtype, bool, np.int32)),
    )

    def work(positions: range, length: int) -> None:
        part = slice(positions.start, positions.stop)
        chunk = padding.apply(Arrays(*(array[part] for array in arrays)), dtype, (length,))

        def attempt(first_order: bool) -> Fit:
            return sharding.sharded(_program(loss, lanes, first_order), devices)(common, chunk)

        found = with_fallback(attempt)
        for index in np.flatnonzero(np.isnan(found.gap[: len(positions), 0])):
            _explain(positions[index], loss, arrays, classes)
        for whole, piece in zip(fits, found._replace(params=found.params[:, :, :columns]), strict=True):
            whole[part] = piece[: len(positions), : len(mus)]
        advance(len(positions))

    with progress_bar("Solving", sets, progress) as advance:
        # A spare thread copies the next chunk while the others wait for theirs.
        Executor(sets, lanes * batches, devices, spare=1).run(work)
    return jax.device_put(Fit(*fits))


@functools.cache
def _program(
    loss: Loss, lanes: int, first_order: bool
) -> Callable[[tuple[Array, Array | None], Arrays], Fit]:
    def solve_chunk(common: tuple[Array, Array | None], chunk: Arrays) -> Fit:
        def one(arrays: Arrays) -> Fit:
            if arrays.anchor.ndim == 1:  # A product with one vector is faster on whole registers.
                arrays = Padding.of(len(arrays.x), len(arrays.anchor), 0).apply(arrays, arrays.x.dtype)
            return fit_path(loss, *arrays, common[0], None, common[1], first_order=first_order)

        if len(chunk.x) <= lanes or len(chunk.x) % lanes:
            return jax.vmap(one)(chunk)
        return jax.lax.map(one, chunk, batch_size=lanes if lanes > 1 else None)

    return solve_chunk


def _gathered(array: T) -> T | np.ndarray:
    """Chunks are cut on the host, unless the array lies whole on one accelerator."""
    if not isinstance(array, jax.Array) or not is_eager():
        return array
    return np.asarray(array) if len(array.devices()) > 1 or sharding.on_cpu(tuple(array.devices())) else array


def _stacked(
    loss: Loss,
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None,
    anchor: ArrayLike | None,
    classes: int | None,
) -> tuple[Arrays, int | None]:
    """Check the shapes, and give every array an axis of data sets. The solver checks the values."""
    x, y = checks.numbers("x", x), checks.numbers("y", y)
    if x.ndim != 3 or 0 in x.shape:
        raise ValueError(
            f"x has shape {x.shape}. Pass at least one data set, as (sets, rows, features). For one alone, "
            "use cl.solve_path."
        )
    if y.shape[:2] != x.shape[:2] or 0 in y.shape:
        raise ValueError(f"x has shape {x.shape} but y has {y.shape}. Give each data set one label a row.")
    anchor = None if anchor is None else checks.numbers("anchor", anchor)
    if loss.labels == "classes" and classes is None:
        if anchor is not None and anchor.ndim > 1:
            classes = anchor.shape[-1]
        elif not checks.is_traced(y):
            classes = max(int(np.asarray(checks.finite("y", y)).max()) + 1, 2)
    shape = (x.shape[2], *output_shape(loss, y[0], classes, np.zeros(x.shape[1])))

    def each(name: str, array: Array | np.ndarray, one: tuple[int, ...]) -> Array | np.ndarray:
        if array.shape not in (one, whole := (len(x), *one)):
            raise ValueError(f"{name} has shape {array.shape}. Pass {one} for all data sets, or {whole}.")
        return (jax.numpy if checks.is_traced(array) else np).broadcast_to(array, whole)

    weights = np.ones(x.shape[1], np.float32) if weights is None else checks.numbers("weights", weights)
    anchor = np.zeros(shape, np.float32) if anchor is None else anchor
    return Arrays(x, y, each("weights", weights, x.shape[1:2]), each("anchor", anchor, shape)), classes


def _explain(index: int, loss: Loss, arrays: Arrays, classes: int | None) -> None:
    """Raise the error that `solve` would for this data set."""
    try:
        x, y, weights, anchor = (array[index] for array in arrays)
        api.check_arrays(loss, x, y, weights, anchor, classes)
    except ValueError as error:
        raise ValueError(f"In data set {index}: {error}") from None
