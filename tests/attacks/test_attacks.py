import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given
from hypothesis import strategies as st
from jax.tree_util import Partial
from scipy.optimize import brentq

import cl_theory as cl
from cl_theory import attacks
from cl_theory.attacks._apgd import _checkpoints
from cl_theory.attacks._region import make_region
from cl_theory.attacks._square import stalled

pytestmark = pytest.mark.filterwarnings("error::cl_theory.attacks.MaskedGradientWarning")
KEY = jax.random.key(0)
NORMS = ["linf", "l2"]
ATTACKS = {
    "fgsm": lambda logits, x, y, key, *args, **kwargs: attacks.fgsm(logits, x, y, *args, **kwargs),
    "pgd": functools.partial(attacks.pgd, steps=5, restarts=1),
    "apgd": functools.partial(attacks.apgd, steps=5),
    "apgd_dlr": functools.partial(attacks.apgd, steps=5, loss="dlr"),
    "square": functools.partial(attacks.square, queries=30),
}


def linear(w, x):
    return jnp.matmul(x.reshape(len(x), -1) - 0.5, w, precision="highest")


def rounded(w, x):
    return linear(w, jnp.round(x * 255) / 255)


def sizes(offsets, norm):
    flat = np.asarray(offsets, np.float64).reshape(len(offsets), -1)
    return np.linalg.norm(flat, np.inf if norm == "linf" else 2, axis=1)


def nearest_in_box(offset, room, budget):
    """SciPy finds the scale at which the clipped offset reaches the ℓ2 sphere."""

    def at(scale):
        return np.sign(offset) * np.minimum(scale * np.abs(offset), room)

    return at(
        1.0 if np.linalg.norm(at(1.0)) <= budget else brentq(lambda s: np.linalg.norm(at(s)) - budget, 0, 1)
    )


def exactly_robust(w, x, y, budget, norm):
    """Whether each example survives every move in the ball and the box, against every rival class."""
    flat, survives = x.reshape(len(x), -1).astype(np.float64), []
    for point, label in zip(flat, y, strict=True):
        margins = []
        for slope in np.delete(w - w[:, [label]], label, axis=1).T:
            room = np.where(slope > 0, 1 - point, point)
            move = (
                np.sign(slope) * np.minimum(room, budget)
                if norm == "linf"
                else nearest_in_box(1e3 * slope, room, budget)
            )
            margins.append((point + move - 0.5) @ slope)
        survives.append(max(margins) < 0)
    return np.array(survives)


def linear_case(classes, rows, side=10):
    """Images with many pixels at a bound, labelled by the model itself."""
    rng = np.random.default_rng(classes)
    w = rng.normal(size=(side * side, classes)).astype(np.float32)
    x = rng.normal(0.5, 0.4, (rows, side, side, 1)).clip(0, 1).astype(np.float32)
    return w, x, np.array(linear(w, x)).argmax(axis=1)


@pytest.mark.parametrize(("norm", "budget"), [("linf", 0.03), ("l2", 0.25)])
@pytest.mark.optimised
def test_gradient_attacks_reach_a_linear_models_exact_robust_accuracy(norm, budget):
    w, x, y = linear_case(2, 2000)
    exact = exactly_robust(w, x, y, budget, norm).mean()
    assert 0.3 < exact < 0.7
    for attack in (attacks.pgd, attacks.apgd, ATTACKS["fgsm"]):
        found = attack(Partial(linear, w), x, y, KEY, budget=budget, norm=norm)
        assert exact - 1e-3 <= np.mean(np.argmax(linear(w, found), axis=1) == y) <= exact + 0.005


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("norm", "budget"), [("linf", 0.03), pytest.param("l2", 0.25, marks=pytest.mark.slow)]
)
def test_masked_gradients_are_seen_through_and_reported(norm, budget):
    w, x, y = linear_case(2, 400)
    exact = exactly_robust(w, x, y, budget, norm).mean()
    with pytest.warns(attacks.MaskedGradientWarning, match="gradients are masked"):
        worst = attacks.robust_accuracy(Partial(rounded, w), x, y, KEY, budget, norm, queries=2000)
    assert worst.masked
    assert worst.after["apgd_ce"] > exact + 0.2
    # Smooth ℓ2 bumps suit white-noise weights poorly, so Square alone need not close the whole gap.
    assert worst.after["square"] - exact < (worst.after["apgd_ce"] - exact) / 3
    assert worst.accuracy == pytest.approx(exact, abs=0.02)


