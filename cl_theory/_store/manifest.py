"""The files of a store that say which experiment it holds, and which seeds were asked for."""

import contextlib
import datetime
import json
import os
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cl_theory._core.checks import readable_format
from cl_theory._runtime.files import atomic_write
from cl_theory._runtime.versions import versions
from cl_theory._store.chunk_file import FORMAT_VERSION, DamagedError, checksum, version_for
from cl_theory._store.fingerprint import fingerprint, plain_repr
from cl_theory._store.layout import Layout

FORMAT, NAME, JOBS = "cl-theory sweep", "sweep.json", "jobs"
Manifest = dict[str, Any]


def describe(
    layout: Layout, digests: dict[str, str], programs: str | None, settings: dict[str, object]
) -> Manifest:
    return {
        "format": FORMAT,
        "format_version": version_for(layout.variables),
        "experiment": _name(digests),
        "digests": digests,
        "programs": programs,
        "axes": [
            {"name": name, "dtype": str(labels.dtype), "labels": list(map(_storable, labels.tolist()))}
            for name, labels in layout.axes.items()
        ],
        "variables": {
            name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in layout.variables.items()
        },
        "coordinates": {
            name: {"dims": dims, "values": values.tolist()}
            for name, (dims, values) in layout.coordinates.items()
        },
        "settings": settings,
    }


def layout_of(manifest: Manifest) -> Layout:
    def labels(axis: Manifest) -> np.ndarray:
        if axis["dtype"] == "object":
            return np.fromiter(map(_restored, axis["labels"]), object, len(axis["labels"]))
        return np.array(axis["labels"], axis["dtype"])

    variables = {name: (each["dtype"], tuple(each["shape"])) for name, each in manifest["variables"].items()}
    more = {
        name: (each["dims"], np.array(each["values"]))
        for name, each in manifest.get("coordinates", {}).items()
    }
    return Layout({axis["name"]: labels(axis) for axis in manifest["axes"]}, variables, more)


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        cause = f"it has no {NAME}" if folder.is_dir() else "there is no such folder"
        raise ValueError(
            f"{folder} is not a sweep's store: {cause}. Give the folder that was the sweep's store."
        )
    damaged = DamagedError(
        f"{path} is damaged, or is not a store's. Run the sweep that wrote the store again, which repairs "
        "it, or choose another folder."
    )
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"] if manifest["format"] == FORMAT else None
        if version in range(1, FORMAT_VERSION + 1):
            layout_of(manifest)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged from None
    readable_format(f"The store {folder}", version, FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1) or not {"experiment", "digests"} <= manifest.keys():
        raise damaged
    if not _agrees_with_its_digests(manifest):
        raise damaged
    return manifest


def code_of(manifest: Manifest) -> tuple[str, str | None]:
    return manifest["experiment"], manifest.get("programs", "")


def _name(digests: object) -> str:
    return checksum(json.dumps(digests, sort_keys=True).encode())


def _agrees_with_its_digests(manifest: Manifest) -> bool:
    """Chunks carry the experiment's name, so this ties the grid's labels to the results."""
    if manifest["experiment"] != _name(manifest["digests"]):
        return False
    layout = layout_of(manifest)
    # Labels other than numbers and strings are stored as descriptions, which give another digest.
    plain = all(labels.dtype.kind in "biufU" for labels in layout.axes.values())
    return not plain or fingerprint({"grid": layout.labels})["grid"] == manifest["digests"].get("grid")


def write(folder: Path, manifest: Manifest, replace: bool) -> None:
    """Unless `replace`, the first of two jobs that start together wins, and the other finds its file."""
    draft = folder / f".{NAME}.{uuid.uuid4().hex}.partial"
    atomic_write(draft, json.dumps(manifest, indent=1).encode() + b"\n")
    try:
        if replace:
            draft.replace(folder / NAME)
        else:
            os.link(draft, folder / NAME)
    except FileExistsError:
        pass
    except OSError:  # No hard links here. Chunks name their experiment, so even a lost race mixes nothing.
        if not (folder / NAME).exists():
            draft.replace(folder / NAME)
    finally:
        draft.unlink(missing_ok=True)


def note_job(folder: Path, seeds: np.ndarray, programs: str | None = None) -> None:
    """Each job has its own file, so none overwrites another's. `programs` have reproduced stored results."""
    ordered, now = np.sort(seeds), datetime.datetime.now(datetime.UTC)
    breaks = np.flatnonzero(np.diff(ordered) > 1)
    ranges = np.column_stack([ordered[np.r_[0, breaks + 1]], ordered[np.r_[breaks, -1]].astype(np.int64) + 1])
    job = {
        "format_version": 1,
        "started": now.isoformat(timespec="seconds"),
        "seeds": ranges.tolist(),
        "programs": programs,
    }
    job |= {"processes": jax.process_count(), "devices": jax.device_count(), "versions": versions()}
    (folder / JOBS).mkdir(exist_ok=True)
    atomic_write(
        folder / JOBS / f"{now:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}.json", json.dumps(job).encode()
    )


def jobs(folder: Path) -> list[Manifest]:
    """Oldest first. No result depends on them, so a damaged one is passed over."""
    found = []
    for path in sorted((folder / JOBS).glob("[!.]*.json")):
        with contextlib.suppress(ValueError):
            job = json.loads(path.read_bytes())
            found += [job] * (isinstance(job, dict) and {"seeds", "versions", "started"} <= job.keys())
    return found


def _storable(label: object) -> object:
    if isinstance(label, tuple):
        return list(map(_storable, label))
    return label if isinstance(label, int | float | str | None) else plain_repr(label)


def _restored(label: object) -> object:
    return tuple(map(_restored, label)) if isinstance(label, list) else label
