import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import LOSSES, losses
from scipy import integrate, optimize, stats
from sklearn import metrics

from cl_theory.tasks import Dataset, GaussianMixture, LinearRegression, SphereRegression

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(50, 4)), np.arange(50) % 3
ROOT = RNG.normal(size=(4, 4))
TWO_CLASS = [loss for loss in LOSSES if loss != "softmax"]


def integrated_risk(loss, m, s):
    def integrand(z):
        return losses(loss, np.array([m + s * z]), np.ones(1))[0] * stats.norm.pdf(z)

    kinks = [z for z in ((at - m) / s for at in (-20, 0, 1, 2, 20)) if abs(z) < 10]
    return integrate.quad(integrand, -10, 10, points=kinks, epsabs=1e-12, epsrel=1e-12, limit=200)[0]


@pytest.mark.parametrize("loss", TWO_CLASS)
def test_mixture_risks_match_numerical_integration(loss, float64):
    task = GaussianMixture(3, margin=1.5, noise=0.8, angle=30, loss=loss)
    u = np.array([np.sqrt(3) / 2, 0.5, 0])
    best = optimize.minimize_scalar(lambda c: integrated_risk(loss, 1.5 * c, 0.8 * c), bounds=(0.01, 20))
    np.testing.assert_allclose(task.optimum, best.x * u, atol=1e-4)
    evaluate = jax.jit(task.evaluate)
    for length in (1e-3, 0.5, 1.2, 1.3, 10, 300):
        w = length * np.array([0.8, 0.0, -0.6])
        m, s = 1.5 * w @ u, 0.8 * length
        risk = integrated_risk(loss, m, s)
        np.testing.assert_allclose(evaluate(w), [stats.norm.cdf(-m / s), risk, risk - best.fun], atol=1e-8)


def test_mixture_edge_cases_are_finite_and_nan_is_not_hidden():
    at_zero = GaussianMixture(2).evaluate(jnp.zeros(2))
    np.testing.assert_allclose(at_zero[:2], [0.5, np.log(2)], rtol=1e-6)
    np.testing.assert_allclose(
        jax.grad(lambda w: GaussianMixture(2).evaluate(w).risk)(jnp.zeros(2)), [-0.5, 0], 1e-5
    )
    np.testing.assert_allclose(
        GaussianMixture(2, 1, 0).evaluate(jnp.ones(2)), [0, 0.31326, 0.31326], atol=1e-5
    )
    assert GaussianMixture(2, margin=0).evaluate(jnp.ones(2)).error == 0.5
    assert np.isnan(GaussianMixture(2).evaluate(jnp.full(2, jnp.nan))).all()


@pytest.mark.parametrize(
    "task",
    [
        GaussianMixture(4, margin=0.7, noise=1.3, angle=70),
        LinearRegression(ROOT[0], ROOT @ ROOT.T, noise=0.5),
        LinearRegression(ROOT[0], ROOT[:, :2] @ ROOT[:, :2].T, noise=0.5),
        LinearRegression(ROOT[0], np.diag([0.0, 1, 2, 3]), noise=0),
        LinearRegression(ROOT[0], [1.0, 4, 0, 2]),
        SphereRegression(ROOT[0], 1.5, noise=0.3),
        SphereRegression(ROOT[0], 1.5, loss="absolute"),
    ],
)
def test_samples_agree_with_the_exact_scores(task):
    x, y = map(np.asarray, task.sample(KEY, 200_000))
    w, score = ROOT[1], task.evaluate(jnp.asarray(ROOT[1]))
    observed = losses(task.loss, x @ w, y)
    assert abs(observed.mean() - score.risk) < 4 * stats.sem(observed)
    error = np.mean(y * (x @ w) < 0) if task.loss == "logistic" else np.sqrt(np.mean((x @ w - y) ** 2))
    assert error == pytest.approx(float(score.error), rel=0.01)
    if task.loss != "squared":
        assert np.sqrt(np.mean(np.sum(x**2, axis=1))) == pytest.approx(float(task.lipschitz), rel=0.01)
    assert task.evaluate(task.optimum).excess_risk == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("task", [GaussianMixture(5), LinearRegression(np.ones(4)), Dataset(X, LABELS > 0)])
