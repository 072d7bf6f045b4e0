"""Digits that turn a little at each stage, with few labels at each angle. The design is ours."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import cl_theory as cl
from cl_theory._core import checks
from cl_theory.experiments._report import Folder, Report, percent_error, produce, versus
from cl_theory.experiments._rotation import rotated_tasks

ANGLES = list(range(0, 91, 5))
LABELS, COMPONENTS = 20, 50
MUS = np.logspace(-3, 2, 11)


def rotated_mnist(seeds: int = 48, dataset: str = "mnist", *, out: Folder | None = None) -> Report:
    """Follow images from 0° to 90° in steps of 5°, and score each arm on the test set at 90°.

    Args:
        seeds: The runs of each arm.
        dataset: "mnist" or "fashion-mnist".
        out: A folder to save the report in.

    Returns:
        A `Report` of each arm's final error, and of the curriculum's error at each angle.

    Example:
        >>> cl.experiments.rotated_mnist(seeds=8).show()  # doctest: +SKIP
    """
    seeds = checks.whole("seeds", seeds, 2, 100_000)
    return produce(lambda: _experiment(seeds, dataset), out)


def _experiment(seeds: int, dataset: str) -> Report:
    tasks = rotated_tasks(cl.data.load(dataset), ANGLES, COMPONENTS)
    mu = cl.LeaveOneOut(MUS)
    curriculum = cl.Curriculum(cl.Stage(task, LABELS, mu) for task in tasks)
    *skipped, _ = curriculum.target_only()
    arms = {
        "curriculum": curriculum,
        "target only": curriculum.target_only(),
        "sources only": curriculum.sources_only(),
        "pooled": curriculum.pooled(),
        "all labels on target": cl.Curriculum([*skipped, cl.Stage(tasks[-1], LABELS * len(tasks), mu)]),
    }
    results = cl.sweep(lambda arm: arms[arm], {"arm": list(arms)}, seeds)
    errors = percent_error(results)
    along = 100 * results["error"].sel(arm="curriculum", drop=True).assign_coords(stage=ANGLES)
    along = along.rename(stage="angle").rename(errors.name)

    tables = {
        "error": cl.summarize(errors).assign_attrs(title="Error (%) on the test set turned by 90°"),
        "paired": cl.paired_difference(errors, {"arm": "curriculum"}),
        "error_by_angle": cl.summarize(along),
    }
    findings = [versus(tables["paired"].sel(arm=arm), repr(arm)) for arm in list(arms)[1:]]
    settings = {"seeds": seeds, "dataset": dataset, "angles": ANGLES, "labels": LABELS}
    settings |= {"components": COMPONENTS, "mus": MUS.tolist()}
    return Report(settings, tables, {"rotation": _figure(tables["error"], along, dataset)}, findings)


def _figure(final: xr.Dataset, along: xr.DataArray, dataset: str) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    arms, path = figure.subplots(1, 2)
    colours = ["#0072B2" if arm == "curriculum" else "#999999" for arm in final["arm"].values]
    bars = arms.barh(final["arm"].values, final["mean"], xerr=final["high"] - final["mean"], color=colours)
    arms.bar_label(bars, fmt="%.1f", padding=4)
    arms.set(title="At 90°, with 95% intervals", xlabel="error (%)")
    arms.margins(x=0.1)
    arms.invert_yaxis()
    arms.spines[["top", "right"]].set_visible(False)
    cl.plot.curves(along, "angle", ax=path)
    path.set(title="The curriculum, at each stage's own angle", xlabel="angle (°)", xticks=ANGLES[::3])
    figure.suptitle(f"Gradual rotation of {dataset}, {LABELS} labels a stage")
    return figure
