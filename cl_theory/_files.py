"""Writing files so that nothing is lost."""

import os
import tempfile
import uuid
from pathlib import Path


def writable_folder(path: str | os.PathLike[str]) -> Path:
    """Make the folder if need be, and prove that a file can be written in it."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"Cannot write to the folder {folder}: {cause}. Choose another folder.") from None
    return folder


def atomic_write(path: Path, content: bytes) -> None:
    """Leave `path` either as it was or whole."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
