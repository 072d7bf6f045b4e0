"""Tune every arm, run it, and report."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import cl_theory as cl
from cl_theory._core import checks
from cl_theory.experiments._report import Folder, Report, percent_error, produce
from cl_theory.experiments._samplers import inside
from cl_theory.experiments._samplers.arms import ARMS, LABELS, STOPPED, UNIFORM, condition


class Preset(NamedTuple):
    seeds: int
    steps: int
    test_images: int


PRESETS = {"quick": Preset(2, 1000, 2000), "full": Preset(8, 3000, 10_000)}
_TUNING_SEEDS = (2**20, 2**20 + 1)
_PANELS = (
    ("self-paced", "self-paced, soft", "small loss", "small loss, by class", "SuperLoss"),
    ("easy first", "hard first", "reducible", "mixer, progress", "mixer, excess"),
)


def samplers(
    preset: str = "quick",
    dataset: str = "mnist",
    *,
    out: Folder | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    progress: bool | None = None,
) -> Report:
    """Every sampler against uniform training and early stopping, at equal updates and with equal tuning.

    A 784-100-10 network learns 5,000 rows whose labels are clean, 40% wrong, or imbalanced. Each arm takes
    the best of three settings on 1,000 other training rows, in runs of their own.

    Args:
        preset: "quick" or "full".
        dataset: "mnist" or "fashion-mnist".
        out: A folder for the report and the finished seeds. A second call resumes from it.
        seeds: Replaces the preset's.
        steps: Replaces the preset's number of updates.
        progress: As in `cl.sweep`.

    Returns:
        A `Report` with each arm's error, paired against early stopping, and the figures.

    Example:
        >>> report = cl.experiments.samplers("quick", out="results/samplers")  # doctest: +SKIP
    """
    if preset not in PRESETS:
        raise ValueError(f"Unknown preset {preset!r}. Choose one of: {', '.join(PRESETS)}.")
    usual = PRESETS[preset]
    chosen = usual._replace(
        seeds=checks.whole("seeds", usual.seeds if seeds is None else seeds, 2, 10_000),
        steps=checks.whole("steps", usual.steps if steps is None else steps, 10),
    )
    return produce(lambda: _experiment(chosen, dataset, out, progress), out)


def _experiment(preset: Preset, dataset: str, out: Folder | None, progress: bool | None) -> Report:
    images = cl.data.load(dataset)
    images = images._replace(
        x_test=images.x_test[: preset.test_images], y_test=images.y_test[: preset.test_images]
    )
    data = {labels: condition(images, labels, preset.steps) for labels in LABELS}
    grid: dict[str, object] = {"labels": list(LABELS), "arm": list(ARMS)}

    def sweep(name: str, *arguments: Any, **options: Any) -> xr.Dataset:
        return cl.sweep(
            *arguments, store=None if out is None else Path(out, name), progress=progress, **options
        ).load()

    def candidate(labels: str, arm: str, index: int, tuning: bool = True) -> cl.Curriculum:
        return ARMS[arm].curriculum(data[labels], ARMS[arm].candidates[index], preset.steps, tuning)

    def tuned(labels: str, arm: str) -> cl.Curriculum:
        return candidate(labels, arm, int(best.sel(labels=labels, arm=arm)), tuning=False)

    every = preset.steps // 10
    trials = sweep("tuning", candidate, grid | {"index": range(3)}, _TUNING_SEEDS, every=preset.steps)
    best = percent_error(trials).mean("seed").idxmin("index")
    results = sweep("store", tuned, grid, preset.seeds, every=every)
    errors = percent_error(results).transpose("arm", "labels", "seed")
    weights, picture = inside.chosen_rows(
        data["noisy"], {n: tuned("noisy", n) for n, arm in ARMS.items() if arm.sampler}
    )
    groups = inside.one_useful_group(images, preset.seeds, preset.steps // 2)

    values = [[ARMS[arm].candidates[int(index)] for index in best.sel(arm=arm)] for arm in ARMS]
    settings = {
        "setting": ("arm", [arm.setting for arm in ARMS.values()]),
        "value": (("arm", "labels"), values),
    }
    tables = {
        "error": cl.summarize(errors).assign_attrs(title="Test error (%)"),
        "against_stopping": cl.paired_difference(errors, {"arm": STOPPED}).assign_attrs(
            title="Less early stopping, paired"
        ),
        "against_uniform": cl.paired_difference(errors, {"arm": UNIFORM}),
        "chosen": xr.Dataset(settings, grid),
        "weight_on_wrong_labels": weights,
        "one_useful_group": groups.reset_coords(drop=True),
    }
    findings = [*(_finding(errors.sel(labels=labels), labels) for labels in LABELS), _group_finding(groups)]
    figures = {"curves": _curves(results), "chosen_rows": picture}
    return Report(preset._asdict() | {"dataset": dataset}, tables, figures, findings)


def _finding(errors: xr.DataArray, labels: str) -> str:
    sampled = [name for name, arm in ARMS.items() if arm.sampler]
    controls = [name for name in ARMS if name not in sampled]
    against = {name: cl.paired_difference(errors, {"arm": name}).sel(arm=sampled) for name in controls}
    ahead = xr.concat([each["high"] < 0 for each in against.values()], "control").all("control")

    def those(where: xr.DataArray) -> str:
        return "; ".join(where["arm"].values[where.values]) or "none"

    return (
        f"With {labels} labels, better than every control: {those(ahead)}. "
        f"Worse than untuned uniform training: {those(against[UNIFORM]['low'] > 0)}."
    )


def _group_finding(groups: xr.Dataset) -> str:
    gain, means = (
        cl.paired_difference(groups["error"], {"arm": "mixer"}).sel(arm="uniform"),
        groups.mean("seed"),
    )
    return (
        f"With one useful group of eight, the mixer draws {float(means['useful'][1]):.0f}% of its rows from "
        f"it, and is {float(means['error'][1]):.1f}% wrong: {float(gain['mean']):.1f} points less than "
        f"uniform mixing ({float(gain['low']):.1f} to {float(gain['high']):.1f})."
    )


def _curves(results: xr.Dataset) -> Figure:
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    axes, curve = figure.subplots(2, len(LABELS), sharex=True, sharey="col"), 100 * results["curve"]
    for row, column in np.ndindex(axes.shape):
        lines = curve.sel(labels=LABELS[column], arm=[UNIFORM, STOPPED, *_PANELS[row]]).rename(
            "test error (%)"
        )
        cl.plot.curves(lines, "step", "arm", legend=column == len(LABELS) - 1, ax=axes[row, column])
        axes[row, column].set_title(f"{LABELS[column]} labels")
    return figure
