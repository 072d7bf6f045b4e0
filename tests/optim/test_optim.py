import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import slow_except
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from reference import real_problem

import cl_theory as cl
from cl_theory import optim

X, Y, ANCHOR, _ = (jnp.asarray(array, jnp.float32) for array in real_problem("logistic", 100))
MU = 0.5
DECAY = optax.cosine_decay_schedule(0.05, 3000)


def penalised(optimizer):
    return lambda strength, anchor=None, mask=None: optax.chain(
        optim.add_anchor_penalty(strength, anchor, mask=mask), optimizer
    )


FORMS = {
    "penalty, sgd": penalised(optax.sgd(0.1, momentum=0.5)),
    "penalty, adam": penalised(optax.adam(DECAY)),
    "proximal sgd": functools.partial(optim.proximal_sgd, 0.1),
    "proximal momentum": functools.partial(optim.proximal_sgd, 0.02, momentum=0.9),
    "proximal adam": functools.partial(optim.proximal_adam, DECAY),
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
BARE = {
    optim.add_anchor_penalty: {"strength": 0.5},
    optim.proximal_sgd: {"learning_rate": 0.1, "strength": 0.5, "momentum": 0.9},
    optim.proximal_adam: {"learning_rate": 0.1, "strength": 0.5},
    optim.project_to_anchor: {"radius": 0.5},
}
every_transformation = pytest.mark.parametrize(("make", "settings"), BARE.items())


def split(w):
    return {"head": w[:10], "tail": (w[10:],)}


def joined(params):
    return jnp.concatenate(jax.tree.leaves(params))


def data_loss(params):
    return optax.sigmoid_binary_cross_entropy(X @ joined(params).astype(jnp.float32), Y).mean()


def train(optimizer, params, steps=3000, state=None):
    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(data_loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params) if state is None else state), length=steps)[0]


def solution(anchor=ANCHOR):
    return cl.solve(X, Y, mu=MU, anchor=anchor, tol=1e-11).params


@every_form
@pytest.mark.parametrize(
    "wrapper", slow_except(["plain", "explicit anchor", "multi steps", "schedule"], "plain", "schedule")
)
def test_every_form_converges_to_the_exact_solution(form, wrapper):
    optimizer, start = {
        "plain": (form(MU), ANCHOR),
        "explicit anchor": (form(MU, split(ANCHOR)), 0 * ANCHOR),
        "multi steps": (optax.MultiSteps(form(MU), 2), ANCHOR),
        "schedule": (form(optax.linear_schedule(3.0, MU, 100)), ANCHOR),
    }[wrapper]
    params, _ = train(optimizer, split(start), 6000)
    np.testing.assert_allclose(joined(params), solution(), atol=2e-4)


@every_form
def test_reanchoring_under_jit_gives_the_next_stage(form):
    optimizer = optax.MultiSteps(optax.chain(optax.clip(100.0), form(MU)), 1)
    params, state = train(optimizer, split(ANCHOR), 1000)
    after, _ = train(optimizer, params, 2000, jax.jit(optim.reanchor)(state, params))
    np.testing.assert_allclose(joined(after), solution(joined(params)), atol=2e-4)


@every_form
@pytest.mark.parametrize(
    "mask", [{"head": True, "tail": False}, lambda p: jax.tree.map(lambda w: len(w) == 10, p)]
)
def test_masked_leaves_are_trained_but_not_anchored(form, mask):
    optimizer = form(MU, mask=mask)
    params = split(jnp.zeros(31))
    state = optim.reanchor(optimizer.init(params), split(jnp.ones(31)))
    free = form(0.0)
    grads = split(jnp.full(31, 0.25))
    ours, unanchored = (
        optimizer.update(grads, state, params)[0],
        free.update(grads, free.init(params), params)[0],
    )
    np.testing.assert_allclose(ours["tail"][0], unanchored["tail"][0])
    assert (ours["tail"][0] < 0).all()
    assert (ours["head"] > 0).all()


def test_an_outer_mask_works_with_a_whole_anchor():
    optimizer = optax.masked(optim.add_anchor_penalty(2.0, split(ANCHOR)), {"head": True, "tail": False})
    zeros = split(0 * ANCHOR)
    state = optimizer.init(zeros)
    np.testing.assert_allclose(
        joined(optimizer.update(zeros, state, zeros)[0]), -2 * ANCHOR * (np.arange(31) < 10)
    )
    assert not joined(optimizer.update(zeros, optim.reanchor(state, zeros), zeros)[0]).any()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.proximal_sgd(0.05, 0.0, momentum=0.9), optax.sgd(0.05, momentum=0.9)),
        (optim.proximal_adam(0.05, 0.0), optax.adam(0.05)),
    ],
)
def test_zero_strength_is_the_plain_optimiser(ours, theirs):
    np.testing.assert_allclose(train(ours, ANCHOR, 30)[0], train(theirs, ANCHOR, 30)[0], atol=1e-4)


