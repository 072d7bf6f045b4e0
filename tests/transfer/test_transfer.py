import dataclasses

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import slow_except
from hypothesis import given
from hypothesis import strategies as st
from reference import LOSSES, cvxpy_losses, cvxpy_solve, objective, real_problem
from scipy import optimize

import cl_theory as cl
from cl_theory import transfer
from cl_theory.experiments import rotated_tasks
from cl_theory.tasks import Dataset, GaussianMixture, LinearRegression, SphereRegression

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
A, B, W = np.float64(np.float32(RNG.normal(size=(3, 5))))
SOURCE, TARGET = LinearRegression(A, 2.0), LinearRegression(B, 1.0)


def closed_form(w, alpha, ratio=2.0):
    return np.maximum(
        np.linalg.norm(w - B, axis=-1) - np.sqrt(alpha * ratio) * np.linalg.norm(w - A, axis=-1), 0
    )


def assert_brackets(r, exact, slack=1e-6):
    assert np.all(r.lower <= exact + slack)
    assert np.all(exact <= r.upper + slack)
    assert np.all(r.upper - r.lower <= 0.01 * r.upper)


@given(seed=st.integers(0, 10**6), spread=st.sampled_from([0.0, 1e-3, 0.3, 3.0, 100.0]), matrix=st.booleans())
def test_the_bracket_holds_the_closed_form_along_alpha(seed, spread, matrix):
    w = np.float64(np.float32(A + spread * np.random.default_rng(seed).normal(size=5)))
    alphas = np.array([0, 1 / 64, 0.125, 0.25, 2.0])
    r = transfer.radius(SOURCE, LinearRegression(B, np.eye(5)) if matrix else TARGET, w, alphas)
    assert_brackets(r, closed_form(w, alphas), 1e-6 * (1 + spread))
    np.testing.assert_allclose(np.linalg.norm(r.witness - w, axis=1), r.upper, rtol=1e-4)
    assert (
        np.sum((r.witness - B) ** 2, axis=1) <= 2 * alphas * np.sum((w - A) ** 2) * (1 + 1e-5) + 1e-10
    ).all()


def test_the_absolute_family_has_its_closed_form_too():
    source, target = SphereRegression(A, 2.0, loss="absolute"), SphereRegression(B, 1.0, loss="absolute")
    assert_brackets(transfer.radius(source, target, W, 0.1), closed_form(W, 0.01, ratio=4))


def noisy_tables(loss):
    """Two halves of a real table, with enough labels swapped that each has a least risk."""
    x, y, _, _ = real_problem(loss, 176)
    x, y = x[:, -7:], np.where(np.arange(176) % 4 == 0, y[::-1], y)
    return (x[:88], y[:88]), (x[88:], y[88:])


@pytest.mark.parametrize("loss", slow_except(LOSSES, "logistic", "squared", "hinge"))
def test_the_bracket_on_data_holds_cvxpys_value(loss):
    tables = noisy_tables(loss)
    w = np.float64(np.float32(np.random.default_rng(1).normal(size=(7, 3) if loss == "softmax" else 7)))
    v = cp.Variable(w.shape)
    risks = [cp.sum(cvxpy_losses(loss, x @ v, y)) / 88 for x, y in tables]
    level = cvxpy_solve(risks[1]) + 0.2 * (objective(w, *tables[0], loss, 0) - cvxpy_solve(risks[0]))
    exact = cvxpy_solve(cp.norm(v - w, "fro"), [risks[1] <= level])
    r = transfer.radius(*(Dataset(x, y, x, y, loss=loss) for x, y in tables), w, 0.2)
    assert exact > 0.1
    assert_brackets(r, exact)
    assert objective(r.witness, *tables[1], loss, 0) <= level


