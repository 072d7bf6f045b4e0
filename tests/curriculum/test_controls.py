"""Identical stages are no curriculum, so every control must tie with them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cl_theory as cl
from cl_theory._core.arms import source_order

KEY = jax.random.key(0)
ONES = np.ones(10, np.float32)


def squared(w, rows, key):
    return (w - rows) ** 2 / 2


def far_off(key):
    return jnp.float32(-5)


TASK = cl.tasks.FromLoss(squared, far_off, ONES, ONES)
CONTROLS = ["target_only", "sources_only", "pooled", "mixed"]


def by_hand(mus, schedule, carried, steps=10, w=-5.0):
    for stage, mu in enumerate(mus):
        anchor = w
        for step in range(steps):
            w -= float(schedule(step + carried * stage * steps)) * (w - 1 + mu * (w - anchor))
    return w


@pytest.mark.parametrize("carried", [False, True], ids=["restarting", "one schedule"])
def test_a_control_has_its_curriculums_updates_schedule_and_freedom(carried):
    schedule, mus = optax.cosine_decay_schedule(0.1, 30 if carried else 10), (0.0, 0.5, 2.0)
    curriculum = cl.Curriculum(cl.Stage(TASK, mu=mu) for mu in mus)
    arms = {"curriculum": curriculum} | {name: getattr(curriculum, name)() for name in CONTROLS}
    solver = cl.Descent(optax.sgd(schedule), 10, carry_state=carried)
    found = cl.sweep(lambda arm: arms[arm], {"arm": list(arms)}, 1, solver=solver, keep_params=True)
    np.testing.assert_allclose(found["params"].isel(stage=-1), by_hand(mus, schedule, carried), rtol=1e-5)
    assert "updates" not in found.coords


def test_a_given_mu_holds_a_control_to_the_first_weights():
    curriculum, solver = cl.Curriculum([cl.Stage(TASK)] * 3), cl.Descent(optax.sgd(0.3), 40)
    assert cl.run(curriculum.target_only(mu=1.0), KEY, solver).params == pytest.approx(-2)


def test_a_linear_control_ends_where_the_exact_solver_does():
    law = cl.tasks.LinearRegression(np.ones(5))
    control = cl.Curriculum([cl.Stage(law, 20, 0.1), cl.Stage(law, 20, 1.0)]).target_only()
    descended = cl.run(control, KEY, cl.Descent(optax.sgd, 200, learning_rate=0.1))
    np.testing.assert_allclose(descended.params, cl.run(control, KEY).params, atol=2e-3)


def test_a_shorter_control_is_held_as_the_first_stage_was():
    curriculum = cl.Curriculum([cl.Stage(TASK, mu=0.0), cl.Stage(TASK, mu=2.0)])
    assert curriculum.target_only(equal_steps=False).stages[-1].mu == 0


def test_only_a_linear_model_is_anchored_by_default():
    law = cl.tasks.GaussianMixture(3)
    network = cl.tasks.Network(law, lambda rngs: cl.models.MLP([3, 1], rngs=rngs))
    others = network, cl.tasks.Adversarial(network, 0.1), cl.tasks.Mixture([network] * 2), TASK
    assert [cl.Stage(task, 5).mu for task in (law, cl.tasks.Mixture([law] * 2), *others)] == [
        1,
        1,
        0,
        0,
        0,
        0,
    ]
    assert [stage.mu for stage in cl.design.ramp(others[1], "budget", 2, 5)] == [0, 0]


def test_the_target_alone_leaves_out_the_rest_of_its_mixture():
    other = cl.tasks.FromLoss(squared, far_off, 9 * ONES, 9 * ONES)
    curriculum = cl.Curriculum([cl.Stage(other), cl.Stage(cl.tasks.Mixture([other, TASK], [0.5, 0.5]))])
    assert cl.run(curriculum.target_only(), KEY, cl.Descent(optax.sgd(0.3), 40)).params == pytest.approx(1)


@given(sources=st.integers(2, 4), seed=st.integers(0, 999))
def test_a_shuffle_is_never_the_curriculums_own_order(sources, seed):
    order = source_order(sources, np.random.default_rng(seed))
    assert sorted(order) == list(range(sources + 1)) != order
    assert order[-1] == sources


def test_a_shuffle_moves_stages_that_train_and_leaves_restarts_in_place():
    first, later = (cl.Descent(optax.sgd(0.1), 5, carry_state=carry) for carry in (False, True))
    stages = [cl.Stage(TASK, solver=solver) for solver in (first, later, later, later)]
    stages[1] = dataclasses.replace(stages[1], n=0)
    shuffled = cl.Curriculum(stages).shuffled()
    assert [stage.position for stage in shuffled] == [2, None, 0, 3]
    assert [stage.solver.carry_state for stage in shuffled] == [False, True, True, True]
