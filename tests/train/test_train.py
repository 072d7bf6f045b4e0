"""`train` and `Training` against `run`, and against loops written by hand."""

import functools
import os
import random
import signal
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray as xr
from commands import finish, start

import cl_theory as cl
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._runtime import pool
from cl_theory._train.walk import walk

KEY, KILLS = jax.random.key(3), int(os.environ.get("CL_THEORY_KILLS", "2"))
MODEL = functools.partial(cl.models.MLP, [3, 4, 1], dropout=0.2, batch_norm=True)
TASKS = [
    cl.tasks.Network(cl.tasks.GaussianMixture(3, margin, angle=angle), MODEL)
    for margin, angle in ((3.0, 0), (1.0, 60))
]
CURRICULUM = cl.Curriculum(cl.Stage(task, 40, 0.1) for task in TASKS)
SOLVER = cl.Descent(
    optax.adam,
    25,
    batch_size=8,
    learning_rate=0.02,
    eps=1e-3,
    carry_state=True,
    validation=0.2,
    replace=False,
)


def assert_alike(one, other, **tolerance):
    jax.tree.map(functools.partial(np.testing.assert_allclose, **tolerance), one, other)


@pytest.fixture(scope="module")
def whole():
    return cl.train(CURRICULUM, KEY, SOLVER, every=10)


@pytest.mark.parametrize("small_bytes", [0, 1 << 20], ids=["in pieces", "a stage at once"])
def test_a_studys_run_passes_through_trains_curve_and_ends_at_its_last_mark(whole, monkeypatch, small_bytes):
    monkeypatch.setattr(pool, "_SMALL_BYTES", small_bytes)
    steps, risks = prepare([CURRICULUM.stages], SOLVER, FOR_SHORT_RUNS)[0], {}

    def visit(mark, run, params):
        risks[mark] = run.evaluate(TASKS[1], params).risk

    for marks, stages in (([10, 30, 40], 2), ([20], 1)):
        risks.clear()
        *earlier, (run, last) = walk(steps, whole.result.init, KEY, np.array(marks), visit)
        expected = whole.curves["risk"].isel(task=1).sel(step=marks)
        np.testing.assert_allclose([risks[mark] for mark in range(len(marks))], expected, rtol=1e-4)
        assert run.evaluate(TASKS[1], last.params).risk == pytest.approx(float(expected[-1]), rel=1e-4)
        assert len(earlier) + 1 == stages


def test_train_gives_what_run_does_and_its_curves_end_in_the_stage_matrix(whole):
    result = cl.run(CURRICULUM, KEY, SOLVER)
    assert_alike(whole.result, result, atol=1e-4)
    assert whole.curves["step"].values.tolist() == [10, 20, 30, 40, 50]
    assert whole.curves["stage_start"].values.tolist() == [0, 0, 25, 25, 25]
    matrix = cl.transfer.stage_matrix(CURRICULUM, result)
    np.testing.assert_allclose(whole.curves["risk"][-1], matrix.risk[-1], atol=1e-4)
    assert len(repr(whole).splitlines()) == 5


def test_a_third_driver_takes_the_same_steps(whole):
    state, step = None, jax.jit(cl.Training.step)
    for position in range(2):
        training = cl.Training(CURRICULUM, position, KEY, SOLVER)
        state = jax.jit(cl.Training.init)(training, state)
        for _ in range(training.steps):
            state = step(training, state)
    assert_alike(state.solution, whole.result.params, atol=1e-4)


