"""Descent's options and the controls, against closed forms and loops written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model, model_selection

import cl_theory as cl
from cl_theory._curriculum.draws import part_key
from cl_theory.tasks._shuffle import in_epochs

KEY = jax.random.key(0)


def squared_loss(w, rows, key):
    return (w["a"] - rows) ** 2 / 2 + (w["b"] - rows) ** 2 / 2


def zeros(key):
    return {"a": 0.0, "b": 0.0}


def towards(centre, n=10, mu=0.0, **more):
    rows = np.full(n, centre, np.float32)
    return cl.Stage(cl.tasks.FromLoss(squared_loss, zeros, rows, rows), n, mu, **more)


def test_one_schedule_and_adams_moments_go_on_across_the_stages():
    optimizer, w = optax.adam(optax.linear_schedule(0.3, 0.0, 20)), 0.0
    state = optimizer.init(w)
    for centre in [1.0] * 10 + [-1.0] * 10:
        update, state = optimizer.update(w - centre, state)
        w += update
    curriculum = cl.Curriculum([towards(1.0), cl.Stage(towards(5.0).task, 0), towards(-1.0)])
    for carry in (True, False):
        found = cl.run(curriculum, KEY, cl.Descent(optimizer, 10, carry_state=carry)).params["a"]
        assert (found == pytest.approx(float(w), abs=1e-5)) == carry


@pytest.mark.parametrize(
    "other", [cl.Descent(optax.sgd(0.1), 5), cl.Descent(optax.yogi, 5, learning_rate=0.1)]
)
def test_a_state_is_not_carried_from_another_optimiser(other, compilations):
    curriculum = cl.Curriculum([towards(1.0, solver=other), towards(2.0)])
    with pytest.raises(ValueError, match="stages 0 and 1 have different ones"):
        cl.train(curriculum, KEY, cl.Descent(optax.adam, 5, learning_rate=0.1, carry_state=True))
    assert compilations == []


def test_early_stopping_keeps_the_step_that_is_best_on_rows_it_never_trains_on():
    def loss(w, rows, key):
        return (w - rows) ** 2 / 2

    order = cl.tasks.FromLoss(loss, lambda key: 0.0, np.arange(10.0), np.arange(10.0)).sample(
        part_key(KEY, 0), 10
    )[0]
    rows = np.ones(10)
    rows[np.asarray(order[8:], int)] = 0.4
    curriculum = cl.Curriculum([cl.Stage(cl.tasks.FromLoss(loss, lambda key: 0.0, rows, rows), 10, 0.0)])
    for batch_size in (None, 4):
        solver = cl.Descent(optax.sgd(0.1), 30, batch_size=batch_size, validation=0.2)
        assert cl.run(curriculum, KEY, solver).params == pytest.approx(1 - 0.9**5)


@given(size=st.integers(1, 20), seed=st.integers(0, 99))
def test_each_epoch_is_another_permutation(size, seed):
    epochs = np.asarray(jax.jit(in_epochs)(jax.random.key(seed), jnp.arange(200, dtype="uint32"), size))
    epochs = epochs[: 200 // size * size].reshape(-1, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 10 or len(np.unique(epochs, axis=0)) == len(epochs)


def test_without_replacement_every_row_is_seen_equally_often():
    task = cl.tasks.FromLoss(
        lambda w, rows, key: -w[rows], lambda key: jnp.zeros(10), np.arange(10), np.arange(10)
    )
    solver = cl.Descent(optax.sgd(4.0), 15, batch_size=4, replace=False)
    np.testing.assert_array_equal(cl.run(cl.Curriculum([cl.Stage(task, 10, 0.0)]), KEY, solver).params, 6)


@pytest.mark.parametrize("strengths", [{"a": 0.0, "b": 3.0}, lambda path: 3.0 * (path == "b")])
def test_each_leaf_has_its_strength(strengths):
    found = cl.run(
        cl.Curriculum([towards(1.0, mu=0.5, strengths=strengths)]), KEY, cl.Descent(optax.sgd(0.3), 60)
    ).params
    assert found == pytest.approx({"a": 1.0, "b": 1 / 2.5}, abs=1e-5)
    with pytest.raises(ValueError, match="which are a, b"):
        towards(1.0, strengths={"c": 1.0})


def test_the_controls_make_as_many_updates_and_weigh_the_stages_as_they_say():
    long = cl.Descent(optax.sgd, 600, learning_rate=0.002)
    curriculum = cl.Curriculum([towards(-4.0, n=20), towards(8.0, solver=long), towards(1.0)])
    solver = cl.Descent(optax.sgd, 200, learning_rate=0.002)

    def end(control):
        return float(cl.run(control, KEY, solver).params["a"])

    def after(*legs, w=0.0):
        for centre, steps in legs:
            w = centre + (w - centre) * 0.998**steps
        return pytest.approx(w, abs=0.02)

    assert end(curriculum.target_only(equal_steps=False)) == after((1, 200))
    assert end(curriculum.target_only()) == after((1, 1000))
    assert end(curriculum.sources_only()) == after((-4, 200), (8, 800))
    assert end(curriculum.reversed()) == after((8, 600), (-4, 200), (1, 200))
    assert end(curriculum.mixed()) == after((0.2 * -4 + 0.6 * 8 + 0.2 * 1, 1000))
    assert end(curriculum.pooled(decay=0.5)) == after(((5 * -4 + 5 * 8 + 10 * 1) / 20, 1000))


def examples(task, position, n):
    return tuple(np.asarray(each, float) for each in task.sample(part_key(KEY, position), n))


def test_recency_pooling_and_reordering_keep_each_stages_own_examples():
    tasks = [cl.tasks.LinearRegression(np.array([1.0, slope])) for slope in (0.0, 1.0, 2.0)]
    curriculum = cl.Curriculum(
        cl.Stage(task, 10, mu) for task, mu in zip(tasks, (0.1, 2.0, 0.5), strict=True)
    )
    data = [examples(task, position, 10) for position, task in enumerate(tasks)]
    (x, y), weights = map(np.concatenate, zip(*data, strict=True)), np.repeat([0.09, 0.3, 1], 10)
    peer = linear_model.Ridge(0.5 * weights.sum(), fit_intercept=False).fit(x, y, weights).coef_
    np.testing.assert_allclose(cl.run(curriculum.pooled(decay=0.3), KEY).params, peer, atol=5e-3)
    noisy = cl.Descent(optax.sgd(optax.linear_schedule(0.05, 0, 3000)), 3000, batch_size=16)
    np.testing.assert_allclose(cl.run(curriculum.pooled(decay=0.3), KEY, noisy).params, peer, atol=0.03)

    w = np.zeros(2)
    for (x, y), mu in zip([data[1], data[0], data[2]], (0.1, 2.0, 0.5), strict=True):
        w = w + linear_model.Ridge(10 * mu, fit_intercept=False).fit(x, y - x @ w).coef_
    np.testing.assert_allclose(cl.run(curriculum.reversed(), KEY).params, w, atol=5e-3)
    orders = {tuple(stage.position for stage in curriculum.shuffled(seed)) for seed in range(9)}
    assert orders == {(1, 0, 2)}


@pytest.mark.parametrize(
    "solver", [cl.Exact(), pytest.param(cl.Descent(optax.sgd(0.15), 400), marks=pytest.mark.slow)]
)
def test_cross_validation_chooses_what_scikit_learn_does(solver):
    task, mus = cl.tasks.GaussianMixture(10, margin=0.7), [0.003, 0.03, 0.3, 3.0]
    x, y = examples(task, 0, 40)
    grid = {"C": [1 / (32 * mu) for mu in mus]}
    folds = model_selection.PredefinedSplit(np.arange(40) % 5)
    peer = model_selection.GridSearchCV(
        linear_model.LogisticRegression(fit_intercept=False), grid, scoring="neg_log_loss", cv=folds
    )
    best = peer.fit(x, y).best_index_
    assert 0 < best < 3
    assert cl.run(
        cl.Curriculum([cl.Stage(task, 40, cl.CrossValidated(mus))]), KEY, solver
    ).stage_mu == np.float32(mus[best])


@pytest.mark.slow
def test_a_stage_with_compares_options_blends_decays_and_prices_a_scale():
    near, far = (cl.tasks.LinearRegression(np.full(8, slope), noise=0.5) for slope in (1.0, -1.0))

    def scale(source, anchor):
        return float(
            cl.run(
                cl.Curriculum([cl.Stage(source, 100, 0.01), cl.Stage(near, 16, 0.1, anchor=anchor)]), KEY
            ).anchor_scale[1]
        )

    decays = cl.Curvature([0.0, 0.5, 1.0])
    assert scale(far, decays) < 0.01 < 0.5 < scale(near, decays) < 1
    assert [scale(near, cl.Rescaled(penalty=price)) > 0 for price in (1.0, 1000.0)] == [True, False]
