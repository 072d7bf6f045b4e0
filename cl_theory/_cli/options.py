"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from cl_theory._runtime.files import check_output

OUTPUT, _READING = "Output", "Reading the file (worked out if not given)"
REPORT_MARK = b'content="cl-theory report'


def option(panel: str, help: str, default: str | bool = False) -> object:
    return typer.Option(help=help, rich_help_panel=panel, show_default=default)


Force = Annotated[
    bool, typer.Option("--force", help="Replace any existing output file.", rich_help_panel=OUTPUT)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.", rich_help_panel=OUTPUT)]
Report = Annotated[Path | None, option(OUTPUT, "Write an HTML report here.")]
Delimiter = Annotated[str | None, option(_READING, "What separates cells, such as ';' or tab.")]
Decimal = Annotated[str | None, option(_READING, "The decimal mark: '.' or ','.")]
Encoding = Annotated[str | None, option(_READING, "Such as utf-8 or cp1250.")]
Header = Annotated[int | None, option(_READING, "The line of the column names, or 0 for none.")]
Sheet = Annotated[str | None, option(_READING, "The sheet of an Excel file.")]
Dates = Annotated[str | None, option(_READING, "dmy or mdy, for dates such as 01/02/2024.")]


def given(**options: str | int | None) -> dict[str, str | int]:
    return {name: value for name, value in options.items() if value is not None}


def check_outputs(inputs: list[Path], force: bool, *outputs: tuple[Path | None, bytes | None]) -> None:
    """Before any work. An output may replace an earlier one of its kind, known by a mark near its start."""
    taken = [path.expanduser().resolve() for path in inputs]
    for output, mark in outputs:
        if output is None:
            continue
        path = check_output(output).resolve()
        if any(
            path == other or (path.exists() and other.exists() and path.samefile(other)) for other in taken
        ):
            raise ValueError(
                f"{output} is already an input or an output of this command. Choose another name."
            )
        taken.append(path)
        if path.exists() and path.stat().st_size and not force:
            with path.open("rb") as stream:
                start = stream.read(300)
            if mark is None or mark not in start:
                is_model = mark is not None and b'"cl-theory model"' in start
                cause = "holds a model that may have been updated" if is_model else "already exists"
                raise ValueError(f"{output} {cause}. Choose another name, or pass --force to replace it.")
