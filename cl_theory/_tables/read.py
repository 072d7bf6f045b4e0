"""Opening a file, and telling its format from its first bytes."""

import contextlib
import functools
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from cl_theory._tables import frames
from cl_theory._tables.delimited import Opener, read_delimited
from cl_theory._tables.format import MAX_BYTES, Format, check_size
from cl_theory._tables.table import Table


def read_table(path: str | os.PathLike[str], format: Format | None = None) -> Table:
    """Read delimited text, which may be gzipped, an .xlsx workbook or a Parquet file."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder. Give the path of a CSV, Excel or Parquet file.")
    try:
        return _read(_opener(path), format or Format())
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError(f"{path} is a damaged or incomplete gzip file. Copy or compress it again.") from None
    except FileNotFoundError:
        raise ValueError(f"There is no file {path}. Check its name and folder.") from None
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check its path and permissions.") from None


def _opener(path: Path) -> Opener:
    if path.is_fifo():  # A pipe can be read only once.
        content = bytearray()
        with path.open("rb") as stream:
            while len(content) <= MAX_BYTES and (block := stream.read(2**24)):
                content += block
        check_size(size=len(content))
        whole = bytes(content)
        return lambda: io.BytesIO(whole)
    absolute, before = path.absolute(), path.stat()
    check_size(size=before.st_size)

    def open_unchanged() -> IO[bytes]:
        """Text is read in several passes, which must see the same rows."""
        now = absolute.stat() if absolute.exists() else None
        if now is None or (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise ValueError(f"{path} changed while it was being read. Try again once it is saved.")
        return absolute.open("rb")

    return open_unchanged


def _read(open_bytes: Opener, format: Format) -> Table:
    with open_bytes() as stream:
        magic = stream.read(5)
        stream.seek(0)
        if magic.startswith((b"PK\3\4", b"PK\5\6")):
            from cl_theory._tables.excel import read_excel  # openpyxl is slow to import.

            return read_excel(stream, format)
        if magic.startswith(b"PAR1") and magic[4:] < b" " and magic[4:] not in b"\t\r\n":
            return _read_parquet(stream, format)
    if magic.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError(
            "The file is an old .xls workbook, or one with a password. Save it as .xlsx without a password, "
            "or as CSV."
        )
    if magic.startswith(b"\x1f\x8b"):
        return read_delimited(functools.partial(_unpacked, open_bytes), format)
    return read_delimited(open_bytes, format)


@contextlib.contextmanager
def _unpacked(open_bytes: Opener) -> Iterator[IO[bytes]]:
    with open_bytes() as packed, gzip.open(packed) as stream:
        yield cast(IO[bytes], stream)


def _read_parquet(stream: IO[bytes], format: Format) -> Table:
    try:
        file = pyarrow.parquet.ParquetFile(stream)
        about = file.metadata
        size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        check_size(rows=about.num_rows, columns=len(file.schema_arrow), size=size)
        data = file.read(use_threads=False)
    except (pa.ArrowException, OSError):
        raise ValueError("The Parquet file is damaged or cut short. Copy or export it again.") from None

    def written() -> pd.DataFrame:
        return pd.DataFrame({i: a.to_pandas(integer_object_nulls=True) for i, a in enumerate(data.columns)})

    arrays = [frames.from_arrow(array) for array in data.columns]
    ranks = frames.ranks({i: a.to_pandas() for i, a in enumerate(data) if pa.types.is_dictionary(a.type)})
    return Table(data.column_names, arrays, np.arange(1, len(data) + 1), written, format, ranks=ranks)
