"""A store as an xarray Dataset that reads its files only when values are asked for."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing

from cl_theory._store import chunk_file, manifest
from cl_theory._store.folder import Places, Store
from cl_theory._store.layout import Layout


class _Stored(BackendArray):
    def __init__(self, name: str, layout: Layout, places: Places) -> None:
        dtype, inner = layout.variables[name]
        self.name, self.grid, self.places = name, layout.grid, places
        self.dtype, self.shape = np.dtype(dtype), (*layout.grid, len(places.file), *inner)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        if not isinstance(key, indexing.VectorizedIndexer):
            return self._read(key.tuple)  # xarray's adapter fails on an empty slice that runs backwards.
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        picks = [
            np.arange(*k.indices(n)) if isinstance(k, slice) else np.atleast_1d(k)
            for k, n in zip(key, self.shape, strict=True)
        ]
        axis, values = len(self.grid), np.empty(tuple(map(len, picks)), self.dtype)
        files, rows = self.places.file[picks[axis]], self.places.row[picks[axis]]
        order = np.argsort(files, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if len(order) else []:
            whole = chunk_file.read_variable(self.places.paths[files[group[0]]], self.name)
            wanted = np.ix_(*picks[:axis], rows[group], *picks[axis + 1 :])
            values[(slice(None),) * axis + (group,)] = whole.reshape(*self.grid, *whole.shape[1:])[wanted]
        return values.squeeze(
            tuple(i for i, k in enumerate(key) if not isinstance(k, slice) and np.ndim(k) == 0)
        )


def lazy_dataset(layout: Layout, seeds: np.ndarray, places: Places) -> xr.Dataset:
    layout = layout._replace(variables=layout.variables | {"diverged": ("bool", ())})

    def lazy(name: str) -> Any:
        array: Any = indexing.LazilyIndexedArray(_Stored(name, layout, places))
        return indexing.CopyOnWriteArray(array)

    return layout.dataset(seeds, {name: lazy(name) for name in layout.variables})


def open_sweep(store: str | os.PathLike[str]) -> xr.Dataset:
    """The seeds that a store has finished, as `cl.sweep` returns them. Values are read when they are used.

    It only reads, so the sweep may still be running. `xr.open_dataset(store)` is the same.

    Args:
        store: The folder that `cl.sweep` was given.

    Returns:
        The variables of `cl.sweep`, over the grid's axes, `seed` and `stage`.

    Example:
        >>> def error_so_far(store):
        ...     return cl.summarize(cl.open_sweep(store)["error"].isel(stage=-1))
        >>> error_so_far("never-swept")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: ...never-swept is not a sweep's store: there is no such folder...
    """
    found = Store(store)
    found.scan(verify=False)
    if found.damaged:
        warnings.warn(
            f"The seeds of {len(found.damaged)} damaged chunks are left out. Run the sweep again to compute "
            "them.",
            RuntimeWarning,
            stacklevel=2,
        )
    seeds = found.seeds()
    return lazy_dataset(found.layout, seeds, found.locate(seeds))


class Backend(BackendEntrypoint):
    description = "Open the store of a cl-theory sweep"

    open_dataset_parameters = ("filename_or_obj", "drop_variables")

    def open_dataset(
        self, filename_or_obj: Any, *, drop_variables: str | Iterable[str] | None = None, **decoders: object
    ) -> xr.Dataset:
        """A store holds no times, masks or scales, so xarray's options for decoding change nothing."""
        return open_sweep(filename_or_obj).drop_vars(drop_variables or [])

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        return (
            isinstance(filename_or_obj, str | os.PathLike) and Path(filename_or_obj, manifest.NAME).is_file()
        )
