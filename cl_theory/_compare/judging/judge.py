"""From a study's design to its outcome."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cl_theory._compare.data.splits import Data, plan_sizes, split, with_longer_test
from cl_theory._compare.judging import wording
from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.labels_saved import curve_sizes, labels_saved, learning_curve
from cl_theory._compare.judging.measure import Design, measure
from cl_theory._compare.judging.outcome import PARTS, Outcome, StageFacts
from cl_theory._compare.tables import linear, networks
from cl_theory._compare.tables.arms import YARDSTICKS
from cl_theory._compare.tables.fits import Trained
from cl_theory._compare.tables.neural import read_network
from cl_theory._compare.tables.trees import check_trees
from cl_theory._core import checks
from cl_theory._curriculum.anchors import SCALES
from cl_theory._runtime.progress import progress_bar
from cl_theory._runtime.versions import versions

MAX_LEFT_OUT = 100
_USUAL_SEEDS, _FEW_SEEDS, _FEWEST_SEEDS, _ROWS_IN_ALL = 32, 8, 5, 500_000
_NO_CURVATURE = (
    f"There is no curvature arm: it needs a smooth loss, and at most {linear.MAX_CURVATURE_SIZE:,} encoded "
    "columns (times the classes, for softmax)."
)


class Options(NamedTuple):
    """The arguments that `compare` and `compare_table` share, as they were given."""

    seeds: int | Iterable[int] | None
    n: int | None
    n_target: int | None
    level: float
    trees: bool
    leave_out: bool
    hidden: Sequence[int] | None
    model: object
    steps: int | None
    learning_rate: float | None


def make_design(data: Data, options: Options) -> Design:
    """Checks every setting, before any training."""
    seeds, n, n_target, level, trees, leave_out, *_ = options
    checks.coverage(level)
    data = with_longer_test(data, plan_sizes(data, n, n_target))
    sizes = plan_sizes(data, n, n_target)
    neural = read_network(options.hidden, options.model, options.steps, options.learning_rate, sizes.stages)
    if seeds is None:  # The splits of a large table barely differ.
        same_rows = data.times is not None and data.groups is None and n is None and n_target is None
        usual = _USUAL_SEEDS if neural is None and not trees and not same_rows else _FEW_SEEDS
        seeds = min(max(_ROWS_IN_ALL // sum(sizes.stages), _FEWEST_SEEDS), usual)
    chosen = checks.study_seeds(
        seeds if isinstance(seeds, Iterable) else checks.whole("seeds", seeds, 2, checks.MAX_STUDY_SEEDS)
    )
    if leave_out and len(sizes.stages) - 1 > MAX_LEFT_OUT:
        raise ValueError(f"At most {MAX_LEFT_OUT} sources can be left out in turn. Merge some of them.")
    if trees:
        check_trees()
    if data.labels.metric.by_class or data.groups is not None or data.times is not None:
        split(data, sizes, chosen[0])
    return Design(data, sizes, chosen.tolist(), float(level), neural, bool(trees), bool(leave_out))


def judge(design: Design, progress: bool | None) -> Outcome:
    data, metric = design.data, design.data.labels.metric
    with progress_bar("Comparing", len(design.seeds), progress) as advance:
        measured = measure(design, advance)
    place = {arm: index for index, arm in enumerate(measured.arms)}

    def difference(arm: str | int, baseline: str | int) -> Estimate:
        same = {arm, baseline} == {"curriculum", "shuffled"} and len(data.stages) == 2
        return measured.evidence.difference(place[arm], place[arm if same else baseline])

    results = {arm: done for arm, done in measured.arms.items() if isinstance(arm, str)}
    arms, effect = (
        {arm: measured.evidence.arm(place[arm]) for arm in results},
        difference("curriculum", "target_only"),
    )
    points = len(curve_sizes(design))
    with progress_bar("Learning curve", points, progress if points else False) as advance:
        curve = learning_curve(design, measured, effect, advance)
    *trained, tested = np.mean(measured.rows, axis=0).round().astype(int).tolist()
    mus = _median([[fit.mu for fit in each.stages] for each in results["curriculum"]])
    facts = zip(data.stages, map(len, data.stages.values()), trained, mus, strict=True)
    outcome = Outcome(
        verdict=wording.verdict_of(effect),
        metric=metric.name,
        arms=arms,
        differences={arm: difference(arm, "target_only") for arm in arms},
        best=min((arm for arm in arms if arm not in YARDSTICKS), key=lambda arm: arms[arm].mean),
        findings=[],
        stages=[StageFacts(*each) for each in facts],
        chosen={
            arm: {key: _median([each.chosen[key] for each in done]) for key in done[0].chosen}
            for arm, done in results.items()
        },
        warnings=_unsound(results, design),
        notes=[_NO_CURVATURE] * ("curvature" not in arms and design.neural is None),
        settings=_settings(design, tested),
        why={part: difference(*pair) for part, pair in PARTS.items()},
        labels_saved=labels_saved(curve),
        sources={
            list(data.stages)[arm]: difference("curriculum", arm) for arm in place if isinstance(arm, int)
        },
        _curve=curve,
        _basis=design,
    )
    outcome.findings.extend(wording.findings(outcome, data, difference))
    return outcome


def _settings(design: Design, tested: int) -> dict[str, object]:
    labels, neural = design.data.labels, design.neural
    if neural is None:
        model: dict[str, object] = {}
        candidates = {
            "scale": list(SCALES),
            "decay": list(linear.DECAYS),
            "ridge": list(linear.RIDGES),
        }
    else:
        model = {"hidden": list(neural.hidden)} if neural.hidden else {"model": "a Flax model"}
        model |= {"steps": neural.steps, "learning_rate": neural.learning_rate}
        candidates = {"mu": list(networks.MUS), "decay": list(networks.DECAYS)}
    return {
        "task": "regression" if labels.classes is None else "classification",
        "loss": labels.loss,
        "metric": labels.metric.name,
        **model,
        "n_target": design.sizes.stages[-1],
        "test_rows": tested,
        "seeds": design.seeds,
        "standardize": bool(design.data.standardize),
        "level": design.level,
        "trees": design.trees,
        "leave_out": design.leave_out,
        "candidates": candidates,
        "versions": versions(),
    }


def _median(values: Sequence[float] | Sequence[Sequence[np.ndarray]]) -> Any:
    """One of the values themselves, with the digits that float32 can vouch for."""
    middle = np.quantile(np.array(values, float), 0.5, axis=0, method="lower")
    return np.vectorize(lambda value: float(f"{value:.4g}"))(middle).tolist()


def _unsound(results: dict[str, list[Trained]], design: Design) -> list[str]:
    failed = {
        name: sum(not all(f.converged for f in (t.fit, *t.stages)) for t in done)
        for name, done in results.items()
    }
    counts = ", ".join(f"{name} ({number})" for name, number in failed.items() if number)
    if design.neural is not None and (failed["curriculum"] or failed["target_only"]):
        raise ValueError(f"The loss was not finite on some seeds: {counts}. Lower --learning-rate.")
    what = "a solver stopped short of its tolerance" if design.neural is None else "the loss was not finite"
    return [f"On some seeds {what}: {counts}. Look for extreme values."] * bool(counts)
