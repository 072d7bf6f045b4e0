"""The `cl-theory` command."""

import gc
from typing import Annotated

import typer

import cl_theory as cl
from cl_theory._cli import experiments, judge, search, sweeps, tables

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    epilog="Compiled programs are kept in your user cache. Set CL_THEORY_COMPILE_CACHE to a folder, or off.",
)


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
    # Importing and tracing make so many objects that collections would take a tenth of the time.
    gc.set_threshold(100_000)


app.command(rich_help_panel="Your own text")(search.search)
for command in (tables.compare, tables.predict, tables.update):
    app.command(rich_help_panel="Your own table")(command)
app.command(rich_help_panel="Your own runs")(judge.judge)
for action in (sweeps.sweep, sweeps.show):
    app.command(rich_help_panel="Sweeps")(action)
for experiment in (
    experiments.gaussian,
    experiments.rotated_mnist,
    experiments.adversarial_mnist,
    experiments.samplers,
    experiments.self_training,
):
    app.command(rich_help_panel="Experiments")(experiment)
