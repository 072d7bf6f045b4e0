import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import slow_except
from reference import LOSSES, real_problem

import cl_theory as cl

pytestmark = pytest.mark.usefixtures("float64")
KEY = jax.random.key(0)


def assert_matches_differences(function, inputs, step=1e-5):
    """Compare the gradient with central differences, along one random direction for each input."""
    rng = np.random.default_rng(0)
    both = jax.jit(jax.value_and_grad(function))
    gradient = both(inputs)[1]
    for name, value in inputs.items():
        direction = rng.normal(size=np.shape(value)) * np.abs(value).mean()
        direction = direction + direction.T if name == "covariance" else direction
        above, below = (both(inputs | {name: value + sign * step * direction})[0] for sign in (1, -1))
        expected = float(above - below) / (2 * step)
        assert np.sum(gradient[name] * direction) == pytest.approx(expected, rel=1e-4, abs=1e-7), name


def solve_inputs(loss, rows):
    x, y, anchor, weights = real_problem(loss, rows, seed=1)
    inputs = {"x": x, "anchor": anchor / 3, "weights": weights + 0.1, "mu": np.float64(0.05)}
    fixed = {} if loss in ("squared", "absolute", "huber") else {"y": y}
    probe = np.random.default_rng(1).normal(size=anchor.shape)
    return inputs | ({} if fixed else {"y": y}), lambda given: jnp.sum(
        probe * cl.solve(loss=loss, tol=1e-14, **fixed, **given).params
    )


@pytest.mark.parametrize(
    ("loss", "rows"),
    slow_except(
        [*((loss, 60) for loss in LOSSES), ("softmax", 9), ("squared", 9), ("hinge", 9)],
        ("logistic", 60),
        ("softmax", 60),
        ("hinge", 60),
        ("squared", 9),
    ),
)
def test_gradients_of_solve_match_central_differences(loss, rows):
    inputs, function = solve_inputs(loss, rows)
    assert_matches_differences(function, inputs)


@pytest.mark.parametrize("loss", slow_except(["logistic", "absolute"], "logistic"))
def test_gradients_in_a_ball(loss):
    inputs, function = solve_inputs(loss, 60)
    assert_matches_differences(function, inputs | {"radius": np.float64(0.5)}, step=1e-4)


@pytest.mark.slow
def test_kinked_gradients_do_not_need_a_tight_tolerance():
    x = np.random.default_rng(0).normal(size=(24, 200, 11))
    x, y = x[..., 1:], np.sign(x[..., 0] + x[..., 1])

    def gradient(x, y, tol):
        return jax.grad(lambda a: cl.solve(x, y, "hinge", 0.01, a, tol=tol).params.sum())(jnp.zeros(10))

    loose, tight = (jax.vmap(gradient, (0, 0, None))(x, y, tol) for tol in (1e-4, 1e-12))
    np.testing.assert_allclose(loose, tight, atol=1e-8)


@pytest.mark.slow
def test_repeated_rows_at_the_kink_count_once():
    def hinge(anchor, copies):
        x, y, _, _ = real_problem("hinge", 30)
        return cl.solve(np.tile(x, (copies, 1)), np.tile(y, copies), "hinge", 0.1, anchor, tol=1e-12).params

    once, twice = (jax.jacfwd(hinge)(jnp.zeros(31), copies) for copies in (1, 2))
    np.testing.assert_allclose(twice, once, atol=1e-8)
    np.testing.assert_allclose(once @ once, once, atol=1e-8)
    assert 0 < np.trace(once) < 30


def test_a_path_has_the_ridge_solutions_first_and_second_derivatives():
    x, y, anchor, _ = real_problem("squared", 40)

    def ours(mus):
        return jnp.sum(cl.solve_path(x, y, "squared", mus, anchor, tol=1e-20).params ** 2)

    def closed_form(mus):
        ridge = jax.vmap(
            lambda mu: jnp.linalg.solve(x.T @ x / 40 + mu * np.eye(11), x.T @ (y - x @ anchor) / 40)
        )
        return jnp.sum((anchor + ridge(mus)) ** 2)

    mus = jnp.array([0.1, 3.0])
    np.testing.assert_allclose(
        *(jax.jit(jax.hessian(f))(mus) for f in (ours, closed_form)), rtol=1e-6, atol=1e-12
    )
    np.testing.assert_allclose(
        jax.jit(jax.grad(ours))(np.array([0.1, np.inf])),
        [jax.jit(jax.grad(closed_form))(mus)[0], 0],
        rtol=1e-7,
    )
    with pytest.raises(NotImplementedError, match="smooth loss"):
        jax.make_jaxpr(jax.hessian(lambda mu: cl.solve(x, y, "absolute", mu).params.sum()))(0.1)


@pytest.mark.parametrize("loss", slow_except(["logistic", "hinge"], "logistic"))
def test_gradients_through_three_stages(loss):
    def final_risk(given):
        tasks = [
            cl.tasks.GaussianMixture(6, given["margins"][t], given["noise"], given["angle"] * t, loss)
            for t in range(3)
        ]
        stages = map(cl.Stage, tasks, (30, 20, 12), given["mus"])
        return cl.run(cl.Curriculum(stages), KEY, cl.Exact(tol=1e-14), init=given["init"]).excess_risk[-1]

    inputs = {
        "mus": [0.1, 0.5, 1.0],
        "margins": [2.0, 1.5, 1.0],
        "noise": 1.1,
        "angle": 20.0,
        "init": [0.1] * 6,
    }
    assert_matches_differences(final_risk, {name: np.array(value) for name, value in inputs.items()})


def test_gradients_reach_a_regression_task_and_a_table():
    x, y, optimum, _ = real_problem("squared", 40)

    def final_risk(given):
        source = cl.tasks.LinearRegression(given["optimum"], given["covariance"], given["noise"])
        stages = [
            cl.Stage(source, 20, 0.2),
            cl.Stage(cl.tasks.Dataset(given["x"], y, loss="squared"), 15, 0.5),
        ]
        return cl.run(cl.Curriculum(stages), KEY, cl.Exact(tol=1e-18)).risk[-1]

    assert_matches_differences(
        final_risk, {"optimum": optimum, "covariance": np.eye(11), "noise": np.array(0.5), "x": x}
    )


@pytest.mark.parametrize("loss", slow_except(["logistic", "hinge"], "hinge"))
def test_float32_gradients_at_the_default_tolerance_are_close(loss):
    x, y, anchor, _ = real_problem(loss, 60, seed=1)

    def gradient(dtype, tol):
        return jax.grad(lambda a: jnp.sum(cl.solve(x.astype(dtype), y, loss, 0.3, a, tol=tol).params ** 2))(
            anchor / 3
        )

    exact = gradient(np.float64, 1e-13)
    assert np.linalg.norm(gradient(np.float32, None) - exact) < 0.02 * np.linalg.norm(exact)
