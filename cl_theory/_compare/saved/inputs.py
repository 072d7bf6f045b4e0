"""New rows for a model that was trained on a table."""

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cl_theory._compare.data.columns import Columns
from cl_theory._compare.data.files import as_table, one_column

if TYPE_CHECKING:
    from cl_theory._tables import Table


def read_rows(x: Any, columns: Columns, labelled: bool, options: Mapping[str, Any]) -> "Table":
    """A model of one text column also predicts for a list of sentences, or a file with one on each line."""
    if not (labelled or columns.numbers or columns.categories) and len(columns.texts) == 1:
        if isinstance(x, str | os.PathLike):
            x = _table_or_lines(x, columns, options)
        if np.ndim(x) == 1:
            x = one_column(columns.texts[0], list(x))
    return columns.blanked(as_table(x, **options))


def _table_or_lines(path: Any, columns: Columns, options: Mapping[str, Any]) -> Any:
    """Commas within sentences may pass for a delimiter, so only a table like training's counts as one."""
    with contextlib.suppress(ValueError):
        table = as_table(path, **options)
        if columns.texts[0] in table and (table.has_header or len(table.names) == columns.unnamed):
            return table
    lines = as_table(path, **{"delimiter": "tab", "header": 0, **options})
    # A model that knows its column's name takes no bare lines, which could be a table with other names.
    return lines.text(lines.names[0]) if len(lines.names) == 1 and columns.unnamed else path
