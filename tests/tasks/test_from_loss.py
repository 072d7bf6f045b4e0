import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cl_theory as cl
from cl_theory.tasks import FromLoss

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(64, 2)).astype(np.float32)
ROWS = {"x": X, "y": X @ np.float32([1, -2])}


def squared(w, rows, key):
    return (rows["x"] @ w - rows["y"]) ** 2 / 2


def zero(key):
    return jnp.zeros(2)


def test_tokens_and_masks_keep_their_dtypes_and_stages_may_differ_in_length():
    def loss(model, rows, key):
        assert (rows["tokens"].dtype, rows["mask"].dtype) == (jnp.uint8, bool)
        each = optax.softmax_cross_entropy_with_integer_labels(
            model["table"][rows["tokens"][:, :-1]], rows["tokens"][:, 1:].astype(int)
        )
        return jnp.mean(each, axis=1, where=rows["mask"][:, 1:])

    def stage(length):
        tokens = (RNG.integers(5, size=(32, 1)) + np.arange(length)) % 5
        tokens[:, -1] = 0  # Masked, or it would spoil the rule.
        rows = {"tokens": tokens.astype(np.uint8), "mask": np.tile(np.arange(length) < length - 1, (32, 1))}
        return cl.Stage(
            FromLoss(loss, lambda key: {"table": jnp.zeros((5, 5)), "seen": jnp.int32(7)}, rows, rows),
            32,
            0.0,
        )

    curriculum = cl.Curriculum([stage(3), stage(6)])
    for arm in (curriculum, curriculum.mixed()):
        result = cl.run(arm, KEY, cl.Descent(optax.adam(0.3), 40, batch_size=8))
        assert result.params["table"].argmax(axis=1).tolist() == [1, 2, 3, 4, 0]
        assert (result.params["seen"], result.risk[1] < 0.02, result.converged.all()) == (7, True, True)


def test_an_equinox_model_with_dropout_trains_and_comes_back_callable():
    def init(key):
        layers = [
            eqx.nn.Dropout(0.01),
            eqx.nn.MLP(2, "scalar", 8, 1, activation=lambda x: jnp.tanh(x), key=key),
        ]
        return eqx.nn.Sequential(layers)

    def loss(model, rows, key):
        model = eqx.nn.inference_mode(model, key is None)
        return (jax.vmap(lambda x: model(x, key=key))(rows["x"]) - rows["y"]) ** 2

    task = FromLoss(loss, init, ROWS, ROWS)
    curriculum, solver = cl.Curriculum([cl.Stage(task, 64, 1e-4)] * 2), cl.Descent(optax.adam(0.05), 100)
    result = cl.run(curriculum, KEY, solver, init=init(KEY))
    assert result.error[1] < 0.1
    assert loss(task.module(result.params), ROWS, None).mean() == pytest.approx(
        float(result.error[1]), rel=1e-4
    )
    assert result.params(X[0], key=KEY).shape == ()


def test_rows_on_the_host_are_read_a_batch_at_a_time_to_the_same_result(tmp_path):
    class Watched:
        def __init__(self, array):
            self.array, self.shape, self.dtype, self.most = array, array.shape, array.dtype, 0

        def __getitem__(self, numbers):
            self.most = max(self.most, len(numbers))
            return self.array[numbers]

    np.save(tmp_path / "x.npy", big := np.tile(X, (50, 1)).astype(">f8"))
    rows = {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "y": Watched(np.tile(ROWS["y"], 50))}

    def train(rows, **more):
        stage = cl.Stage(FromLoss(squared, zero, rows, ROWS), 3200, 0.1)
        return cl.train(
            cl.Curriculum([stage]), KEY, cl.Descent(optax.sgd(0.1), 20, batch_size=8), **more
        ).result.params

    np.testing.assert_array_equal(train(rows), train({"x": big, "y": rows["y"].array}))
    assert 8 <= rows["y"].most <= 256


def test_choosing_mu_by_pilots_never_sees_the_test_rows():
    poisoned = {"x": X, "y": np.full(64, np.nan, np.float32)}
    curriculum = cl.Curriculum([cl.Stage(FromLoss(squared, zero, ROWS, poisoned), 64)])
    tuned = cl.design.choose_mu(curriculum, [1e-3, 1.0], seeds=1, solver=cl.Descent(optax.sgd(0.3), 40))
    assert tuned.stages[0].mu == 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: FromLoss(squared, zero, {"x": X, "y": X[:5]}, ROWS),
            r"train\['x'\] has 64, train\['y'\] has 5",
        ),
        (lambda: FromLoss(squared, zero, {"x": X, "y": [1.0] * 64}, ROWS), "not an array of numbers"),
        (lambda: FromLoss(lambda *given: squared(*given).mean(), zero, ROWS, ROWS), "returns a scalar"),
        (
            lambda: FromLoss(squared, zero, ROWS, ROWS, lambda w, rows: rows["x"]),
            r"error returns shape \(3, 2\)",
        ),
        (lambda: FromLoss(squared, np.zeros(2), ROWS, ROWS), "init=lambda key: weights"),
        (lambda: cl.Stage(FromLoss(squared, zero, ROWS, ROWS), 65), "has 64 training rows"),
        (
            lambda: cl.run(cl.Curriculum([cl.Stage(FromLoss(squared, zero, ROWS, ROWS), 9)]), KEY),
            "Use cl.Descent",
        ),
    ],
)
def test_bad_input_is_named_before_any_compiling(make, message, compilations):
    with pytest.raises(ValueError, match=message):
        make()
    assert compilations == []
