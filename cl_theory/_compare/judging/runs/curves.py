"""What the scores along the way show."""

import numpy as np

from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.outcome import Sooner
from cl_theory._compare.judging.runs.evidence import RunEvidence
from cl_theory._compare.runs import Arm, Runs
from cl_theory._core.intervals import student


def band(arm: Arm, level: float) -> dict[float, Estimate]:
    """The finished runs' mean at each step that most of them were scored at, with its interval over seeds."""
    if arm.steps is None or arm.curves is None:
        return {}
    curves = np.ma.masked_invalid(arm.curves[arm.finished].astype(float))
    kept = 2 * curves.count(axis=0) > len(curves)
    curves = curves[:, kept]
    counts, means = curves.count(axis=0), curves.mean(axis=0).data
    widths = student(level, (curves.var(axis=0).data / np.maximum(counts - 1, 1), np.maximum(counts - 1, 1)))
    widths = np.where(counts > 1, widths, np.inf)
    points = np.column_stack([means, means - widths, means + widths]).tolist()
    steps = [int(step) if step % 1 == 0 else step for step in arm.steps[kept].tolist()]
    return {step: Estimate(*point) for step, point in zip(steps, points, strict=True)}


def sooner(runs: Runs) -> Sooner | None:
    """None without curves, or if the baseline was as good at its first score as at its last."""
    ours, base = runs.arms[runs.curriculum], runs.arms[runs.baseline]
    if ours.steps is None or ours.curves is None or base.steps is None or base.curves is None:
        return None
    # Scoring one arm more often would let it arrive sooner by that alone.
    steps, *places = np.intersect1d(ours.steps, base.steps, return_indices=True)
    curves = [each[:, at] for each, at in zip((ours.curves, base.curves), places, strict=True)]
    finished = np.concatenate([ours.finished, base.finished])
    scored = np.isfinite(np.concatenate(curves)[finished]).all(axis=0)
    steps, curves = steps[scored], [each[:, scored] for each in curves]
    if len(steps) < 2 or not (ours.finished.any() and base.finished.any()):
        return None
    level = np.maximum(base.scores, curves[1].min(axis=1))[base.finished].max()
    if (curves[1][base.finished, 0] <= level).all():
        return None

    def arrivals(arm: Arm, curve: np.ndarray) -> Arm:
        first = np.where(curve <= level, steps, steps[-1]).min(axis=1)
        return Arm(arm.meaning, arm.seeds, np.where(arm.finished, first, np.nan))

    arms = {"ours": arrivals(ours, curves[0]), "base": arrivals(base, curves[1])}
    gap = float(np.median(np.diff(steps)))
    evidence = RunEvidence(Runs(arms, "updates", level=runs.level, resolution=gap, withheld=runs.withheld))
    return Sooner(
        level=float(-level if runs.negated else level),
        curriculum=evidence.of_arm("ours").mean,
        baseline=evidence.of_arm("base").mean,
        difference=evidence.between("ours", "base"),
        never=int(np.sum(curves[0][ours.finished].min(axis=1) > level)),
    )
