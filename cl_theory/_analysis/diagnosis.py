"""What the theory guarantees at each stage of a curriculum, beside what happens."""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory import bounds
from cl_theory._analysis.statistics import summarize
from cl_theory._core import checks
from cl_theory._core.programs import program
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.stage import Stage
from cl_theory._store.layout import FORMAT_VERSION
from cl_theory._sweep.api import sweep
from cl_theory.bounds._assumptions import constant
from cl_theory.tasks import Mixture
from cl_theory.transfer._landscapes import Landscape, check_convex, landscape
from cl_theory.transfer._pointwise import excess_risks, map_runs, root_mean_square

if TYPE_CHECKING:
    import xarray as xr


def diagnose(
    curriculum: Curriculum, alpha: float = 0.5, seeds: int = 256, *, level: float = 0.95
) -> "xr.Dataset":
    """Run a curriculum of convex tasks with `cl.Exact`, and set each stage's risk beside its guarantees.

    Use `.to_dataframe()` for a table, and `cl.plot.diagnosis` for a figure. All risks are mean excess risks
    on the stage's own task; for a `Dataset`, on its training rows. The first stage takes its own task as
    its source.

    The bounds are those of [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b), as in
    `cl.bounds`.

    Args:
        curriculum: Plain anchored stages of convex built-in tasks.
        alpha: The α of the (r, α) condition.
        seeds: The number of runs.
        level: The coverage of the interval around `measured`.

    Returns:
        Along `stage`:

        - `n`, `mu`: the stage's settings.
        - `radius`: the root mean square of r at the anchors, rounded up.
        - `measured`, `low`, `high`: the risk after the stage, with its interval.
        - `untrained`: the risk of the anchor, that is, of skipping the stage.
        - `target_only`: the risk had the earlier stages been skipped, on the same examples and at the same μ.
        - `n_needed`: the least n at which the paper's bound, at its own μ, is below `untrained`. Infinity if
          what the stage inherits, α times the risk before it, is already too much.
        - `bound`: the guarantee from (r, α) at the stage's own μ.
        - `envelope`: the same guarantee at the best point of comparison. It needs no r and is tighter.
        - `theorem`, `theorem_mu`: the paper's bound, and the μ that it needs.
        - `vacuous`, `envelope_vacuous`: whether that guarantee is missing or no better than `untrained`.
        - `note`: why no guarantee applies, if none does.

    Example:
        >>> task = cl.tasks.SphereRegression(jnp.array([1.0, 0.0]))
        >>> table = cl.diagnose(cl.Curriculum([cl.Stage(task, n=30)]), seeds=8)
        >>> print((table["measured"] < table["bound"]).values)
        [ True]
    """
    import xarray as xr

    _check(curriculum)
    checks.coverage(level)
    alpha, seeds = float(checks.size("alpha", alpha)), checks.whole("seeds", seeds, 2, 1_000_000)
    results = sweep(curriculum, seeds=seeds, keep_params=True)
    solutions = results["params"].values.swapaxes(0, 1)

    rows, anchors, source = [], np.zeros_like(solutions[0]), landscape(curriculum.stages[0].task)
    for stage, params, alone, mus in zip(
        curriculum, solutions, _alone(curriculum, seeds), results["stage_mu"].values.T, strict=True
    ):
        target, mu = landscape(stage.task), float(np.median(mus))
        previous, untrained, after = (
            np.asarray(excess_risks(*pair))
            for pair in ((source, anchors), (target, anchors), (target, params))
        )
        radius = float(root_mean_square(source, target, anchors, jnp.asarray(alpha, anchors.dtype)).upper)
        # The guarantees are rounded up by the uncertainty in each minimum risk.
        carried = max(float(previous.mean() + source.uncertainty), 0.0)
        nearby = _envelope(target, anchors, mu) if mu < np.inf else untrained.mean()
        guarantees = _guarantees(stage, alpha, radius, carried, float(nearby + target.uncertainty))
        summary = summarize(xr.DataArray(after, dims="seed"), level=level)
        rows.append(
            {"n": stage.n, "mu": mu, "radius": radius, "measured": float(summary["mean"])}
            | {
                "low": float(summary["low"]),
                "high": float(summary["high"]),
                "untrained": float(untrained.mean()),
                "target_only": float(np.mean(excess_risks(target, alone))),
                "n_needed": _n_needed(stage, alpha, radius, carried, float(untrained.mean())),
            }
            | guarantees
        )
        anchors, source = params, target

    table = xr.Dataset(
        {name: ("stage", [row[name] for row in rows]) for name in rows[0]}, {"stage": results["stage"]}
    )
    table["vacuous"] = ~(table["bound"] < table["untrained"])
    table["envelope_vacuous"] = ~(table["envelope"] < table["untrained"])
    return table.assign_attrs(format_version=FORMAT_VERSION, alpha=alpha, seeds=seeds, level=level)


