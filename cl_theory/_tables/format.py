"""What a user can say about a file, and how large a file may be."""

import dataclasses

MAX_ROWS = 20_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 500_000_000
MAX_BYTES = 4 * 2**30
MAX_LINE = 2**24

_MARKS = {
    "tab": "\t",
    "\\t": "\t",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "space": " ",
    "point": ".",
    "dot": ".",
}


@dataclasses.dataclass(frozen=True)
class Format:
    """The flags that settle how a table is read. What is None is worked out from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None
    sheet: str | int | None = None
    dates: str | None = None

    def __post_init__(self) -> None:
        for field in ("delimiter", "decimal", "dates"):
            if (value := getattr(self, field)) is not None:
                word = str(value).lower()
                object.__setattr__(self, field, _MARKS.get(word, word))
        if (mark := self.delimiter) is not None and (len(mark) != 1 or mark.isalnum() or mark in '"\r\n\0'):
            raise ValueError(f"--delimiter is {mark!r}. Give one character, such as ';', or tab or space.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal is {self.decimal!r}. Give '.' for 12.5 or ',' for 12,5.")
        if self.dates not in (None, "dmy", "mdy"):
            raise ValueError(f"--dates is {self.dates!r}. Give dmy for 31/01/2024 or mdy for 01/31/2024.")
        if self.header is not None and (type(self.header) is not int or not 0 <= self.header <= MAX_ROWS):
            raise ValueError(f"--header is {self.header!r}. Give the row of the column names, or 0 for none.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, TypeError, ValueError):
                raise ValueError(
                    f"--encoding {self.encoding!r} is not known. Give one such as utf-8, utf-16 or cp1252."
                ) from None


def check_size(*, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    for count, limit, what in (
        (rows, MAX_ROWS, f"{MAX_ROWS:,} rows"),
        (columns, MAX_COLUMNS, f"{MAX_COLUMNS:,} columns"),
        (rows * columns, MAX_CELLS, f"{MAX_CELLS:,} cells"),
        (size, MAX_BYTES, f"{MAX_BYTES / 2**30:g} GiB of contents"),
    ):
        if count > limit:
            raise ValueError(f"The table has more than {what}, which is the limit. Save a part of it.")
