"""Frozen and sharded weights, means over tokens, and rows that are read as they were meant."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from cases import slow_except
from commands import finish, start
from flax import nnx

import cl_theory as cl
from cl_theory._train import saving
from cl_theory.tasks import Dataset, FromLoss, Network

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(64, 2)).astype("f")
ROWS = {"x": X, "y": X @ np.float32([1, -2])}
SGD = cl.Descent(optax.sgd, 60, batch_size=8, learning_rate=0.2)


def squared(w, rows, key):
    return (rows["x"] @ w - rows["y"]) ** 2 / 2


def zero(key):
    return jnp.zeros(2)


def one_stage(task):
    return cl.Curriculum([cl.Stage(task)])


def test_frozen_weights_are_held_once_and_are_in_no_result_or_checkpoint(tmp_path):
    base = np.r_[np.float32([3, 3]), RNG.normal(size=100_000).astype("f")]

    def loss(w, rows, key, frozen):
        return squared(frozen["base"][:2] + w, rows, key)

    tasks = [FromLoss(loss, zero, ROWS, ROWS, frozen={"base": base}) for _ in range(2)]
    assert tasks[0].frozen["base"] is tasks[1].frozen["base"]
    result = cl.train(cl.Curriculum(map(cl.Stage, tasks)), KEY, SGD, store=tmp_path).result
    np.testing.assert_allclose(result.params, [-2, -5], atol=1e-3)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < base.nbytes / 4
    base[0] = 0
    changed = FromLoss(loss, zero, ROWS, ROWS, frozen={"base": base})
    with pytest.raises(ValueError, match="differ in the data"):
        cl.train(cl.Curriculum([cl.Stage(changed)] * 2), KEY, SGD, store=tmp_path)


@pytest.mark.parametrize("built", [True, False])
def test_a_networks_frozen_weights_are_shared_and_its_module_is_whole(built):
    def make(rngs):
        return cl.models.MLP([2, 50, 1], rngs=rngs)

    model, head = make(nnx.Rngs(0)) if built else make, nnx.All(nnx.Param, nnx.PathContains(1))
    one, other = (Network(Dataset(X, X[:, 0] > 0), model, trainable=head) for _ in range(2))
    assert all(map(lambda a, b: a is b, *map(jax.tree.leaves, (one.frozen, other.frozen))))
    params = one.init(KEY)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 51
    np.testing.assert_allclose(one.module(params)(X)[:, 0], other.predict(params, X), atol=1e-6)


def test_no_scoring_or_check_takes_much_more_memory_than_a_step():
    tokens = np.zeros((300, 65), np.int32)

    def loss(w, rows, key):
        return optax.softmax_cross_entropy_with_integer_labels(w[rows[:, :-1]] @ w.T, rows[:, 1:]).mean(
            axis=1
        )

    def memory(function, *arguments):
        return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    w, solver = jnp.zeros((20_000, 4)), cl.Descent(optax.adam(0.1), 5, batch_size=2, validation=0.3)
    ours = memory(
        cl.run, one_stage(FromLoss(loss, lambda key: jnp.zeros(w.shape), tokens, tokens)), KEY, solver
    )
    assert ours < 2 * memory(jax.grad(lambda w, rows: loss(w, rows, None).mean()), w, tokens[:2])


def test_a_pair_of_sums_and_counts_gives_a_mean_over_tokens():
    values, mask = (
        RNG.normal(size=(20, 6)) + np.arange(20)[:, None],
        np.arange(6) < np.arange(20)[:, None] % 7,
    )
    rows = {"values": values, "mask": mask}

    def loss(w, rows, key):
        return jnp.sum((w - rows["values"]) ** 2 / 2, axis=1, where=rows["mask"]), rows["mask"].sum(axis=1)

    task = FromLoss(loss, lambda key: 0.0, rows, rows)
    result = cl.run(one_stage(task), KEY, cl.Descent(optax.sgd(0.5), 30))
    assert (result.params, result.risk[0]) == pytest.approx(
        (values[mask].mean(), values[mask].var() / 2), rel=1e-5
    )
    np.testing.assert_array_equal(task.score_rows(result.params).loss_weights, mask.sum(axis=1))


def test_large_stage_params_stay_on_the_disk_and_read_the_same(tmp_path, monkeypatch):
    curriculum = cl.Curriculum([cl.Stage(FromLoss(squared, zero, ROWS, ROWS), mu=1.0)] * 2)
    usual = cl.train(curriculum, KEY, SGD).result
    monkeypatch.setattr(saving, "_MAX_IN_MEMORY", 0)
    mapped = cl.train(curriculum, KEY, SGD, store=tmp_path).result
    assert isinstance(mapped.stage_params.base, np.memmap)
    np.testing.assert_array_equal(mapped.stage_params, usual.stage_params)


def test_the_callers_weights_and_those_shown_to_a_callback_are_not_donated():
    first, shown = jnp.ones(2), []
    cl.train(
        one_stage(FromLoss(squared, zero, ROWS, ROWS)), KEY, SGD, every=20, init=first, callback=shown.append
    )
    assert np.isfinite([first, *(each.params for each in shown)]).all()


SHARDED = """
import sys, jax, jax.numpy as jnp, numpy as np, optax, cl_theory as cl
kind, store, stop = sys.argv[1:]
mesh = jax.make_mesh((4,), ("model",), axis_types=(getattr(jax.sharding.AxisType, kind),))
x = np.random.default_rng(0).normal(size=(32, 8)).astype("f")
rows, plain = {"x": x, "y": np.tile(x, 8)}, {"w": np.zeros((8, 64), "f")}
loss = lambda p, rows, key, frozen: jnp.mean((rows["x"] @ (p["w"] + frozen["w"]) - rows["y"]) ** 2, axis=1)
solver = cl.Descent(optax.adam(0.05), 20, batch_size=8, carry_state=True)
def build(weights):
    return cl.Curriculum([cl.Stage(cl.tasks.FromLoss(loss, lambda key: weights, rows, rows, frozen=weights),
    mu=0.1)] * 2)