def test_the_worst_case_is_exact_for_many_classes_and_comes_with_its_examples():
    w, x, y = linear_case(6, 300)
    y[:20] = (y[:20] + 1) % 6
    worst = attacks.robust_accuracy(Partial(linear, w), x, y, KEY, 0.015, steps=20, queries=20)
    np.testing.assert_array_equal(worst.robust, exactly_robust(w, x, y, 0.015, "linf"))
    np.testing.assert_array_equal(np.argmax(linear(w, worst.examples), axis=1) == y, worst.robust)
    np.testing.assert_array_equal(worst.examples[worst.robust], x[worst.robust])
    assert sizes(worst.examples - x, "linf").max() <= 0.015 + 1e-6
    assert worst.natural == pytest.approx(280 / 300)
    assert list(worst.after) == ["pgd", "apgd_ce", "apgd_dlr", "targeted", "square"]
    assert worst.after["pgd"] > worst.accuracy


def test_broken_examples_get_no_more_work_and_changed_weights_are_noticed():
    w, x, y = linear_case(2, 64, side=3)
    weights, seen = [w], []

    def logits(x):
        jax.debug.callback(lambda: seen.append(len(x)))
        return linear(weights[0], x)

    assert attacks.robust_accuracy(logits, x, y, KEY, 1.0, batch_size=16).accuracy == 0
    assert sum(seen) == 64 * (1 + 41)  # The clean pass and PGD-40, which breaks them all.
    weights[0] = -w
    assert attacks.robust_accuracy(logits, x, y, KEY, 0.0).natural == 0


@functools.cache
def compiled(name, norm):
    def one(w, x, key, budget, low, high):
        return ATTACKS[name](Partial(linear, w), x, jnp.arange(4) % 3, key, budget, norm, bounds=(low, high))

    return jax.jit(jax.vmap(one, (None, None, 0, 0, None, None)))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ATTACKS)
@given(
    seed=st.integers(0, 1000), scale=st.sampled_from([0.0, 1e-30, 1.0, 1e30, np.nan]), low=st.floats(-2, 0)
)
def test_every_attack_stays_in_its_ball_and_bounds_under_jit_and_vmap(name, norm, seed, scale, low):
    rng, low, high = np.random.default_rng(seed), np.float32(low), np.float32(1)
    w = np.float32(scale) * rng.normal(size=(30, 3)).astype(np.float32)
    x = rng.normal(0, 1, (4, 3, 5, 2)).astype(np.float32).clip(low, high)
    budgets = np.array([0, 1e-3, 0.3, 50], np.float32)
    found = np.asarray(
        compiled(name, norm)(w, x, jax.random.split(jax.random.key(seed), 4), budgets, low, high)
    )
    assert low <= found.min() <= found.max() <= high
    for moved, budget in zip(found, budgets, strict=True):
        assert sizes(moved - x, norm).max() <= budget * (1 + 1e-5) + 1e-6


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e4])
def test_an_l2_step_keeps_its_full_length_however_small_or_saturated_the_gradient(scale):
    w, x, y = linear_case(2, 8)
    found = attacks.fgsm(Partial(linear, np.float32(scale) * w), x, y, 0.5, "l2", bounds=None)
    direction = np.where(y[:, None] == 0, 1, -1) * (w[:, 1] - w[:, 0])
    np.testing.assert_allclose(
        (found - x).reshape(8, -1), 0.5 * direction / sizes(direction, "l2")[:, None], atol=1e-5
    )


@given(seed=st.integers(0, 1000), budget=st.floats(0.01, 5), reach=st.floats(0.01, 100))
@example(seed=237, budget=3.75, reach=8.0)  # Newton's method needs many steps.
def test_the_l2_projection_is_the_nearest_point_of_the_ball_and_the_box(seed, budget, reach):
    rng = np.random.default_rng(seed)
    x, offset = rng.normal(0.5, 0.5, (1, 40)).clip(0, 1), reach * rng.normal(size=(1, 40))
    expected = nearest_in_box(offset, np.where(offset > 0, 1 - x, x), budget)
    np.testing.assert_allclose(
        make_region(x, budget, "l2", (0, 1)).project(x + offset) - x, expected, atol=1e-4
    )


def test_apgds_shrinking_step_finds_a_peak_inside_the_ball():
    x, y = np.random.default_rng(0).uniform(0.4, 0.6, (50, 6)), np.zeros(50, int)

    def logits(x):
        return -1 - jnp.sum((x - 0.5) ** 2, axis=1)

    assert np.abs(attacks.apgd(logits, x, y, KEY, 0.3) - 0.5).mean() < 0.002
    assert np.abs(attacks.pgd(logits, x, y, KEY, 0.3, steps=100, step_size=0.6) - 0.5).mean() > 0.03


