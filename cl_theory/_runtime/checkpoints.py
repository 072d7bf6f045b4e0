"""A folder of checkpoints and finished results that belongs to one set of settings."""

import contextlib
import functools
import json
import shutil
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp

from cl_theory._runtime import behaviour
from cl_theory._runtime.files import atomic_write, writable_folder
from cl_theory._runtime.versions import versions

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
        arrays = zip(wanted, jax.tree.leaves(like), strict=True)
        leaves = [
            jax.random.wrap_key_data(found[n], impl=jax.random.key_impl(a)) if _is_key(a) else found[n]
            for n, a in arrays
        ]
        return step, jax.tree.unflatten(jax.tree.structure(like), leaves)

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
    folder: Path, settings: dict[str, Any], programs: str | None, probe: Callable[[], dict[str, list[Any]]]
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
        if [path.name for path in held] == ["settings.json"] and _is_ours(held[0]):
            held[0].unlink()  # A job that ended before its first checkpoint has left nothing to protect.

        @functools.cache
        def probed() -> dict[str, list[list[float]]]:
            found = jax.device_get(probe())
            return {name: [np.ravel(part).tolist() for part in parts] for name, parts in found.items()}

        record = {
            "format_version": FORMAT_VERSION,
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


def _is_ours(path: Path) -> bool:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return bool(
            (stored := json.loads(path.read_bytes()))["format_version"] == FORMAT_VERSION
            and "probe" in stored
        )
    return False


def _compare(folder: Path, stored: Any, wanted: dict[str, Any], probed: Callable[[], dict[str, Any]]) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoints in {folder} have format {version}, and this version reads {FORMAT_VERSION}. "
            "Upgrade cl-theory, or choose another folder."
        )
    old, new = stored["settings"], wanted["settings"]
    changes = [f"{name} was {old.get(name)}, not {now}" for name, now in new.items() if old.get(name) != now]
    if changes and "digests" in new:
        named = [name for name, now in new["digests"].items() if old.get("digests", {}).get(name) != now]
        parts = " and ".join(name for name in named if name != "data")
        changes = [f"they differ in {parts or 'the data or the key'}"]
    if not changes and (wanted["programs"] is None or stored.get("programs") != wanted["programs"]):
        share = behaviour.rounding_since([stored.get("versions", {})]).share
        if not all(_alike(stored[name], now, share) for name, now in probed().items() if name in stored):
            changes = ["the model was another one, or other code of yours has changed"]
    if changes:
        raise ValueError(
            f"The checkpoints in {folder} were made with other settings: {'; '.join(changes)}. "
            "Go back to those settings to resume, or choose another folder."
        )


def _alike(before: list[list[float]], now: list[list[float]], share: float) -> bool:
    return list(map(len, before)) == list(map(len, now)) and all(
        np.allclose(old, new, 0, share * (np.max(np.abs(new), initial=0) + 0.01), equal_nan=True)
        for old, new in zip(before, now, strict=True)
    )


def _by_path(tree: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(
        jax.tree.map(lambda a: jax.random.key_data(a) if _is_key(a) else a, tree)
    )
    return {jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf) for path, leaf in pairs}


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _checkpointer() -> ocp.Checkpointer:
    return ocp.Checkpointer(ocp.StandardCheckpointHandler())


def _damaged(path: Path) -> str:
    if path.name == "settings.json":
        return (
            f"{path} is damaged, so the checkpoints cannot be trusted. Restore it, or choose another folder."
        )
    return f"{path} is damaged. Delete it and run again: only that part will be recomputed."
