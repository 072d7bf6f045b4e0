import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cl_theory as cl
from cl_theory import design
from cl_theory.tasks import Dataset, LinearRegression

KEY = jax.random.key(0)
TARGET = LinearRegression(np.ones(10), noise=2.0)


@settings(max_examples=150)
@given(seed=st.integers(0, 10**6), stages=st.integers(1, 4), priced=st.booleans(), limited=st.booleans())
def test_the_allocation_equals_brute_force(seed, stages, priced, limited):
    rng = np.random.default_rng(seed)
    c = rng.lognormal(sigma=2, size=stages) * (rng.random(stages) > 0.1)
    prices = rng.choice([1, 1.37, 2, 5], stages) if priced else np.ones(stages)
    limits = rng.integers(1, 20, stages) if limited else np.full(stages, np.inf)
    total = int(prices.sum()) + rng.integers(1, 22)
    n = design.allocate(c, total, prices=prices if priced else None, limits=limits if limited else None)
    every = np.indices([23] * stages).reshape(stages, -1).T + 1
    every = every[(every @ prices <= total + 1e-9) & (every <= limits).all(axis=1)]
    assert (every == n).all(axis=1).any()
    assert np.sum(c / np.sqrt(n)) == pytest.approx(np.sum(c / np.sqrt(every), axis=1).min(), rel=1e-12)
    assert priced or n.sum() == min(total, limits.sum())


def test_large_budgets_follow_the_two_thirds_rule_and_jit_agrees():
    c, prices = np.array([1.0, 8, 27, 0.3]), np.array([1, np.pi, 0.1, 20])
    shares = (c / prices) ** (2 / 3)
    np.testing.assert_allclose(
        design.allocate(c, 10**7, prices=prices), 1e7 * shares / (shares @ prices), rtol=2e-3
    )
    assert design.allocate(c, 10**10).sum() == 10**10
    assert not jax.jit(design.allocate)(c, 3).any()
    totals = jnp.array([4, 57, 10_000])
    batch = jax.jit(jax.vmap(design.allocate, (None, 0)))(c, totals)
    np.testing.assert_array_equal(batch, [design.allocate(c, total) for total in totals])


@settings(max_examples=100)
@given(seed=st.integers(0, 10**6), tasks=st.integers(1, 6), drop=st.booleans(), in_order=st.booleans())
def test_the_order_equals_brute_force(seed, tasks, drop, in_order):
    rng = np.random.default_rng(seed)
    costs, first, alpha = (
        rng.lognormal(size=(tasks, tasks)),
        5 * rng.lognormal(size=tasks),
        rng.uniform(0.1, 1.2),
    )

    def value(order):
        total = first[order[0]]
        for step in itertools.pairwise(order):
            total = alpha * total + costs[step]
        return total

    arrange = itertools.combinations if in_order else itertools.permutations
    orders = [
        (*head, tasks - 1)
        for k in range(0 if drop else tasks - 1, tasks)
        for head in arrange(range(tasks - 1), k)
    ]
    found = design.best_order(costs, first, alpha, drop=drop, in_order=in_order)
    assert found.indices == min(orders, key=value)
    assert found.bound == pytest.approx(value(found.indices))


def test_infinite_steps_are_avoided():
    costs = [[0, np.inf, np.inf], [1, 0, 1], [1, 1, 0]]
    assert design.best_order(costs, [0, 1, 9]).indices == (1, 2)
    with pytest.raises(ValueError, match="infinite cost"):
        design.best_order(costs, [0, 1, 9], drop=False)


def test_both_scores_rank_sources_by_their_distance():
    sources = [LinearRegression(np.full(10, level)) for level in (-2.0, 1.2, 0.0)]
    for by in ("loss", "radius"):
        assert design.source_scores(sources, TARGET, 200, by=by).argsort().tolist() == [1, 2, 0]


