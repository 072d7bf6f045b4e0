"""One contract for all samplers, and each one's weights against its paper's formula in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import cl_theory as cl
from cl_theory.samplers import Mixer, Paced, Reducible, SelfPaced, SmallLoss, SuperLoss

KEY, RNG, ROWS = jax.random.key(0), np.random.default_rng(0), 40
SCORES, GROUPS, CLASSES = RNG.random(ROWS), np.arange(ROWS) % 4, (np.arange(ROWS) < 10).astype(int)
ALL = {
    "self-paced": lambda **more: SelfPaced(**more),
    "soft": lambda **more: SelfPaced(soft=True, **more),
    "small loss": lambda **more: SmallLoss(0.5, 0.0, **more),
    "SuperLoss": lambda **more: SuperLoss(**more),
    "paced": lambda **more: Paced(SCORES, **more),
    "reducible": lambda **more: Reducible(SCORES, 2, **more),
    "progress": lambda **more: Mixer(GROUPS, **more),
    "excess": lambda **more: Mixer(GROUPS, SCORES, **more),
}
BATCHES = RNG.exponential(size=(11, 20)).astype(np.float32)
update = jax.jit(lambda sampler, *given: sampler.update(*given))


def history(sampler, chosen=np.arange(20)):  # noqa: B008
    state, found = sampler.init(ROWS, len(BATCHES)), []
    for losses in BATCHES:
        weights, state = update(sampler, state, chosen, losses)
        found.append((np.asarray(weights), state))
    return found


def test_the_contract_covers_every_sampler():
    assert {type(make()).__name__ for make in ALL.values()} == set(cl.samplers.__all__) - {
        "Sampler",
        "TorchBatches",
    }


@pytest.mark.parametrize("name", ALL)
def test_the_contract(name):
    def steps(sampler, key, spoilt):
        def step(state, key):
            chosen = sampler.sample(state, key, 64)
            # The small class has all the high losses.
            losses = jax.random.uniform(key, chosen.shape) + 3 * jnp.asarray(CLASSES)[chosen]
            losses = losses.at[:2].set(jnp.where(spoilt, jnp.array([jnp.nan, jnp.inf]), losses[:2]))
            slope = jax.grad(lambda losses: sampler.update(state, chosen, losses)[0].sum())(losses)
            weights, state = sampler.update(state, chosen, losses)
            return state, (chosen, weights, slope)

        return jax.lax.scan(step, sampler.init(ROWS, 5), jax.random.split(key, 5))

    sampler = ALL[name](classes=CLASSES)
    assert isinstance(sampler, cl.samplers.Sampler)
    state, (chosen, weights, slopes) = jax.jit(jax.vmap(steps, (None, 0, 0)))(
        sampler, jax.random.split(KEY), np.array([False, True])
    )
    assert chosen.shape[-1] % 64 == 0 <= chosen.min() <= chosen.max() < ROWS
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, weights)))
    assert (weights.min(), np.abs(slopes).max(), weights[1, :, :2].max()) == (0, 0, 0)
    np.testing.assert_allclose((weights * CLASSES[chosen]).sum(-1) / weights.sum(-1), 0.25, rtol=1e-5)


def test_self_paced_weights():
    for soft in (False, True):
        rule = (lambda losses, at: np.maximum(0, 1 - losses / at)) if soft else np.less
        for t, (weights, _) in enumerate(history(SelfPaced(soft=soft, thresholds=(0.5, 4.0)))):
            np.testing.assert_allclose(weights, rule(BATCHES[t], 0.5 * 8 ** (t / 10)), atol=1e-6)
        for t, (weights, _) in enumerate(history(SelfPaced(soft=soft))):
            np.testing.assert_allclose(
                weights, rule(BATCHES[t], np.r_[np.sort(BATCHES[t]), np.inf][10 + t]), atol=1e-6
            )


def test_small_loss_weights():
    for t, (weights, _) in enumerate(history(SmallLoss(keep=0.6, warmup=4 / 11))):
        assert np.flatnonzero(weights).tolist() == sorted(np.argsort(BATCHES[t])[: 20 - 2 * min(t, 4)])


@given(st.sampled_from([1e-3, 0.05, 1.0, 30.0]))
def test_superloss_weights(regularization):
    tau = BATCHES[0].mean(dtype=float)
    for losses, (weights, _) in zip(BATCHES, history(SuperLoss(regularization)), strict=True):
        tau = 0.9 * tau + 0.1 * losses.mean(dtype=float)
        lambert = special.lambertw(np.maximum(-2 / np.e + 1e-15, (losses - tau) / regularization) / 2).real
        np.testing.assert_allclose(weights, np.exp(-lambert), rtol=3e-4)


def test_reducible_weights():
    for losses, (weights, _) in zip(BATCHES, history(Reducible(SCORES, 4)), strict=True):
        assert np.flatnonzero(weights).tolist() == sorted(np.argsort(SCORES[:20] - losses)[:5])


@pytest.mark.parametrize(("order", "sign"), [("easy_first", 1), ("hard_first", -1)])
def test_paced_draws_from_the_easiest_share_and_only_that(order, sign):
    sampler = Paced(SCORES, "exponential", start=0.1, until=0.5, order=order)
    for t, (_, state) in enumerate(history(sampler), start=1):
        count = round(ROWS * 0.1 ** (1 - min(t / 5, 1)))
        assert set(sampler.sample(state, KEY, 800).tolist()) == set(np.argsort(sign * SCORES)[:count])


def test_the_mixer_follows_exp3s_and_excess_loss():
    means, w, moving = BATCHES.reshape(11, 5, 4).mean(axis=1), np.zeros(4), None
    for mean, (_, state) in zip(means, history(sampler := Mixer(GROUPS)), strict=True):
        before, moving = (mean, mean) if moving is None else (moving, 0.95 * moving + 0.05 * mean)
        chance, alpha = 1 - (1 - (0.9 * special.softmax(w) + 0.025)) ** 20, 0.001 / 11
        raised = np.exp(w + 5 * 2 * (before - moving) / (before + moving) / chance)
        w = np.log((1 - alpha) * raised + alpha / 3 * (raised.sum() - raised))
        np.testing.assert_allclose(sampler.shares(state), 0.9 * special.softmax(w) + 0.025, rtol=1e-4)
    drawn = np.bincount(GROUPS[sampler.sample(state, KEY, 20_000)]) / 20_000
    np.testing.assert_allclose(drawn, sampler.shares(state), atol=0.015)

    excess = np.maximum(BATCHES - SCORES[:20], 0).reshape(11, 5, 4).mean(axis=1).sum(axis=0)
    state = history(sampler := Mixer(GROUPS, SCORES))[-1][1]
    np.testing.assert_allclose(sampler.shares(state), 0.9 * special.softmax(0.1 * excess) + 0.025, rtol=1e-4)


def test_a_group_that_is_absent_keeps_its_last_excess_loss():
    sampler, losses = Mixer(GROUPS, np.zeros(ROWS), rate=1.0, explore=0.0), np.float32([1, 3, 2, 4])
    state = sampler.init(ROWS, 4)
    for present in ([0, 1], [1, 2], [3, 3]):
        chosen = np.tile(present, 10)
        state = update(sampler, state, chosen, losses[chosen])[1]
    state = update(sampler, state, chosen, np.full(20, np.nan, "f4"))[1]
    # Until they are first drawn, groups 2 and 3 earn the others' mean, which is 2.
    np.testing.assert_allclose(sampler.shares(state), special.softmax([3, 9, 6, 2 + 2 + 4]), rtol=1e-5)


def test_draws_reach_what_float32_cannot_count(monkeypatch):
    shares = np.float32([0.5, 0.0, 2**-27, 0.5])
    bits = np.arange(2**31 - 64, 2**31 + 64, dtype="u4")
    monkeypatch.setattr(jax.random, "bits", lambda *_: jnp.asarray(bits))
    counts = np.bincount(cl.samplers._mixer._draw(KEY, shares, len(bits)))
    assert counts[1:3].tolist() == [0, 2**32 * 2**-27]

    monkeypatch.undo()
    rows, limits = 2**25 + 1, []
    monkeypatch.setattr(jax.random, "randint", lambda key, shape, low, high: limits.append(int(high)) or 0)
    for pacing in ("linear", "root"):
        sampler = Paced(SCORES, pacing, start=0.7)
        sampler.sample(sampler.init(ROWS, 5)._replace(step=jnp.int32(5), rows=jnp.int32(rows)), KEY, 1)
    assert limits == [rows, rows]


@pytest.mark.parametrize("name", ALL)
def test_a_state_can_be_donated_and_keeps_its_types(name):
    sampler = ALL[name](classes=CLASSES)
    state = sampler.init(ROWS, 5)
    buffers = [
        leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((state, sampler)) if hasattr(leaf, "at")
    ]
    assert len(set(buffers)) == len(buffers)
    after = jax.eval_shape(sampler.update, state, np.arange(20), BATCHES[0].astype(jnp.bfloat16))[1]
    assert after == jax.eval_shape(lambda: state)


def test_a_series_is_read_by_position():
    frame = pd.DataFrame({"score": SCORES, "group": np.array(list("dcba"))[GROUPS]}, RNG.permutation(ROWS))
    sampler = Mixer(frame.group.astype("category"), frame.score.astype("Float64"), classes=frame.group)
    assert sampler.groups.of_row.tolist() == sampler.classes.of_row.tolist() == (3 - GROUPS).tolist()
    np.testing.assert_allclose([sampler.reference, Reducible(frame.score).reference], [SCORES] * 2, rtol=1e-6)
    assert np.argsort(Paced(frame.score).difficulty).tolist() == np.argsort(SCORES).tolist()


def test_torch_batches_feed_a_data_loader(needs, compilations):
    needs("torch")
    import torch

    def batches(seed):
        return cl.samplers.TorchBatches(SmallLoss(0.5, 0.0), ROWS, steps=3, batch_size=8, seed=seed)

    made, drawn, counts = batches(1), [], []
    loader = torch.utils.data.DataLoader(range(ROWS), batch_sampler=made)
    for chosen in loader:
        losses = torch.arange(8, dtype=torch.bfloat16, requires_grad=True)
        weights = made.weigh(chosen, losses)
        assert (weights.tolist(), weights.dtype) == ([1] * 4 + [0] * 4, torch.bfloat16)
        drawn.append(chosen.tolist())
        counts.append(len(compilations))
    assert len(loader) == len(drawn) == int(made.state.step) == 3
    assert drawn == list(batches(1)) != list(batches(2))
    assert list(made) != drawn
    assert len(compilations) == counts[0]
    with pytest.warns(UserWarning, match="kept no row"):
        made.weigh(chosen, losses * np.nan)


def count_visits(w, rows, key):
    return -w[rows]


COUNTER = cl.tasks.FromLoss(count_visits, lambda key: jnp.zeros(ROWS), np.arange(ROWS), np.arange(ROWS))
SGD = cl.Descent(optax.sgd(1.0), 30, batch_size=8)


def visits(sampler, n=ROWS, solver=SGD, **more):
    return cl.sweep(
        cl.Curriculum([cl.Stage(COUNTER, n, 0.0, sampler=sampler)]),
        seeds=2,
        solver=solver,
        keep_params=True,
        **more,
    )["params"].values[:, 0]


def test_a_difficulty_follows_the_tables_rows_through_each_seeds_own_draw():
    for seed, seen in enumerate(visits(Paced(SCORES, "step", start=0.25, until=1.0), n=20) > 1):
        drawn = np.asarray(COUNTER.sample(jax.random.fold_in(jax.random.key(seed), 0), 20)[0])
        assert set(np.flatnonzero(seen)) == set(drawn[np.argsort(SCORES[drawn])[:5]])


def test_a_stage_trains_only_on_the_reducible_rows():
    seen = visits(Reducible(1e3 * (1 - CLASSES), multiple=16))
    assert (seen[:, 10:].max(), seen.sum(axis=1).tolist()) == (0, [30, 30])


def test_a_sampler_from_outside_gets_its_rows_mapped_and_its_state_checkpointed(tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class InTurn:
        rank: jax.Array

        def init(self, rows, steps):
            return jnp.int32(0)

        def sample(self, state, key, batch_size):
            return jnp.full(batch_size, jnp.argsort(self.rank)[state])

        def update(self, state, chosen, losses):
            return jnp.ones_like(losses), state + 1

    arguments = cl.Curriculum([cl.Stage(COUNTER, ROWS, 0.0, sampler=InTurn(np.arange(ROWS)))]), KEY, SGD
    cl.train(*arguments, every=10, store=tmp_path, callback=lambda now: True)
    assert cl.train(*arguments, every=10, store=tmp_path).result.params.tolist() == [1] * 30 + [0] * 10


def test_a_sampler_that_keeps_no_row_says_so():
    strict = SelfPaced(thresholds=(1e-6, 1e-6))
    with pytest.warns(UserWarning, match="kept no row"):
        strict.update(strict.init(ROWS, 5), np.arange(20), BATCHES[0])
    stage = cl.Stage(cl.tasks.GaussianMixture(2), ROWS, sampler=strict)
    with pytest.warns(cl.ConvergenceWarning, match="kept no row"):
        assert cl.sweep(cl.Curriculum([stage]), seeds=1, solver=SGD)["anchor_distance"] == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SmallLoss(keep=0), "no row would be kept"),
        (lambda: SelfPaced(start=1.2), "start is 1.2"),
        (
            lambda: Mixer(pd.Series(["a", None, "b"])),
            "groups is missing for 1 of 3 rows, first at position 1",
        ),
        (lambda: Mixer(["a", "b", np.nan]), "groups is missing"),
        (lambda: SmallLoss(classes=pd.Series([1, None], dtype="Int64")), "classes is missing"),
        (lambda: Mixer([["a"], ["b"]]), "groups has shape"),
        (lambda: Paced([1.0, np.nan]), "difficulty holds NaN"),
        (
            lambda: cl.Stage(COUNTER, 10, sampler=Paced(SCORES[:10])),
            "difficulty has 10 entries, but there are 40",
        ),
        (lambda: cl.Stage(cl.tasks.GaussianMixture(2), ROWS, sampler=Mixer(GROUPS)), "table of fixed rows"),
        (
            lambda: cl.run(
                cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(2), 9, sampler=SuperLoss())]), KEY
            ),
            "Exact draws no batches",
        ),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_mixer_stays_with_a_group_that_has_stopped_improving():
    """Noise has large, erratic losses while it is neglected, and falling ones as soon as it is drawn."""
    groups, steps = np.arange(800) % 8, 3000
    sampler = Mixer(groups)

    def step(state, key):
        chosen, useful = sampler.sample(state, key, 64), sampler.shares(state)[0]
        clean = 0.3 + 2 * jnp.exp(-state.step / 60) + 2 * (0.9 - useful) ** 2
        noise = 2.3 + 2 * useful * jax.random.exponential(jax.random.fold_in(key, 1), (64,))
        return sampler.update(state, chosen, jnp.where(chosen % 8 == 0, clean, noise))[1], useful

    _, useful = jax.lax.scan(step, sampler.init(800, steps), jax.random.split(KEY, steps))
    assert useful[500:].min() > 0.8


def test_rows_that_a_sampler_rightly_drops_do_not_make_a_stage_look_diverged():
    x = np.random.default_rng(0).normal(size=(200, 2))
    task = cl.tasks.Dataset(x, (x[:, 0] > 0) ^ (np.arange(200) < 50), x, x[:, 0] > 0)
    stage = cl.Stage(task, 200, 0.0, sampler=SmallLoss(keep=0.6))
    result = cl.run(
        cl.Curriculum([stage]), KEY, cl.Descent(optax.adam, 300, batch_size=32, learning_rate=1.0)
    )
    assert np.mean(np.logaddexp(0, -(2 * task.y - 1) * (x @ result.params))) > 2 * np.log(2)
    assert result.converged[0]
    assert result.error[0] < 0.15