@pytest.mark.slow
def test_a_sweep_has_the_same_curves_and_pads_shorter_runs(whole, tmp_path):
    def build(arm):
        return CURRICULUM if arm == "curriculum" else CURRICULUM.target_only(equal_steps=arm == "equal")

    def sweep(**more):
        return cl.sweep(build, {"arm": ["curriculum", "equal", "short"]}, [3, 4], solver=SOLVER, **more)

    results = sweep(every=10, store=tmp_path)
    curve = results["curve"]
    assert curve.dims == ("arm", "seed", "step", "task")
    assert curve["step"].values.tolist() == [10, 20, 25, 30, 40, 50]
    np.testing.assert_allclose(
        curve.sel(arm="curriculum", seed=3).drop_sel(step=25), whole.curves["error"], atol=1e-3
    )
    assert curve.isnull().any(["seed", "task"]).values.tolist() == [[False] * 6] * 2 + [
        [False] * 3 + [True] * 3
    ]
    np.testing.assert_array_equal(
        curve.sel(arm="short", step=25, task=1), results["error"].sel(arm="short", stage=1)
    )
    xr.testing.assert_identical(cl.open_sweep(tmp_path).load(), results)
    with pytest.raises(ValueError, match="differs in every"):
        sweep(every=5, store=tmp_path)

    with pytest.warns(UserWarning, match="unequal numbers of updates, from 25 to 50"):
        cl.paired_difference(results["error"], {"arm": "short"})
    with warnings.catch_warnings(action="error"):
        cl.paired_difference(results["error"].sel(arm=["curriculum", "equal"]), {"arm": "equal"})
    ax = cl.plot.curves(curve, x="step", hue="arm")
    assert [line.get_xdata()[0] for line in ax.lines[3:]] == [25]
    ax.figure.draw_without_rendering()
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1


def test_exact_stages_count_as_one_update_and_the_names_of_curves_stay_free_without_them():
    def build(step):
        return cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(3), n, step) for n in (20, 0, 20)])

    history = cl.train(build(1.0), KEY, every=1)
    np.testing.assert_allclose(history.curves["error"][:, 0], history.result.error[::2], atol=1e-6)
    swept = cl.sweep(build(1.0), seeds=[3], every=1)
    np.testing.assert_allclose(swept["curve"][0], history.curves["error"], atol=1e-3)
    assert cl.sweep(build, {"step": [1.0]}, 1).sizes["step"] == 1
    with pytest.raises(ValueError, match="already uses the name 'step'"):
        cl.sweep(build, {"step": [1.0]}, 1, every=1)


def test_a_callback_stops_a_run_and_a_store_resumes_it_exactly(whole, tmp_path):
    seen = []

    def train(stop=None, key=KEY, curriculum=CURRICULUM):
        return cl.train(
            curriculum,
            key,
            SOLVER,
            every=10,
            store=tmp_path,
            callback=lambda now: seen.append(now.step) or now.step == stop,
        )

    early = train(stop=10)
    assert (early.stopped, early.curves.sizes["step"], float(early.result.stage_mu[1])) == (True, 1, np.inf)
    train(stop=40)
    (tmp_path / "stage-1" / ".checkpoint.partial").touch()  # What a kill in the middle of a save leaves.
    resumed = train()
    assert seen == [10, 20, 30, 40, 50]
    assert_alike(resumed.result, whole.result, rtol=0)
    xr.testing.assert_identical(resumed.curves, whole.curves)

    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match="differ in the stages"):
        train(curriculum=CURRICULUM.unanchored())
    with pytest.raises(ValueError, match="differ in the data or the key"):
        train(key=jax.random.key(4))
    assert sorted(tmp_path.rglob("*")) == before
    (tmp_path / "stage-1" / "checkpoint-25.npz").write_bytes(b"")
    with pytest.raises(ValueError, match="npz is damaged"):
        train()


def test_checkpoints_judge_a_schedule_by_its_late_steps_and_keep_a_chosen_mu(tmp_path):
    stage = cl.Stage(cl.tasks.GaussianMixture(3), 20, cl.CrossValidated([0.3, 3.0], folds=2))

    def train(schedule, **more):
        return cl.train(
            cl.Curriculum([stage]), KEY, cl.Descent(optax.sgd(schedule), 30), every=10, **more
        ).result

    usual = train(lambda step: jnp.where(step < 27, 0.1, 0.01))
    train(lambda step: jnp.where(step < 27, 0.1, 0.01), store=tmp_path, callback=lambda now: True)
    with pytest.raises(ValueError, match="code of yours has changed"):
        train(lambda step: jnp.where(step < 27, 0.1, 0.02), store=tmp_path)
    assert_alike(train(lambda step: jnp.where(step >= 27, 0.01, 0.1), store=tmp_path), usual, atol=1e-6)


