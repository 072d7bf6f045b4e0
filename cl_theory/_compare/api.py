"""`compare`: from a stage's arrays to a study."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cl_theory._compare import wording
from cl_theory._compare.arms import DECAYS, MAX_CURVATURE_SIZE, RIDGES, SCALES, Trained
from cl_theory._compare.arrays import by_name, check_features, check_labels, column_names
from cl_theory._compare.columns import Columns
from cl_theory._compare.draws import Data, check_size, plan_sizes
from cl_theory._compare.evidence import Estimate
from cl_theory._compare.features import Features
from cl_theory._compare.labels import read_labels
from cl_theory._compare.leaks import find_leaks
from cl_theory._compare.measure import measure
from cl_theory._compare.study import StageFacts, Study
from cl_theory._core import checks
from cl_theory._core.checks import read_seeds
from cl_theory._runtime.progress import progress_bar
from cl_theory._runtime.versions import versions

MAX_SEEDS = 10_000
_USUAL_SEEDS, _FEWEST_SEEDS, _ROWS_IN_ALL = 32, 5, 500_000


def compare(
    stages: Iterable[tuple[Any, Any]],
    loss: str | None = None,
    seeds: int | Iterable[int] | None = None,
    *,
    n: int | None = None,
    n_target: int | None = None,
    task: str | None = None,
    standardize: bool = False,
    level: float = 0.95,
    progress: bool | None = None,
) -> Study:
    """Does training through the earlier stages help on the last one? Judge that against controls.

    Each seed draws training rows from every stage, and the target's other rows score all the arms. The
    model is linear, with an intercept. Scaling and tuning see training rows alone.

    Args:
        stages: One (x, y) a stage, the target last. NaN in x is a missing value. y holds numbers, rows of
            numbers, classes of any type, or one-hot rows. DataFrames are matched to the target's by name.
        loss: Any of `cl.solve`'s. None is squared for a regression, and logistic or softmax for classes.
        seeds: A count, or the seeds themselves. None is 32, falling to 5 for a very large table.
        n: Rows to train on from each source. None takes them all.
        n_target: Rows to train on from the target. None holds out 30%.
        task: "regression" or "classification". None goes by the loss and the labels: text, booleans and
            one-hot rows are classes, and if no loss is given, so are two values or up to ten whole numbers.
        standardize: Give every column the same spread. Otherwise columns keep their relative spread, up
            to a factor of 4 from the median, which suits principal components and embeddings.
        level: The intervals' coverage.
        progress: As in `cl.sweep`.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (120, 12))
        >>> y = x.sum(axis=1) + jax.random.normal(jax.random.key(1), (120,))
        >>> cl.compare([(x[:90], y[:90]), (x[90:], y[90:])], loss="squared", n_target=10).verdict
        'helps'
    """
    pairs = list(stages) if isinstance(stages, Iterable) else []
    if len(pairs) < 2 or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "stages must list at least two pairs (x, y), with the target's last. For a table, use "
            "cl.compare_table."
        )
    names = column_names(pairs[-1][0])
    xs = [
        check_features(by_name(x, names, f"x of stage {i}"), f"x of stage {i}")
        for i, (x, _) in enumerate(pairs)
    ]
    ys = [
        check_labels(pair[1], len(x), f"y of stage {i}")
        for i, (pair, x) in enumerate(zip(pairs, xs, strict=True))
    ]
    check_size(xs[0].shape[1] + 1, 0, len(xs))
    for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
        if (x.shape[1:], y.shape[1:], y.dtype.kind in "UO") != (
            xs[0].shape[1:],
            ys[0].shape[1:],
            ys[0].dtype.kind in "UO",
        ):
            raise ValueError(
                f"Stage 0 has x of shape {xs[0].shape} and {ys[0].dtype} y of shape {ys[0].shape}, but "
                f"stage {i} has {x.shape} and {y.dtype} {y.shape}. Give every stage the same columns and "
                "kind of label."
            )
    if loss in ("logistic", "hinge", "squared_hinge") and all(np.isin(y, (-1, 0, 1)).all() for y in ys):
        ys = _one_negative_class(ys)

    labels, y = read_labels(np.concatenate(ys), loss, task)
    rows = np.split(np.arange(len(y)), np.cumsum([len(x) for x in xs])[:-1])
    features = Features.of_numbers(np.concatenate(xs))
    data = Data(features, y, labels, {str(i): each for i, each in enumerate(rows)}, standardize)
    study = run_study(data, seeds, n, n_target, level, progress)
    study.warnings.extend(find_leaks(data, names or [f"x{i}" for i in range(xs[0].shape[1])], [], {}))
    if gaps := int(np.isnan(features.numbers).any(axis=1).sum()):
        study.notes.append(f"Filled in missing values in {gaps:,} of the rows, with the training mean.")
    return dataclasses.replace(study, _columns=Columns(names, (), ()) if names else None)


def _one_negative_class(ys: list[np.ndarray]) -> list[np.ndarray]:
    """One stage may write the negative class as 0 and another as −1, as `cl.solve` allows."""
    negatives = [set(np.unique(y[y <= 0]).tolist()) for y in ys]
    mixed = all(len(each) < 2 for each in negatives) and len(set().union(*negatives)) > 1
    return [(y > 0).astype(int) for y in ys] if mixed else ys


def run_study(
    data: Data, seeds: Any, n: int | None, n_target: int | None, level: float, progress: bool | None
) -> Study:
    checks.coverage(level)
    sizes = plan_sizes(data, n, n_target)
    if seeds is None:  # The splits of a large table barely differ.
        seeds = min(max(_ROWS_IN_ALL // sum(sizes.stages), _FEWEST_SEEDS), _USUAL_SEEDS)
    chosen = read_seeds(seeds if isinstance(seeds, Iterable) else checks.whole("seeds", seeds, 2, MAX_SEEDS))
    if not 2 <= len(chosen) <= MAX_SEEDS:
        raise ValueError(f"There are {len(chosen):,} seeds. An interval needs from 2 to {MAX_SEEDS:,}.")
    with progress_bar("Comparing", len(chosen), progress) as advance:
        evidence, results = measure(data, sizes, chosen.tolist(), level, advance)

    place = {name: index for index, name in enumerate(results)}

    def difference(arm: str, baseline: str) -> Estimate:
        return evidence.difference(place[arm], place[baseline])

    arms = {name: evidence.arm(index) for name, index in place.items()}
    best = min((name for name in arms if name != "all_on_target"), key=lambda name: arms[name].mean)
    mus = _median([[fit.mu for fit in trained.stages] for trained in results["curriculum"]])
    facts = zip(data.stages, map(len, data.stages.values()), sizes.stages, mus, strict=True)
    settings = {
        "task": "regression" if data.labels.classes is None else "classification",
        "loss": data.labels.loss,
        "n": n and int(n),
        "n_target": sizes.stages[-1],
        "test_rows": len(data.target) - sizes.kept,
        "seeds": chosen.tolist(),
        "standardize": bool(data.standardize),
        "level": float(level),
        "candidates": {"scale": list(SCALES), "decay": list(DECAYS), "ridge": list(RIDGES)},
        "versions": versions(),
    }
    return Study(
        verdict=wording.verdict_of(difference("curriculum", "target_only")),
        metric=data.labels.metric,
        arms=arms,
        differences={name: difference(name, "target_only") for name in arms},
        best=best,
        findings=wording.findings(data.labels.metric, arms, best, level, difference),
        stages=[StageFacts(*each) for each in facts],
        chosen={
            name: {key: _median([t.chosen[key] for t in done]) for key in done[0].chosen}
            for name, done in results.items()
        },
        warnings=_uncertified(results),
        notes=[_NO_CURVATURE] * ("curvature" not in arms),
        settings=settings,
        _data=data,
        _sizes=sizes,
    )


_NO_CURVATURE = (
    f"There is no curvature arm: it needs a smooth loss, and at most {MAX_CURVATURE_SIZE:,} encoded columns "
    "(times the classes, for softmax)."
)


def _median(values: Any) -> Any:
    """One of the values themselves, with the digits that float32 can vouch for."""
    middle = np.quantile(np.array(values, float), 0.5, axis=0, method="lower")
    return np.vectorize(lambda value: float(f"{value:.4g}"))(middle).tolist()


def _uncertified(results: dict[str, list[Trained]]) -> list[str]:
    failed = {
        name: sum(not all(f.converged for f in (t.fit, *t.stages)) for t in done)
        for name, done in results.items()
    }
    counts = ", ".join(f"{name} ({number})" for name, number in failed.items() if number)
    return [
        f"On some seeds a solver stopped short of its tolerance: {counts}. Look for extreme values."
    ] * bool(counts)
