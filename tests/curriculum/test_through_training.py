"""Gradients through training, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cl_theory as cl
from cl_theory._core.loops import replayed
from cl_theory.tasks import FromLoss, Mixture

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def loss(w, rows, key):
    return (jnp.tanh(rows["x"].reshape(-1, 3) @ w["in"]) @ w["out"] - rows["y"]) ** 2


def init(key):
    return {"in": jax.random.normal(key, (3, 8)) / 2, "out": jnp.zeros(8)}


def task(slope, shape=(3,)):
    x = np.random.default_rng(int(slope > 0)).normal(size=(80, 3))
    rows = {"x": x.reshape(-1, *shape), "y": np.sin(x @ [1.0, slope, 0.0])}
    return FromLoss(loss, init, *({name: a[part] for name, a in rows.items()} for part in np.s_[:40, 40:]))


def test_weights_mu_and_the_rate_have_the_derivatives_of_finite_differences(float64):
    source, target = task(-1.0), task(1.0)

    def risk(numbers):
        stages = [cl.Stage(source, weights=numbers[2:]), cl.Stage(target, 30, numbers[0])]
        solver = cl.Descent(optax.adam, 24, batch_size=8, learning_rate=numbers[1], carry_state=True)
        return cl.run(cl.Curriculum(stages), KEY, solver).risk[-1]

    numbers = np.r_[0.1, 0.02, 0.0, RNG.random(39) + 0.5]
    steps = 1e-6 * np.eye(42)[:6]
    ends = jax.jit(jax.vmap(risk))(numbers + np.vstack([steps, 0 * steps]))
    slopes = jax.jit(jax.grad(risk))(numbers)[:6]
    np.testing.assert_allclose(slopes, (ends[:6] - ends[6:]) / 1e-6, rtol=0.01)
    assert slopes.all()


@pytest.mark.parametrize("shape", [(3,), (1, 3)], ids=["in one batch", "in turns"])
def test_the_shares_gradient_estimates_the_slope_of_the_mean_risk(shape):
    source, target, keys = task(-1.0, shape), task(1.0), jax.random.split(KEY, 256)
    solver = cl.Descent(optax.sgd, 100, batch_size=8, learning_rate=0.01)

    @jax.jit
    def risk(share):
        curriculum = cl.Curriculum([cl.Stage(Mixture([source, target], [share, 1 - share]))])
        return jax.vmap(lambda key: cl.run(curriculum, key, solver).risk[0])(keys).mean()

    slope = jax.jit(jax.grad(risk))
    assert float(slope(0.4)) == pytest.approx(float(risk(0.45) - risk(0.35)) / 0.1, rel=0.1)
    # A task that is never drawn has a slope too.
    assert float(slope(0.0)) == pytest.approx(
        float(4 * risk(0.05) - risk(0.1) - 3 * risk(0.0)) / 0.1, rel=0.15
    )


@given(count=st.integers(1, 40), levels=st.integers(1, 3))
def test_a_replayed_loop_takes_each_step_once_and_in_order(count, levels):
    def step(i, pair):
        return jnp.where(i == pair[0] + 1, i, -9), 2 * pair[1]

    def ends(start):
        return replayed(step, (2, start), 3, count, levels)[::-1]

    (_, last), slope = jax.jit(jax.value_and_grad(ends, has_aux=True))(1.0)
    assert (last, slope) == (count + 2, 2.0**count)


def memory(steps, **options):
    rows = {"x": np.ones((40, 3)), "y": np.ones(40)}
    wide = FromLoss(loss, lambda key: {"in": jnp.ones((3, 1024)), "out": jnp.zeros(1024)}, rows, rows)

    def risk(rate):
        solver = cl.Descent(optax.adam, steps, batch_size=8, learning_rate=rate, **options)
        return cl.run(cl.Curriculum([cl.Stage(wide)]), KEY, solver).risk[0]

    return jax.jit(jax.grad(risk)).lower(0.01).compile().memory_analysis().temp_size_in_bytes


def test_a_gradients_memory_grows_as_a_root_of_the_updates():
    assert memory(10_000) < 12 * memory(100)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_gradient_keeps_no_updates_activations_however_short_the_stage(count):
    def stage(w):
        return replayed(lambda _, w: jnp.sin(w * jnp.arange(1000.0)).mean(), w, 0, count, 2)

    kept = jax.eval_shape(lambda w: jax.tree.leaves(jax.vjp(stage, w)[1]), 1.0)
    assert max(each.size for each in kept) < 1000


@pytest.mark.slow
def test_more_levels_of_checkpoints_take_less_memory():
    assert memory(10_000, checkpoint_levels=4) < memory(10_000) / 2


LAW = cl.tasks.GaussianMixture(3)


@pytest.mark.parametrize(
    ("stage", "name"),
    [
        (lambda number: cl.Stage(LAW, 20, sampler=cl.samplers.SmallLoss(number)), "sampler"),
        (lambda number: cl.Stage(cl.tasks.Adversarial(LAW, number, bounds=(-9, 9)), 20), "PGD"),
        (lambda number: cl.Stage(cl.tasks.SelfLabelled(LAW, number), 20), "keep"),
    ],
)
def test_a_number_without_a_derivative_raises_and_gives_no_zero(stage, name):
    def risk(number, rate):
        solver = cl.Descent(optax.sgd, 4, batch_size=4, learning_rate=rate)
        return cl.run(cl.Curriculum([stage(number)]), KEY, solver, init=np.ones(3)).risk[0]

    with pytest.raises(ValueError, match=f"{name}.*no derivative"):
        jax.eval_shape(jax.grad(risk), 0.5, 0.1)
    assert jax.eval_shape(jax.grad(jax.jit(risk), 1), 0.5, 0.1).shape == ()


def test_tuning_scores_on_the_plain_target_and_not_on_what_it_tunes():
    """The quiet half would give the least weighted loss, but the validation rows ask for both."""
    rows = np.where(quiet := np.arange(100) % 2, 5 + RNG.normal(size=100) / 10, RNG.normal(size=100))

    def weighted(w, rows, key):
        return rows["weight"] * (w - rows["x"]) ** 2

    def zero(key):
        return 0.0

    def build(logits):
        own = {"x": rows, "weight": 2 * jax.nn.softmax(logits)[quiet]}
        return cl.Curriculum(
            [cl.Stage(FromLoss(weighted, zero, own, {"x": rows[:5] + 1, "weight": np.ones(5)}))]
        )

    tuned = cl.design.tune(
        build, KEY, jnp.zeros(2), steps=40, batch_size=1, solver=cl.Descent(optax.sgd(0.2), 16)
    )
    assert 0.3 < jax.nn.softmax(tuned.settings)[0] < 0.7
