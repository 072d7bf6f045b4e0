"""A folder of checkpoints and finished results that belongs to one set of settings."""

import contextlib
import itertools
import json
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp

from cl_theory._runtime.files import atomic_write, writable_folder

FORMAT_VERSION = 1
_ORBAX = threading.Lock()  # Orbax numbers its operations in state that all threads share.


class Checkpoints:
    """`<name>/<step>/` is an Orbax checkpoint of a flat dictionary of arrays, and `<name>.json` a result.

    Both appear only when whole, so a process may be killed at any moment.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, name: str, step: int, tree: Any) -> None:
        """Write a checkpoint, and only then drop the earlier ones of that name."""
        path = self.folder / name / str(step)
        with _ORBAX:
            _checkpointer().save(path, _by_path(jax.device_get(tree)))
        for other in path.parent.iterdir():
            if other != path:
                shutil.rmtree(other, ignore_errors=True)

    def last_step(self, name: str) -> int:
        return max(
            (int(path.name) for path in (self.folder / name).glob("*") if path.name.isdigit()), default=0
        )

    def latest(self, name: str, like: Any) -> tuple[int, Any]:
        """The last step saved and its pytree, or else zero and `like`."""
        step = self.last_step(name)
        if not step:
            return 0, like
        path, wanted = self.folder / name / str(step), _by_path(like)
        try:
            with _ORBAX:
                found = _checkpointer().restore(path, args=ocp.args.StandardRestore(wanted))
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise ValueError(_damaged(path.parent)) from error
        return step, jax.tree.unflatten(jax.tree.structure(like), [found[key] for key in wanted])

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """A result that JSON can hold, computed only if it is not stored yet."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            result = compute()
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic_write(path, json.dumps(result, indent=2).encode() + b"\n")
        try:
            return json.loads(path.read_bytes())
        except ValueError:
            raise ValueError(_damaged(path)) from None


@contextlib.contextmanager
def open_checkpoints(
    folder: Path, settings: dict[str, Any], probe: Sequence[np.ndarray]
) -> Iterator[Checkpoints]:
    """Hold the folder for this process, if it is new or was made with the same settings.

    `probe` holds some outputs of the untrained model. Devices round differently, so they match loosely.
    """
    store = Checkpoints(writable_folder(folder).resolve())
    lock = filelock.FileLock(store.folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"Another process is using {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        record = {
            "format_version": FORMAT_VERSION,
            "settings": settings,
            "probe": [np.ravel(part).tolist() for part in probe],
        }
        if not store.has("settings") and any(not p.name.startswith(".") for p in store.folder.iterdir()):
            raise ValueError(
                f"{folder} holds files but no settings.json. Move them, or choose another folder."
            )
        _compare(folder, store.remember("settings", lambda: record), json.loads(json.dumps(record)))
        yield store
    finally:
        lock.release()


def _compare(folder: Path, stored: Any, wanted: dict[str, Any]) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoints in {folder} have format {version}, and this version reads {FORMAT_VERSION}. "
            "Upgrade cl-theory, or choose another folder."
        )
    old, new = stored["settings"], wanted["settings"]
    changes = [
        f"{name} was {old.get(name)}, not {value}" for name, value in new.items() if old.get(name) != value
    ]
    if not changes and not all(
        itertools.starmap(_alike, itertools.zip_longest(stored["probe"], wanted["probe"], fillvalue=[]))
    ):
        changes = ["the model was another one"]
    if changes:
        raise ValueError(
            f"The checkpoints in {folder} were made with other settings: {'; '.join(changes)}. "
            "Go back to those settings to resume, or choose another folder."
        )


def _alike(before: list[float], now: list[float]) -> bool:
    return len(before) == len(now) and np.allclose(
        before, now, 0, 0.02 * np.max(np.abs(now), initial=0), equal_nan=True
    )


def _by_path(tree: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf) for path, leaf in pairs}


def _checkpointer() -> ocp.Checkpointer:
    return ocp.Checkpointer(ocp.StandardCheckpointHandler())


def _damaged(path: Path) -> str:
    if path.name == "settings.json":
        return (
            f"{path} is damaged, so the checkpoints cannot be trusted. Restore it, or choose another folder."
        )
    return f"{path} is damaged. Delete it and run again: only that part will be recomputed."