def test_separable_data_keeps_a_true_bracket():
    x = np.column_stack([np.tile([-1.0, 1], 44) * RNG.uniform(0.5, 1, 88), RNG.normal(size=(88, 6))])
    y, w = x[:, 0] > 0, np.zeros(7)
    task, v = Dataset(x, y, x, y), cp.Variable(7)
    exact = cvxpy_solve(cp.norm(v), [cp.sum(cvxpy_losses("logistic", x @ v, y)) / 88 <= 0.2 * np.log(2)])
    assert_brackets(transfer.radius(task, task, w, 0.2), exact)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_the_bracket_on_mixtures_holds_scipys_value(loss):
    source, target = GaussianMixture(5, 3.0, 0.5, loss=loss), GaussianMixture(5, 1.0, 1.0, 50, loss)
    for w in (np.zeros(5), np.array([1.0, 0, 0.25, 0, 0]), 3 * W):
        with jax.enable_x64(True):
            level, excess = (
                0.1 * float(source.evaluate(w).excess_risk),
                jax.jit(lambda v: target.evaluate(v).excess_risk),
            )
            inside = {"type": "ineq", "fun": lambda v, level=level, excess=excess: level - excess(v)}
            best = optimize.minimize(
                lambda v, w=w: np.sum((v - w) ** 2), target.optimum, constraints=inside, tol=1e-12
            )
        assert_brackets(transfer.radius(source, target, w, 0.1), best.fun**0.5)


def test_runs_pairs_and_bad_lanes():
    runs = A + RNG.normal(size=(70, 5)) / 2
    assert_brackets(transfer.rms_radius(SOURCE, TARGET, runs), np.sqrt(np.mean(closed_form(runs, 0.5) ** 2)))
    matrix = transfer.radius_matrix([SOURCE, TARGET], [W, runs[0]], 0.125)
    back = np.linalg.norm(runs[0] - A) - 0.25 * np.linalg.norm(runs[0] - B)
    own = (1 - 0.125**0.5) * np.linalg.norm([W - A, runs[0] - B], axis=1)
    assert_brackets(matrix, np.array([[own[0], closed_form(W, 0.125)], [max(back, 0), own[1]]]))
    lanes = jax.jit(jax.vmap(lambda w: transfer.radius(SOURCE, TARGET, w, 0.1).upper))(
        jnp.array([W, W * np.nan])
    )
    np.testing.assert_allclose(lanes, [closed_form(W, 0.1), np.nan], rtol=2e-3)


