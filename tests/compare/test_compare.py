"""Studies on arrays. Most share a few small shapes, so that little is compiled."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.linear_model import LogisticRegression
from studies import drawn, real, ridge, tables

import cl_theory as cl
from cl_theory._compare.data.features import Features, fit_scaling
from cl_theory._compare.data.metrics import METRICS
from cl_theory._compare.judging.evidence import Evidence
from cl_theory._compare.tables import fits, linear
from cl_theory._curriculum.anchors import SCALES


def by_refitting(rows, previous=None, scale=1.0):
    """The least leave-one-out loss and its fit, by training without each scored row in turn."""
    (x, y, weights), scored = real(rows), np.flatnonzero(rows.fold[rows.weights > 0] >= 0)

    def fit(mu, kept):
        anchor = np.zeros((x.shape[1], 1)) if previous is None else scale * previous
        anchor[0] += (1 if previous is None else 1 - scale) * np.average(y[:, 0], weights=kept)
        return ridge(x, y, kept, mu * weights.sum(), anchor)

    def score(mu):
        return np.mean([(y[i] - x[i] @ fit(mu, weights * (np.arange(len(x)) != i))) ** 2 / 2 for i in scored])

    best = min(linear.mu_grid(rows), key=score)
    return score(best), fit(best, weights)


def test_each_arm_of_a_regression_is_what_refitting_by_hand_gives():
    draw, _ = drawn(tables(related=0.6))
    trainer, (first, second, target) = linear.Linear([draw], 3), draw.stages
    sources = by_refitting(second, by_refitting(first)[1])
    expected = {
        "sources_only": sources,
        "curriculum": by_refitting(target, sources[1]),
        "reversed": by_refitting(target, by_refitting(first, by_refitting(second)[1])[1]),
        "target_only": by_refitting(draw.target.rows),
        "pooled": by_refitting(draw.pooled),
    }
    (pooled_x, *_), (own_x, *_) = real(target), real(draw.target.rows)
    same_outputs = np.linalg.lstsq(own_x, pooled_x @ sources[1])[0]
    by_scale = [by_refitting(draw.target.rows, same_outputs, c) for c in SCALES]
    expected["rescaled"] = by_scale[np.argmin(7 * np.log([s for s, _ in by_scale]) + np.sign(SCALES))]
    by_decay = [by_refitting(fits.aged(draw, decay)) for decay in linear.DECAYS]
    shares = special.softmax(-14 * np.log([score for score, _ in by_decay]) / 4)
    expected["recency_pooled"] = (
        min(s for s, _ in by_decay),
        np.tensordot(shares, [w for _, w in by_decay], 1),
    )
    for name, (score, params) in expected.items():
        (trained,) = trainer.train(name)
        assert trained.fit.score == pytest.approx(score, rel=2e-3), name
        np.testing.assert_allclose(trained.fit.params, params, atol=2e-3, err_msg=name)


def test_the_curvature_arm_scores_each_candidate_by_exact_leave_one_out(monkeypatch):
    draw, _ = drawn(tables(related=0.6))
    monkeypatch.setattr(linear, "DECAYS", (0.5,) * len(linear.DECAYS))
    monkeypatch.setattr(linear, "RIDGES", (3.0,) * len(linear.RIDGES))
    (trained,), (x, y, _) = linear.Linear([draw], 3).train("curvature"), real(draw.pooled)
    ages = draw.ages[: len(x)]

    def pooled(kept):
        anchor, means = np.zeros((x.shape[1], 1)), [y[kept & (ages == age)].mean() for age in (2, 1, 0)]
        anchor[0] = np.dot([0.25, 0.25, 0.5], means)  # Each stage's own mean takes the share that decays.
        return ridge(x, y, kept * 0.5**ages, 3.0, anchor)

    errors = [y[i] - x[i] @ pooled(np.arange(len(x)) != i) for i in np.flatnonzero(ages == 0)]
    assert trained.fit.score == pytest.approx(np.mean(np.square(errors)) / 2, rel=2e-3)
    np.testing.assert_allclose(trained.fit.params, pooled(ages >= 0), atol=2e-3)


def test_a_classifier_is_cross_validated_as_scikit_learn_would():
    draw, _ = drawn([(x, y > 50) for x, y in tables()], "logistic", n_target=40)
    (trained,), rows = linear.Linear([draw], 3).train("target_only"), draw.target.rows
    (x, y, _), fold = real(rows), rows.fold[:40]

    def fit(mu, kept):
        model = LogisticRegression(C=1 / (mu * kept.sum()), fit_intercept=False, tol=1e-9, max_iter=1000)
        return model.fit(x[kept], y[kept, 0]).coef_[0]

    def score(mu):
        margins = [((2 * y[:, 0] - 1) * (x @ fit(mu, fold != k)))[fold == k] for k in range(5)]
        return np.logaddexp(0, -np.concatenate(margins)).mean()

    best = min(linear.mu_grid(rows).astype(float), key=score)
    assert (trained.fit.mu, trained.fit.score) == pytest.approx((best, score(best)), rel=0.02)
    np.testing.assert_allclose(trained.fit.params[:, 0], fit(best, fold >= 0), atol=0.05)


def test_nothing_that_is_trained_or_tuned_depends_on_a_test_row():
    stages = tables()
    draw, split = drawn(stages)
    test = split.test
    x, y = stages[-1]
    x[test - 80], y[test - 80] = 1e6, -1e9
    changed, same = drawn(stages)
    np.testing.assert_array_equal(test, same.test)
    np.testing.assert_equal(tuple(draw), tuple(changed))


@pytest.fixture(scope="module")
def study():
    return cl.compare(tables(), loss="squared", seeds=16, n_target=14)


def test_the_verdict_follows_the_sources(study):
    assert (study.verdict, study.metric) == ("helps", "rmse")
    assert study.arms["curriculum"].low < 1.2 < study.arms["target_only"].low
    assert study.effect.mean == pytest.approx(study.arms["curriculum"].mean - study.arms["target_only"].mean)
    assert "constant" not in " ".join(study.findings)

    # With 14 rows for 12 features one split can mislead the choice of scale, so judge it over some tables.
    opposed = [cl.compare(tables(seed, related=-3), "squared", 16, n_target=14) for seed in range(4)]
    assert opposed[0].verdict == "hurts"
    assert np.mean([each.arms["rescaled"].mean / each.arms["target_only"].mean for each in opposed]) < 1.05
    noise = [(x, np.random.default_rng(len(x)).normal(size=len(x))) for x, _ in tables()]
    assert "A constant predictor does as well" in str(cl.compare(noise, seeds=16, n_target=14))


def test_units_and_offsets_do_not_change_a_study(study):
    moved = cl.compare([(1e6 + 1e3 * x, 1e7 - 20 * y) for x, y in tables()], "squared", 16, n_target=14)
    for name, arm in study.arms.items():
        np.testing.assert_allclose(moved.arms[name], 20 * np.array(arm), rtol=5e-3)


def test_a_study_is_repeatable_and_its_json_is_plain(study):
    assert json.loads(json.dumps(study.to_dict(), allow_nan=False))["arms"].keys() == study.arms.keys()
    assert cl.compare(tables(), "squared", range(16), n_target=14).arms == study.arms


def test_thirty_percent_are_held_out_and_the_whole_budget_needs_enough_rows(study):
    assert "all_on_target" not in study.arms
    usual = cl.compare(tables(), seeds=2)
    assert (usual.settings["n_target"], usual.settings["test_rows"]) == (42, 18)
    ample = cl.compare(tables(related=0, rows=(40, 40, 300)), seeds=4, n_target=14)
    assert ample.settings["test_rows"] == 300 - 94
    assert ample.arms["all_on_target"].high < ample.arms[ample.best].low


@pytest.mark.optimised
@pytest.mark.slow
def test_noise_rarely_helps_and_a_related_source_mostly_does():
    def helps(related):
        studies = (cl.compare(tables(s, related, (300, 60), 60), "squared", 8) for s in range(10))
        return sum(study.verdict == "helps" for study in studies)

    assert helps(0.0) == 0
    assert helps(1.0) >= 9


def test_a_source_cannot_help_by_knowing_only_which_class_is_rare():
    rng = np.random.default_rng(0)
    stages = [(rng.normal(size=(n, 60)), rng.random(n) < 0.12) for n in (100, 300)]
    study = cl.compare(stages, seeds=8, n=60, n_target=40)
    assert study.verdict == "inconclusive"
    assert study.arms["target_only"].low < study.arms["constant"].mean


def test_the_controls_without_sources_do_not_depend_on_them(study):
    *sources, target = tables()
    moved = cl.compare([*((100 + 7 * x, -y) for x, y in sources), target], "squared", 16, n_target=14)
    assert moved.arms["target_only"] == pytest.approx(study.arms["target_only"], rel=1e-5)
    predictions = (each.model("target_only").predict(target[0]) for each in (moved, study))
    np.testing.assert_allclose(*predictions, rtol=1e-5)


def test_data_frames_are_matched_by_name(study):
    *sources, (x, y) = [(pd.DataFrame(x).add_prefix("c"), y) for x, y in tables()]
    named = cl.compare([*((x.iloc[:, ::-1], y) for x, y in sources), (x, y)], "squared", 16, n_target=14)
    assert named.arms["curriculum"] == pytest.approx(study.arms["curriculum"], rel=1e-4)
    model = named.model()
    np.testing.assert_allclose(model.predict(x.iloc[:, ::-1]), model.predict(x.to_numpy()))
    with pytest.raises(ValueError, match="no column 'c0'"):
        model.predict(x.rename(columns={"c0": "other"}))


def test_more_seeds_do_not_shrink_the_interval_below_that_of_the_rows():
    rng = np.random.default_rng(0)
    errors = (rng.random((200, 2)) < [0.2, 0.3]).astype(float)
    of_the_rows = 1.96 * np.std(errors[:, 0] - errors[:, 1]) / 200**0.5
    evidence = Evidence(METRICS["error"], 200, 0.95)
    for _ in range(3000):
        evidence.add(errors[rows := rng.permutation(200)[:60]], rows)
    difference = evidence.difference(0, 1)
    assert (difference.high - difference.low) / 2 == pytest.approx(of_the_rows, rel=0.03)


def test_a_difference_from_a_perfect_arm_is_as_uncertain_as_the_other_arm():
    rng, evidence = np.random.default_rng(0), Evidence(METRICS["rmse"], 100, 0.95)
    for _ in range(8):
        evidence.add((rng.normal(size=(30, 2)) * [1e-6, 5]) ** 2, np.arange(30))
    assert evidence.difference(1, 0) == pytest.approx(evidence.arm(1), rel=1e-4)
    mean, low, high = evidence.arm(1)
    assert evidence.difference(0, 1) == pytest.approx((-mean, -high, -low), rel=1e-4)


@given(st.integers(0, 10**6), st.floats(-1e9, 1e9), st.floats(1e-3, 1e6))
def test_scaling_standardises_numbers_and_leaves_indicators(seed, offset, spread):
    rng = np.random.default_rng(seed)
    numbers = np.column_stack([offset + spread * rng.normal(size=50), np.arange(50) % 2, np.full(50, offset)])
    numbers[:3, 0] = np.nan
    features, rows = Features(numbers, rng.integers(-1, 3, (50, 1)), (3,)), np.arange(50)
    x = fit_scaling(features, rows, True).encode(features, rows)
    assert (x[3:, 1].mean(), x[3:, 1].std(), *x[:3, 1]) == pytest.approx((0, 0.5, 0, 0, 0), abs=1e-3)
    np.testing.assert_array_equal(
        x[:, [0, 2, 3]], np.column_stack([np.ones(50), numbers[:, 1], np.zeros(50)])
    )
    np.testing.assert_array_equal(x[:, 4:], features.codes == np.arange(3))


def test_one_hot_rows_and_text_are_classes():
    names = np.array(["low", "mid", "top"])
    classes = [(x, np.digitize(y, [48.5, 51.5])) for x, y in tables()]
    one_hot = cl.compare([(x, np.eye(3)[y]) for x, y in classes], "squared", 4, n_target=14)
    text = cl.compare([(x, names[y]) for x, y in classes], "squared", 4, n_target=14)
    assert one_hot.metric == "error"
    assert one_hot.arms == text.arms
    assert text.arms["curriculum"].mean < text.arms["constant"].low


def test_a_model_predicts_as_its_coefficients_say_and_survives_saving(study, tmp_path):
    model, (x, y) = study.model("pooled"), tables()[-1]
    np.testing.assert_allclose(model.predict(x), x @ model.coefficients[:, 0] + model.intercept, atol=1e-4)
    assert np.std(model.predict(x) - y) < 1.2
    model.save(tmp_path / "model.json")
    loaded = cl.Model.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
    np.testing.assert_array_equal(loaded.update(x, y).predict(x), model.update(x, y).predict(x))


@pytest.mark.parametrize("anchor", ["plain", "rescaled", "curvature"])
def test_a_later_stage_keeps_what_the_model_knew(study, anchor):
    *_, (x, y), (x_test, y_test) = tables(rows=(40, 40, 60, 8, 500))
    later = study.model("curvature").update(x, y + 3, anchor=anchor, name="next")
    assert later.stages == ("0", "1", "2", "next")
    before, after = (
        np.mean((m.predict(x_test) - y_test - 3) ** 2) for m in (study.model("curvature"), later)
    )
    assert (
        after < before
    )  # Eight rows alone could not learn twelve weights: the labels' variance is about 10.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(format_version=99), "Upgrade"),
        (lambda stored: stored.pop("scaling"), "damaged"),
        (lambda stored: stored["params"].pop(), "damaged"),
        (lambda stored: stored.pop("format"), "not a whole"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(study, tmp_path, change, message):
    study.model("constant").save(path := tmp_path / "model.json")
    change(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=message):
        cl.Model.load(path)


def test_r_is_larger_where_the_law_jumps():
    (within, jump) = cl.compare(tables(related=-1), "squared", 2, n_target=14).radii()
    assert 0 <= within[0] <= within[1] < jump[0] / 3


A, B, C = tables()


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        ([C], {}, "at least two"),
        ([A, (C[0][:, :3], C[1])], {}, "same columns"),
        ([A, (C[0], C[1][:5])], {}, "a label for each"),
        ([A, (C[0] * np.inf, C[1])], {}, "infinity"),
        ([A, (C[0], C[1] * np.nan)], {}, "Drop those rows"),
        ([A, (C[0][:6], C[1][:6])], {}, "too few rows"),
        ([A, C], {"n": 41}, "Lower n"),
        ([A, C], {"n_target": 59}, "at most 57"),
        ([A, C], {"seeds": 1}, "from 2"),
        ([A, C], {"loss": "logistic"}, "too many"),
        ([(A[0], A[1] > 0), (C[0], C[1] > 50)], {}, "one class only"),
        ([A, C], {"loss": "sqared"}, "Did you mean"),
    ],
)
def test_bad_stages_are_refused(stages, options, message):
    with pytest.raises(ValueError, match=message):
        cl.compare(stages, **options)


def test_a_column_that_varies_only_by_rounding_is_constant():
    x = np.c_[[0.1 + 0.2, 0.3] * 5, 1.7e9 + np.arange(10) / 1000]  # The second holds timestamps.
    scaling = fit_scaling(Features.of_numbers(x), np.arange(10), standardize=True)
    np.testing.assert_allclose(scaling.scale, [1, np.std(np.arange(10) / 1000)], rtol=1e-3)


def test_scaling_by_blocks_is_numpys_though_a_column_begins_with_gaps():
    rng = np.random.default_rng(0)
    numbers = np.c_[1e6 + rng.normal(size=(50_000, 2)), rng.integers(2, size=50_000)]
    numbers[:30_000, 0], numbers[-1, 2] = np.nan, 7
    features, rows, given = Features.of_numbers(numbers), np.arange(50_000), numbers.copy()
    found = fit_scaling(features, rows, True).encode(features, rows)[:, 1:]
    wanted = np.nan_to_num((given - np.nanmean(given, axis=0)) / np.nanstd(given, axis=0))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_array_equal(numbers, given)
