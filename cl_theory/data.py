"""MNIST and Fashion-MNIST, found on disk or downloaded, and always checked."""

import ftplib
import gzip
import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import pooch

from cl_theory._runtime.files import writable_folder

__all__ = ["DataError", "Images", "load"]

_MAX_BYTES = 64 << 20  # The largest real file unpacks to 45 MiB.
_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


class _Source(NamedTuple):
    mirrors: tuple[str, ...]
    checksums: tuple[str, ...]  # SHA-256 of the uncompressed bytes, since copies differ in their compression.
    packed: tuple[str, ...]  # SHA-256 of the .gz files as their authors published them.


_SOURCES = {
    "mnist": _Source(
        (
            "https://storage.googleapis.com/cvdf-datasets/mnist",
            "https://ossci-datasets.s3.amazonaws.com/mnist",
            "https://raw.githubusercontent.com/fgnt/mnist/master",
        ),
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
        (
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
    ),
    "fashion-mnist": _Source(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        ),
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
        (
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ),
}


class DataError(ValueError):
    """A data file is missing or damaged.

    Example:
        >>> issubclass(cl.data.DataError, ValueError)
        True
    """


class Images(NamedTuple):
    """A data set of images, with its own split.

    Attributes:
        x_train: float32 in [0, 1], of shape (count, 28, 28, 1).
        y_train: int32 labels from 0 to 9.
        x_test: As `x_train`.
        y_test: As `y_train`.

    Example:
        >>> x, y = jnp.zeros((4, 28, 28, 1)), jnp.arange(4)
        >>> cl.tasks.Dataset(*cl.data.Images(x, y, x, y), loss="softmax").shape
        (28, 28, 1)
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def load(name: str = "mnist", *, download: bool = True, mirrors: Sequence[str] | None = None) -> Images:
    """Load "mnist" or "fashion-mnist".

    Each file, gzipped or not, is looked for in `$CL_THEORY_DATA/<name>/` and then in the user's cache.
    One that is in neither is downloaded into the cache, which keeps it only if its checksum is right.

    Args:
        name: The data set.
        download: Whether a missing file may be downloaded.
        mirrors: HTTP or FTP folders with the original .gz files, to try in turn in place of the public ones.

    Returns:
        The `Images`: 60,000 to train on, and 10,000 to test.

    Raises:
        DataError: A file is damaged, or could not be found or downloaded.

    Example:
        >>> cl.data.load("mnist").x_train.shape  # doctest: +SKIP
        (60000, 28, 28, 1)
    """
    if name not in _SOURCES:
        raise ValueError(f"Unknown data set {name!r}. Choose one of: {', '.join(_SOURCES)}.")
    source = _SOURCES[name]
    cache = platformdirs.user_cache_path("cl-theory") / name
    own = os.environ.get("CL_THEORY_DATA")
    folders = [Path(own).expanduser() / name, cache] if own else [cache]
    urls = source.mirrors if mirrors is None else [mirrors] if isinstance(mirrors, str) else mirrors

    # Local files are all checked first, so that a damaged one is reported before any download.
    found = [_read_local(folders, *file) for file in zip(_FILES, source.checksums, strict=True)]
    arrays = []
    for content, file, checksum, packed in zip(found, _FILES, source.checksums, source.packed, strict=True):
        content = content or _read(_download(urls if download else (), folders, file, packed), checksum)
        arrays.append(_decode(content))
    return Images(*arrays)


def _read_local(folders: list[Path], file: str, checksum: str) -> bytes | None:
    paths = (folder / name for folder in folders for name in (f"{file}.gz", file))
    return next((_read(path, checksum) for path in paths if path.is_file()), None)


def _download(mirrors: Sequence[str], folders: list[Path], file: str, checksum: str) -> Path:
    failures = []
    for mirror in mirrors:
        cache, url = writable_folder(folders[-1]), f"{mirror.rstrip('/')}/{file}.gz"
        try:
            return Path(pooch.retrieve(url, checksum, f"{file}.gz", cache))
        except (ValueError, OSError, EOFError, ftplib.Error) as error:
            failures.append(f"\n  {url}: {error}")
    tried = f"no mirror gave it:{''.join(failures)}\n" if failures else "downloading is off. "
    raise DataError(
        f"{file}.gz is not in {' or '.join(map(str, folders))}, and {tried}"
        f"Put the data set's four files in <folder>/{folders[-1].name}/ and set CL_THEORY_DATA=<folder>."
    )


def _read(path: Path, checksum: str) -> bytes:
    try:
        with path.open("rb") as stream:
            # Browsers sometimes unpack a file and keep its name, so the content decides.
            packed = stream.peek(2).startswith(b"\x1f\x8b")
            content = (gzip.GzipFile(fileobj=stream) if packed else stream).read(_MAX_BYTES)
        if hashlib.sha256(content).hexdigest() == checksum:
            return content
        cause = "its checksum is wrong"
    except (OSError, EOFError, zlib.error) as error:
        cause = str(error)
    raise DataError(
        f"{path} is damaged or unreadable: {cause}. Replace it, or remove it to download it anew."
    )


def _decode(idx: bytes) -> np.ndarray:
    """Read the IDX format, whose fourth byte counts the big-endian sizes that follow."""
    shape = np.frombuffer(idx, ">u4", count=idx[3], offset=4)
    values = np.frombuffer(idx, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    return values.astype(np.int32) if values.ndim == 1 else values[..., None] / np.float32(255)
