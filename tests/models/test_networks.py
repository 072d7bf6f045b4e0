import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

import cl_theory as cl
from cl_theory.tasks import Adversarial, Dataset, Network

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(3.0, 1.0, (400, 2, 1)).astype(np.float32)
Y = ((X[:, 0, 0] > 3) ^ (X[:, 1, 0] > 3)).astype(int)  # No linear model can learn this.
XOR = Dataset(X[:300], Y[:300], X[300:], Y[300:], loss="softmax")
ADAM = cl.Descent(optax.adam, 200, batch_size=32, learning_rate=0.02)


def mlp(rngs):
    return cl.models.MLP([2, 32, 2], dropout=0.1, batch_norm=True, rngs=rngs)


class LinenMlp(linen.Module):
    widths: list

    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(self.widths[0])(x.reshape(len(x), -1))
        x = linen.relu(linen.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return linen.Dense(2)(linen.Dropout(0.1, deterministic=not train)(x))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize("model", [mlp, LinenMlp([32])], ids=["nnx", "linen"])
def test_a_network_learns_and_only_its_trainable_parameters_are_anchored(model):
    task = Network(XOR, model)
    shifted = Network(Dataset(X[:300] + 2, Y[:300], X[300:] + 2, Y[300:], loss="softmax"), model)
    result = cl.run(cl.Curriculum([cl.Stage(task, 300, 0.0), cl.Stage(shifted, 300, 1e3)]), KEY, ADAM)
    assert result.converged.all()
    first, second = (jax.tree.map(lambda leaf, i=i: leaf[i], result.stage_params) for i in range(2))
    assert result.anchor_distance[1] == pytest.approx(
        np.linalg.norm(flat(second.trainable) - flat(first.trainable)), rel=1e-3
    )
    assert result.anchor_distance[1] < 0.05 * result.anchor_distance[0]
    # The weights are pinned, so only free batch statistics can absorb the shift of the inputs.
    assert result.error.max() < 0.2
    assert task.evaluate(second).error > 0.35

    module = task.module(first)
    scores = module(X[300:]) if model is mlp else module(X[300:], train=False)
    assert np.mean(np.argmax(scores, axis=1) != Y[300:]) == pytest.approx(result.error[0])


@pytest.mark.parametrize("model", [mlp, LinenMlp([32])], ids=["nnx", "linen"])
def test_dropout_acts_in_training_alone_and_attacks_leave_the_statistics_alone(model):
    task, x, y = Network(XOR, model), jnp.asarray(X[:16]), Y[:16]
    params, train = jax.jit(task.init)(KEY), jax.jit(task.training_loss)
    (one, after), (same, _), (other, _) = (train(params, x, y, jax.random.key(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(one, same)
    assert not np.allclose(one, other)
    # With no budget, ten attack passes must add nothing to the one update of the statistics.
    _, attacked = jax.jit(Adversarial(task, 0.0).training_loss)(params, x, y, KEY)
    np.testing.assert_allclose(flat(attacked.state), flat(after.state), rtol=1e-5)
    assert not np.allclose(flat(after.state), flat(params.state))


def test_a_linear_network_reaches_the_certified_solution_and_a_built_module_is_not_changed():
    mixture = cl.tasks.GaussianMixture(dim=5)
    module = nnx.Linear(5, 1, use_bias=False, rngs=nnx.Rngs(1))
    start = np.array(module.kernel[...])
    solver = cl.Descent(optax.lbfgs, 30)
    network = cl.run(cl.Curriculum([cl.Stage(Network(mixture, module), 50, 0.3)]), KEY, solver)
    exact = cl.run(cl.Curriculum([cl.Stage(mixture, 50, 0.3)]), KEY, cl.Exact(1e-9), init=start[:, 0])
    np.testing.assert_allclose(network.params.trainable["kernel"][:, 0], exact.params, atol=2e-3)
    np.testing.assert_allclose(network.error, exact.error, atol=0.025)
    np.testing.assert_array_equal(module.kernel[...], start)


def test_a_filter_freezes_the_rest_and_padding_stays_out_of_batch_statistics():
    task = Network(XOR, mlp, trainable=nnx.All(nnx.Param, nnx.PathContains("norms")))
    solver = cl.Descent(optax.sgd, 1, learning_rate=0.1)
    result = cl.run(cl.Curriculum([cl.Stage(task, 10, 0.0), cl.Stage(task, 30, 0.0)]), KEY, solver)
    assert list(result.params.trainable) == ["norms"]
    assert list(result.params.state) == ["norms"]
    hidden = XOR.sample(jax.random.fold_in(KEY, 0), 10)[0] @ task.module(result.params).layers[0].kernel[...]
    np.testing.assert_allclose(
        result.stage_params.state["norms"][0]["mean"][0], 0.1 * hidden.mean(0), atol=1e-3
    )


@dataclasses.dataclass
class Settings:
    rate: float = 0.5


class TakesRngs(nnx.Module):
    def __init__(self, rngs):
        self.settings = Settings()
        self.dropout, self.layer = nnx.Dropout(self.settings.rate), nnx.Linear(2, 2, rngs=rngs)

    def __call__(self, x, rngs):
        return self.layer(self.dropout(x[..., 0], rngs=rngs))


@pytest.mark.parametrize("model", [TakesRngs, LinenMlp([4])], ids=["nnx", "linen"])
def test_a_module_whose_call_takes_a_mode_or_rngs_can_be_attacked_and_compiles_once(model, compilations):
    task = Network(XOR, model)
    params = jax.jit(task.init)(KEY)
    expected = cl.attacks.fgsm(Partial(Network.predict, task, params), X[:8], Y[:8], 0.1, bounds=None)
    for _ in range(2):
        compilations.clear()
        np.testing.assert_array_equal(
            cl.attacks.fgsm(task.module(params), X[:8], Y[:8], 0.1, bounds=None), expected
        )
    assert compilations == []


def test_the_anchor_moves_inside_an_nnx_optimizer():
    module = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        module, optax.chain(cl.optim.add_anchor_penalty(1.0), optax.sgd(0.5)), wrt=nnx.Param
    )
    for expected in (0.5, 0.75):  # One step reaches the minimum, halfway from the anchor to 1.
        for _ in range(2):
            optimizer.update(
                module, nnx.grad(lambda module: jnp.sum((module.kernel[...] - 1) ** 2) / 2)(module)
            )
        assert module.kernel[...].item() == expected
        optimizer.opt_state = cl.optim.reanchor(optimizer.opt_state, nnx.state(module, nnx.Param))
    with pytest.raises(ValueError, match="params has none"):
        cl.optim.reanchor(optimizer.opt_state, {"weight": 1.0})


def test_a_sweep_of_networks_equals_single_runs_and_reports_divergence():
    task = Network(XOR, functools.partial(cl.models.MLP, [2, 8, 2]))

    def build(mu, rate):
        solver = cl.Descent(optax.sgd, 30, batch_size=16, learning_rate=rate)
        return cl.Curriculum([cl.Stage(task, 100, mu, solver), cl.Stage(task, 100, mu, solver)])

    with pytest.warns(cl.ConvergenceWarning):
        results = cl.sweep(build, {"mu": [0.1, 1.0], "rate": [0.02, 1e4]}, 2, keep_params=True)
    assert results["converged"].sel(rate=0.02).all()
    assert not results["converged"].sel(rate=1e4).any()
    single, point = cl.run(build(1.0, 0.02), jax.random.key(1)), results.sel(mu=1.0, rate=0.02)
    np.testing.assert_allclose(point["params"][1, -1], ravel_pytree(single.params)[0], atol=1e-3)
    np.testing.assert_allclose(point["anchor_distance"][1], single.anchor_distance, atol=1e-3)
    assert np.abs(point["params"][0, 0] - point["params"][1, 0]).max() > 0.3  # Each seed has its own start.


@pytest.mark.parametrize("shape", [(28, 28, 1), (19, 22, 3)])
def test_the_cnns_two_convolutions_agree_with_flaxs_layers_in_values_and_gradients(shape):
    x = RNG.random((3, *shape), np.float32)
    x[:, :10] = 0  # A blank margin makes pools tie.

    def reference(model, x):
        for conv in model.convolutions:
            x = nnx.max_pool(nnx.relu(conv(x)), (2, 2), (2, 2))
        return model.head(x)

    def outcome(way, forward):
        model = nnx.eval_shape(lambda: cl.models.CNN((4, 6), 8, 3, shape, convolution=way, rngs=nnx.Rngs(0)))
        rng = np.random.default_rng(1)
        model = jax.tree.map(lambda leaf: rng.normal(0.02, 0.2, leaf.shape).astype(np.float32), model)
        return flat(
            jax.jit(jax.value_and_grad(lambda *args: jnp.sin(forward(*args)).sum(), (0, 1)))(model, x)
        )

    with jax.default_matmul_precision("highest"):
        expected = outcome("stock", reference)
        for way in ("patches", "stock", "auto"):
            np.testing.assert_allclose(outcome(way, cl.models.CNN.__call__), expected, atol=1e-4)


@pytest.mark.parametrize(("platform", "stock"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_the_backend_chooses_the_convolution(platform, stock):
    model = nnx.eval_shape(lambda: cl.models.CNN((4, 4), rngs=nnx.Rngs(0)))
    traced = jax.jit(cl.models.CNN.__call__).trace(model, jnp.zeros((2, 28, 28, 1)))
    assert ("stablehlo.convolution" in traced.lower(lowering_platforms=(platform,)).as_text()) == stock


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strides": (2, 3)},
        {"padding": "VALID"},
        {"padding": [(0, 2), (1, 0)]},
        {"kernel_dilation": 2},
        {"feature_group_count": 2},
    ],
)
def test_the_stand_in_convolution_equals_jaxs_own(options):
    x = RNG.normal(size=(2, 9, 8, 4)).astype(np.float32)
    stock = linen.Conv(6, (3, 2), precision="highest", **options)
    ours = stock.clone(conv_general_dilated=cl.models.conv_general_dilated)
    params = {
        "params": {"kernel": RNG.normal(size=(3, 2, 4 // stock.feature_group_count, 6)), "bias": np.ones(6)}
    }
    np.testing.assert_allclose(jax.jit(ours.apply)(params, x), jax.jit(stock.apply)(params, x), atol=1e-5)


def test_the_stand_in_convolution_works_in_an_nnx_layer():
    layer = nnx.eval_shape(
        lambda: nnx.Conv(1, 2, (3, 3), conv_general_dilated=cl.models.conv_general_dilated, rngs=nnx.Rngs(0))
    )
    traced = jax.jit(nnx.Conv.__call__).trace(layer, jnp.zeros((2, 5, 5, 1)))
    assert "stablehlo.convolution" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def stage(model=mlp):
    return cl.Curriculum([cl.Stage(Network(XOR, model), 10)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: Network(XOR, functools.partial(cl.models.MLP, [2, 5])),
            r"returns shape \(2, 5\).* 2 classes",
        ),
        (lambda: Network(XOR, functools.partial(cl.models.MLP, [7, 2])), "Match its first layer"),
        (lambda: Network(XOR, cl.models.CNN), "Reshape the images"),
        (lambda: Network(XOR, "cnn"), "not a Flax model"),
        (lambda: Network(XOR, nnx.Linear), "Calling it with rngs failed"),
        (lambda: Network(Adversarial(XOR, 0.1), mlp), "put any Adversarial outside"),
        (lambda: Network(XOR, mlp, trainable=nnx.Cache), "nothing to train"),
        (lambda: cl.Stage(Network(XOR, mlp), 301), "has 300 training rows"),
        (
            lambda: cl.Curriculum([*stage(), *stage(LinenMlp([3]))]),
            "same dimension, number of classes and model",
        ),
        (lambda: cl.run(stage(), KEY), "Use cl.Descent"),
        (lambda: cl.run(stage(), KEY, cl.SGD()), "For a network, use cl.Descent"),
        (lambda: cl.run(stage(), KEY, cl.Descent(optax.sgd(0.1), tol=1e-3)), "cannot meet tol"),
        (lambda: cl.run(stage(), KEY, ADAM, init=np.zeros(3)), "not laid out like"),
        (lambda: cl.models.CNN(shape=(8, 8, 1), rngs=nnx.Rngs(0)), "too small"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
