"""Every optimiser of optax reaches the anchored minimum, or is refused by name."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import slow_except
from flax import nnx
from optax import contrib

import cl_theory as cl

STEPS, MU, KEY = 2001, 0.5, jax.random.key(0)  # An odd number, which stops SAM half way through a step.
RATE = optax.cosine_decay_schedule(0.05, STEPS)
X, Y, ANCHOR = np.float32([[1, 0.3], [-0.5, 1]]), np.float32([2, -1]), np.float32([0.5, 0.5])
BEST = np.linalg.solve(X.T @ X / 2 + MU * np.eye(2), X.T @ Y / 2 + MU * ANCHOR)
TASK = cl.tasks.LinearRegression(np.ones(2))
ASCENT = optax.chain(contrib.normalize(), optax.sgd(1e-3))

# What optax's modules hold that is only a part of an optimiser.
PARTS = {
    "differentially_private_aggregate",
    "hutchinson_estimator_diag_hessian",
    "normalize",
    "reduce_on_plateau",
    "schedule_free_eval_params",
}
FOUND = {
    name: make
    for module in (optax, contrib)
    for name, make in inspect.getmembers(module, inspect.isfunction)
    if module is contrib
    or "learning_rate" in inspect.signature(make).parameters
    or "alias" in make.__module__
    if name not in PARTS and not name.startswith(("_", "scale_by"))
}
SPECIAL = {
    "adadelta": lambda: optax.adadelta(1.0),
    "adagrad": lambda: optax.adagrad(0.5),
    "cocob": contrib.cocob,
    "dadapt_adamw": lambda: contrib.dadapt_adamw(optax.cosine_decay_schedule(1.0, STEPS)),
    "dog": contrib.dog,
    "dowg": contrib.dowg,
    "dpsgd": lambda: contrib.dpsgd(0.1, 1.0, 0.0, key=0),
    "lars": lambda: optax.lars(RATE, trust_coefficient=0.1),
    "lbfgs": optax.lbfgs,
    "lookahead": lambda: optax.lookahead(optax.sgd(0.1), 5, 0.5),
    "mechanize": lambda: contrib.mechanize(optax.sgd(1.0), weight_decay=0.0),
    "multi_steps": lambda: optax.MultiSteps(optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(0.99)), 2),
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=0),
    "opaque_sam": lambda: contrib.sam(optax.sgd(0.1), ASCENT, opaque_mode=True),
    "optimistic_adam": lambda: optax.optimistic_adam(1e-2),
    "polyak_sgd": lambda: optax.polyak_sgd(0.5),
    "prodigy": lambda: contrib.prodigy(optax.cosine_decay_schedule(1.0, STEPS)),
    "rprop": lambda: optax.rprop(0.05),
    "sam": lambda: contrib.sam(optax.sgd(0.1), ASCENT),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.5), 0.5),
    "schedule_free_adamw": lambda: contrib.schedule_free_adamw(0.05),
    "schedule_free_sgd": lambda: contrib.schedule_free_sgd(0.5),
    "sm3": lambda: optax.sm3(0.5),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.sgd(0.1)),
}
# One for each way in which `Descent` serves or refuses an optimiser.
EACH_KIND = ["adam", "adamw", "dpsgd", "lbfgs", "lookahead", "multi_steps", "opaque_sam", "polyak_sgd"]
EACH_KIND += ["sam", "schedule_free", "sgd", "sophia"]


def made(name):
    if name in SPECIAL:
        return SPECIAL[name]()
    decays = "weight_decay" in inspect.signature(FOUND[name]).parameters
    return FOUND[name](learning_rate=RATE, **{"weight_decay": 0.0} if decays else {})


def descend(optimizer, steps=STEPS, mu=MU, x=X, **options):
    batch = cl.Batch(jnp.asarray(x), jnp.asarray(Y), np.ones(2, np.float32))
    return cl.Descent(optimizer, steps, **options).fit(TASK, batch, jnp.asarray(ANCHOR), mu, KEY).params


def loss(w):
    return jnp.mean((X @ w - Y) ** 2) / 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", slow_except(sorted(FOUND | SPECIAL), *EACH_KIND))
def test_descent_reaches_the_anchored_minimum_or_names_what_it_refuses(name):
    if name in ("dpsgd", "lookahead"):
        with pytest.raises(ValueError, match=f"cannot use .*{name}"):
            jax.eval_shape(lambda: descend(made(name)))
    else:
        np.testing.assert_allclose(jax.jit(lambda: descend(made(name)))(), BEST, atol=5e-3)


def test_descent_returns_the_point_that_an_optimiser_found_and_not_the_one_that_it_probes():
    optimizer, w = contrib.schedule_free_sgd(0.5), jnp.asarray(ANCHOR)
    state, update = optimizer.init(w), jax.jit(optimizer.update)
    for _ in range(4):
        w = np.asarray(w)
        step, state = update(X.T @ (X @ w - Y) / 2 + MU * (w - ANCHOR), state, w)
        w = w + step
    averaged = contrib.schedule_free_eval_params(state, w)
    assert np.abs(averaged - w).max() > 1e-3
    np.testing.assert_allclose(jax.jit(lambda: descend(optimizer, 4))(), averaged, atol=1e-5)
    with pytest.raises(ValueError, match="Leave out the radius"):
        jax.eval_shape(lambda: descend(optimizer, radius=1.0))

    sam = contrib.sam(optax.sgd(0.1), optax.sgd(0.3))
    np.testing.assert_allclose(*jax.jit(lambda: (descend(sam, 5), descend(sam, 4)))(), atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lbfgs(), "line search"),
        (optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)), "line search"),
        (SPECIAL["opaque_sam"](), "SAM"),
        (optax.sgd(1.0), None),
    ],
)
@pytest.mark.parametrize("penalty", [cl.optim.add_anchor_penalty, cl.optim.add_curvature_penalty])
def test_a_penalty_is_refused_only_beside_an_optimiser_that_calls_the_loss(penalty, optimizer, name):
    chain, w = optax.chain(penalty(MU, ANCHOR), optimizer), np.zeros(2, np.float32)
    extra = {"grad_fn": lambda w, _: w} if name == "SAM" else {"value": 1.0, "grad": w, "value_fn": loss}
    if not name:
        del extra["value_fn"]
    step = jax.jit(lambda: chain.update(w, chain.init(w), w, **extra)[0])
    if name:
        with pytest.raises(ValueError, match=f"{name}.*to the loss"):
            step()
    else:
        np.testing.assert_allclose(step(), MU * ANCHOR)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), cl.optim.proximal_adam(0.1, 0.0)])
def test_a_gradient_through_adam_is_right_where_a_feature_is_zero(optimizer):
    def final(mu):
        return descend(optimizer, 12, mu, X * np.float32([1, 0])).sum()

    both = jax.jit(jax.value_and_grad(final))
    (above, _), (below, _), (_, slope) = (both(np.float32(mu)) for mu in (0.55, 0.45, 0.5))
    assert slope == pytest.approx(float(above - below) / 0.1, rel=0.02)


def test_descent_refuses_a_penalty_of_ones_own_only_beside_a_line_search():
    def chained(optimizer):
        return descend(optax.chain(cl.optim.add_anchor_penalty(MU), optimizer), mu=0.0)

    for name in ("sgd", "sam"):
        np.testing.assert_allclose(jax.jit(lambda name=name: chained(made(name)))(), BEST, atol=5e-3)
    with pytest.raises(ValueError, match="line search"):
        jax.eval_shape(lambda: chained(optax.lbfgs()))


def test_an_anchor_is_the_weights_as_they_were_when_it_was_given():
    model, array = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)), np.zeros(1)
    model.kernel[...] = jnp.zeros((1, 1))
    weights = nnx.state(model, nnx.Param), array
    optimizer = cl.optim.add_anchor_penalty(1.0, anchor=weights)
    model.kernel[...], array[0] = jnp.ones((1, 1)), 1
    assert [leaf.item() for leaf in jax.tree.leaves(optimizer.init(weights).anchor)] == [0, 0]


def test_reanchor_sees_through_flatten():
    optimizer = optax.flatten(cl.optim.add_curvature_penalty(1.0))
    zero, later = {"a": np.zeros((1, 2)), "b": np.zeros(1)}, {"a": np.array([[1.0, 2]]), "b": np.array([3.0])}
    state = cl.optim.reanchor(optimizer.init(zero), later, curvature=later)
    penalty_gradient = optimizer.update(zero, state, zero)[0]
    assert (penalty_gradient["a"].tolist(), penalty_gradient["b"].tolist()) == ([[-2, -6]], [-12])
