"""An experiment's tables and figures, printed or saved."""

import dataclasses
import io
import json
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import cl_theory as cl
from cl_theory._runtime.files import atomic_write, writable_folder

FORMAT_VERSION = 1
Folder = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Report:
    """What an experiment found.

    Attributes:
        settings: What is needed to repeat it.
        tables: Tables by name. Those with a `title` attribute are the ones shown.
        figures: Figures by name.
        findings: Sentences worked out from the tables.

    Example:
        >>> report = cl.experiments.Report({"seeds": 8}, tables={}, figures={}, findings=["It helps."])
        >>> report.findings
        ['It helps.']
    """

    settings: dict[str, Any]
    tables: dict[str, xr.Dataset]
    figures: dict[str, Figure]
    findings: list[str]

    def show(self) -> None:
        """Print the main tables and the findings."""
        console = Console(markup=False, highlight=False)
        shown = [summary for summary in self.tables.values() if "title" in summary.attrs]
        for summary in shown:
            console.print(
                Text(summary.attrs["title"], style="bold"),
                _as_table(summary) if "mean" in summary else _as_rows(summary),
            )
        if shown and "mean" in shown[0] and shown[0].attrs["seeds"] > 1:
            console.print(f"± spans the 95% interval of a mean over {shown[0].attrs['seeds']:,} seeds.\n")
        for finding in self.findings:
            console.print(finding)

    def save(self, folder: Folder) -> None:
        """Write a CSV file for each table, a PNG file for each figure, and `report.json`."""
        out = writable_folder(folder)
        for name, summary in self.tables.items():
            atomic_write(out / f"{name}.csv", summary.to_dataframe().to_csv(float_format="%.6g").encode())
        for name, figure in self.figures.items():
            image = io.BytesIO()
            figure.savefig(image, format="png", dpi=130)
            atomic_write(out / f"{name}.png", image.getvalue())
        record = {
            "format": "cl-theory report",
            "format_version": FORMAT_VERSION,
            "versions": {"cl-theory": cl.__version__, "jax": jax.__version__},
            "settings": self.settings,
            "findings": self.findings,
        }
        atomic_write(out / "report.json", json.dumps(record, indent=2).encode() + b"\n")


def produce(experiment: Callable[[], Report], out: Folder | None) -> Report:
    """Run an experiment and save its report, refusing a folder that cannot be written before any work."""
    if out is not None:
        writable_folder(out)
    report = experiment()
    if out is not None:
        report.save(out)
    return report


def percent_error(results: xr.Dataset) -> xr.DataArray:
    """The error after the last stage, in percent."""
    return (100 * results["error"].isel(stage=-1, drop=True)).rename("error (%)")


def versus(gain: xr.Dataset, other: str) -> str:
    """Put into words the paired difference of another arm's error less the curriculum's."""
    mean, low, high = (float(gain[name]) for name in ("mean", "low", "high"))
    if low > 0:
        return f"The curriculum beats {other} by {mean:.1f} points ({low:.1f} to {high:.1f})."
    if high < 0:
        return f"The curriculum loses to {other} by {-mean:.1f} points ({-high:.1f} to {-low:.1f})."
    return f"The curriculum cannot be told from {other} (a gain of {low:.1f} to {high:.1f} points)."


def _as_table(summary: xr.Dataset) -> Table:
    """The first axis gives the rows, and a second one the columns."""
    rows, *columns = summary["mean"].dims
    headers = [
        label if isinstance(label, str) else f"{dim} = {label:g}"
        for dim in columns
        for label in summary[dim].values
    ] or ["mean"]
    table = Table(str(rows), box=box.SIMPLE_HEAD)
    for header in headers:
        table.add_column(header, justify="right")
    means, highs = (summary[name].values.reshape(-1, len(headers)) for name in ("mean", "high"))
    for label, mean, half in zip(summary[rows].values, means, np.abs(highs - means), strict=True):
        table.add_row(
            str(label),
            *(f"{m:.2f} ± {h:.2f}".removesuffix(" ± nan") for m, h in zip(mean, half, strict=True)),
        )
    return table


def _as_rows(records: xr.Dataset) -> Table:
    """One row for each combination of labels, and one column for each variable."""
    frame = records.to_dataframe(dim_order=list(records[next(iter(records))].dims))
    table = Table(*frame.index.names, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in frame:
        table.add_column(
            records[name].attrs.get("heading", name),
            justify="left" if records[name].dtype.kind in "OU" else "right",
        )
    for labels, *values in frame.itertuples():
        cells = (("" if np.isnan(v) else f"{v:.2f}") if isinstance(v, float) else str(v) for v in values)
        table.add_row(*map(str, labels), *cells)
    return table