JOB = """
import pickle, sys, jax, numpy as np, optax, cl_theory as cl
rows = np.random.default_rng(0).normal(size=(512, 64)).astype("f")
loss = lambda w, x, key: ((jax.nn.tanh(x @ w["a"]) @ w["b"] - x[:, 0] * x[:, 1]) ** 2)
init = lambda key: {"a": jax.random.normal(key, (64, 64)) / 8, "b": np.zeros(64, "f")}
stages = [cl.Stage(cl.tasks.FromLoss(loss, init, scale * rows, rows), 512, 0.01) for scale in (0.5, 1)]
solver = cl.Descent(optax.adam(1e-3), int(sys.argv[2]), batch_size=64, carry_state=True, validation=0.1)
history = cl.train(cl.Curriculum(stages), jax.random.key(0), solver, store=sys.argv[1])
np.savez(sys.argv[1] + ".npz", *jax.tree.leaves(history.result), history.curves["risk"])
"""


@pytest.mark.optimised
def test_a_run_killed_at_random_moments_ends_bit_for_bit_as_an_unbroken_one(tmp_path, monkeypatch):
    moments, store, steps = random.Random(0), tmp_path / "broken", 5000 * KILLS

    def saved():
        return set(store.glob("stage-*/checkpoint-*.npz"))

    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "whole"), str(steps)])
    exec(JOB, {})
    for _ in range(KILLS):
        before, process = saved(), start(JOB, store, steps)
        while process.poll() is None and not saved() - before:
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        finish(process, -signal.SIGKILL)
    monkeypatch.setattr("sys.argv", ["", str(store), str(steps)])
    exec(JOB, {})
    assert_alike(*(dict(np.load(tmp_path / f"{name}.npz")) for name in ("broken", "whole")), rtol=0)


def test_a_batch_is_split_over_devices_to_the_same_result(tmp_path):
    code = """
import sys, jax, numpy as np, optax, cl_theory as cl
rows, shares = np.lib.format.open_memmap(sys.argv[1], "w+", "f", (50, 3)), []
rows[:] = np.random.default_rng(0).normal(size=(50, 3))
def loss(w, x, key):
    if key is not None and len(x) in (8, 7):
        jax.debug.inspect_array_sharding(x, callback=lambda where: shares.append(where.is_fully_replicated))
    return (x @ w - x[:, 0]) ** 2
curriculum = cl.Curriculum([cl.Stage(cl.tasks.FromLoss(loss, lambda key: np.ones(3), rows, rows), 50, 0.1)])
for size in (8, 7):
    arguments = curriculum, jax.random.key(0), cl.Descent(optax.sgd(0.1), 20, batch_size=size)
    split = cl.train(*arguments).result.params
    assert shares and not any(shares), shares
    np.testing.assert_allclose(split, cl.run(*arguments).params, atol=1e-5)
    shares.clear()
"""
    finish(start(code, tmp_path / "rows.npy", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2))


def test_updates_to_reach_counts_a_run_that_never_does_with_the_longest_curves_updates():
    errors = [[[0.5, 0.1, 0.3], [0.1, 0.1, 0.1]], [[0.5, 0.5, 0.2], [0.5, 0.5, np.nan]]]
    curve = xr.DataArray(errors, {"arm": ["a", "b"], "seed": [0, 1], "step": [10, 20, 30]})
    with pytest.warns(UserWarning, match="arm='b', seed=1"):
        found = cl.updates_to_reach(curve, 0.2, {"arm": "b"})
    np.testing.assert_array_equal(found["first"].transpose("arm", "seed"), [[20, 10], [30, np.nan]])
    assert (found["mean"].values.tolist(), found["reached"].values.tolist()) == ([-15, 0], [1, 0.5])
