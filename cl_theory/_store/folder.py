"""A store's folder. Files are only ever added, each whole, so jobs need no lock and may die at any moment."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cl_theory._runtime.files import atomic_write, writable_folder
from cl_theory._store import chunk_file, manifest
from cl_theory._store.chunk_file import Contents, DamagedError
from cl_theory._store.layout import Arrays
from cl_theory._store.manifest import Manifest, code_of

CHUNKS = "chunks"
_STALE_SECONDS = 3600


class Places(NamedTuple):
    """For each of some seeds, its file in `paths`, its row there, and its stages that did not converge."""

    paths: list[Path]
    file: np.ndarray
    row: np.ndarray
    failed: np.ndarray


class Store:
    """The chunks found by `scan`. A seed that two jobs both computed is read from the first file by name."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = manifest.read(self.folder)
        self.layout = manifest.layout_of(self.manifest)
        self.damaged: list[Path] = []
        self._chunks: dict[Path, Contents] = {}

    def scan(self, verify: bool) -> None:
        """Take in the files that are new since the last scan."""
        self.damaged, foreign = [], False
        for path in set((self.folder / CHUNKS).glob(chunk_file.PATTERN)) - self._chunks.keys():
            try:
                contents = chunk_file.read_contents(path, verify)
            except DamagedError:
                self.damaged.append(path)
            except FileNotFoundError:
                pass  # Another job has just set it aside.
            else:
                if contents.experiment == self.manifest["experiment"]:
                    self._chunks[path] = contents
                else:
                    foreign = True
        if foreign and not self._chunks:
            raise ValueError(
                f"The results in {self.folder} are of another experiment than its {manifest.NAME} describes. "
                "Delete that file, and run the sweep that wrote the results, which writes it again."
            )

    def seeds(self) -> np.ndarray:
        return np.unique(self._joined("seeds")).astype(np.int64)

    def has(self, seeds: np.ndarray) -> np.ndarray:
        return np.isin(seeds.astype(np.uint32), self._joined("seeds"))

    def locate(self, seeds: np.ndarray) -> Places:
        paths, stored = sorted(self._chunks), self._joined("seeds")
        order = np.argsort(stored, kind="stable").astype(np.uint32)
        at = order[np.searchsorted(stored[order], seeds.astype(np.uint32))]
        starts = np.cumsum([0, *(len(self._chunks[path].seeds) for path in paths)], dtype=np.uint32)
        file = (np.searchsorted(starts, at, side="right") - 1).astype(np.uint32)
        return Places(paths, file, at - starts[file], self._joined("failed")[at])

    def add(self, seeds: np.ndarray, failed: np.ndarray, arrays: Arrays) -> None:
        contents = Contents(self.manifest["experiment"], seeds.astype(np.uint32), failed.astype(np.int32))
        name, data = chunk_file.encode(contents, arrays)
        if not self._chunks and code_of(manifest.read(self.folder)) != code_of(self.manifest):
            raise ValueError(
                f"Another experiment took over {self.folder} while it was empty. Give each its own folder."
            )
        with writing(self.folder):
            (self.folder / CHUNKS).mkdir(exist_ok=True)
            atomic_write(self.folder / CHUNKS / name, data)
        self._chunks[self.folder / CHUNKS / name] = contents

    def tidy(self) -> None:
        """Set damaged chunks aside, and remove what a killed job left half written long ago."""
        for path in self.damaged:
            warnings.warn(f"{path} is damaged. Its seeds are computed again.", RuntimeWarning, stacklevel=2)
            with contextlib.suppress(OSError):
                path.replace(path.with_suffix(".damaged"))
        for path in (self.folder / CHUNKS).glob(".*.partial"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()

    def _joined(self, field: str) -> np.ndarray:
        parts = [getattr(self._chunks[path], field) for path in sorted(self._chunks)]
        return np.concatenate(parts) if parts else np.zeros(0, np.uint32)


def claim(path: str | os.PathLike[str], wanted: Manifest) -> Store:
    """The folder's store, which is made with these settings if it has no results. Any other is untouched."""
    folder = Path(path).expanduser()
    # One listing, because another job may be making the store at this moment.
    names = {entry.name for entry in folder.iterdir() if entry.name[0] != "."} if folder.is_dir() else set()
    if manifest.NAME not in names and names - {"lost+found"} and not _holds_only(folder, wanted):
        raise ValueError(
            f"{folder} is not a sweep's store: it holds other files, and no {manifest.NAME}. Choose a new or "
            "empty folder."
        )
    repaired = wanted | {"programs": None}  # What code wrote the chunks is no longer known.
    if manifest.NAME not in names:
        with writing(folder):
            manifest.write(writable_folder(folder), repaired if CHUNKS in names else wanted, replace=False)
    try:
        store = Store(folder)
    except DamagedError:
        if not _holds_only(folder, wanted):
            raise
        with writing(folder):
            manifest.write(folder, repaired, replace=True)
        store = Store(folder)

    if (code_of(store.manifest), store.manifest["format_version"]) != (
        code_of(wanted),
        wanted["format_version"],
    ) and not any((folder / CHUNKS).glob("[!.]*")):
        # A job that ended before its first result has left nothing to protect.
        with writing(folder):
            manifest.write(folder, wanted, replace=True)
            for note in (folder / manifest.JOBS).glob("[!.]*.json"):
                note.unlink(missing_ok=True)
        store = Store(folder)
    return store


def _holds_only(folder: Path, wanted: Manifest) -> bool:
    """Whether the folder has chunks, all of this experiment, so that a lost manifest can be written again."""
    found = set()
    for path in (folder / CHUNKS).glob(chunk_file.PATTERN):
        with contextlib.suppress(DamagedError):
            found.add(chunk_file.read_contents(path, verify=True).experiment)
    return found == {wanted["experiment"]}


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot write to the store {folder}: {error.strerror}. What it holds is safe. Free some space, "
            "or move the folder to where it can be written, and run the sweep again to resume.",
        ) from None
