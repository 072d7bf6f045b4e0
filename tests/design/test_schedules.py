import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import cl_theory as cl
from cl_theory.design._pilot import for_validation
from cl_theory.tasks import Adversarial, Dataset, GaussianMixture, LinearRegression, Network

KEY = jax.random.key(0)
ROWS = np.random.default_rng(0).permutation(100).astype(float)
TABLE = Dataset(ROWS[:, None], ROWS, ROWS[:5, None], ROWS[:5], loss="squared")
MLP = functools.partial(cl.models.MLP, [2, 8, 1])


def test_a_ramp_moves_one_number_at_any_depth_and_ends_at_the_task():
    task = Adversarial(Network(GaussianMixture(2, noise=2.0), MLP), 0.3, "l2", bounds=(-9, 9), steps=3)
    budgets = cl.design.ramp(task, "budget", 3, n=7, mu=0.5, first_mu=0.0)
    assert [stage.task.budget for stage in budgets] == pytest.approx([0.1, 0.2, 0.3])
    assert [(stage.n, stage.mu) for stage in budgets] == [(7, 0.0), (7, 0.5), (7, 0.5)]
    noises = cl.design.ramp(task, "noise", 4, n=7, start=1.0)
    assert [stage.task.task.task.noise for stage in noises] == [1.25, 1.5, 1.75, 2.0]
    for curriculum in (budgets, noises):
        assert jax.tree.flatten(curriculum.stages[-1].task) == jax.tree.flatten(task)
    optima = cl.design.ramp(LinearRegression([2.0, 4.0]), "optimum", 2, n=7)
    np.testing.assert_array_equal(optima.stages[0].task.optimum, [1, 2])
    traced = jax.jit(lambda budget: cl.design.ramp(Adversarial(TABLE, budget), "budget", 2, n=7))(0.5)
    assert traced.stages[0].task.budget == 0.25


@pytest.mark.parametrize(
    ("pacing", "sizes"),
    [
        ("linear", [20, 60, 100]),
        ("root", [20, 72, 100]),
        ("quadratic", [20, 40, 100]),
        ("exponential", [20, 45, 100]),
        (lambda t: 0.1 + t / 2, [10, 35, 60]),
    ],
)
@pytest.mark.filterwarnings("ignore:The pacing function reaches only")
def test_pacing_functions_set_the_sizes(pacing, sizes):
    assert [stage.n for stage in cl.design.paced(TABLE, ROWS, 3, pacing=pacing)] == sizes


def test_paced_stages_draw_the_easiest_rows_and_the_controls_do_not():
    def drawn(order):
        stage = cl.design.paced(Adversarial(TABLE, 0.1), ROWS, 3, order=order).stages[0]
        x, y = stage.task.sample(KEY, stage.n)
        np.testing.assert_array_equal(x[:, 0], y)
        return sorted(y.tolist())

    assert drawn("easy_first") == list(range(20))
    assert drawn("reversed") == list(range(80, 100))
    assert len(set(drawn("shuffled"))) == 20
    assert 30 < np.mean(drawn("shuffled")) < 70
    np.testing.assert_array_equal(TABLE.y, ROWS)
    assert cl.design.paced(TABLE, ROWS, 3).stages[0].task.smoothness == 19**2


def test_pilot_runs_see_no_test_row_and_train_on_no_validation_row_through_wrappers():
    table = Dataset(ROWS[:, None], ROWS, [[-1.0]], [-1.0], loss="squared")
    pilot = for_validation(cl.design.paced(Adversarial(table, 0.1), ROWS, 3))
    held = set(pilot.stages[-1].task.task.y_test.tolist())
    assert len(held) == 30
    for stage, admitted in zip(pilot, [20, 60, 100], strict=True):
        assert set(stage.task.sample(KEY, stage.n)[1].tolist()) == set(range(admitted)) - held
        assert stage.task.budget == 0.1
    assert held < set(ROWS)


