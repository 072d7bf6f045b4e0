import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import objective

import cl_theory as cl
from cl_theory._core.losses import get_loss
from cl_theory._solvers import tuning
from cl_theory.tasks import Dataset, GaussianMixture, LinearRegression

KEY = jax.random.key(3)
EASY, HARD = GaussianMixture(8, 3.0, 0.5), GaussianMixture(8, 1.0, 1.0, angle=20)
TWO = cl.Curriculum([cl.Stage(EASY, 30, 0.1), cl.Stage(HARD, 20, 1.0)])
TIGHT = cl.Exact(tol=1e-14)
RNG = np.random.default_rng(0)


def examples(task, position, n):
    return tuple(map(np.asarray, task.sample(jax.random.fold_in(KEY, position), n)))


def ridge(x, y, mu, anchor, n=None):
    n = n or len(x)
    return anchor + np.linalg.solve(x.T @ x / n + mu * np.eye(x.shape[1]), x.T @ (y - x @ anchor) / n)


def table(rows):
    x = RNG.normal(size=(rows, 5))
    return Dataset(x, x.sum(1) + RNG.normal(size=rows), loss="squared")


def test_mixed_stages_follow_the_closed_form(float64):
    laws = [LinearRegression(RNG.normal(size=5), noise=0.3) for _ in range(3)]
    tasks = [laws[0], table(40), laws[1], table(25), laws[2], laws[0]]
    sizes, mus = [12, 28, 0, 3, 40, 9], [0.1, 1.0, 1.0, 0.5, np.inf, 0.2]
    result = cl.run(cl.Curriculum(map(cl.Stage, tasks, sizes, mus)), KEY, TIGHT, init=np.ones(5))
    w = np.ones(5)
    for position, (task, n, mu) in enumerate(zip(tasks, sizes, mus, strict=True)):
        if n and mu < np.inf:
            w = ridge(*examples(task, position, n), mu, w)
        np.testing.assert_allclose(result.stage_params[position], w, atol=1e-6)
        scores = [result.error[position], result.risk[position], result.excess_risk[position]]
        np.testing.assert_allclose(scores, task.evaluate(w), atol=1e-5)
    np.testing.assert_array_equal(result.params, result.stage_params[-1])
    assert result.converged.all()
    assert result.stage_mu.tolist() == [0.1, 1.0, np.inf, 0.5, np.inf, 0.2]


def test_controls_see_the_curriculums_own_examples(float64):
    a, b = LinearRegression(np.ones(5)), LinearRegression(np.arange(5.0))
    curriculum = cl.Curriculum([cl.Stage(a, 12, 0.1), cl.Stage(b, 7, 0.5)])
    first, second = examples(a, 0, 12), examples(b, 1, 7)
    both = map(np.concatenate, zip(first, second, strict=True))
    for control, (x, y), mu in [
        (curriculum.target_only(), second, 0.5),
        (curriculum.sources_only(), first, 0.1),
        (curriculum.pooled().pooled(), both, 0.5),
    ]:
        result, expected = cl.run(control, KEY, TIGHT), ridge(x, y, mu, np.zeros(5))
        np.testing.assert_allclose(result.params, expected, atol=1e-6)
        assert result.error[-1] == pytest.approx(float(b.evaluate(expected).error), abs=1e-5)


def test_run_works_under_jit_and_vmap_over_keys_and_numbers():
    def final(margin, mu, key):
        stages = [cl.Stage(EASY, 30, 0.1), cl.Stage(dataclasses.replace(HARD, margin=margin), 20, mu)]
        return cl.run(cl.Curriculum(stages), key)

    batch = jax.jit(jax.vmap(final))(jnp.array([1.0, 2.0, jnp.nan]), jnp.ones(3), jnp.stack([KEY] * 3))
    np.testing.assert_allclose(batch.params[0], cl.run(TWO, KEY).params, atol=1e-4)
    assert batch.error[1, 1] < batch.error[0, 1]
    assert batch.converged[:, 1].tolist() == [True, True, False]


def test_changing_numbers_does_not_compile_again(compilations):
    cl.run(TWO, KEY)
    compilations.clear()
    cl.run(
        cl.Curriculum([cl.Stage(HARD, 30, 2), cl.Stage(GaussianMixture(8, np.float32(2), 3), 11, 0.3)]), KEY
    )
    assert compilations == []


