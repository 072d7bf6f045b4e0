"""The commands that run the built-in experiments."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import cl_theory as cl
from cl_theory._cli.messages import plain_errors, say

Out = Annotated[Path, typer.Option(help="The folder for tables and figures.")]
Seeds = Annotated[int, typer.Option(min=2, max=100_000, help="The number of runs of each arm.")]


def gaussian(out: Out = Path("results/gaussian"), seeds: Seeds = 400) -> None:
    """An easy Gaussian mixture and then a hard one, against controls."""
    _report(lambda: cl.experiments.gaussian(seeds, out=out), out)


def rotated_mnist(
    out: Out = Path("results/rotated-mnist"),
    seeds: Seeds = 48,
    dataset: Annotated[str, typer.Option(help="mnist or fashion-mnist.")] = "mnist",
) -> None:
    """Digits that turn from 0° to 90° in small steps, against controls."""
    _report(lambda: cl.experiments.rotated_mnist(seeds, dataset, out=out), out)


def adversarial_mnist(
    preset: Annotated[
        str,
        typer.Option(help="smoke (a minute), cpu (an hour or two on two cores) or full (an accelerator)."),
    ] = "cpu",
    dataset: Annotated[str, typer.Option(help="mnist or fashion-mnist.")] = "mnist",
    out: Annotated[
        Path | None,
        typer.Option(
            help="The folder for results and checkpoints.", show_default="results/adversarial-DATASET/PRESET"
        ),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(help="Full runs of each arm.", show_default="the preset's")
    ] = None,
    short_runs: Annotated[
        int | None,
        typer.Option(help="Short runs of each arm, to count collapses.", show_default="the preset's"),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="Steps a stage.", show_default="the preset's")] = None,
    budget: Annotated[
        list[float] | None,
        typer.Option(help="An ℓ∞ budget. Repeat it for several.", show_default="0.1, 0.3, 0.4"),
    ] = None,
) -> None:
    """Adversarial training at once, by a ramp, and by an anchored ramp. Run it again to resume."""
    folder = out or Path("results", f"adversarial-{dataset}", preset)
    given = {"seeds": seeds, "short_runs": short_runs, "steps": steps, "budgets": budget or None}
    changes: dict[str, object] = {name: value for name, value in given.items() if value is not None}
    _resumable(
        lambda: cl.experiments.adversarial_mnist(preset, dataset, out=folder, progress=True, **changes),
        folder,
    )


def samplers(
    preset: Annotated[
        str, typer.Option(help="quick (four minutes on two cores) or full (25 minutes on one).")
    ] = "quick",
    dataset: Annotated[str, typer.Option(help="mnist or fashion-mnist.")] = "mnist",
    out: Annotated[
        Path | None,
        typer.Option(help="The folder for results.", show_default="results/samplers-DATASET/PRESET"),
    ] = None,
    seeds: Annotated[int | None, typer.Option(help="Runs of each arm.", show_default="the preset's")] = None,
    steps: Annotated[int | None, typer.Option(help="Updates a run.", show_default="the preset's")] = None,
) -> None:
    """Every sampler against early stopping, on clean, noisy and imbalanced labels. Run it again to resume."""
    folder = out or Path("results", f"samplers-{dataset}", preset)
    _resumable(
        lambda: cl.experiments.samplers(preset, dataset, out=folder, seeds=seeds, steps=steps, progress=True),
        folder,
    )


def self_training(
    out: Annotated[
        Path | None, typer.Option(help="The folder for results.", show_default="results/self-training")
    ] = None,
    seeds: Annotated[
        int, typer.Option(help="Runs of each arm, at about three minutes each on one core.")
    ] = 5,
    arm: Annotated[
        list[str] | None, typer.Option(help="An arm to run, such as gradual. Repeatable.", show_default="all")
    ] = None,
    pilot: Annotated[
        bool, typer.Option("--pilot", help="Compare our candidates, on other angles and digits.")
    ] = False,
    epochs: Annotated[int, typer.Option(help="On the source, and on each window.")] = 10,
) -> None:
    """Follow rotating digits without their labels, as Kumar, Ma and Liang did. Run it again to resume."""
    folder = out or Path("results", "self-training" + "-pilot" * pilot)
    _resumable(
        lambda: cl.experiments.self_training(
            seeds, out=folder, arms=arm, pilot=pilot, epochs=epochs, progress=True
        ),
        folder,
    )


def _resumable(experiment: Callable[[], "cl.experiments.Report"], out: Path) -> None:
    try:
        _report(experiment, out)
    except KeyboardInterrupt:
        typer.echo("Stopped. The same command resumes from the last checkpoint.", err=True)
        raise typer.Exit(130) from None


def _report(experiment: Callable[[], "cl.experiments.Report"], out: Path) -> None:
    with plain_errors():
        cl.enable_compile_cache()
        experiment().show()
        say(f"\nTables and figures are in {out}")
