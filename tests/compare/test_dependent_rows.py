"""Studies with groups or times."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats
from studies import drawn, prepared, real, ridge, subjects, tables

import cl_theory as cl
from cl_theory._compare.data import splits
from cl_theory._compare.data.metrics import METRICS
from cl_theory._compare.judging.evidence import Clusters, Evidence, Serial
from cl_theory._compare.tables import linear
from cl_theory._compare.tables.folded import FoldedLinear


@given(st.integers(0, 10**6), st.booleans())
def test_no_group_is_in_two_folds_or_both_trains_and_tests(seed, timed):
    stages, groups = subjects(seed, rows=(4, 2, 8), count=16)
    times = [100 * i + np.arange(len(each)) for i, each in enumerate(groups)] if timed else None
    draw, split = drawn(stages, groups=groups, times=times, n_target=None, seed=seed)
    of_row, trained = np.concatenate(groups), np.concatenate([np.sort(rows) for rows in split.stages])
    assert len(split.test) > 1
    assert not set(of_row[np.r_[trained, split.pool]]) & set(of_row[split.test])
    assert (pd.Series(draw.pooled.fold[: len(trained)]).groupby(of_row[trained]).nunique() == 1).all()
    assert not timed or trained.max() < split.test.min()


def test_a_fold_is_validated_with_an_anchor_that_never_saw_its_groups():
    stages, groups = subjects(law=1.0)
    draw, _ = drawn(stages, groups=groups, n_target=None)
    (trained,), anchors = FoldedLinear([draw], 3, grouped=True).train("curriculum"), None
    for rows in draw.stages:
        (x, y, _), fold = real(rows), rows.fold[rows.weights > 0]

        def fit(mu, k, x=x, y=y, fold=fold, anchors=anchors):
            constant = np.eye(x.shape[1])[:, :1] * y[fold != k].mean()
            return ridge(x, y, fold != k, mu * np.sum(fold != k), constant if anchors is None else anchors[k])

        def score(mu, x=x, y=y, fold=fold, fit=fit):
            return np.mean(np.concatenate([(y - x @ fit(mu, k))[fold == k] for k in range(5)]) ** 2) / 2

        best = min(linear.mu_grid(rows).astype(float), key=score)
        anchors = [fit(best, k) for k in range(6)]
    assert (trained.fit.mu, trained.fit.score) == pytest.approx((best, score(best)), rel=2e-3)
    np.testing.assert_allclose(trained.fit.params, anchors[5], atol=2e-3)


def test_the_curvature_arm_holds_a_folds_groups_out_of_every_stage(monkeypatch):
    monkeypatch.setattr(linear, "DECAYS", (0.5,) * len(linear.DECAYS))
    monkeypatch.setattr(linear, "RIDGES", (3.0,) * len(linear.RIDGES))
    stages, groups = subjects(law=1.0)
    draw, _ = drawn(stages, groups=groups, n_target=None)
    (trained,), (x, y, _) = FoldedLinear([draw], 3, grouped=True).train("curvature"), real(draw.pooled)
    ages, fold = draw.ages[: len(x)], draw.pooled.fold[: len(x)]

    def pooled(kept):
        anchor = np.zeros((x.shape[1], 1))
        anchor[0] = np.dot([0.25, 0.25, 0.5], [y[kept & (ages == age)].mean() for age in (2, 1, 0)])
        return ridge(x, y, kept * 0.5**ages, 3.0, anchor)

    errors = np.concatenate([(y - x @ pooled(fold != k))[(fold == k) & (ages == 0)] for k in range(5)])
    assert trained.fit.score == pytest.approx(np.mean(errors**2) / 2, rel=2e-3)
    np.testing.assert_allclose(trained.fit.params, pooled(fold >= 0), atol=2e-3)


def test_offsets_alone_help_only_while_the_groups_are_ignored():
    stages, groups = subjects()
    naive = cl.compare(stages, seeds=8, n_target=8, split="random")
    assert naive.verdict == "helps"
    assert "--split random ignores that" in naive.warnings[0]
    assert "helps for rows that are close to those it trained on:" in naive.findings[0]
    assert cl.compare(stages, seeds=8, n_target=8).verdict == "inconclusive"
    honest = cl.compare(stages, seeds=8, n_target=8, groups=groups)
    assert (honest.verdict, honest.warnings) == ("inconclusive", [])
    stages, groups = subjects(law=4.0)
    assert cl.compare(stages, seeds=8, n_target=10, groups=groups).verdict == "helps"


def test_an_interval_counts_groups_however_many_rows_each_has():
    values, evidence = np.random.default_rng(0).normal(size=12), Evidence(METRICS["mae"], 10**6, 0.95)
    evidence.dependences = [Clusters(12, 11, groups := np.repeat(np.arange(12), 50))]
    for _ in range(2):
        evidence.add(np.column_stack([5 + values[groups], np.full(600, 5.0)]), np.arange(600))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert evidence.difference(0, 1)[1:] == pytest.approx(tuple(expected), rel=1e-4)


@pytest.mark.parametrize("rho", [0.0, 0.9])
def test_an_interval_over_time_covers_the_mean_of_a_persistent_series(rho):
    walks, covered = signal.lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=(300, 300))), []
    for walk in walks[:, 100:]:
        evidence = Evidence(METRICS["mae"], 10**6, 0.95, Serial(np.arange(200), 199))
        for _ in range(2):
            evidence.add(np.column_stack([50 + walk, np.full(200, 50.0)]), np.arange(200))
        covered.append(np.prod(evidence.difference(0, 1)[1:]) < 0)
    assert 0.93 < np.mean(covered) < 0.995


def test_two_test_days_give_the_interval_of_two_values():
    evidence, means = Evidence(METRICS["mae"], 10**6, 0.95, Serial(np.arange(600) // 300, 599)), [1.0, 1.4]
    for _ in range(2):
        evidence.add(np.column_stack([5 + np.repeat(means, 300), np.full(600, 5.0)]), np.arange(600))
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    assert evidence.difference(0, 1)[1:] == pytest.approx(tuple(expected), rel=1e-3)


def test_the_latest_rows_are_the_test_and_no_later_row_trains():
    days = [
        np.datetime64("2024-01-01") + each
        for each in (np.arange(40), np.arange(40) + 60, np.arange(60) // 2 + 70)
    ]
    stages = tables()
    draw, split = drawn(stages, times=days, n_target=None)
    np.testing.assert_array_equal(split.test, np.arange(122, 140))
    assert [len(rows) for rows in split.stages] == [40, 31, 42]
    assert (np.diff(draw.stages[-1].fold[:42]) <= 0).all()
    study = cl.compare(stages, times=days, n_target=10, seeds=4)
    assert study.notes == ["Left out 9 rows of the sources, from the time of the test rows on."]
    assert study.arms["curriculum"].mean < study.arms["target_only"].mean / 2


def test_a_target_with_few_labels_tests_on_more_of_its_time_unless_a_source_would_lose_rows():
    def tested(start, n_target):
        data = prepared(tables(rows=(40, 100)), times=[start + np.arange(40), np.arange(100)]).data
        return len(splits.tested_rows(splits.with_longer_test(data, splits.plan_sizes(data, None, n_target))))

    assert [tested(-40, 10), tested(-40, 11), tested(20, 10)] == [60, 30, 30]


def test_a_table_is_split_by_the_column_that_looks_like_a_group():
    stages, groups = subjects()
    frame = pd.concat(
        pd.DataFrame(x).assign(y=y, visit=i, patient=[f"p{each}" for each in groups[i]])
        for i, (x, y) in enumerate(stages)
    )
    options = {"label": "y", "stage": "visit", "n_target": 14, "seeds": 8}
    study = cl.compare_table(frame, exclude="patient", **options)
    assert study.arms == cl.compare_table(frame, group="patient", **options).arms
    assert "Rows with the same 'patient' are alike, so whole groups are held out" in study.notes[0]
    known = cl.compare_table(frame, **options)
    assert "helps for these same subjects (the values of 'patient')" in known.findings[0]
    assert study.arms == cl.compare(stages, seeds=8, n_target=14, groups=groups, standardize=True).arms
    model = study.model("curriculum").update(frame[frame.visit == 2])
    model = model.update(frame[frame.visit == 2].drop(columns="patient"))  # Nobody asked for that column.
    assert np.isfinite(model.predict(frame.drop(columns="patient"))).all()


STAGES, GROUPS = subjects()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [each % 4 for each in GROUPS]}, "too few groups: 4, where it needs 6"),
        ({"groups": [0 * GROUPS[0], *GROUPS[1:]]}, "'0' has too few groups"),
        ({"groups": GROUPS[:2]}, "one flat array for each stage"),
        ({"groups": [each * np.nan for each in GROUPS]}, "missing value"),
        ({"groups": GROUPS, "n_target": 29}, "at most 28"),
        ({"times": [each.astype(str) for each in GROUPS]}, "numbers or dates"),
        ({"groups": [pd.Series([None, *each[1:]], dtype="string") for each in GROUPS]}, "missing value"),
        ({"times": [GROUPS[0].astype("M8[D]"), *GROUPS[1:]]}, "same kind"),
        ({"times": [0 * GROUPS[0], 0 * GROUPS[1], np.arange(40) // 20]}, "finer time"),
        ({"times": [0 * each for each in GROUPS]}, "before the time of the test"),
    ],
)
def test_bad_groups_and_times_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cl.compare(STAGES, **options)


def test_sizes_hold_every_split_of_uneven_groups():
    groups = [np.arange(40) % 8, np.arange(40) % 8, np.repeat(np.arange(8), [1, 1, 2, 4, 6, 10, 16, 20])]
    sizes = splits.plan_sizes(data := prepared(tables(), groups=groups).data, None, None)
    pools = [len(splits.split(data, sizes, seed).pool) for seed in range(200)]
    assert (min(pools), max(pools)) == (sizes.room, sizes.stages[-1]) == (24, 58)
