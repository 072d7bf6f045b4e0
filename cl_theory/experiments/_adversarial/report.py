"""The experiment's tables, findings and figure."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import cl_theory as cl
from cl_theory.experiments._adversarial.presets import ANCHORED, ARMS, DIRECT, RAMP, STAGES
from cl_theory.experiments._adversarial.runs import Record
from cl_theory.experiments._report import Report

# Natural and PGD accuracy in %, as the slides give them for T = 1 and for T = 3 with the anchor.
_SLIDES = {
    (0.1, DIRECT): (99.18, 96.07),
    (0.1, ANCHORED): (99.36, 95.74),
    (0.3, DIRECT): (98.27, 92.77),
    (0.3, ANCHORED): (98.23, 93.61),
    (0.4, DIRECT): (11.35, 11.35),
    (0.4, ANCHORED): (98.52, 95.63),
}
_ACCURACIES = {"natural": "natural", "pgd": "PGD-40", "worst_case": "worst case"}
_COLOURS = {DIRECT: "#999999", RAMP: "#E69F00", ANCHORED: "#0072B2"}
_NAMES = {DIRECT: "T = 1", RAMP: "T = 3, μ = 0", ANCHORED: "T = 3, anchored"}


def make_report(
    settings: Record, full: list[list[dict[str, Record]]], short: list[list[dict[str, Record]]]
) -> Report:
    """`full` and `short` hold, for each budget and seed, a record for each arm."""
    runs = _gather(settings["budgets"], full, [*_ACCURACIES, "status", "masked", "mu"])
    moved = [[[_padded(seed[arm]["distances"]) for seed in row] for arm in ARMS] for row in full]
    distances = xr.DataArray(moved, {**runs.coords, "stage": np.arange(STAGES)}, (*runs["mu"].dims, "stage"))
    same = [[[100 * seed[arm]["after"]["pgd"] for seed in row] for arm in ARMS] for row in full]
    runs["pgd_on_worst_case_images"] = runs["pgd"].dims, same
    tables = {"accuracy": _accuracy(runs, settings), "runs": runs, "candidates": _candidates(full, settings)}
    tables["anchor_distance"] = distances.to_dataset(name="anchor_distance")
    if settings["short_runs"]:
        tables["short_runs"] = _gather(settings["budgets"], short, ["natural", "status"])
        tables["collapse"] = _collapse(tables["short_runs"], settings)
    figure = _figure(runs, tables.get("collapse"), settings)
    return Report(settings, tables, {"adversarial": figure}, _findings(runs, tables["candidates"]))


def _padded(distances: list[float]) -> list[float]:
    return distances + [np.nan] * (STAGES - len(distances))


def _gather(budgets: Sequence[float], records: list[list[dict[str, Record]]], names: list[str]) -> xr.Dataset:
    def column(name: str) -> np.ndarray:
        values = np.array([[[seed[arm][name] for seed in row] for arm in ARMS] for row in records])
        return 100 * values if name in _ACCURACIES else values

    coords = {"budget": list(budgets), "arm": list(ARMS), "seed": np.arange(len(records[0]))}
    return xr.Dataset({name: (tuple(coords), column(name)) for name in names}, coords)


def _candidates(full: list[list[dict[str, Record]]], settings: Record) -> xr.Dataset:
    """Every anchored run on the validation images, those whose μ was not chosen included."""
    coords = {
        "budget": list(settings["budgets"]),
        "seed": np.arange(settings["seeds"]),
        "mu": list(settings["mus"]),
    }

    def column(name: str) -> tuple[Sequence[str], np.ndarray]:
        values = np.array(
            [[[run[name] for run in seed[ANCHORED]["candidates"]] for seed in row] for row in full]
        )
        return tuple(coords), values if name == "status" else 100 * values

    return xr.Dataset({name: column(name) for name in ("natural", "pgd", "status")}, coords)


def _accuracy(runs: xr.Dataset, settings: Record) -> xr.Dataset:
    table, seeds = runs[list(_ACCURACIES)].mean("seed"), runs.sizes["seed"]
    for name, heading in _ACCURACIES.items():
        table[name].attrs["heading"] = heading
    dims, cells = ("budget", "arm"), [[(b, arm) for arm in ARMS] for b in settings["budgets"]]
    if settings["dataset"] == "mnist":
        slides = np.array([[_SLIDES.get(cell, (np.nan, np.nan)) for cell in row] for row in cells])
        table["slides_natural"] = dims, slides[..., 0], {"heading": "slides' natural"}
        table["slides_pgd"] = dims, slides[..., 1], {"heading": "slides' PGD"}

    def flags(budget: float, arm: str) -> str:
        cell = runs.sel(budget=budget, arm=arm)
        counts = {status: int((cell["status"] == status).sum()) for status in ("collapsed", "diverged")}
        counts["masked"] = int(cell["masked"].sum())
        return ", ".join(flag if seeds == 1 else f"{n} {flag}" for flag, n in counts.items() if n)

    table["flags"] = dims, [[flags(*cell) for cell in row] for row in cells]
    title = (
        f"Accuracy (%) on {settings['test_images']:,} test images, the worst case on "
        f"{settings['worst_case_images']:,}; {'one seed' if seeds == 1 else f'mean of all {seeds} seeds'}"
    )
    return table.assign_attrs(title=title)


def _collapse(short: xr.Dataset, settings: Record) -> xr.Dataset:
    table = xr.Dataset(
        {status: (short["status"] == status).sum("seed") for status in ("collapsed", "diverged")}
    )
    table["natural"] = short["natural"].mean("seed").assign_attrs(heading="mean natural accuracy (%)")
    steps = STAGES * settings["short_steps"]
    return table.assign_attrs(title=f"Of {short.sizes['seed']} short runs of {steps} steps, how many ended")


def _findings(runs: xr.Dataset, candidates: xr.Dataset) -> list[str]:
    findings = ["; ".join(f"{arm} is {name}" for arm, name in _NAMES.items()) + "."]
    for budget in runs["budget"].values:
        cell = runs.sel(budget=budget)
        mus = " or ".join(f"{mu:g}" for mu in np.unique(cell["mu"].sel(arm=ANCHORED)))
        ramp, anchor = _gain(cell, RAMP, DIRECT), _gain(cell, ANCHORED, RAMP)
        findings.append(
            f"At {budget:g}, in the worst case, the ramp adds {ramp}, and the anchor (μ = {mus}) {anchor}."
        )
    if runs.sizes["seed"] == 1:
        findings.append("One seed gives no interval, so it cannot rank the arms. Raise the number of seeds.")
    if failed := int((candidates["status"] != "trained").sum()):
        findings.append(
            f"Of the {candidates['status'].size} anchored runs from which μ was chosen, {failed} "
            "collapsed or diverged: see candidates.csv."
        )
    if runs["masked"].any():
        findings.append(
            "masked: attacks without gradients found much more than those with, so do not trust PGD."
        )
    if (runs["status"] == "diverged").any():
        findings.append("diverged: the loss blew up. Such runs stay in the means. Lower learning_rate.")
    return findings


def _gain(cell: xr.Dataset, arm: str, baseline: str) -> str:
    gain = cl.paired_difference(cell["worst_case"], {"arm": baseline}).sel(arm=arm)
    mean, low, high = (float(gain[name]) for name in ("mean", "low", "high"))
    return f"{mean:+.1f} points" + ("" if np.isnan(low) else f" (95% interval {low:+.1f} to {high:+.1f})")


def _figure(runs: xr.Dataset, collapse: xr.Dataset | None, settings: Record) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = [(runs[name], f"{heading} accuracy (%)", 100) for name, heading in _ACCURACIES.items()]
    if collapse is not None:
        counts = collapse["collapsed"].expand_dims("seed", axis=-1)
        panels.append((counts, f"collapses in {settings['short_runs']} short runs", settings["short_runs"]))
    places = np.arange(runs.sizes["budget"])
    for ax, (values, title, top) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for offset, arm in zip((-0.28, 0, 0.28), ARMS, strict=True):
            seeds = values.sel(arm=arm).values
            bars = ax.bar(places + offset, seeds.mean(axis=1), 0.27, color=_COLOURS[arm], label=_NAMES[arm])
            ax.bar_label(bars, fmt="%.0f", fontsize=8, padding=2)
            if seeds.shape[1] > 1:
                ax.plot(places + offset, seeds, "k.", markersize=3)
        ax.set(title=title, xlabel="ℓ∞ budget", ylim=(0, 1.08 * top))
        ax.set_xticks(places, [f"{budget:g}" for budget in runs["budget"].values])
        ax.yaxis.get_major_locator().set_params(integer=True)
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Adversarial training on {settings['dataset']}, preset {settings['preset']}")
    return figure
