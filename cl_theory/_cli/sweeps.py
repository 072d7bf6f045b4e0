"""The commands that run a sweep from a file, and look into its store."""

import json
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

import cl_theory as cl
from cl_theory._cli.messages import plain_errors, say
from cl_theory._core.text import count, printable

_HOSTS = "Several hosts"
_MAX_POINTS_SHOWN = 100


def sweep(
    file: Annotated[Path, typer.Argument(help="The experiment, as a TOML file.", show_default=False)],
    store: Annotated[
        Path | None, typer.Option(help="The folder for results.", show_default="the file's, or results/NAME")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(help="How many. More extend a store.", show_default="the file's")
    ] = None,
    compile_cache: Annotated[
        Path | None,
        typer.Option(help="Keep compiled programs in this folder.", show_default="your user cache"),
    ] = None,
    distributed: Annotated[
        bool,
        typer.Option(
            "--distributed", help="Find the other processes, as under Slurm.", rich_help_panel=_HOSTS
        ),
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(help="Process 0's HOST:PORT.", rich_help_panel=_HOSTS)
    ] = None,
    processes: Annotated[int | None, typer.Option(help="Their number.", rich_help_panel=_HOSTS)] = None,
    process: Annotated[
        int | None, typer.Option(help="This one's index, from 0.", rich_help_panel=_HOSTS)
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="Seconds to wait for them all.", rich_help_panel=_HOSTS)
    ] = 300.0,
) -> None:
    """Run the sweep that a file describes, on all devices. Run it again to resume."""
    import jax

    from cl_theory._cli.sweep_file import ExperimentFile

    with plain_errors():
        experiment = ExperimentFile(file)
        folder = store or experiment.store
        cl.enable_compile_cache(compile_cache)
        if distributed or (coordinator, processes, process) != (None, None, None):
            cl.connect(coordinator, processes, process, timeout=timeout)
        try:
            with jax.enable_x64(experiment.precision == "float64"), warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", "yellow")
                cl.sweep(
                    experiment.build,
                    experiment.grid,
                    experiment.seeds if seeds is None else seeds,
                    store=folder,
                    keep_params=experiment.keep_params,
                    chunk_size=experiment.chunk_size,
                    every=experiment.every,
                    progress=jax.process_index() == 0,
                )
        except KeyboardInterrupt:
            _stop(f"Stopped. Finished seeds are in {folder}, and the same command resumes.", 130)
        except ConnectionError as error:
            _stop(f"Error: {error}", 1)
        if jax.process_index() == 0:
            summary = _summary(folder)
            # This job is done, whatever other jobs have asked of the store.
            _print(folder, summary | {"seeds_wanted": summary["seeds_done"]})


def _stop(message: str, status: int) -> None:
    import jax

    say(message)
    if jax.distributed.is_initialized():  # An ordinary exit would wait for processes that may never come.
        sys.stderr.flush()
        os._exit(status)
    raise typer.Exit(status)


def show(
    store: Annotated[Path, typer.Argument(help="A sweep's folder, finished or not.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print a store's progress, and the means of the seeds that it has."""
    with plain_errors():
        summary = _summary(store)
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        _print(store, summary)


def _summary(store: Path) -> dict[str, object]:
    from cl_theory._store.summary import summarize_store

    return summarize_store(store)


def _print(store: Path, summary: dict[str, Any]) -> None:
    from cl_theory._store.summary import VARIABLES

    console, points = Console(markup=False, highlight=False, emoji=False), summary["points"]
    done, wanted = summary["seeds_done"], summary["seeds_wanted"]
    state = "finished" if done == wanted > 0 else f"{100 * done // max(wanted, 1)}% done"
    shape = f"{count(len(points), 'point')} of {count(summary['stages'], 'stage')}"
    console.print(
        printable(f"{store}: {done:,} of {count(wanted, 'seed')}, {state}; {shape}."),
        style="bold",
        soft_wrap=True,
    )
    if summary["jobs"]:
        job = summary["jobs"][-1]
        versions = ", ".join(f"{name} {value}" for name, value in job["versions"].items())
        where = (
            f"{count(job['devices'], 'device')} in {job['processes']} process{'es' * (job['processes'] > 1)}"
        )
        which = f"The latest of {len(summary['jobs']):,} jobs" if summary["jobs"][1:] else "Its job"
        asked = count(sum(stop - start for start, stop in job["seeds"]), "seed")
        console.print(printable(f"{which} asked for {asked} at {job['started']}, on {where}: {versions}."))
    if done:
        names = [
            name for name in VARIABLES if name == "error" or any(p[name]["mean"] is not None for p in points)
        ]
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for title in (*points[0]["at"], *names):
            table.add_column(printable(title), justify="right", overflow="fold")
        for point in points[:_MAX_POINTS_SHOWN]:
            labels = (
                printable(f"{label:g}" if isinstance(label, float) else str(label))
                for label in point["at"].values()
            )
            table.add_row(*labels, *(_cell(point[name]) for name in names))
        console.print(table, "Means at the last stage. ± spans the 95% interval over seeds.")
        if points[_MAX_POINTS_SHOWN:]:
            console.print(f"These are the first {_MAX_POINTS_SHOWN} points. --json gives them all.")
    if summary["failed_stages"]:
        console.print(f"{count(summary['failed_stages'], 'stage')} did not converge.", style="yellow")
    if summary["damaged"]:
        console.print(
            f"Left out {count(len(summary['damaged']), 'damaged chunk')}. Run the sweep again to replace.",
            style="yellow",
        )


def _cell(estimate: dict[str, Any]) -> str:
    if estimate["mean"] is None:
        return "NaN"
    return f"{estimate['mean']:#.4g}" + (
        "" if estimate["high"] is None else f" ± {estimate['high'] - estimate['mean']:#.2g}"
    )
