"""JAX's persistent cache of compiled programs, kept within a size."""

import atexit
import contextlib
import os
import re
import warnings
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from cl_theory._core import checks
from cl_theory._runtime.files import writable_folder

VARIABLE = "CL_THEORY_COMPILE_CACHE"
_ENTRY = re.compile(r".*-[0-9a-f]{64}-cache")  # Any other file in the folder is someone else's.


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
    _shrink(path, max_bytes)
    atexit.unregister(_shrink)
    atexit.register(_shrink, path, max_bytes)
    # An entry that is unfinished or damaged, or a full disk, only means that a program is compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    return path


def _shrink(folder: Path, max_bytes: int) -> None:
    """In place of JAX's own limit, which reads two files for every entry each time that it adds one.

    Measured on JAX 0.10, that adds 0.08 s to each compilation at 1,000 entries and 0.9 s at 10,000.
    """
    with contextlib.suppress(OSError):  # Another process may be deleting too.
        entries = [(path.stat(), path) for path in folder.iterdir() if _ENTRY.fullmatch(path.name)]
        for status, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
            if (max_bytes := max_bytes - status.st_size) < 0:
                path.unlink()
