import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import cl_theory as cl
from cl_theory.tasks import GaussianMixture, Network

KEY, TASK = jax.random.key(0), GaussianMixture(3)
X = np.random.default_rng(0).normal(2.0, 5.0, (8, 3)).astype(np.float32)
Y = np.ones(8, np.float32)


def one_step(task):
    """The parameters, and the losses and parameters after a forward pass in training mode."""
    return jax.jit(lambda task: (p := task.init(KEY), *task.training_loss(p, X, Y, KEY)))(task)


class Headed(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.bare = (
            nnx.BatchNorm(3, rngs=rngs),
            nnx.BatchNorm(3, use_bias=False, use_scale=False, rngs=rngs),
        )
        self.head = nnx.Linear(3, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(x) + 0 * self.bare(x))


@pytest.mark.parametrize("update", [None, True])
def test_a_frozen_layer_keeps_and_uses_its_statistics_unless_asked(update):
    task = Network(TASK, Headed, trainable=nnx.All(nnx.Param, nnx.PathContains("head")), update_frozen=update)
    before, losses, after = jax.device_get(one_step(task))
    np.testing.assert_allclose(after.state["norm"]["mean"], 0.01 * X.mean(0) if update else 0, rtol=1e-4)
    assert after.state["bare"]["mean"].all()  # It has no weights, and the model that holds it trains.
    inputs = (X - X.mean(0)) / X.std(0) if update else X
    np.testing.assert_allclose(
        losses, np.logaddexp(0, -inputs @ before.trainable["head"]["kernel"][:, 0]), rtol=1e-3
    )


def test_weight_norm_trains():
    task = Network(TASK, lambda rngs: nnx.WeightNorm(nnx.Linear(3, 1, rngs=rngs), rngs=rngs))
    before, losses, after = jax.device_get(one_step(task))
    kernel = before.trainable["layer_instance"]["kernel"][:, 0]
    np.testing.assert_allclose(losses, np.logaddexp(0, -X @ kernel / np.linalg.norm(kernel)), rtol=1e-4)
    assert jax.tree.structure(after) == jax.tree.structure(before)


class Sower(linen.Module):
    @linen.compact
    def __call__(self, x):
        self.sow("losses", "size", jnp.sum(x))
        return linen.Dense(1)(x)


def test_what_a_linen_model_sows_is_not_carried_from_step_to_step():
    before, _, after = one_step(Network(TASK, Sower()))
    assert before.state == after.state == {}


class Twins(linen.Module):
    @linen.compact
    def __call__(self, x):
        drop = linen.vmap(linen.Dropout, split_rngs={"params": False, "dropout": True})(
            0.5, deterministic=False
        )
        one, other = drop(jnp.stack([x, x])) if self.has_rng("dropout") else (x, x)
        return linen.Dense(1)(one - other)


def test_dropout_masks_differ_across_a_lifted_vmap():
    assert np.abs(one_step(Network(TASK, Twins()))[1] - np.log(2)).max() > 0.1


def test_a_tasks_own_training_loss_is_not_dropped():
    class Own(GaussianMixture):
        def training_loss(self, params, x, y, key):
            return jnp.zeros(len(x)), params

    jax.tree_util.register_dataclass(Own, ["margin", "noise", "angle"], ["dim", "loss"])
    with pytest.raises(ValueError, match="training_loss is written for its own linear model"):
        Network(Own(3), linen.Dense(1))


def test_the_curvature_of_a_model_in_training_mode_is_not_silently_zero():
    def curvature(w):
        return cl.optim.curvature_diagonal(lambda w, x: (x - x.mean(0)) @ w, w, X, Y, "logistic")

    with pytest.raises(ValueError, match="evaluation mode"):
        curvature(np.ones(3))
    assert np.isnan(jax.jit(curvature)(np.ones(3))).all()


def test_a_new_head_is_named_or_left_free_on_request():
    old = {"body": np.ones(2), "head": np.ones(3), "gone": np.ones(1)}
    new = {"body": np.zeros(2), "head": np.zeros(5), "added": np.zeros(1)}
    with pytest.raises(ValueError, match=r"'added'.*nothing.*'head'.*shape \(3,\).*mask='matching'"):
        cl.optim.add_anchor_penalty(1.0, old).init(new)
    with pytest.raises(ValueError, match=r"nothing at the anchor's .*'gone'"):
        cl.optim.add_anchor_penalty(1.0, old).init({"body": np.zeros(2), "head": np.zeros(3)})
    optimizer = cl.optim.add_anchor_penalty(1.0, old, mask="matching")
    penalty_gradient = jax.jit(optimizer.update)(new, optimizer.init(new), new)[0]
    assert {name: np.sum(np.asarray(leaf)) for name, leaf in penalty_gradient.items()} == {
        "body": -2,
        "head": 0,
        "added": 0,
    }
    with pytest.raises(ValueError, match="No leaf does"):
        optimizer.init({"other": np.zeros(2)})


def test_a_network_that_has_collapsed_to_one_class_is_flagged():
    task = cl.tasks.Network(
        cl.tasks.GaussianMixture(3, margin=3.0), lambda rngs: cl.models.MLP([3, 4, 1], rngs=rngs)
    )
    curriculum, solver = cl.Curriculum([cl.Stage(task, 40, 0.0)]), cl.Descent(optax.sgd(0.1), 30)
    alive = task.init(jax.random.key(0))
    dead = jax.tree.map(lambda leaf: leaf - 100 * (leaf.shape == (4,)), alive)  # No hidden unit ever fires.
    assert cl.run(curriculum, jax.random.key(0), solver, init=alive).converged
    assert not cl.run(curriculum, jax.random.key(0), solver, init=dead).converged
    with pytest.warns(cl.ConvergenceWarning, match="collapsed to one class"):
        cl.sweep(curriculum, seeds=1, solver=solver, init=dead)
