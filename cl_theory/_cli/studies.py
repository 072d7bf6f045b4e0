"""What the commands that make a study print and write."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console

from cl_theory._cli.messages import remark, say

if TYPE_CHECKING:
    from cl_theory._compare.study import Study


def print_study(study: "Study", as_json: bool, more: dict[str, object] | None = None) -> None:
    from cl_theory._compare.views.terminal import show

    if as_json:
        typer.echo(json.dumps(study.to_dict() | (more or {}), indent=2, allow_nan=False))
    else:
        show(study, Console(markup=False, highlight=False, emoji=False))
    remark(study.notes, study.warnings)


def write_report(study: "Study", report: Path | None) -> None:
    if report is not None:
        study.save_report(report)
        say(f"The report is in {report}")
