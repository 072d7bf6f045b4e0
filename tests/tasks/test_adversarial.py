import contextlib
import itertools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import slow_except
from scipy.optimize import minimize

import cl_theory as cl
from cl_theory._convex.robust import fit_robust
from cl_theory._core.losses import get_loss
from cl_theory.tasks import Adversarial, Dataset, GaussianMixture

KEY = jax.random.key(0)
BINARY = ["logistic", "hinge", "squared_hinge"]
LOSSES = [*BINARY, "squared", "absolute", "huber"]
NORMS = ["linf", "l2"]
CASES = slow_except(
    list(itertools.product(LOSSES, NORMS)),
    ("logistic", "linf"),
    ("absolute", "l2"),
)
# Each loss as a rising function of a row's error, which is −y·p or |p − y|.
RISING = {
    "logistic": cp.logistic,
    "hinge": lambda z: cp.pos(1 + z),
    "squared_hinge": lambda z: cp.square(cp.pos(1 + z)),
    "squared": lambda z: cp.square(cp.pos(z)) / 2,
    "absolute": cp.pos,
    "huber": lambda z: cp.huber(cp.pos(z)) / 2,
}


def robust_losses(loss, norm, x, y, w, budget):
    error = -cp.multiply(y, x @ w) if loss in BINARY else cp.abs(x @ w - y)
    return RISING[loss](error + budget * cp.norm(w, 1 if norm == "linf" else 2))


def minimum(objective):
    """Clarabel sometimes stalls at a cone's tip, where shorter steps get through."""
    problem = cp.Problem(cp.Minimize(objective))
    for fraction in (0.9, 0.7, 0.5):
        with contextlib.suppress(cp.SolverError):
            return problem.solve(cp.CLARABEL, max_step_fraction=fraction)
    return problem.solve(cp.SCS, eps=1e-9)


def table(loss, n, d, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d)) + 0.5 * rng.normal(size=(n, 1))
    y = x @ rng.normal(size=d) / d**0.5 + 0.3 * rng.normal(size=n)
    arrays = (
        x,
        np.sign(y) if loss in BINARY else y,
        rng.uniform(0, 1, n).round(1),
        rng.normal(size=d) / d**0.5,
    )
    return [array.astype(np.float32).astype(np.float64) for array in arrays]


@pytest.mark.parametrize(("loss", "norm"), CASES)
def test_the_robust_solve_agrees_with_cvxpy_and_its_gap_covers_the_error(loss, norm):
    n, d = (40, 8) if (LOSSES.index(loss) + NORMS.index(norm)) % 2 else (15, 25)
    x, y, weights, anchor = table(loss, n, d, 0)
    mus = np.array([1e-3, 0.1, 10.0])
    for budget, tol in [(0.0, None), (0.05, None), (0.3, None), (5.0, None), (0.05, jnp.float32(0.1))]:
        arrays = (jnp.asarray(array, jnp.float32) for array in (x, y, weights, anchor, mus, budget))
        fits = jax.device_get(fit_robust(get_loss(loss), norm, *arrays, tol))
        assert fits.converged.all()
        assert fits.gap.max() <= (2e-5 if tol is None else tol)
        for mu, params, gap in zip(mus, fits.params, fits.gap, strict=True):
            w = cp.Variable(d)
            mean = weights / weights.sum() @ robust_losses(loss, norm, x, y, w, budget)
            objective = mean + mu / 2 * cp.sum_squares(w - anchor)
            least = minimum(objective)
            w.value = params.astype(np.float64)
            assert -1e-6 <= objective.value - least <= gap + 1e-7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "norm"), slow_except([("hinge", "linf"), ("squared", "l2")], ("squared", "l2"))
)
def test_gradients_through_a_robust_stage_match_central_differences(float64, loss, norm):
    def final_risk(numbers):
        budget, mu, margin = numbers
        task = Adversarial(GaussianMixture(4, margin, loss=loss, angle=30), budget, norm)
        curriculum = cl.Curriculum([cl.Stage(task, 25, mu)])
        return cl.run(curriculum, KEY, cl.Exact(tol=1e-13), init=np.array([0.3, 0.2, 0.0, -0.1])).risk[0]

    both, at = jax.jit(jax.value_and_grad(final_risk)), np.array([0.2, 0.1, 1.0])
    differences = [(both(at + step)[0] - both(at - step)[0]) / 2e-4 for step in 1e-4 * np.eye(3)]
    np.testing.assert_allclose(both(at)[1], differences, atol=2e-3)
    assert np.abs(differences).max() > 0.1


@pytest.mark.parametrize(("loss", "norm"), CASES)
def test_the_mixtures_robust_risks_match_sampling_and_its_optimum_is_the_least(float64, loss, norm):
    rng, w = np.random.default_rng(0), np.array([0.9, 0.3, -0.2])
    evaluate = jax.jit(lambda task, w: (task.evaluate(w), task.optimum))
    for budget, angle in [(0.2, 25), (0.7, 110), (1.5, 45)]:
        task = Adversarial(GaussianMixture(3, 1.2, 0.8, angle, loss), budget, norm)
        y = rng.choice([-1.0, 1.0], 200_000)
        x = y[:, None] * 1.2 * np.asarray(task.task.direction) + 0.8 * rng.normal(size=(len(y), 3))
        losses = robust_losses(loss, norm, x, y, cp.Constant(w), budget).value
        score, optimum = evaluate(task, w)
        assert score.risk == pytest.approx(losses.mean(), abs=4 * losses.std() / len(y) ** 0.5)
        reach = budget * np.linalg.norm(w, 1 if norm == "linf" else 2)
        assert score.error == pytest.approx(np.mean(y * (x @ w) <= reach), abs=0.005)

        # The risk is smooth inside the orthant of the class mean, which holds the optimum.
        signs = np.where(np.asarray(task.task.direction) < 0, -1, 1)
        least = minimize(
            lambda v, task=task, signs=signs: evaluate(task, signs * v)[0].risk.item(),
            np.abs(w),
            bounds=[(0, None)] * 3,
            tol=1e-12,
        )
        assert -1e-7 <= least.fun - (score.risk - score.excess_risk) < 1e-4
        assert evaluate(task, optimum)[0].excess_risk == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("loss", "norm"), [("hinge", "linf"), ("huber", "linf"), ("logistic", "l2")])
