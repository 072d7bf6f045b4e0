"""Does r foretell how much a source helps? It is set against the source model's loss. Needs MNIST."""

import jax
import numpy as np
import xarray as xr
from _options import options
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import cl_theory as cl
from cl_theory.tasks import GaussianMixture, LinearRegression

args = options(__doc__, "radius-and-benefit", seeds=200)
rng, SOURCES, N_SOURCE, N_TARGET = np.random.default_rng(0), 18, 200, 30
SCORES = {"radius": "r at α = 0.5", "loss": "source's excess risk on the target"}
spectrum = 1 / np.arange(1, 31) ** 1.5


def mixtures() -> list:
    drawn = rng.uniform([0.5, 0.5, 0], [3, 2, 90], (SOURCES, 3))
    return [*(GaussianMixture(30, *numbers) for numbers in drawn), GaussianMixture(30, 1.0, 1.0)]


def regressions(variances: np.ndarray) -> list:
    w = rng.normal(size=30)
    shifts = rng.normal(size=(SOURCES, 30)) * rng.uniform(0.1, 1, (SOURCES, 1))
    noises = rng.uniform(0.2, 2, SOURCES)
    sources = [
        LinearRegression(w + shift, variances, noise) for shift, noise in zip(shifts, noises, strict=True)
    ]
    return [*sources, LinearRegression(w, variances, 1.0)]


STUDIES = {
    "Gaussian mixtures": mixtures(),
    "regression, isotropic": regressions(np.ones(30)),
    "regression, decaying spectrum": regressions(10 * spectrum),
    "rotated MNIST": cl.experiments.rotated_tasks(cl.data.load("mnist"), range(0, 91, 5), 50),
}


def benefits(sources: list, target: cl.tasks.Task) -> np.ndarray:
    """The fall in the target's risk. Each arm takes its best pair of μ on the first half of the seeds."""

    def build(source: int, first: float, second: float) -> cl.Curriculum:
        stages = [
            cl.Stage(sources[source], N_SOURCE * (source >= 0), first),
            cl.Stage(target, N_TARGET, second),
        ]
        return cl.Curriculum(stages)

    grid = {
        "source": range(-1, len(sources)),
        "first": np.logspace(-2, 1, 4),
        "second": np.logspace(-2, 2, 9),
    }
    # Scoring on 10,000 images is slow, so a table gets fewer seeds.
    seeds = max(args.seeds // 8, 2) if isinstance(target, cl.tasks.Dataset) else args.seeds
    risk = cl.sweep(build, grid, seeds)["risk"].isel(stage=-1)
    tuning, testing = (
        risk.isel(seed=half).mean("seed") for half in (slice(seeds // 2), slice(seeds // 2, None))
    )
    tuned = testing.isel(tuning.argmin(["first", "second"])).values
    return tuned[0] - tuned[1:]


def few_labels(target: cl.tasks.Task, seed: int) -> cl.tasks.Dataset:
    """The target as a practitioner knows it: only by the rows that she could train on."""
    x, y = target.sample(jax.random.key(10**6 + seed), N_TARGET)
    return cl.tasks.Dataset(x, y, x, y, loss=target.loss)


figure, tables, findings = Figure(figsize=(13, 6), layout="constrained"), {}, []
for (name, (*sources, target)), axes in zip(
    STUDIES.items(), figure.subplots(2, 4, sharey="col").T, strict=True
):
    benefit = benefits(sources, target)
    columns = {"benefit": benefit}
    for (by, label), ax in zip(SCORES.items(), axes, strict=True):
        views = [target, *(few_labels(target, seed) for seed in range(5))]
        scores = [cl.design.source_scores(sources, view, N_SOURCE, by=by) for view in views]
        known, *guessed = (spearmanr(-score, benefit).statistic for score in scores)
        columns[by] = scores[0]
        ax.scatter(scores[0], benefit, color="#0072B2")
        ax.set(xlabel=label, ylabel="fall in the target's risk", title=f"{name}\nSpearman {known:.2f}")
        ax.spines[["top", "right"]].set_visible(False)
        findings.append(f"{name}, by {by}: {known:.2f}, or {np.mean(guessed):.2f} from {N_TARGET} labels")
    tables[name.replace(",", "").replace(" ", "_")] = xr.Dataset(
        {k: ("source", v) for k, v in columns.items()}
    )

report = cl.experiments.Report({"seeds": args.seeds}, tables, {"radius_and_benefit": figure}, findings)
report.save(args.out)
report.show()
