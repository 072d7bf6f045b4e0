"""Tables as people save them: read to the clean file's values, or refused with the cause and the remedy."""

from cl_theory._tables.column import Categories
from cl_theory._tables.format import MAX_BYTES, MAX_CELLS, MAX_COLUMNS, MAX_ROWS, Format
from cl_theory._tables.read import read_table
from cl_theory._tables.table import Table
from cl_theory._tables.write import printable_csv, to_csv

__all__ = [
    "MAX_BYTES",
    "MAX_CELLS",
    "MAX_COLUMNS",
    "MAX_ROWS",
    "Categories",
    "Format",
    "Table",
    "printable_csv",
    "read_table",
    "to_csv",
]
