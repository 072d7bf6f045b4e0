"""Opening a file, telling its format from its first bytes, and decoding it if it is text."""

import gzip
import io
import json
import os
import re
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import IO, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from bs4 import UnicodeDammit

from cl_theory._tables import frames, layout
from cl_theory._tables.delimited import read_delimited
from cl_theory._tables.format import MAX_BYTES, MAX_LINE, Format, check_size
from cl_theory._tables.table import Table

_PIECE = 2**25  # So much is decoded at a time, and a longer text waits on disk.


def read_table(path: str | os.PathLike[str], format: Format | None = None) -> Table:
    """Read delimited text, which may be gzipped, an .xlsx workbook or a Parquet file."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder. Give the path of a CSV, Excel or Parquet file.")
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
    unpacked = cast(IO[bytes], gzip.open(stream)) if magic.startswith(b"\x1f\x8b") else stream  # noqa: SIM115
    return read_delimited(*_decode(unpacked, format.encoding), format)


def _decode(raw: IO[bytes], given: str | None) -> tuple[IO[str], list[str]]:
    """A copy of the text that can be read again and again, and notes. It stops at the limits."""
    start = _peek(raw, 4096)
    first = given or json.detect_encoding(start)  # It also knows UTF-16 and -32 without a byte-order mark.
    sample = start.decode(first, "replace").lstrip("\ufeff")
    if not given and len(re.findall("[\1-\b\x0e-\x19]|\0{64}", sample)) > 1 + len(sample) // 100:
        raise ValueError("The file is not text, Excel (.xlsx) or Parquet. Save the table as one of those.")
    if re.match(r'(?i)\s*(<(!doctype|html|table|\?xml)|\[?\s*\{\s*"|\[\s*\[|%PDF)', sample):
        raise ValueError("The file holds HTML, XML, JSON or PDF. Save the table as CSV, .xlsx or Parquet.")
    order = [first, "cp1252"] if first == "utf-8" and not given else [first.lower()]
    size = MAX_BYTES if b"\0" in "\n".encode(first) else _PIECE  # UTF-16 cannot be cut at a line feed's byte.

    copy = tempfile.SpooledTemporaryFile(_PIECE)  # noqa: SIM115
    weakref.finalize(stream := io.TextIOWrapper(copy, "utf-8"), copy.close)
    lines, used = 0, set()
    while sample and (piece := raw.read(size) + raw.readline(MAX_BYTES)):
        check_size(size=raw.tell())
        # Latin-1 reads anything, which keeps the library from going on to guess.
        decoded = UnicodeDammit(piece, user_encodings=[*order, "latin-1"])
        used.add(decoded.original_encoding)
        if "latin-1" in used - set(order):
            raise ValueError(
                f"The file is not valid {' or '.join(order)} text. Save it as UTF-8, or name its encoding "
                "with --encoding, such as cp1251 or shift_jis."
            )
        text = decoded.unicode_markup or ""
        ends = text.count("\n") or text.count("\r")
        if len(text) > MAX_LINE * (ends + 1):
            raise ValueError("The file has a line of over 16 MiB. Save it with one row on each line.")
        check_size(rows=(lines := lines + ends) - layout.HEAD)
        copy.write(text.encode())
    note = "The file is not UTF-8, so it was read as Windows-1252. If names look wrong, pass --encoding."
    return stream, [note] if "cp1252" in used and not given else []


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
