"""The `cl-theory` command."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import cl_theory as cl

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Out = Annotated[Path, typer.Option(help="The folder for tables and figures.")]
Seeds = Annotated[int, typer.Option(min=2, max=100_000, help="The number of runs of each arm.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"cl-theory {cl.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Does this curriculum help, by how much, and why?"""


@app.command()
def gaussian(out: Out = Path("results/gaussian"), seeds: Seeds = 400) -> None:
    """An easy Gaussian mixture and then a hard one, against controls."""
    _report(lambda: cl.experiments.gaussian(seeds, out=out), out)


@app.command()
def rotated_mnist(
    out: Out = Path("results/rotated-mnist"),
    seeds: Seeds = 48,
    dataset: Annotated[str, typer.Option(help="mnist or fashion-mnist.")] = "mnist",
) -> None:
    """Digits that turn from 0° to 90° in small steps, against controls."""
    _report(lambda: cl.experiments.rotated_mnist(seeds, dataset, out=out), out)


def _report(experiment: Callable[[], "cl.experiments.Report"], out: Path) -> None:
    messages = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    try:
        experiment().show()
        messages.print(f"\nTables and figures are in {out}")
    except (ValueError, OSError) as error:
        messages.print(f"Error: {error}", style="red")
        raise typer.Exit(1) from None
