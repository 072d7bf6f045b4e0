"""Measured excess risk against the Lipschitz and smooth bounds, and the rates of both in n."""

import functools

import numpy as np
import xarray as xr
from _options import options
from matplotlib.figure import Figure

import cl_theory as cl

args = options(__doc__, "convex-bounds", seeds=1000)
DIM, ALPHA, SIZES = 30, 0.5, [50, 100, 200, 400, 800, 1600]
BEFORE = np.full(DIM, 50 / DIM**0.5)  # Far from zero, so that the anchor matters.
AFTER = BEFORE + np.eye(DIM)[0]  # r = 1
FAMILIES = {
    "Lipschitz": cl.tasks.SphereRegression(AFTER, ALPHA, loss="absolute"),
    "smooth, no noise": cl.tasks.SphereRegression(AFTER, ALPHA**0.5),
    "smooth, noise 0.3": cl.tasks.SphereRegression(AFTER, ALPHA**0.5, noise=0.3),
}


def theory(task: cl.tasks.Task, n: int) -> tuple[float, float]:
    """The bound, for an anchor at the earlier task's optimum, and the μ that achieves it."""
    given = {"task": task, "radius": 1, "n": n}
    if task.loss == "absolute":
        return cl.bounds.lipschitz(**given, alpha=ALPHA, previous=0), cl.bounds.lipschitz_mu(**given)
    return cl.bounds.smooth(**given, alpha=ALPHA, previous=0), cl.bounds.smooth_mu(**given, alpha=ALPHA)


def build(task: cl.tasks.Task, solver: str, n: int) -> cl.Curriculum:
    return cl.Curriculum([cl.Stage(task, n, theory(task, n)[1], cl.SGD() if solver == "SGD" else cl.Exact())])


figure, tables, findings = Figure(figsize=(12, 4), layout="constrained"), {}, []
for (name, task), ax in zip(FAMILIES.items(), figure.subplots(1, 3), strict=True):
    sweep = functools.partial(
        cl.sweep, functools.partial(build, task), {"solver": ["exact", "SGD"], "n": SIZES}, args.seeds
    )
    risks = xr.concat([sweep(init=init)["excess_risk"][..., 0] for init in (BEFORE, 0 * BEFORE)], "solver")
    bound = xr.zeros_like(risks[:1]) + np.array([[theory(task, n)[0]] for n in SIZES])
    labels = ["exact", "SGD", "exact, from zero", "SGD, from zero", "bound"]
    table = cl.summarize(xr.concat([risks, bound], "solver").assign_coords(solver=labels).drop_vars("stage"))
    cl.plot.curves(table, "n", "solver", ax=ax, legend=not tables)
    ax.set(title=name, xscale="log", yscale="log", ylabel="excess risk")
    tables[name.replace(",", "").replace(" ", "_")] = table
    for label, means in zip(labels, table["mean"].values, strict=True):
        slope, shares = np.polyfit(np.log(SIZES), np.log(means), 1)[0], means / table["mean"].values[-1]
        findings.append(
            f"{name}, {label}: rate n^{slope:.2f}, {shares.min():.3g} to {shares.max():.3g} times the bound"
        )

report = cl.experiments.Report({"seeds": args.seeds}, tables, {"convex_bounds": figure}, findings)
report.save(args.out)
report.show()
