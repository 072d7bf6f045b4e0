import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import slow_except
from reference import LOSSES, cvxpy_solution, objective, real_problem

import cl_theory as cl

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
X, Y, ANCHOR, _ = real_problem("logistic", 80)
KEY = jax.random.key(0)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("loss", "double"),
    slow_except(
        [*((loss, False) for loss in LOSSES), ("logistic", True), ("absolute", True)],
        ("logistic", False),
        ("hinge", False),
    ),
)
def test_the_ball_agrees_with_cvxpy_and_the_gap_covers_the_error(loss, double):
    x, y, anchor, weights = real_problem(loss, 170)
    for mu, radius in [(0.0, 0.01), (0.0, 1.0), (0.0, 8.0), (0.05, 2.0), (1.0, 50.0)]:
        with jax.enable_x64(double):
            fit = jax.device_get(cl.solve(x, y, loss, mu, anchor, weights, radius, 1e-9 if double else None))
        best = cvxpy_solution(x, y, loss, mu, anchor, weights, radius)
        ours, least = (objective(w, x, y, loss, mu, anchor, weights) for w in (fit.params, best))
        assert fit.converged, (mu, radius, fit.gap)
        assert fit.gap <= (1e-9 if double else max(2e-5, 4e-6 * least))
        assert ours - least <= fit.gap + 1e-9
        assert np.linalg.norm(fit.params - anchor) <= radius + (1e-12 if double else 2e-6)


def test_radii_of_zero_and_infinity_and_bad_lanes():
    radii, mus = jnp.array([0, jnp.inf, 1, -1, jnp.nan, jnp.inf]), jnp.array([0, 0.1, jnp.inf, 1, 1, 0])
    fits = jax.vmap(lambda radius, mu: cl.solve(X, Y, mu=mu, anchor=ANCHOR, radius=radius))(radii, mus)
    assert fits.converged.tolist() == [True] * 3 + [False] * 3
    np.testing.assert_array_equal(fits.params[::2][:2], [ANCHOR] * 2)
    free = cvxpy_solution(X, Y, "logistic", 0.1, ANCHOR, np.ones(80))
    assert np.linalg.norm(fits.params[1] - free) <= np.sqrt(2 * fits.gap[1] / 0.1)
    for radius, message in [(-1.0, "radius must not be negative"), (np.inf, "mu = 0")]:
        with pytest.raises(ValueError, match=message):
            cl.solve(X, Y, mu=0.0, radius=radius)


@pytest.mark.slow
def test_projected_descent_finds_the_certified_solution():
    curriculum = cl.Curriculum([cl.Stage(cl.tasks.Dataset(X, Y, X, Y), 80, mu=0.0)])
    exact = cl.run(curriculum, KEY, cl.Exact(radius=1.0), init=ANCHOR)
    descent = cl.run(curriculum, KEY, cl.Descent(optax.sgd(0.1), 1000, radius=1.0, tol=1e-4), init=ANCHOR)
    assert np.linalg.norm(exact.params - ANCHOR) == pytest.approx(1.0, abs=1e-4)
    np.testing.assert_allclose(descent.params, exact.params, atol=2e-3)
    assert descent.converged.all()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Wave:
    """Fit the frequency of sin(3x), which has many local minima."""

    loss = "squared"

    def init(self, key):
        return jnp.array([-2.0])

    def predict(self, params, x):
        return jnp.sin(x @ params)

    def sample(self, key, n):
        x = jnp.linspace(0, 6, n)[:, None]
        return x, jnp.sin(3 * x[:, 0])

    def evaluate(self, params):
        return cl.tasks.Score(*[jnp.abs(params[0] - 3)] * 3)


def test_restarts_find_the_best_in_the_ball_where_one_descent_does_not():
    def fitted(radius, restarts):
        solver = cl.Descent(optax.sgd(0.05), 200, radius=radius, restarts=restarts)
        result = cl.run(cl.Curriculum([cl.Stage(Wave(), 50, 0.0)]), KEY, solver)
        assert np.isnan(result.gap).all()
        return result.params[0]

    x, y = Wave().sample(KEY, 50)
    for radius in (4.0, 6.0):
        grid = np.linspace(-2 - radius, -2 + radius, 20_001)
        best = grid[np.mean((np.sin(grid * np.asarray(x)) - np.asarray(y)[:, None]) ** 2, axis=0).argmin()]
        assert fitted(radius, 63) == pytest.approx(best, abs=2e-3)
    assert abs(fitted(6.0, 0) - 3) > 1
    with pytest.raises(ValueError, match="linear model"):
        cl.run(cl.Curriculum([cl.Stage(Wave(), 50)]), KEY)
    with pytest.raises(ValueError, match="radius"):
        cl.Descent(optax.sgd(0.1), restarts=4)
