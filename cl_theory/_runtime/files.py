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


def check_output(path: str | os.PathLike[str]) -> Path:
    """Refuse a path that cannot become a file. Nothing is made: a missing folder is left to `write_file`."""
    file = Path(path).expanduser()
    folder = next(parent for parent in file.absolute().parents if parent.exists()) if file.name else file
    if (file.exists() and not file.is_file()) or not folder.is_dir() or not os.access(folder, os.W_OK):
        cause = (
            "it is not an ordinary file"
            if file.exists() and not file.is_file()
            else f"{folder} is not a writable folder"
        )
        raise ValueError(f"Cannot write {file}: {cause}. Choose another name.")
    return file


def write_file(path: str | os.PathLike[str], content: bytes) -> None:
    """`atomic_write` to a path that a user gave."""
    file = check_output(path).resolve()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        atomic_write(file, content)
    except OSError as error:
        raise ValueError(
            f"Cannot write {file}: {error.strerror}. Free some space, or choose another place."
        ) from None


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
