"""A folder of checkpoints and finished results that belongs to one set of settings."""

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import filelock
import jax
import numpy as np
from jax.typing import ArrayLike

from cl_theory._runtime import archives, identity
from cl_theory._runtime.files import writable_folder, write_file
from cl_theory._runtime.versions import versions

T = TypeVar("T")
_Record = dict[str, Any]  # The contents of settings.json.


class Checkpoints:
    """`<name>/checkpoint-<step>.npz` is a checkpoint, and `<name>.json` a result.

    Both appear only when whole, so a process may be killed at any moment. Threads may save at once under
    different names. In format 1 a checkpoint was a folder `<name>/<step>/`, which is read but never changed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, name: str, step: int, tree: object) -> None:
        """Write a checkpoint, and only then drop the others of that name. No buffer is held afterwards."""
        path = self.folder / name / f"checkpoint-{step}.npz"
        partial = path.with_name(".checkpoint.partial")  # One name, so killed jobs leave no pile of them.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                archives.write(file, tree)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            raise ValueError(
                f"Cannot write {path}: {error.strerror}. Free some space or move the folder, and run again. "
                "Any earlier checkpoint is kept, and the run resumes from it."
            ) from None
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        for other in self._files(name).values():
            if other != path:
                other.unlink()

    def last_step(self, name: str) -> int:
        return max(self._files(name) or self._old_folders(name), default=0)

    def latest(
        self, name: str, like: T, old_name: Callable[[str], str | None] = lambda dotted: dotted
    ) -> tuple[int, T]:
        """The last step saved and its pytree, or else zero and `like`.

        A leaf of `like` is an array or a `jax.ShapeDtypeStruct`. If it has a sharding it comes back on
        devices with that sharding, and otherwise as NumPy. For format 1, `old_name` turns a leaf's dotted
        path into the name that it was stored under, or into None to keep the value in `like`.
        """
        step = self.last_step(name)
        if path := self._files(name).get(step):
            return step, archives.read(path, like)
        if path := self._old_folders(name).get(step):
            return step, archives.read_version_1(path.absolute(), like, old_name)
        return 0, like

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def remember(self, name: str, compute: Callable[[], T]) -> T:
        """A result that JSON can hold, computed only if it is not stored yet."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            write_file(path, json.dumps(compute(), indent=2).encode() + b"\n")
        try:
            return json.loads(path.read_bytes())
        except ValueError:
            raise archives.damaged(path) from None

    def _files(self, name: str) -> dict[int, Path]:
        found = {
            path: re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)\.npz", path.name)
            for path in (self.folder / name).glob("*.npz")
        }
        return {int(match[1]): path for path, match in found.items() if match}

    def _old_folders(self, name: str) -> dict[int, Path]:
        folders = (path.parent for path in (self.folder / name).glob("*/_CHECKPOINT_METADATA"))
        return {int(folder.name): folder for folder in folders if folder.name.isdecimal()}


@contextlib.contextmanager
def open_checkpoints(
    folder: Path,
    settings: Mapping[str, object],
    programs: str | None,
    probe: Callable[[], Mapping[str, Sequence[ArrayLike]]],
) -> Iterator[Checkpoints]:
    """Hold the folder for this process, if it is new or was made with the same settings and behaviour.

    `programs` is a digest of the code. If it differs, `probe` must give the arrays that it gave before.
    """
    store = Checkpoints(writable_folder(folder).resolve())
    with _locked(store.folder):
        held = [path for path in store.folder.iterdir() if not path.name.startswith(".")]
        if held and not store.has("settings"):
            raise ValueError(
                f"{folder} holds files but no settings.json. Move them, or choose another folder."
            )
        if store.has("settings"):
            _check_record(store.folder / "settings.json")
            if len(held) == 1:
                held[0].unlink()  # A job that ended before its first checkpoint has left nothing to protect.

        @functools.cache
        def probed() -> dict[str, list[list[float]]]:
            found = jax.device_get(probe())
            return {name: [np.ravel(part).tolist() for part in parts] for name, parts in found.items()}

        record = {
            "format_version": archives.FORMAT_VERSION,
            "settings": json.loads(json.dumps(settings)),
            "programs": programs,
            "versions": versions(),
        }
        _compare(folder, store.remember("settings", lambda: record | probed()), record, probed)
        yield store


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """By the system's own lock, which ends with its process. A lock file would outlive a killed job."""
    lock = filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"Another process is using {folder}. Wait for it, or choose another folder."
        ) from None
    except (NotImplementedError, OSError):
        warnings.warn(
            f"The file system of {folder} has no locks. Run one job at a time in it.",
            RuntimeWarning,
            stacklevel=2,
        )
    try:
        yield
    finally:
        lock.release()


def _check_record(path: Path) -> None:
    """Refuse a settings.json that is not ours, or that is from a later version."""
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        raise ValueError(
            f"{path} is damaged, or cl-theory did not write it. Restore it, or choose another folder."
        ) from None
    match stored:
        case {"format_version": int(version), "settings": dict()} if {"probe", "programs"} & set(stored):
            archives.check_version(path, version)
        case _:
            raise ValueError(f"cl-theory did not write {path}. Move it, or choose another folder.")


def _compare(
    folder: Path, stored: _Record, wanted: _Record, probed: Callable[[], dict[str, list[list[float]]]]
) -> None:
    def replay(rounding: identity.Rounding) -> str | None:
        if all(_alike(stored[name], now, rounding.share) for name, now in probed().items() if name in stored):
            return None
        return "the model was another one, or other code of yours has changed"

    # An experiment keeps its few settings as they are, and a user's run has only their digests.
    old, new = stored["settings"], wanted["settings"]
    if has_digests := "digests" in new:
        old, new = old.get("digests", {}), new["digests"]
    else:
        old = {name: old.get(name) for name in new}
    held = identity.Held(old, [stored.get("programs")], [stored.get("versions", {})])
    if (found := identity.difference(held, new, wanted["programs"], replay)) is None:
        return
    if has_digests:
        cause = "they differ in " + " and ".join(
            {"data": "the data or the key"}.get(n, n) for n in found.settings
        )
    else:
        cause = "; ".join(f"{name} was {old[name]}, not {new[name]}" for name in found.settings)
    raise ValueError(
        f"The checkpoints in {folder} were made with other settings: {found.results or cause}. "
        "Go back to those settings to resume, or choose another folder."
    )


def _alike(before: list[list[float]], now: list[list[float]], share: float) -> bool:
    return list(map(len, before)) == list(map(len, now)) and all(
        np.allclose(old, new, 0, share * (np.max(np.abs(new), initial=0) + 0.01), equal_nan=True)
        for old, new in zip(before, now, strict=True)
    )