def test_the_stage_matrix_matches_closed_forms():
    optima = np.array([[1.0, 0.0], [2.0, 1.0], [0.0, 3.0]])
    curriculum = cl.Curriculum(cl.Stage(LinearRegression(w, noise=0.0), 50, 1e-6) for w in optima)
    result = cl.run(curriculum, KEY, cl.Descent(optax.sgd(0.5), 100))
    matrix = cl.transfer.stage_matrix(curriculum, result)
    apart = np.linalg.norm(optima[:, None] - optima, axis=2)  # With unit inputs, this is the RMSE.
    np.testing.assert_allclose(matrix.error, apart, atol=1e-3)
    np.testing.assert_allclose(matrix.risk, apart**2 / 2, atol=1e-3)
    np.testing.assert_allclose(matrix.forgetting, [10**0.5, 8**0.5, np.nan], atol=1e-3)
    np.testing.assert_allclose(matrix.forward_transfer, [np.nan, 5**0.5 - 2**0.5, 3 - 8**0.5], atol=1e-3)
    # Each anchor is its own task's optimum, so r is nearly the way to the next one.
    inexact = result._replace(stage_params=result.stage_params + np.array([0.1, 0.0]))
    moved = cl.transfer.movement(curriculum, inexact, KEY, alpha=1.0, starts=2)
    np.testing.assert_allclose(moved.distance, [1, 2**0.5, 8**0.5], atol=1e-3)
    np.testing.assert_allclose(
        moved.radius, [np.nan, np.hypot(0.9, 1) - 0.1, np.hypot(2.1, 2) - 0.1], rtol=0.02
    )


def test_a_networks_estimate_of_r_matches_the_closed_form_of_its_linear_twin():
    line = nnx.Linear(2, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    source, target = (Network(LinearRegression(w, noise=0.0), line) for w in ([0.05, 0.0], [0.0, 0.2]))
    found = cl.transfer.estimate_radius(source, target, source.init(KEY), KEY, alpha=1.0)
    assert found.upper_estimate == pytest.approx(0.2 - 0.05, rel=0.05)
    assert np.linalg.norm(found.witness.trainable["kernel"]) == pytest.approx(found.upper_estimate)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: cl.design.ramp(Adversarial(GaussianMixture(2), 1), "dim", 2, 5),
            "one of: budget, margin, noise, angle",
        ),
        (lambda: cl.design.ramp(Adversarial(TABLE, 1), "budget", 3, 5, start=-2), "must not be negative"),
        (lambda: cl.design.ramp(TABLE, "x", 0, 5), "stages is 0"),
        (lambda: cl.design.paced(GaussianMixture(2), ROWS, 3), "Use a Dataset"),
        (lambda: cl.design.paced(TABLE, ROWS[1:], 3), "has 100 training rows"),
        (lambda: cl.design.paced(TABLE, ROWS, 3, order="hard"), "Unknown order"),
        (lambda: cl.design.paced(TABLE, ROWS, 3, pacing="fast"), "Unknown pacing"),
        (lambda: cl.design.paced(TABLE, ROWS, 3, pacing=lambda t: 2 * t), "Keep each above 0"),
        (lambda: cl.design.paced(TABLE, ROWS, 3, start=0), "share above 0"),
        (lambda: cl.design.source_scores([TABLE], Adversarial(TABLE, 1), 5), "cannot score a network"),
        (lambda: cl.transfer.stage_matrix(cl.design.paced(TABLE, ROWS, 3), None), "does not fit"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_ramp_over_a_whole_number_stays_whole():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Counted:
        count: int
        level: float = 1
        loss = "logistic"
        inner = cl.tasks.GaussianMixture(2)
        init, sample, evaluate = inner.init, inner.sample, inner.evaluate

    counts = [stage.task.count for stage in cl.design.ramp(Counted(10), "count", 3, n=5)]
    assert (counts, set(map(type, counts))) == ([3, 7, 10], {int})
    assert [stage.task.level for stage in cl.design.ramp(Counted(10), "level", 2, n=5)] == [0.5, 1]


def test_a_pacing_function_that_leaves_rows_out_is_pointed_out():
    x = np.arange(100.0)[:, None]
    with pytest.warns(UserWarning, match="only 60 of the 100 rows"):
        cl.design.paced(
            cl.tasks.Dataset(x, x, x, x, loss="squared"), x[:, 0], 3, pacing=lambda t: 0.2 + 0.4 * t
        )