@pytest.mark.parametrize("arm", [lambda curriculum: curriculum, cl.Curriculum.pooled], ids=["own", "pooled"])
def test_a_nearby_n_and_a_table_of_about_the_same_size_compile_nothing(arm, compilations):
    law = LinearRegression(np.ones(5))
    cl.run(arm(cl.Curriculum([cl.Stage(law, 100), cl.Stage(table(150), 100)])), KEY)
    compilations.clear()
    cl.run(arm(cl.Curriculum([cl.Stage(law, 101), cl.Stage(table(160), 101)])), KEY)
    assert compilations == []


def test_another_number_of_steps_compiles_nothing_and_can_be_differentiated_under_jit(compilations):
    task = LinearRegression(np.ones(5))
    curriculum, (x, y) = cl.Curriculum([cl.Stage(task, 20, 0.5)]), examples(task, 0, 20)

    def ours(rate, steps):
        return cl.run(curriculum, KEY, cl.Descent(optax.sgd, steps, learning_rate=rate)).params

    def closed_form(rate, steps):
        contraction = np.eye(5) - rate * (np.float64(x.T @ x) / 20 + 0.5 * np.eye(5))
        return (np.eye(5) - np.linalg.matrix_power(contraction, steps)) @ ridge(x, y, 0.5, np.zeros(5))

    shorter = ours(0.002, 200)
    compilations.clear()
    longer = ours(0.002, 201)
    assert compilations == []
    np.testing.assert_allclose([shorter, longer], [closed_form(0.002, n) for n in (200, 201)], atol=1e-5)
    slope = (closed_form(0.002 + 1e-7, 201) - closed_form(0.002 - 1e-7, 201)).sum() / 2e-7
    assert jax.jit(jax.grad(lambda rate: ours(rate, 201).sum()))(0.002) == pytest.approx(slope, rel=1e-3)


def test_a_result_does_not_depend_on_what_was_compiled_before():
    before = cl.run(TWO, KEY)
    cl.run(cl.Curriculum([cl.Stage(EASY, 33, 0.1), cl.Stage(HARD, 20, 1.0)]), KEY)  # The next size up.
    jax.tree.map(np.testing.assert_array_equal, cl.run(TWO, KEY), before)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_program_barely_grows_from_3_stages_to_50(mixed):
    def size(count):
        tasks = [
            table(60 + 2 * i) if mixed and i % 2 else LinearRegression(np.full(5, i)) for i in range(count)
        ]
        curriculum = cl.Curriculum(cl.Stage(task, 10 + i, 1 + i) for i, task in enumerate(tasks))
        return len(jax.jit(lambda key: cl.run(curriculum, key)).lower(KEY).as_text().splitlines())

    assert size(50) < 1.25 * size(3)


@pytest.mark.parametrize(
    ("solver", "accuracy"),
    [
        pytest.param(cl.Descent(optax.MultiSteps(optax.sgd(0.2), 2), 1200), 1e-3, marks=pytest.mark.slow),
        (cl.Descent(optax.adam, 600, learning_rate=0.05, tol=1e-6), 1e-3),
        pytest.param(cl.Descent(optax.lbfgs, 30, memory_size=5), 1e-3, marks=pytest.mark.slow),
        (cl.Descent(optax.sgd(optax.cosine_decay_schedule(0.1, 4000)), 4000, batch_size=16), 3e-2),
    ],
)
def test_descent_reaches_the_exact_solution_with_a_true_gap(solver, accuracy):
    result, exact = cl.run(TWO, KEY, solver), cl.run(TWO, KEY, cl.Exact(tol=1e-10))
    np.testing.assert_allclose(result.stage_params, exact.stage_params, atol=accuracy)
    assert result.converged.all()
    ours, least = (
        objective(r.stage_params[0], *examples(EASY, 0, 30), "logistic", 0.1) for r in (result, exact)
    )
    assert ours - least <= result.gap[0] < 10 * accuracy


def test_descent_reports_divergence_and_allows_mu_of_zero_and_infinity():
    task = LinearRegression(np.ones(5))
    curriculum = cl.Curriculum(cl.Stage(task, 40, mu) for mu in (0.0, np.inf, 30.0))
    result = cl.run(curriculum, KEY, cl.Descent(optax.sgd(0.1), 300))
    assert result.converged.tolist() == [True, True, False]
    np.testing.assert_array_equal(result.gap[:2], [np.nan, 0])
    np.testing.assert_allclose(result.stage_params[1], np.linalg.lstsq(*examples(task, 0, 40))[0], atol=1e-3)