def test_restarts_help_on_a_rugged_model():
    x, y = np.random.default_rng(0).uniform(0.3, 0.7, (200, 4)), np.zeros(200, int)

    def logits(x):
        return jnp.sin(20 * x).sum(axis=1) - 10

    once, often = (logits(attacks.pgd(logits, x, y, KEY, 0.2, steps=4, restarts=n)) for n in (0, 20))
    assert (often >= once - 1e-5).all()
    assert often.mean() > once.mean() + 0.3


def test_apgd_reviews_its_step_where_the_paper_says():
    assert np.flatnonzero(_checkpoints(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]


def test_a_module_is_attacked_in_evaluation_mode_and_left_unchanged():
    module = cl.models.MLP([9, 8, 3], dropout=0.5, batch_norm=True, rngs=nnx.Rngs(0))
    _, x, y = linear_case(3, 16, side=3)
    found = attacks.fgsm(module, x, y, 0.1)
    assert not module.norms[0].mean[...].any()
    assert not module.dropout.deterministic
    with pytest.raises(ValueError, match="in training mode"):
        attacks.fgsm(lambda x: module(x), x, y, 0.1)
    module.eval()
    gradient = jax.grad(lambda x: -jax.nn.log_softmax(module(x))[np.arange(16), y].sum())(x)
    np.testing.assert_allclose(found, np.clip(x + 0.1 * np.sign(gradient), 0, 1), atol=1e-6)


@pytest.mark.parametrize("attack", [attacks.pgd, attacks.square, attacks.robust_accuracy])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"budget": -0.1}, "budget must not be negative"),
        ({"norm": "l1"}, "Use 'linf' or 'l2'"),
        ({"x": np.full((2, 4), 255)}, r"255, outside the bounds \(0, 1\). Rescale"),
        ({"x": np.full((2, 4), np.nan)}, "x holds NaN"),
        ({"x": np.zeros((0, 4))}, "one or more inputs"),
        ({"bounds": (1, 0)}, "lower limit first"),
        ({"bounds": 1.0}, "Pass a pair"),
        ({"y": [0, 4]}, "scores 4 classes, but the labels run from 0 to 4"),
        ({"y": np.eye(2)}, "one class number for each"),
        ({"logits": lambda x: x.T}, r"returns shape \(4, 2\)"),
        ({"logits": np.eye(4)}, "Pass a function"),
        ({"key": 0}, "not a random key"),
    ],
)
def test_bad_input_names_its_cause(attack, change, message):
    arguments = {"logits": lambda x: x, "x": np.zeros((2, 4)), "y": [0, 1], "key": KEY, "budget": 0.1}
    with pytest.raises(ValueError, match=message):
        attack(**arguments | change)


def test_dlr_refuses_two_classes():
    with pytest.raises(ValueError, match="needs three classes"):
        attacks.apgd(lambda x: x, np.zeros((2, 2)), [0, 1], KEY, 0.1, loss="dlr")


def test_square_gives_up_only_late_and_only_on_a_margin_that_shrinks_too_slowly():
    first, latest = np.full(4, -10.0), np.array([-9.0, -1.0, -10.0, -4.0])  # The third is on a plateau.
    assert not stalled("linf", first, latest, 500, 5000).any()
    assert stalled("linf", first, latest, 1000, 5000).tolist() == [True, False, False, False]
    assert stalled("linf", first, latest, 4500, 5000).tolist() == [True, False, False, True]


def test_a_probability_is_not_silently_taken_for_a_score():
    x, y = np.array([[0.4], [0.6]]), [0, 1]
    with pytest.warns(UserWarning, match="without its sigmoid"):
        attacks.robust_accuracy(lambda x: jax.nn.sigmoid(10 * x - 5), x, y, KEY, 0.3, steps=0, queries=0)


def test_square_in_batches_from_the_host_gives_what_it_does_under_jit():
    rng = np.random.default_rng(0)
    x, w = rng.random((40, 6), np.float32), rng.normal(size=(6, 3)).astype(np.float32)
    logits, y = jax.tree_util.Partial(lambda w, x: x @ w, w), (x @ w).argmax(axis=1)

    def attack(x):
        return cl.attacks.square(logits, x, y, jax.random.key(0), 0.1, queries=30)

    found = attack(x)
    assert 0 < np.mean(np.argmax(logits(found), axis=1) == y) < 1
    np.testing.assert_allclose(found, jax.jit(attack)(x), atol=1e-6)
