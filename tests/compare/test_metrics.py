import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics
from studies import drawn, real, ridge, tables

import cl_theory as cl
from cl_theory._compare.data.metrics import METRICS, ranks
from cl_theory._compare.tables import linear
from cl_theory._compare.tables.folded import FoldedLinear


def rare(seed=0):
    """One row in eight is positive, and the law is too noisy for any to be more likely than not."""
    rng, stages = np.random.default_rng(seed), tables(seed, rows=(96, 600))
    noisy = [y + 3.5 * rng.normal(size=len(y)) for _, y in stages]
    return [(x, y > np.quantile(y, 7 / 8)) for (x, _), y in zip(stages, noisy, strict=True)]


@given(st.integers(0, 10**6), st.integers(2, 4))
def test_metrics_are_scikit_learns(seed, classes):
    rng = np.random.default_rng(seed)
    y, scores = (
        np.r_[np.arange(classes), rng.integers(classes, size=30) // 2],
        rng.normal(size=(30 + classes, classes)),
    )
    scores = scores.round() if classes == 2 else scores  # With ties.
    chances = special.softmax(scores, axis=1)
    ranked = np.diff(scores)[:, 0] if classes == 2 else chances
    expected = {
        "error": 1 - metrics.accuracy_score(y, scores.argmax(1)),
        "balanced_error": 1 - metrics.balanced_accuracy_score(y, scores.argmax(1)),
        "auc": 1 - metrics.roc_auc_score(y, ranked, multi_class="ovr"),
        "log_loss": metrics.log_loss(y, chances),
    }
    assert {name: METRICS[name].errors(scores[:, None], y).mean() for name in expected} == pytest.approx(
        expected
    )
    assert METRICS["mae"].errors(scores[:, None], chances).mean() == pytest.approx(
        metrics.mean_absolute_error(chances, scores)
    )


@pytest.mark.parametrize("name", ["auc", "balanced_error"])
def test_the_spread_of_the_rows_gives_a_metrics_variance(name):
    y = (np.arange(200) < 25).astype(int)
    scores = np.random.default_rng(0).normal(size=(200, 2000, 2)) + np.eye(2)[y][:, None]
    errors = METRICS[name].errors(scores, y)
    assert errors.var(axis=0).mean() / 200 == pytest.approx(errors.mean(axis=0).var(), rel=0.1)


def test_tuning_goes_by_the_metric():
    def overshoot(predictions, labels):
        return np.maximum(np.abs(predictions - 50) - np.abs(labels - 50), 0)

    chosen = []
    for metric, errors in (("mae", lambda p, y: np.abs(p - y)), (overshoot, overshoot)):
        draw, _ = drawn(tables(), n_target=40, metric=metric)
        (trained,), rows = FoldedLinear([draw], 3).train("target_only"), draw.target.rows
        (x, y, _), fold, decode = real(rows), rows.fold[:40], draw.labels.decode

        def score(mu, x=x, y=y, fold=fold, decode=decode, errors=errors):
            fits = [
                ridge(x, y, fold != k, 32 * mu, np.eye(16)[:, :1] * y[fold != k].mean()) for k in range(5)
            ]
            return sum(errors(decode(x @ w), decode(y))[fold == k].sum() for k, w in enumerate(fits))

        assert trained.fit.mu == min(linear.mu_grid(rows), key=score)
        chosen.append(trained.fit.mu)
    assert chosen[0] < chosen[1]


def test_a_users_metric_may_have_any_name_and_its_loss_in_a_file_is_told(tmp_path):
    def error(predictions, labels):
        return np.abs(predictions - labels)

    noise = [(x, np.random.default_rng(i).normal(size=len(x))) for i, (x, _) in enumerate(tables())]
    own, usual = (cl.compare(noise, seeds=4, n_target=14, metric=each) for each in (error, "mae"))
    assert (own.verdict, own.arms["pooled"]) == ("inconclusive", pytest.approx(usual.arms["pooled"]))
    own.model("pooled").save(tmp_path / "model.json")
    with pytest.warns(UserWarning, match="does not hold your own metric"):
        cl.Model.load(tmp_path / "model.json").update(*tables()[0])


def test_a_rare_class_gets_a_suggestion_and_then_shows_what_the_sources_give(tmp_path):
    options = {"loss": "squared", "seeds": 16, "n_target": 32}
    plain = cl.compare(rare(), **options)
    assert plain.verdict == "inconclusive"
    assert plain.why["data"].high > 0
    assert "--metric auc" in plain.findings[-1]
    for metric in ("auc", "balanced-error"):
        study = cl.compare(rare(), metric=metric, **options)
        assert study.why["data"].high < 0
        assert study.arms["constant"].mean == pytest.approx(0.5)
        assert ("1 − AUC" in str(study)) == (metric == "auc")

    study.model("pooled").save(tmp_path / "model.json")
    x, y = rare()[-1]
    for model in (loaded := cl.Model.load(tmp_path / "model.json"), loaded.update(x[:100], y[:100])):
        assert metrics.recall_score(y, model.predict(x)) > 0.6


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        (rare(), {"metric": "acu"}, "Did you mean 'auc'"),
        (rare(), {"metric": "mae", "task": "classification"}, "does not suit"),
        (rare(), {"metric": "log_loss", "loss": "hinge"}, "no probabilities"),
        (tables(), {"metric": "auc"}, "regression"),
        ([rare()[0], (rare()[1][0], np.arange(600) == 0)], {"metric": "auc"}, "one class only"),
        (
            [rare()[0], (rare()[1][0], np.arange(600) < 50)],
            {"metric": "auc", "times": [np.arange(96), 96 + np.arange(600)]},
            "test rows have one class only",
        ),
        (tables(), {"metric": lambda p, y: np.mean(p - y), "n_target": 14}, "one finite error for each row"),
    ],
)
def test_a_metric_that_cannot_be_measured_is_refused(stages, options, message):
    with pytest.raises(ValueError, match=message):
        cl.compare(stages, **options)


@given(st.integers(0, 10**6))
def test_ranks_are_scipys(seed):
    values = np.random.default_rng(seed).integers(-3, 4, (20, 3)) / 2
    np.testing.assert_array_equal(ranks(values), stats.rankdata(values, axis=0))