def test_the_gradient_is_the_closed_forms():
    def ours(w, b, alpha):
        return transfer.radius(SOURCE, LinearRegression(b), w, alpha).upper

    def exact(w, b, alpha):
        return jnp.linalg.norm(w - b) - jnp.sqrt(2 * alpha) * jnp.linalg.norm(w - A)

    for got, expected in zip(*(jax.grad(f, (0, 1, 2))(W, B, 0.1) for f in (ours, exact)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=5e-3, atol=1e-3)
    assert not jax.grad(ours)(B + 0.01, B, 0.5).any()


@pytest.mark.parametrize("offset", [0.0, 1e-4, 1e-2])
def test_the_gradient_survives_near_the_sources_optimum(offset):
    source = LinearRegression(np.zeros(2))
    gradient = jax.grad(lambda b: transfer.radius(source, LinearRegression(b), np.full(2, offset)).upper)
    np.testing.assert_allclose(gradient(jnp.array([3.0, 4.0])), [0.6, 0.8], atol=0.02)


@pytest.mark.parametrize("offset", [0.0, 1e-3])
def test_features_of_very_different_sizes_keep_a_true_narrow_bracket(offset):
    sizes = np.array([1, 8, 64, 512, 4096])
    covariance = sizes * 0.5 ** np.abs(np.arange(5) - np.arange(5)[:, None]) * sizes[:, None]
    w = np.float64(np.float32(A + offset * W))
    values, axes = np.linalg.eigh(covariance)
    along, level = axes.T @ (w - B), np.sum((w - A) ** 2)
    mu = optimize.brentq(
        lambda mu: np.sum(values * (mu / (values + mu) * along) ** 2) - level, 0, 1e12, xtol=1e-14
    )
    exact = np.linalg.norm(values / (values + mu) * along)
    assert_brackets(transfer.radius(SOURCE, LinearRegression(B, covariance), w), exact)


def test_the_bootstrap_covers_the_true_radius_and_narrows_with_more_rows():
    def interval(key, rows):
        x, y = LinearRegression(B, noise=1.0).sample(key, rows)
        return transfer.bootstrap_radius(
            SOURCE, Dataset(x, y, x, y, loss="squared"), W, key, 0.1, resamples=100
        )

    few = jax.vmap(lambda key: interval(key, 300))(jax.random.split(KEY, 40))
    assert np.mean((few.lower < closed_form(W, 0.1)) & (closed_form(W, 0.1) < few.upper)) >= 0.8
    many = interval(KEY, 4800)
    assert many.upper - many.lower == pytest.approx(float(np.mean(few.upper - few.lower)) / 4, rel=0.3)


@pytest.mark.parametrize(("loss", "shrink"), [("squared", 0.5**0.5), ("absolute", 0.5)])
def test_the_families_hold_everywhere_at_the_distance_between_optima(loss, shrink):
    source, target = SphereRegression(A, 1.0, loss=loss), SphereRegression(B, shrink, loss=loss)
    distance = np.linalg.norm(A - B)
    assert_brackets(transfer.global_radius(source, target, KEY, 0.5), distance)
    assert transfer.global_radius(source, target, KEY, 0.45)[:2] == (np.inf, np.inf)
    assert not transfer.counterexample(source, target, distance, KEY, 0.5).found
    assert transfer.counterexample(source, target, 0.95 * distance, KEY, 0.5).found


def test_one_steep_direction_makes_r_infinite_and_gives_a_counterexample():
    turn = np.linalg.qr(RNG.normal(size=(5, 5)))[0]
    target = LinearRegression(B, turn @ np.diag([0.1, 0.1, 0.1, 0.1, 1.05]) @ turn.T)
    assert transfer.global_radius(SOURCE, target, KEY).lower == np.inf
    assert np.isfinite(transfer.global_radius(SOURCE, target, KEY, 0.55).upper)
    found = transfer.counterexample(SOURCE, target, 30.0, KEY)
    w, v = np.float64(found.params), cp.Variable(5)
    inside = cp.quad_form(v - B, np.float64(target.covariance)) <= np.sum((w - A) ** 2)
    assert found.found
    assert cvxpy_solve(cp.norm(v - w), [inside]) >= found.radius > 30


@pytest.mark.optimised
@pytest.mark.slow
def test_the_slides_pair_of_mixtures_has_no_global_r():
    easy, hard = GaussianMixture(5, 3.0, 0.5), GaussianMixture(5, 1.0, 1.0)
    assert transfer.global_radius(easy, hard, KEY).lower == np.inf
    assert np.isfinite(transfer.global_radius(hard, GaussianMixture(5, 0.2, 0.2), KEY).lower)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Wells:
    """A non-convex risk with equal minima at ±centre, which does not know its least value."""

    centre: jax.Array
    loss = "squared"

    def init(self, key):
        return jnp.zeros(5)

    def sample(self, key, n):
        raise NotImplementedError

    def evaluate(self, w):
        risk = 1 + jnp.minimum(jnp.sum((w - self.centre) ** 2), jnp.sum((w + self.centre) ** 2)) / 2
        return cl.tasks.Score(risk, risk, jnp.nan * risk)


def test_witnesses_estimate_r_from_above_on_a_non_convex_task():
    w = A + W / 4
    exact = min(closed_form(w, 0.1), np.linalg.norm(w + B) - 0.2**0.5 * np.linalg.norm(w - A))
    estimate = transfer.estimate_radius(SOURCE, Wells(jnp.asarray(B)), w, KEY, 0.1)
    assert exact - 1e-4 <= estimate.upper_estimate <= 1.01 * exact
    with pytest.raises(ValueError, match="estimate_radius"):
        transfer.radius(SOURCE, Wells(jnp.asarray(B)), w)


@pytest.mark.slow
def test_the_rotated_mnist_stages_get_narrow_brackets(real_data):
    real_data("mnist")
    tasks = rotated_tasks(cl.data.load(download=False), [0, 5, 30, 90], 50)
    x, y = tasks[0].sample(KEY, 500)
    w = cl.solve(x, y, "squared", 0.1).params
    r = jax.tree.map(
        lambda *ends: np.array(ends), *(transfer.radius(tasks[0], task, w) for task in tasks[1:])
    )
    assert (r.upper - r.lower <= 0.01 * r.upper).all()
    assert (np.diff(r.lower) > 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: transfer.radius(SOURCE, TARGET, W, -0.5), "alpha must not be negative"),
        (lambda: transfer.radius(SOURCE, TARGET, W[:3]), "shape"),
        (lambda: transfer.radius(SOURCE, LinearRegression(B[:3]), W), "same dimension"),
        (lambda: transfer.rms_radius(SOURCE, TARGET, W), "stack"),
        (lambda: transfer.radius_matrix([SOURCE, TARGET], [W]), "one a task"),
        (lambda: transfer.bootstrap_radius(SOURCE, TARGET, W, KEY), "nothing to resample"),
        (lambda: transfer.counterexample(SOURCE, TARGET, -1.0, KEY), "radius must not be negative"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