@pytest.mark.parametrize("make", [optim.proximal_sgd, optim.proximal_adam])
@pytest.mark.parametrize("strength", [1e8, np.inf])
def test_proximal_steps_are_stable_for_any_strength(make, strength):
    warm_up = optax.linear_schedule(0.0, 1.0, 5)
    np.testing.assert_allclose(train(make(warm_up, strength, ANCHOR), 0 * ANCHOR, 20)[0], ANCHOR, atol=1e-6)


@every_transformation
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_injected_hyperparameters_donation_and_dtypes(make, settings, dtype):
    def run(optimizer):
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params, state):
            updates, state = optimizer.update(jax.grad(data_loss)(params), state, params)
            assert all(update.dtype == dtype for update in jax.tree.leaves(updates))
            params = optax.apply_updates(params, updates)
            return params, optim.reanchor(state, params)

        params = split(ANCHOR.astype(dtype))
        state = optimizer.init(params)
        dtypes = jax.tree.map(lambda leaf: leaf.dtype, state)
        for _ in range(3):
            params, state = step(params, state)
        assert jax.tree.map(lambda leaf: leaf.dtype, state) == dtypes
        return np.asarray(joined(params), np.float32)

    plain, injected = run(make(**settings)), run(optax.inject_hyperparams(make)(**settings))
    assert np.abs(plain - ANCHOR).max() > 0.05
    np.testing.assert_allclose(injected, plain, atol=1e-5 if dtype == jnp.float32 else 0.04, equal_nan=False)


def test_an_injected_strength_can_be_changed():
    optimizer = optax.inject_hyperparams(optim.proximal_sgd)(learning_rate=0.1, strength=50.0)
    state = optimizer.init(ANCHOR)
    state.hyperparams["strength"] = jnp.float32(MU)
    np.testing.assert_allclose(train(optimizer, ANCHOR, state=state)[0], solution(), atol=2e-4)


@pytest.mark.slow
@every_form
def test_bfloat16_gets_as_close_as_its_rounding_allows(form):
    params, _ = train(form(MU), ANCHOR.astype(jnp.bfloat16))
    assert np.linalg.norm(params.astype(jnp.float32) - solution()) < 0.25 * np.linalg.norm(
        ANCHOR - solution()
    )


@given(seed=st.integers(0, 1000), radius=st.sampled_from([0.0, 0.1, 3.0, 100.0, np.inf]), moved=st.booleans())
def test_projection_lands_on_the_nearest_point_of_the_ball(seed, radius, moved):
    offset, step = moved * np.random.default_rng(seed).normal(size=(2, 31)).astype(np.float32)
    optimizer = optim.project_to_anchor(radius)
    updates, _ = optimizer.update(split(step), optimizer.init(split(ANCHOR)), split(ANCHOR + offset))
    wanted = offset + step
    expected = wanted * min(1, radius / max(float(np.linalg.norm(wanted)), 1e-30))
    np.testing.assert_allclose(offset + joined(updates), expected, atol=2e-6)


def test_a_huge_step_still_lands_inside_a_tiny_ball():
    optimizer = optim.project_to_anchor(1e-3)
    updates, _ = optimizer.update(1e3 * ANCHOR, optimizer.init(0 * ANCHOR), 0 * ANCHOR)
    assert np.linalg.norm(updates) == pytest.approx(1e-3, rel=1e-5)


def test_a_flax_model_can_be_anchored():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    start = np.array(model.kernel[...])
    optimizer = nnx.Optimizer(model, optim.proximal_sgd(0.5, 2.0), wrt=nnx.Param)
    for _ in range(30):
        optimizer.update(model, nnx.grad(lambda model: model.kernel[...].sum())(model))
    np.testing.assert_allclose(model.kernel[...], start - 0.5, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.add_anchor_penalty(-1.0), "strength must not be negative"),
        (lambda: optim.proximal_adam(-1.0, 1.0), "learning_rate"),
        (lambda: optim.proximal_sgd(0.1, 1.0, momentum=1.0), "below 1"),
        (lambda: optim.project_to_anchor(-1.0), "radius must not be negative"),
        (lambda: optim.add_anchor_penalty(1.0, ANCHOR[1:]).init(ANCHOR), "shape"),
        (lambda: optim.add_anchor_penalty(1.0, {"a": ANCHOR}).init({"b": ANCHOR}), "must match"),
        (lambda: (o := optim.add_anchor_penalty(1.0)).update(ANCHOR, o.init(ANCHOR)), "needs the parameters"),
        (lambda: optim.reanchor(optax.adam(0.1).init(ANCHOR), ANCHOR), "no anchor"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
