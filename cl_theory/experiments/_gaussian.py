"""The slides' Gaussian experiment, with controls. The slides give γ and σ; all other settings are ours."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import cl_theory as cl
from cl_theory._core import checks
from cl_theory.experiments._report import Folder, Report, percent_error, produce, versus

DIM, N, EASY_MU, HARD_MU = 100, 100, 0.1, 1.0
MUS = [0.1, 1.0, 10.0]
MARGINS = [0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0]
NOISES = [0.5, 1.0, 1.5, 2.0]
SIZES = [12, 25, 50, 100, 200, 400]
ANGLES = list(range(0, 91, 5))
_CHUNK = 32  # One size for all the sweeps lets them share compiled programs.
CURRICULUM, ALONE, BEST = "curriculum", "hard task alone", "best possible"
ARMS = {
    CURRICULUM: lambda curriculum: curriculum,
    ALONE: cl.Curriculum.target_only,
    "easy task alone": cl.Curriculum.sources_only,
    "pooled": cl.Curriculum.pooled,
}


def _build(
    arm: str, margin: float = 1.0, noise: float = 1.0, n: int = N, mu: float = HARD_MU, angle: float = 0.0
) -> cl.Curriculum:
    easy = cl.tasks.GaussianMixture(DIM, margin=3.0, noise=0.5, angle=angle)
    hard = cl.tasks.GaussianMixture(DIM, margin, noise)
    return ARMS[arm](cl.Curriculum([cl.Stage(easy, N, EASY_MU), cl.Stage(hard, n, mu)]))


def _errors(seeds: int, **grid: Sequence[object]) -> xr.DataArray:
    """Each arm's error on the hard task, and the best possible as one more arm."""
    errors = percent_error(cl.sweep(_build, {"arm": list(ARMS), **grid}, seeds, chunk_size=_CHUNK))
    best_error = np.vectorize(lambda *task: float(cl.tasks.GaussianMixture(DIM, *task).best_error))
    best = xr.apply_ufunc(best_error, *(errors.coords.get(name, 1.0) for name in ("margin", "noise")))
    floor = xr.zeros_like(errors.isel(arm=[0])).assign_coords(arm=[BEST]) + 100 * best
    return xr.concat([errors, floor], "arm").rename(errors.name)


def gaussian(seeds: int = 400, *, out: Folder | None = None) -> Report:
    """An easy Gaussian mixture and then a hard one, over the hard task's γ, σ, n and μ and their angle.

    The experiment is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b). The
    controls, and all settings but γ and σ, are ours.

    Args:
        seeds: The runs of each arm.
        out: A folder to save the report in.

    Returns:
        A `Report` of each arm's error on the hard task, and of its paired difference from the curriculum's.

    Example:
        >>> cl.experiments.gaussian(seeds=100, out="results/gaussian").show()  # doctest: +SKIP
    """
    seeds = checks.whole("seeds", seeds, 2, 100_000)
    return produce(lambda: _experiment(seeds), out)


def _experiment(seeds: int) -> Report:
    by_task = _errors(seeds, margin=MARGINS, noise=NOISES)
    by_size = _errors(seeds, n=SIZES)
    by_angle = _errors(seeds, angle=ANGLES, mu=MUS)

    aligned = by_angle.sel(angle=0, drop=True)
    turned = by_angle.sel(angle=90, arm=[CURRICULUM], drop=True).assign_coords(arm=["curriculum, turned 90°"])
    sweeps = {"task": by_task, "n": by_size, "angle": by_angle}
    tables = {
        "error_by_mu": cl.summarize(xr.concat([aligned, turned], "arm")).assign_attrs(
            title="Error (%) on the hard task with margin 1 and noise 1"
        ),
        "curriculum_less_hard_alone": cl.summarize(_change(by_task)).assign_attrs(
            title=f"Error of the curriculum less that of the hard task alone, in points, at mu = {HARD_MU:g}"
        ),
        **{f"error_by_{name}": cl.summarize(errors) for name, errors in sweeps.items()},
        **{
            f"paired_by_{name}": cl.paired_difference(errors, {"arm": CURRICULUM})
            for name, errors in sweeps.items()
        },
    }
    gains = tables["paired_by_angle"].sel(mu=HARD_MU)
    findings = [
        f"With margin 1, noise 1 and mu = {HARD_MU:g}:",
        *(f"  {versus(gains.sel(angle=0, arm=arm), repr(arm))}" for arm in list(ARMS)[1:]),
        f"  {_where_it_hurts(gains.sel(arm=ALONE))}",
    ]
    figures = {
        "overview": _overview(by_size, by_angle),
        "hard_tasks": _hard_tasks(by_task),
        "benefit": _benefit(by_task),
    }
    settings = {
        "seeds": seeds,
        "loss": "logistic",
        "dim": DIM,
        "n": N,
        "easy_mu": EASY_MU,
        "hard_mu": HARD_MU,
    }
    return Report(settings, tables, figures, findings)


def _change(errors: xr.DataArray, other: str = ALONE) -> xr.DataArray:
    change = errors.sel(arm=CURRICULUM, drop=True) - errors.sel(arm=other, drop=True)
    return change.rename("change in error (points)")


def _where_it_hurts(gain: xr.Dataset) -> str:
    worse = gain["angle"].values[gain["high"].values < 0]
    if worse.size == 0:
        return "No angle between the tasks makes it clearly worse than the hard task alone."
    return f"It is clearly worse than the hard task alone once the tasks are {worse[0]}° apart."


def _overview(by_size: xr.DataArray, by_angle: xr.DataArray) -> Figure:
    figure = Figure(figsize=(12, 3.9), layout="constrained")
    size, angle, strength = figure.subplots(1, 3)
    cl.plot.curves(by_size, "n", "arm", ax=size, legend=False).set(title="Aligned tasks", xscale="log")
    size.set_xticks(SIZES, map(str, SIZES))
    size.set_xlabel("examples of the hard task")
    size.minorticks_off()
    cl.plot.curves(by_angle.sel(mu=HARD_MU), "angle", "arm", ax=angle).set(title="Turning the easy task")
    cl.plot.curves(_change(by_angle), "angle", "mu", ax=strength).set(title="Curriculum less hard task alone")
    strength.axhline(0, color="black", linewidth=0.8)
    for ax in (angle, strength):
        ax.set(xlabel="angle between the tasks (°)", xticks=ANGLES[::3])
    figure.suptitle(f"Error on the hard task (γ = σ = 1) after an easy one (γ = 3, σ = 0.5), d = {DIM}")
    return figure


def _hard_tasks(errors: xr.DataArray) -> Figure:
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    for noise, ax in zip(NOISES, figure.subplots(1, len(NOISES), sharey=True), strict=True):
        cl.plot.curves(errors.sel(noise=noise), "margin", "arm", ax=ax, legend=noise == NOISES[0])
        ax.set(title=f"σ = {noise:g}", xlabel="margin γ")
        ax.label_outer()
    figure.suptitle(f"Error on each hard task, n = {N}, μ = {HARD_MU:g}")
    return figure


def _benefit(errors: xr.DataArray) -> Figure:
    figure = Figure(figsize=(14, 3.8), layout="constrained")
    for other, ax in zip(list(ARMS)[1:], figure.subplots(1, 3), strict=True):
        cl.plot.heatmap(_change(errors, other), "margin", "noise", difference=True, ax=ax)
        ax.set(title=f"Curriculum less {other}", xlabel="margin γ", ylabel="noise σ")
    figure.suptitle("Blue: the curriculum is better. Brackets: the 95% interval holds zero.")
    return figure
