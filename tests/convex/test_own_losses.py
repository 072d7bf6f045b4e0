import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import cl_theory as cl
from cl_theory._store.fingerprint import fingerprint

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y, ANCHOR = X.sum(axis=1) + RNG.standard_t(2, 40), np.array([0.5, -1.0, 2.0])
SOFT = cl.losses.smooth("soft", lambda p, y: jnp.hypot(1, p - y) - 1, smoothness=1, lipschitz=1)


def test_a_smooth_loss_meets_its_gap_against_scipy_and_has_derivatives():
    def best(mu):
        def objective(w):
            return np.mean(np.hypot(1, X @ w - Y) - 1) + mu / 2 * np.sum((w - ANCHOR) ** 2)

        return objective, optimize.minimize(objective, ANCHOR, jac="3-point", tol=1e-10)

    def solved(mu):
        fit = cl.solve(X, Y, SOFT, mu, ANCHOR, tol=1e-9)
        return fit.params, fit

    _, slope, fit = jax.jvp(solved, (0.1,), (1.0,), has_aux=True)
    objective, reference = best(0.1)
    assert fit.converged
    assert objective(np.asarray(fit.params, float)) - reference.fun <= fit.gap
    np.testing.assert_allclose(slope, (best(0.101)[1].x - best(0.099)[1].x) / 0.002, rtol=0.01)


def test_the_pinball_loss_meets_its_gap_against_cvxpy():
    import cvxpy as cp

    fit, w = cl.solve(X, Y, cl.losses.kinked("q90", below=0.9, above=0.1), 0.1, ANCHOR), cp.Variable(3)
    objective = cp.sum(cp.maximum(0.9 * (Y - X @ w), 0.1 * (X @ w - Y))) / 40 + 0.05 * cp.sum_squares(
        w - ANCHOR
    )
    least = cp.Problem(cp.Minimize(objective)).solve("CLARABEL")
    w.value = np.asarray(fit.params, float)
    assert fit.converged
    assert objective.value - least <= fit.gap + 1e-8


@pytest.mark.slow
def test_a_copy_of_a_built_in_loss_gives_its_curriculum():
    copy = cl.losses.smooth("copy", lambda p, y: jax.nn.softplus(-y * p), smoothness=0.25, labels="binary")
    task = cl.tasks.Dataset(X, Y > 0, loss=copy)
    result = cl.run(
        cl.Curriculum([cl.Stage(task, 28, 0.1), cl.Stage(task, 28, 0.1)]).pooled(), jax.random.key(0)
    )
    np.testing.assert_allclose(result.params, cl.solve(task.x, task.y, "logistic", 0.1).params, atol=0.02)
    assert task.smoothness == pytest.approx(0.25 * np.max(np.sum(np.square(task.x), axis=1)))


def test_a_store_knows_a_loss_by_its_definition():
    def digest(below):
        return fingerprint({"it": cl.losses.kinked("q", below=below, above=1)})["data"]

    assert digest(1) == digest(1.0) != digest(2)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda p, y: jnp.abs(p - y), "for a kink"),
        (lambda p, y: (p - y) ** 2, "up to 2, above its smoothness"),
        (lambda p, y: 1 - jnp.cos(p - y), "not convex"),
        (lambda p, y: (p - y) ** 2 / 2 - 1, "negative"),
        (lambda p, y: jnp.log1p(jnp.exp(4 * p)) / 4, "not finite"),
        (lambda p, y: (p - y) ** 2 / 2, "Raise lipschitz"),
        (lambda p, y: jnp.sum(p * y), "one loss for each entry"),
    ],
)
def test_a_loss_that_would_void_the_certificate_is_refused(value, message):
    with pytest.raises(ValueError, match=message):
        cl.losses.smooth("mine", value, smoothness=1, lipschitz=1)


def test_what_needs_a_built_in_loss_says_so():
    task = cl.tasks.Adversarial(cl.tasks.Dataset(X, Y, loss=SOFT), 0.1)
    with pytest.raises(ValueError, match=r"Use cl\.Descent"):
        cl.run(cl.Curriculum([cl.Stage(task, 10)]), jax.random.key(0))
    with pytest.raises(ValueError, match="built-in loss by name"):
        cl.compare([(X, Y), (X, Y)], SOFT)
    with pytest.raises(ValueError, match="cannot be named"):
        cl.losses.kinked("squared", below=1, above=1)
