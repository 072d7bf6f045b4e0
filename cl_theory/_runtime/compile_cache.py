"""JAX's persistent cache of compiled programs, kept whole and within a size.

JAX's own size limit is not used. It locks the folder for every read, and after a kill between an entry's two
files it never writes again. Nor does JAX replace an entry that a kill cut short.
"""

import atexit
import contextlib
import os
import re
import time
import warnings
from pathlib import Path

import jax
import platformdirs
from jax._src.compilation_cache import decompress_executable  # No public function reads an entry.
from jax.experimental.compilation_cache import compilation_cache

from cl_theory._core import checks
from cl_theory._runtime.files import writable_folder

VARIABLE = "CL_THEORY_COMPILE_CACHE"
_ENTRY = re.compile(r".*-[0-9a-f]{64}-cache")  # Any other file in the folder is someone else's.
_CHECKED = ".checked-v1"  # Entries that have not changed since this file's time are whole.
_CLOCK_SECONDS = 2  # Some file systems tell the time no better.


def enable_compile_cache(
    folder: str | os.PathLike[str] | None = None, *, max_bytes: int = 1 << 30
) -> Path | None:
    """Keep compiled programs on disk, so that later processes load them in place of compiling.

    This sets JAX's own cache, so it covers your programs too. Processes may share the folder. Share it with
    no one you do not trust, since its files are run as code.

    Args:
        folder: None is `$CL_THEORY_COMPILE_CACHE`, or else the folder that JAX already has, or else one in
            your user cache. If that variable is `off`, or the folder cannot be made, nothing is kept.
        max_bytes: The entries used least recently are deleted down to this size, now and at exit.

    Returns:
        The folder, or None if there is no cache.

    Example:
        >>> from unittest import mock
        >>> with mock.patch.dict("os.environ", CL_THEORY_COMPILE_CACHE="off"):
        ...     print(cl.enable_compile_cache())
        None
    """
    max_bytes = checks.whole("max_bytes", max_bytes, 0, 1 << 62)
    given, settings = os.environ.get(VARIABLE, ""), jax.config.values
    if folder is not None:
        path = writable_folder(folder)
    elif given.lower() in ("off", "0", "false") or not settings["jax_enable_compilation_cache"]:
        return None
    elif not given and settings["jax_compilation_cache_dir"]:
        return Path(settings["jax_compilation_cache_dir"])
    else:
        path = Path(given).expanduser() if given else platformdirs.user_cache_path("cl-theory") / "compiled"
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError:
            return None

    path = path.resolve()
    _delete_damaged(path)
    _shrink(path, max_bytes)
    atexit.unregister(_shrink)
    atexit.register(_shrink, path, max_bytes)
    # An entry that another process is still writing, or a full disk, costs one compilation and no more.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    return path


def _entries(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    with contextlib.suppress(OSError):
        for path in filter(lambda path: _ENTRY.fullmatch(path.name), folder.iterdir()):
            with contextlib.suppress(OSError):  # Another process may be deleting too.
                found[path] = path.stat()
    return found


def _delete_damaged(folder: Path) -> None:
    mark, began = folder / _CHECKED, time.time() - _CLOCK_SECONDS
    with contextlib.suppress(OSError):
        since = mark.stat().st_mtime if mark.exists() else 0
        for path, status in _entries(folder).items():
            if status.st_ctime >= since and not _is_whole(path):
                path.unlink(missing_ok=True)
        mark.touch()
        os.utime(mark, (began, began))


def _is_whole(entry: Path) -> bool:
    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # Each compression library has its own errors.
        return False


def _shrink(folder: Path, max_bytes: int) -> None:
    entries = _entries(folder)
    for path in sorted(entries, key=lambda path: -max(entries[path].st_atime, entries[path].st_mtime)):
        max_bytes -= entries[path].st_size
        if max_bytes < 0:
            with contextlib.suppress(OSError):
                path.unlink()