def test_the_attack_in_the_step_finds_the_closed_form(loss, norm):
    x, y, _, w = table(loss, 200, 6, 1)
    data = Dataset(x, y, x, y, loss=loss)
    exact, attacked = (Adversarial(data, 0.1, norm, bounds=bounds) for bounds in (None, (-50, 50)))
    assert (exact.exact, attacked.exact) == (True, False)
    expected = robust_losses(loss, norm, x, y, cp.Constant(w), 0.1).value.mean()
    risks = [jax.jit(Adversarial.evaluate)(task, jnp.asarray(w)).risk for task in (exact, attacked)]
    assert risks[0] == pytest.approx(expected, rel=1e-5)
    assert expected * 0.99 < risks[1] <= expected * (1 + 1e-5)


def test_robust_training_drops_weak_features_with_every_solver():
    task = Adversarial(GaussianMixture(20, 2.0), 0.3)
    curriculum = cl.design.ramp(task, "budget", 2, n=300, mu=0.05)
    exact = cl.run(curriculum, KEY)
    assert exact.converged.all()
    assert exact.excess_risk[-1] < 0.02
    descent = cl.run(curriculum, KEY, cl.Descent(optax.adam(optax.cosine_decay_schedule(0.1, 500)), 500))
    np.testing.assert_allclose(descent.params, exact.params, atol=0.02)
    assert cl.run(curriculum, KEY, cl.SGD()).error[-1] < 0.3
    assert np.sum(exact.params == 0) >= 10


@pytest.mark.slow
def test_adversarial_training_makes_a_softmax_model_robust():
    # One feature is reliable. Twenty are together more accurate, but an attack turns them all.
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1500)
    code = np.eye(3)[y]
    x = np.hstack(
        [
            2 * code + 0.5 * rng.normal(size=code.shape),
            np.tile(0.3 * code, 20) + 0.2 * rng.normal(size=(1500, 60)),
        ]
    )
    data, solver = (
        Dataset(x, y, loss="softmax"),
        cl.Descent(optax.adam, 300, batch_size=64, learning_rate=0.02),
    )
    plain, robust = (
        cl.run(cl.Curriculum([cl.Stage(Adversarial(data, b), 1000, 0.0)]), KEY, solver) for b in (0, 0.3)
    )
    assert Adversarial(data, 0.3).evaluate(plain.params).error > 0.6
    assert robust.error[0] < 0.15


@pytest.mark.parametrize(("norm", "reach"), [("linf", 0.2 * 3), ("l2", 0.2)])
def test_the_lipschitz_bound_uses_the_widened_inputs(norm, reach):
    task = Adversarial(cl.tasks.SphereRegression(np.ones(9), scale=2.0, loss="absolute"), 0.2, norm)
    bound = cl.bounds.lipschitz(radius=1.0, task=task, n=100, alpha=0.5, previous=0.0)
    assert bound == pytest.approx(2 * (2.0 + reach) / 10)
    x, y = task.sample(KEY, 500)
    slopes = jax.jit(jax.jacfwd(lambda w: task.training_loss(w, x, y, KEY)[0]))(jnp.arange(1.0, 10.0))
    assert 0.9 * task.lipschitz < np.linalg.norm(slopes, axis=1).max() <= task.lipschitz * (1 + 1e-5)


MIXTURE, IMAGES = GaussianMixture(3), Dataset(np.full((10, 2, 2), 255.0), np.arange(10) % 3, loss="softmax")


def run(task, solver=None):
    return cl.run(cl.Curriculum([cl.Stage(task, 5)]), KEY, solver)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Adversarial(MIXTURE, -0.1), "budget must not be negative"),
        (lambda: Adversarial(MIXTURE, 0.1, "l1"), "Use 'linf' or 'l2'"),
        (lambda: Adversarial(IMAGES, 0.1, bounds=(0, 1)), "outside the bounds"),
        (lambda: Adversarial(MIXTURE, 0.1, bounds=(0, 1)), "outside the bounds"),
        (lambda: Adversarial(Adversarial(MIXTURE, 0.1), 0.1), "already Adversarial"),
        (lambda: run(Adversarial(IMAGES, 0.1)), "no closed form"),
        (lambda: run(Adversarial(MIXTURE, 0.1), cl.Exact(radius=1.0)), "in a ball"),
        (lambda: run(Adversarial(GaussianMixture(5000), 0.1)), "up to 4,096 features"),
        (
            lambda: cl.Stage(Adversarial(GaussianMixture(3, loss="squared"), 0.1), 5, cl.LeaveOneOut([1.0])),
            "plain squared",
        ),
        (
            lambda: cl.bounds.smooth(radius=1, task=Adversarial(MIXTURE, 0.1), n=9, alpha=0.5, previous=0),
            "not smooth",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