def test_tuning_mu_finds_the_known_best_ridge():
    # With many examples the best ridge is noise²·d / (n·‖w − anchor‖²).
    curriculum, best = cl.Curriculum([cl.Stage(TARGET, 40, 2.0)]), 4 * 10 / (40 * 10)
    assert design.choose_mu(curriculum, [0.01, 0.1, 1.0], seeds=256).stages[0].mu == best
    assert design.tune(curriculum, KEY, steps=300).curriculum.stages[0].mu == pytest.approx(best, rel=0.15)


def test_designing_never_sees_a_tables_test_rows_and_respects_its_size():
    x = np.random.default_rng(0).normal(size=(30, 10))

    def designed(y_test):
        target = Dataset(x, x.sum(1), x, y_test, loss="squared")
        curriculum = design.curriculum([TARGET], target, 100, seeds=2)
        tuned = design.tune(curriculum, KEY, steps=3, batch_size=2).curriculum
        return [(stage.n, stage.mu) for stage in (*curriculum, *tuned)]

    honest = designed(x.sum(1))
    assert honest == designed(-x.sum(1))
    assert honest[-1][0] <= 30


@pytest.mark.slow
def test_designed_and_tuned_curricula_beat_the_uniform_one_on_fresh_seeds():
    def tasks(shift=0.5):
        levels = [-1.0, 1 - shift, 0.9]
        return [*(LinearRegression(jnp.full(10, level), noise=0.5) for level in levels), TARGET]

    prices = [1, 1, 1, 4]
    uniform = design.choose_mu(cl.Curriculum(cl.Stage(task, 20) for task in tasks()))
    designed = design.curriculum(tasks()[:-1], TARGET, 140, prices=prices)
    kinds = [
        [float(task.optimum[0]) for task in tasks()].index(float(stage.task.optimum[0])) for stage in designed
    ]
    assert 0 not in kinds
    assert sum(prices[kind] * stage.n for kind, stage in zip(kinds, designed, strict=True)) <= 140

    def build(settings):
        return cl.Curriculum(map(cl.Stage, tasks(settings["shift"]), [20] * 4, jnp.exp(settings["log_mus"])))

    tuned = design.tune(build, KEY, {"shift": 0.5, "log_mus": np.zeros(4)}, steps=150)
    assert tuned.settings["shift"] < 0.1  # The task has moved up to the target, to offset the shrinkage.
    arms = {"uniform": uniform, "designed": designed, "tuned": tuned.curriculum}
    risks = cl.sweep(lambda arm: arms[arm], {"arm": list(arms)}, 500)["risk"].isel(stage=-1)
    assert (cl.paired_difference(risks, {"arm": "uniform"})["high"][1:] < 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: design.allocate([1, 2, 3], 2), "budget is 2"),
        (lambda: design.allocate([1, 2], 1e15), "budget"),
        (lambda: design.allocate([1, -2], 10), "negative"),
        (lambda: design.allocate([], 10), "one a stage"),
        (lambda: design.allocate([1, 2], 10, prices=[1, 0]), "positive"),
        (lambda: design.allocate([1, 2], 10, limits=[1, 0]), "at least 1"),
        (lambda: design.best_order(np.ones((21, 21)), np.ones(21)), "up to 20 tasks.*in_order"),
        (lambda: design.best_order(np.ones((2, 3)), np.ones(3)), "shape"),
        (lambda: design.curriculum([TARGET] * 30, TARGET, 100), "up to 20 tasks"),
        (lambda: design.curriculum([TARGET], TARGET, 3, prices=[1, 5]), "buys no example"),
        (lambda: design.curriculum([LinearRegression(np.ones(3))], TARGET, 100), "same dimension"),
        (lambda: design.curriculum([TARGET], TARGET, 100, by="logme"), "Unknown score"),
        (lambda: design.tune(cl.Curriculum([cl.Stage(TARGET, 5, np.inf)]), KEY), "finite, positive"),
        (lambda: design.tune(lambda settings: None, KEY), "start="),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