@pytest.mark.parametrize("partitionable", [True, False])
def test_a_smaller_sample_is_a_prefix_of_a_larger_one(task, partitionable):
    with jax.threefry_partitionable(partitionable):
        for short, long in zip(*jax.jit(lambda: (task.sample(KEY, 7), task.sample(KEY, 30)))(), strict=True):
            np.testing.assert_allclose(short, long[:7], atol=1e-6)


def numbered(rows):
    ids = np.arange(rows, dtype=float)
    return Dataset(ids[:, None], ids, ids[:1, None], ids[:1], loss="squared")


@given(rows=st.sampled_from([1, 2, 33, 1000]), seed=st.integers(0, 10**6))
def test_a_dataset_draws_without_replacement(rows, seed):
    x, y = numbered(rows).sample(jax.random.key(seed), rows)
    assert sorted(y.tolist()) == list(range(rows))
    np.testing.assert_array_equal(x[:, 0], y)


@pytest.mark.parametrize(("rows", "n"), [(4, 4), (5, 3), (24, 2)])
def test_every_ordered_sample_is_equally_likely(rows, n):
    draws = jax.vmap(lambda key: numbered(rows).sample(key, n)[1])(jax.random.split(KEY, 60_000))
    counts = np.unique(draws, axis=0, return_counts=True)[1]
    assert len(counts) == np.prod(np.arange(rows, rows - n, -1))
    assert stats.chisquare(counts).pvalue > 1e-3


def test_held_out_rows_are_never_trained_on():
    task = Dataset(X, np.arange(50), loss="squared", held_out=0.2)
    trained = set(task.sample(KEY, 40)[1].tolist())
    assert trained | set(task.y_test.tolist()) == set(range(50))
    assert (len(trained), len(task.y_test)) == (40, 10)


def test_dataset_scores_match_scikit_learn():
    w = ROOT[:, :3]
    score = Dataset(X, LABELS, X, LABELS, loss="softmax").evaluate(w)
    wrong = metrics.zero_one_loss(LABELS, (X @ w).argmax(1))
    np.testing.assert_allclose(
        score, [wrong, metrics.log_loss(LABELS, jax.nn.softmax(X @ w)), np.nan], rtol=1e-5
    )
    one_hot = Dataset(X, LABELS, X, LABELS, loss="squared", classes=3)
    half_squares = 1.5 * metrics.mean_squared_error(np.eye(3)[LABELS], X @ w)
    np.testing.assert_allclose(one_hot.evaluate(w)[:2], [wrong, half_squares], rtol=1e-5)
    assert one_hot.evaluate(0 * w).error == pytest.approx(2 / 3)
    assert np.isnan(one_hot.evaluate(w * np.nan).error)
    binary = Dataset(X, LABELS > 0, X, LABELS > 0)
    assert binary.evaluate(w[:, 0]).error == pytest.approx(metrics.zero_one_loss(LABELS > 0, X @ w[:, 0] > 0))
    real = Dataset(X, LABELS, X, LABELS, loss="huber").evaluate(w[:, 0])
    assert real.error == pytest.approx(metrics.root_mean_squared_error(LABELS, X @ w[:, 0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GaussianMixture(0), "dim is 0"),
        (lambda: GaussianMixture(2.5), "whole number"),
        (lambda: GaussianMixture(10**12), "dim is"),
        (lambda: GaussianMixture(2, noise=-1), "noise must not be negative"),
        (lambda: GaussianMixture(2, margin=np.nan), "margin holds NaN"),
        (lambda: GaussianMixture(1, angle=30), "dim=2"),
        (lambda: GaussianMixture(2, loss="softmax"), "two classes"),
        (lambda: LinearRegression(np.ones((2, 2))), "vector"),
        (lambda: LinearRegression(np.ones(2), np.eye(3)), "covariance has shape"),
        (lambda: LinearRegression(np.ones(2), [[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: LinearRegression(np.ones(2), [[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: SphereRegression(np.ones(2), noise=1, loss="absolute"), "noise=0"),
        (lambda: Dataset(X, LABELS), "logistic loss needs"),
        (lambda: Dataset(X, LABELS > 0, X), "belong together"),
        (lambda: Dataset(X, LABELS > 0, X[:, :2], LABELS > 0), "same columns"),
        (lambda: Dataset(X, LABELS > 0, X * np.nan, LABELS > 0), "x_test holds NaN"),
        (lambda: Dataset(X, LABELS > 0, held_out=1.0), "leaves one part empty"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