def _check(curriculum: Curriculum) -> None:
    check_curriculum(curriculum)
    if any(
        stage.solver is not None or stage.anchor is not None or _has_weights(stage) for stage in curriculum
    ):
        raise ValueError(
            "The diagnosis covers plain anchored stages. Remove solver=, anchor=, weights= and any mixture."
        )
    check_convex(*(stage.task for stage in curriculum))


def _has_weights(stage: Stage) -> bool:
    return stage.weights is not None or isinstance(stage.task, Mixture)


def _alone(curriculum: Curriculum, seeds: int) -> np.ndarray:
    """Each stage's solutions without the stages before it."""

    def build(index: int) -> Curriculum:
        return Curriculum([dataclasses.replace(curriculum.stages[index], position=index)])

    return sweep(build, {"index": range(len(curriculum))}, seeds, keep_params=True)["params"].values[:, :, 0]


def _n_needed(stage: Stage, alpha: float, radius: float, previous: float, untrained: float) -> float:
    given: dict[str, Any] = {"task": stage.task, "radius": radius, "alpha": alpha, "previous": previous}
    found = []
    for samples, inherited in ((bounds.lipschitz_samples, alpha), (bounds.smooth_samples, (1 + alpha) / 2)):
        with contextlib.suppress(ValueError):  # The task is outside this bound's assumptions.
            reachable = untrained > inherited * previous
            n = samples(**given, accuracy=untrained if reachable else 1 + 2 * previous)
            found.append(float(n) if reachable else np.inf)
    return min(found, default=np.nan)


@program
def _envelope(target: Landscape, anchors: Array, mu: Array) -> Array:
    def minimum(a: Array) -> Array:
        strength = jnp.asarray(mu, a.dtype)
        v, _ = target.proximal(a, strength, a, 1e-4 * jnp.abs(target.excess(a)[0]), jnp.bool_(True))
        return sum(target.excess(v)) + strength / 2 * jnp.sum((v - a) ** 2)

    return jnp.mean(map_runs(minimum, anchors))


def _guarantees(
    stage: Stage, alpha: float, radius: float, previous: float, envelope: float
) -> dict[str, object]:
    """The best of the guarantees that apply to a stage."""
    nothing = dict.fromkeys(("bound", "envelope", "theorem", "theorem_mu"), np.nan)
    if stage.n == 0:
        return nothing | {"note": "The stage is skipped."}
    if not isinstance(stage.mu, float):
        return nothing | {
            "note": "The guarantees need a mu that does not depend on the stage's own examples."
        }

    n, mu = stage.n, stage.mu
    # What the comparison point costs: its excess risk, and its penalty.
    costs = np.array([alpha * previous + (mu / 2 * radius**2 if radius else 0), envelope])
    shared: dict[str, Any] = {"radius": radius, "n": n}
    at_mu, theorems, reasons = [], [], []
    try:
        rho = float(constant(stage.task, "lipschitz"))
    except ValueError as error:
        reasons.append(str(error).split(". ")[0])
    else:
        at_mu.append(costs + 2 * rho**2 / (mu * n))
        theorem = bounds.lipschitz(**shared, lipschitz=rho, alpha=alpha, previous=previous)
        theorems.append((theorem, bounds.lipschitz_mu(**shared, lipschitz=rho)))
    try:
        h, best = (float(constant(stage.task, name)) for name in ("smoothness", "optimal_loss"))
    except ValueError as error:
        reasons.append(str(error).split(". ")[0])
    else:
        at_mu.append((1 + h / (mu * n)) ** 2 * (best + costs) - best)
        if alpha < 1:
            shared |= {"smoothness": h, "optimal_loss": best, "alpha": alpha}
            theorems.append((bounds.smooth(**shared, previous=previous), bounds.smooth_mu(**shared)))
    if not at_mu:
        return nothing | {"note": ". ".join(reasons) + "."}
    values = [*np.min(at_mu, axis=0), *min(theorems, default=(np.nan, np.nan))]
    return dict(zip(nothing, map(float, values), strict=True)) | {"note": ""}
