"""The rescaled and curvature anchors, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import losses
from scipy import optimize, special

import cl_theory as cl

KEY, N, DIM = jax.random.key(3), 12, 4


def examples(curriculum):
    """What each stage draws."""
    drawn = (stage.task.sample(jax.random.fold_in(KEY, i), stage.n) for i, stage in enumerate(curriculum))
    return [(np.asarray(x, float), np.asarray(y, float)) for x, y in drawn]


def regression(*optimum):
    return cl.tasks.LinearRegression(np.array(optimum), noise=0.3)


def drifting(mu, anchor):
    return cl.Curriculum(cl.Stage(regression(1.0, t, -t, 2), N, mu, anchor=anchor) for t in (0.0, 1.0, 2.0))


def pooled_ridge(stages, mu, decay):
    weights = np.repeat(decay ** np.arange(len(stages))[::-1], N)
    x, y = map(np.concatenate, zip(*stages, strict=True))
    return np.linalg.solve(x.T * weights @ x + N * mu * np.eye(DIM), x.T * weights @ y)


def test_the_curvature_anchor_is_weighted_pooling_for_the_squared_loss(float64):
    stages, grid = examples(drifting(1.0, None)), {"decay": [0.0, 0.6, 1.0], "mu": [0.01, 1.0]}
    build = lambda decay, mu: drifting(mu, cl.Curvature(decay))  # noqa: E731
    swept = cl.sweep(build, grid, [3], solver=cl.Exact(tol=1e-12), keep_params=True, chunk_size=1)
    for decay in grid["decay"]:
        for mu in grid["mu"]:
            found = swept["params"].sel(decay=decay, mu=mu, seed=3, stage=2)
            np.testing.assert_allclose(found, pooled_ridge(stages, mu, decay), atol=1e-6)


@pytest.mark.slow
def test_the_curvature_anchor_has_the_derivative_of_weighted_pooling(float64):
    stages = examples(drifting(1.0, None))

    def total(decay):
        return cl.run(drifting(0.1, cl.Curvature(decay)), KEY, cl.Exact(tol=1e-12)).params.sum()

    above, below = (pooled_ridge(stages, 0.1, 0.6 + step).sum() for step in (1e-5, -1e-5))
    assert jax.jvp(total, (0.6,), (1.0,))[1] == pytest.approx((above - below) / 2e-5, rel=1e-5)


def test_the_curvature_anchor_uses_softmaxs_whole_hessian():
    rng, mu, decay = np.random.default_rng(0), 0.05, 0.8
    x, y = rng.normal(size=(2, 40, DIM)), rng.integers(3, size=(2, 40))
    tasks = [cl.tasks.Dataset(a, b, a, b, loss="softmax") for a, b in zip(x, y, strict=True)]
    curriculum = cl.Curriculum(cl.Stage(task, 30, mu, anchor=cl.Curvature(decay)) for task in tasks)
    result, ((x0, _), (x1, y1)) = cl.run(curriculum, KEY), examples(curriculum)

    a = np.asarray(result.stage_params[0], float)
    chances = special.softmax(x0 @ a, axis=1)
    hessian = sum(
        np.kron(np.outer(r, r), np.diag(p) - np.outer(p, p)) for r, p in zip(x0, chances, strict=True)
    )

    def objective(w):
        offset = w - a.ravel()
        penalty = mu / 2 * np.sum((w - decay * a.ravel()) ** 2) + decay / 60 * offset @ hessian @ offset
        return losses("softmax", x1 @ w.reshape(a.shape), y1).mean() + penalty

    least = optimize.minimize(objective, a.ravel(), tol=1e-10).fun
    assert objective(np.ravel(result.params).astype(float)) - least <= result.gap[1] + 1e-7 <= 1.1e-5


@pytest.mark.parametrize(("sign", "expected"), [(1, 1.0), (-1, 0.0)])
def test_the_rescaled_anchor_has_the_least_error_when_rows_are_left_out(sign, expected):
    mus, scales = [0.03, 0.3, 3.0], [0.0, 0.5, 1.0]
    target = cl.Stage(regression(2.0, 1, -1, 2), N, cl.LeaveOneOut(mus), anchor=cl.Rescaled(scales))
    start = sign * np.array([2.0, 1, -1, 2])
    result, ((x, y),) = cl.run(cl.Curriculum([target]), KEY, init=start), examples([target])

    def fit(rows, mu, a):
        return a + np.linalg.solve(x[rows].T @ x[rows] + N * mu * np.eye(DIM), x[rows].T @ (y - x @ a)[rows])

    def error(pair):
        return sum((y[i] - x[i] @ fit(np.arange(N) != i, pair[0], pair[1] * start)) ** 2 for i in range(N))

    mu, scale = min(((mu, scale) for mu in mus for scale in scales), key=error)
    assert (result.stage_mu[0], result.anchor_scale[0], scale) == pytest.approx((mu, scale, expected))
    np.testing.assert_allclose(result.params, fit(slice(None), mu, scale * start), atol=0.02)


@pytest.mark.slow
def test_cross_validating_the_scale_undoes_a_bad_curriculum():
    def build(angle, anchor):
        source = cl.tasks.GaussianMixture(10, margin=3.0, noise=0.5, angle=angle)
        return cl.Curriculum(
            [cl.Stage(cl.tasks.GaussianMixture(10), 60, 3.0, anchor=anchor)]
        ), source.optimum / 10

    outcomes = {}
    for angle in (0.0, 180.0):
        curriculum, start = build(angle, cl.Rescaled())
        outcomes[angle] = cl.run(curriculum, KEY, init=start)
    assert outcomes[0.0].anchor_scale[0] >= 0.5
    assert outcomes[180.0].anchor_scale[0] == 0
    assert outcomes[180.0].error[0] < 0.25  # The anchor itself is wrong on 84%.


def test_one_scale_suits_any_solver():
    stage = cl.Stage(regression(1.0, 1, 1, 1), N, np.inf, anchor=cl.Rescaled(0.25))
    result = cl.run(cl.Curriculum([stage]), KEY, cl.Descent(optax.sgd(0.1), 1), init=np.full(DIM, 8.0))
    np.testing.assert_array_equal(result.params, np.full(DIM, 2.0))


HINGE = cl.tasks.GaussianMixture(DIM, loss="hinge")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cl.Curvature(1.5), "at most 1"),
        (lambda: cl.Rescaled([-1.0]), "negative"),
        (lambda: cl.Stage(HINGE, 5, anchor=np.zeros(DIM)), "as init"),
        (lambda: cl.Curriculum([cl.Stage(HINGE, 5, anchor=cl.Curvature())]), "smooth loss"),
        (lambda: drifting(cl.LeaveOneOut([1.0]), cl.Curvature()), "as a number"),
        (lambda: cl.run(drifting(1.0, cl.Curvature()), KEY, cl.SGD()), "add_curvature_penalty"),
        (lambda: cl.run(drifting(1.0, cl.Rescaled()), KEY, cl.SGD()), "one scale"),
        (
            lambda: cl.optim.reanchor(cl.optim.add_anchor_penalty(1.0).init(1.0), 1.0, curvature=1.0),
            "no curvature",
        ),
    ],
)
def test_an_anchor_that_cannot_work_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("loss", ["softmax", "logistic"])
def test_the_curvature_diagonal_is_that_of_the_gauss_newton_matrix(loss):
    rng, outputs = np.random.default_rng(1), (3,) if loss == "softmax" else ()
    params = {"in": rng.normal(size=(DIM, 5)), "out": rng.normal(size=(5, *outputs))}
    flat, unravel = jax.flatten_util.ravel_pytree(params)
    x, y = jnp.asarray(rng.normal(size=(21, DIM))), jnp.asarray(rng.integers(2, size=21))

    def predict(params, x):
        return jnp.matmul(
            jnp.tanh(jnp.matmul(x, params["in"], precision="highest")), params["out"], precision="highest"
        )

    def linearised(w):
        p = sum(jax.jvp(lambda w: predict(unravel(w), x), (flat,), (w - flat,)))
        if loss == "softmax":
            return optax.softmax_cross_entropy_with_integer_labels(p, y).mean()
        return optax.sigmoid_binary_cross_entropy(p, y).mean()

    found = jax.flatten_util.ravel_pytree(cl.optim.curvature_diagonal(predict, unravel(flat), x, y, loss))[0]
    np.testing.assert_allclose(found, np.diag(jax.jit(jax.hessian(linearised))(flat)), rtol=1e-3, atol=1e-6)


def test_the_diagonal_anchor_pools_stages_whose_hessians_are_diagonal():
    sizes, optima, decay = (
        np.array([[2.0, 0.1], [0.5, 1.0], [0.3, 0.3]]),
        np.array([[1, 5], [-2, 0], [4, 1]]),
        0.5,
    )
    optimizer = optax.chain(cl.optim.add_curvature_penalty(), optax.sgd(0.4))

    @jax.jit
    def stage(carry, size, optimum):
        def step(_, carry):
            updates, state = optimizer.update(size * (carry[0] - optimum), carry[1], carry[0])
            return carry[0] + updates, state

        w, state = jax.lax.fori_loop(0, 500, step, carry)
        return w, cl.optim.reanchor(state, w, curvature=size, decay=decay)

    carry = jnp.zeros(2), optimizer.init(jnp.zeros(2))
    for pair in zip(sizes, optima, strict=True):
        carry = stage(carry, *pair)
    weights = sizes * decay ** np.array([[2], [1], [0]])
    np.testing.assert_allclose(carry[0], np.average(optima, axis=0, weights=weights), rtol=1e-4)
