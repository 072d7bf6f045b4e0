"""Opening a file, telling its format from its first bytes, and decoding it if it is text."""

import functools
import gzip
import io
import itertools
import os
import re
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from cl_theory._tables import frames, layout
from cl_theory._tables.decoding import guess_encoding
from cl_theory._tables.delimited import read_delimited
from cl_theory._tables.format import MAX_BYTES, MAX_LINE, Format, check_size
from cl_theory._tables.json_lines import is_json, read_json
from cl_theory._tables.table import Table

_PIECE = 2**25
_START = 4096  # So many characters tell what kind of text a file holds.
_FORMATS = "CSV, JSON Lines, .xlsx or Parquet"


def read_table(path: str | os.PathLike[str], format: Format | None = None) -> Table:
    """Read delimited text or JSON Lines, which may be gzipped, an .xlsx workbook or a Parquet file."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder. Give the path of a {_FORMATS} file.")
    try:
        with path.open("rb") as file:
            stream = file if file.seekable() else io.BytesIO(file.read(MAX_BYTES + 1))
            check_size(size=stream.seek(0, os.SEEK_END))
            return _read(stream, format or Format())
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError(f"{path} is a damaged or incomplete gzip file. Copy or compress it again.") from None
    except FileNotFoundError:
        raise ValueError(f"There is no file {path}. Check its name and folder.") from None
    except OSError as error:
        raise ValueError(
            f"Cannot read {path}: {error.strerror}. Check its path and permissions, and that the temporary "
            "folder has room."
        ) from None


def _peek(stream: IO[bytes], size: int) -> bytes:
    stream.seek(0)
    start = stream.read(size)
    stream.seek(0)
    return start


def _read(stream: IO[bytes], format: Format) -> Table:
    magic = _peek(stream, 5)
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
    text, notes = _decode(
        _unzipped(stream) if magic.startswith(b"\x1f\x8b") else stream.read(), format.encoding
    )
    start, copy = text[:_START], _spooled(text)
    del text
    if is_json(start):
        return read_json(copy, notes, format)
    if re.match(r"(?i)\s*(<(!doctype|html|table|\?xml)|\[\s*\[|%PDF)", start):
        raise ValueError(
            f"The file holds HTML, XML, PDF or nested JSON arrays. Save the table as {_FORMATS}."
        )
    return read_delimited(copy, notes, format)


def _unzipped(stream: IO[bytes]) -> bytes:
    """One read of the limit's size would set that much memory aside, however small the file."""
    pieces = iter(functools.partial(gzip.GzipFile(fileobj=stream).read, _PIECE), b"")
    return b"".join(itertools.islice(pieces, MAX_BYTES // _PIECE + 1))


def _decode(content: bytes, encoding: str | None) -> tuple[str, list[str]]:
    """The text, and a note if its encoding is a guess."""
    check_size(size=len(content))
    notes: list[str] = []
    encoding = encoding or guess_encoding(content, notes, f", or save the table as {_FORMATS}")
    try:
        return content.decode(encoding).removeprefix("\ufeff"), notes
    except UnicodeError:
        raise ValueError(f"The file is not valid {encoding} text. Give another --encoding.") from None


def _spooled(text: str) -> IO[str]:
    """A copy that ends in a line break, and can be read again and again. A long one waits on disk."""
    ends = text.count("\n") or text.count("\r")
    if len(text) > MAX_LINE * (ends + 1):
        raise ValueError("The file has a line of over 16 MiB. Save it with one row on each line.")
    check_size(rows=ends - layout.HEAD)
    copy = tempfile.SpooledTemporaryFile(_PIECE)  # noqa: SIM115
    weakref.finalize(stream := io.TextIOWrapper(copy, "utf-8"), copy.close)
    for first in range(0, len(text), _PIECE):
        copy.write(text[first : first + _PIECE].encode())
    copy.write(b"" if text.endswith(("\n", "\r")) else b"\n")
    stream.seek(0)
    return stream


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
