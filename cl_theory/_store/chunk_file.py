"""Some seeds' results as one NetCDF file, named by its own checksum."""

import hashlib
import io
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.io import netcdf_file

from cl_theory._store.layout import Arrays, inner_dims

FORMAT_VERSION = 3
PATTERN = "*-*.nc"


class Contents(NamedTuple):
    """Whose results a file holds: its seeds, and how many stages of each did not converge."""

    experiment: str
    seeds: np.ndarray
    failed: np.ndarray


class DamagedError(ValueError):
    """A file does not match its checksum."""


def encode(contents: Contents, arrays: Arrays) -> tuple[str, bytes]:
    """The file's name and bytes."""
    stream = io.BytesIO()
    with netcdf_file(stream, "w", version=2) as file:
        file.format_version, file.experiment = version_for(arrays), contents.experiment
        dims = {name: ("point", *inner_dims(name))[: array.ndim] for name, array in arrays.items()}
        sizes = {
            dim: size for name in arrays for dim, size in zip(dims[name], arrays[name].shape, strict=True)
        }
        for dim, size in sizes.items():
            file.createDimension(dim, size)

        def add(name: str, array: np.ndarray, dims: tuple[str, ...], **attributes: str) -> None:
            variable = file.createVariable(name, array.dtype, dims)
            variable[:] = array
            for key, value in attributes.items():
                setattr(variable, key, value)

        # NetCDF 3 has no unsigned numbers and no booleans. xarray restores both from these attributes.
        add("seed", contents.seeds.astype(np.uint32).view(np.int32), ("seed",), _Unsigned="true")
        add("failed", contents.failed.astype(np.int32), ("seed",))
        for name, array in arrays.items():
            if array.dtype == bool:
                add(name, array.view(np.int8), dims[name], dtype="bool")
            else:
                add(name, array, dims[name])
        file.flush()
        data = stream.getvalue()
    return f"{contents.seeds[0]:010d}-{checksum(data)}.nc", data


def version_for(variables: Container[str]) -> int:
    """Version 2 adds curves, and 3 what intervals need. An earlier store that is extended keeps its own."""
    return 3 if "diverged" in variables else 2 if "curve" in variables else 1


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def read_contents(path: Path, verify: bool) -> Contents:
    """Without `verify`, only the start of the file is read."""
    try:
        with netcdf_file(_verified(path) if verify else path, mmap=not verify) as file:
            seeds, failed = (np.array(file.variables[name].data, np.int32) for name in ("seed", "failed"))
            return Contents(file.experiment.decode(), seeds.view(np.uint32), failed)
    except (ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
        raise DamagedError(f"{path} is damaged.") from error


def read_variable(path: Path, name: str) -> np.ndarray:
    with netcdf_file(_verified(path), mmap=False) as file:
        if name == "diverged" and name not in file.variables:
            # Before format 3, all that shows is a stage that failed and has no useful certificate.
            converged, gap = (file.variables[each].data for each in ("converged", "gap"))
            return np.any((converged == 0) & ~(gap < 1), axis=-1)
        return np.asarray(file.variables[name].data)


def _verified(path: Path) -> io.BytesIO:
    data = path.read_bytes()
    if not path.stem.endswith(checksum(data)):
        raise DamagedError(f"{path} is damaged. Run the sweep again, which computes just that part anew.")
    return io.BytesIO(data)