def look(now):
    for array in jax.live_arrays():
        assert array.shape[-2:] != (8, 64) or array.addressable_shards[0].data.shape[-1] == 16, array.sharding
    if now.step == int(stop):
        import os
        os._exit(9)
with jax.set_mesh(mesh):
    curriculum = build(jax.device_put(plain, jax.P(None, "model")))
    result = cl.train(curriculum, jax.random.key(0), solver, every=10, store=store, callback=look).result
    assert result.params["w"].sharding.spec == jax.P(None, "model")
    assert result.stage_params["w"].sharding.spec == jax.P(None, None, "model")
    pure = cl.run(curriculum, jax.random.key(0), solver)
    assert pure.params["w"].sharding.spec == jax.P(None, "model")
whole = cl.run(build(plain), jax.random.key(0), solver)
np.testing.assert_allclose([result.params["w"], pure.params["w"]], [whole.params["w"]] * 2, atol=1e-4)
"""


@pytest.mark.parametrize("kind", slow_except(["Explicit", "Auto"], "Explicit"))
def test_a_sharded_model_trains_dies_and_resumes_with_no_device_holding_all_of_it(kind, tmp_path):
    for stop, status in ((30, 9), (10, 0)):  # A run that began anew would die again.
        finish(start(SHARDED, kind, tmp_path, stop, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4), status)


@pytest.mark.parametrize("driver", ["train", "sweep"])
def test_rows_on_the_host_are_part_of_a_stores_identity(driver, tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", "f", (64,))

    def go():
        curriculum, store = one_stage(FromLoss(squared, zero, {"x": X, "y": rows}, ROWS)), tmp_path / "store"
        if driver == "train":
            return cl.train(curriculum, KEY, SGD, store=store)
        return cl.sweep(curriculum, seeds=1, solver=SGD, store=store)

    go()
    rows[-1] = 1
    with pytest.raises(ValueError, match="in the data"):
        go()


def test_pandas_goes_by_position():
    table = pd.DataFrame(X).assign(y=ROWS["y"]).sample(frac=1, random_state=0)
    rows = {"x": table[[0, 1]], "y": table["y"]}
    np.testing.assert_allclose(
        cl.run(one_stage(FromLoss(squared, zero, rows, rows)), KEY, SGD).params, [1, -2], atol=1e-3
    )


def test_integers_stay_integers_or_are_refused(tmp_path):
    ids = 2**24 + np.arange(10)[:, None]
    np.testing.assert_array_equal(Dataset(ids, ids[:, 0] % 2, ids, ids[:, 0] % 2).x, ids)
    assert Dataset(ids.astype("uint8"), ids[:, 0] % 2).sample(KEY, 2)[0].dtype == jnp.int32
    np.save(tmp_path / "ids.npy", ids << 10)
    with pytest.raises(ValueError, match="beyond 32 bits"):
        Dataset(ids << 10, ids[:, 0] % 2)
    with pytest.raises(ValueError, match="beyond 32 bits"):
        FromLoss(squared, zero, np.load(tmp_path / "ids.npy", mmap_mode="r"), ids)


def test_float16_weights_may_move_far():
    rows = ROWS | {"y": 400 * ROWS["y"]}
    result = cl.run(one_stage(FromLoss(squared, lambda key: jnp.zeros(2, "float16"), rows, rows)), KEY, SGD)
    np.testing.assert_allclose(result.params.astype(float), [400, -800], rtol=0.01)
    assert result.converged[0]