@pytest.mark.parametrize("n", [4, 30])
def test_leave_one_out_matches_refitting(n, float64):
    task, anchor, mus = LinearRegression(np.ones(5), noise=1.0), np.full(5, 0.3), np.logspace(-3, 2, 21)
    # The longer second stage pads the one under test, which must not change its choice.
    curriculum = cl.Curriculum(cl.Stage(task, size, cl.LeaveOneOut(mus)) for size in (n, n + 3))
    x, y = examples(task, 0, n)
    errors = [
        sum((x[i] @ ridge(np.delete(x, i, 0), np.delete(y, i), mu, anchor, n) - y[i]) ** 2 for i in range(n))
        for mu in mus
    ]
    assert cl.run(curriculum, KEY, init=anchor).stage_mu[0] == mus[np.argmin(errors)]


def test_padding_past_the_dimension_does_not_change_leave_one_out():
    task, mus = LinearRegression(np.ones(20), 100.0), jnp.array([1e-4, 1e-2, 1, 10, 100])
    x, y = jax.vmap(task.sample, (0, None))(jax.random.split(KEY, 64), 30)

    def chosen(rows):
        def scores(x, y):
            padded = tuning.Rows(x[:rows], y[:rows, None], 1.0 * (jnp.arange(rows) < 15), jnp.zeros(rows))
            return tuning.path_scores(
                get_loss("squared"), tuning.Plain(padded, jnp.zeros((20, 1)), None, mus), None
            )

        return jax.jit(jax.vmap(scores))(x, y).argmin(axis=1)

    np.testing.assert_array_equal(chosen(30), chosen(15))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Constant:
    level: float
    loss = "squared"

    def init(self, key):
        return jnp.zeros(1)

    def sample(self, key, n):
        return jnp.ones((n, 1)), jnp.full(n, self.level)

    def evaluate(self, params):
        distance = jnp.abs(params[0] - self.level)
        return cl.tasks.Score(distance, distance**2 / 2, distance**2 / 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Halfway:
    def fit(self, task, batch, anchor, mu, key):
        return cl.Fit((anchor + batch.y[0]) / 2, jnp.nan, True, 1)


def test_a_task_and_a_solver_from_outside_the_package():
    curriculum = cl.Curriculum(
        [cl.Stage(Constant(8.0), 3, mu=3.0), cl.Stage(Constant(4.0), 3, solver=Halfway())]
    )
    np.testing.assert_allclose(cl.run(curriculum, KEY).stage_params[:, 0], [2, 3], atol=1e-5)
    np.testing.assert_allclose(cl.sweep(curriculum, seeds=2)["error"], [[6, 1]] * 2, atol=1e-5)


class Unregistered(Constant):
    pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cl.Stage(EASY, -1), "n is -1"),
        (lambda: cl.Stage(EASY, 10.0), "whole number"),
        (lambda: cl.Stage(EASY, 10**9), "limit"),
        (lambda: cl.Stage(EASY, 10, -0.1), "mu must not be negative"),
        (lambda: cl.Stage("easy", 10), "not a task"),
        (lambda: cl.Stage(Unregistered(1.0), 10), "register_dataclass"),
        (lambda: cl.Stage(table(10), 8), "7 training rows"),
        (lambda: cl.Stage(EASY, 10, cl.LeaveOneOut([1.0])), "squared loss"),
        (lambda: cl.Curriculum([]), "list of stages"),
        (lambda: cl.Curriculum([EASY]), "list of stages"),
        (lambda: cl.Curriculum([cl.Stage(EASY, 1), cl.Stage(GaussianMixture(3), 1)]), "same dimension"),
        (
            lambda: cl.run(
                cl.Curriculum([cl.Stage(EASY, 1), cl.Stage(LinearRegression(np.ones(8)), 1)]).pooled(), KEY
            ),
            "one loss",
        ),
        (lambda: cl.run(TWO, 0), "jax.random.key"),
        (lambda: cl.run(TWO, KEY, optax.sgd(0.1)), "not a solver"),
        (lambda: cl.run(TWO, KEY, cl.Exact), "not a solver"),
        (lambda: cl.run(TWO, KEY, init=np.zeros(3)), "init has shape"),
        (lambda: cl.run(cl.Curriculum([cl.Stage(EASY, 5, 0.0)]), KEY), "mu = 0"),
        (lambda: cl.Descent("adam"), "not an optax optimiser"),
        (lambda: cl.Descent(optax.adam(0.1), learning_rate=0.1), "already made"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
