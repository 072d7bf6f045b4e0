"""Test rows and validation rows stay out of training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cl_theory as cl
from cl_theory.tasks import Dataset, FromLoss

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, Y = RNG.normal(size=(100, 6)).astype("f"), RNG.integers(2, size=100)


def shared(a, b):
    return len({row.tobytes() for row in np.asarray(a)} & {row.tobytes() for row in np.asarray(b)})


@pytest.mark.parametrize("wrap", [lambda task: task, lambda task: cl.tasks.Adversarial(task, 0.1)])
def test_a_source_loses_its_copies_of_the_targets_test_rows_with_their_weights(wrap):
    source, target = Dataset(X[:60], 2 * Y[:60] - 1, X[:1], Y[:1]), Dataset(X, Y)
    with pytest.warns(
        UserWarning, match=f"{shared(source.x, target.x_test)} copies of the target's test rows"
    ):
        first, _ = cl.Curriculum([cl.Stage(wrap(source), weights=np.arange(60)), cl.Stage(wrap(target))])
    kept = getattr(first.task, "task", first.task)
    assert (shared(kept.x, target.x_test), first.n) == (0, 60 - shared(source.x, target.x_test))
    np.testing.assert_array_equal(kept.x, X[np.asarray(first.weights, int)])


def test_so_do_a_mixtures_tasks_and_rows_on_the_host(tmp_path):
    np.save(tmp_path / "x.npy", X)
    loss, init = lambda w, x, key: x @ w, lambda key: jnp.zeros(6)
    source = FromLoss(loss, init, np.load(tmp_path / "x.npy", mmap_mode="r"), X[:1])
    with pytest.warns(UserWarning, match="20 copies"):
        (stage,) = cl.Curriculum([cl.Stage(cl.tasks.Mixture([source, FromLoss(loss, init, X[:85], X[80:])]))])
    assert stage.n == (80, 80)
    assert shared(stage.task.tasks[0].sample(KEY, 80)[0], X[:80]) == 80


def test_a_table_that_repeats_its_rows_does_not_train_on_those_that_it_holds_out():
    data = Dataset(np.vstack([X, X[:50]]), np.r_[Y, Y[:50]])
    assert (shared(data.x, data.x_test), data.test_rows) == (0, 45)


def test_coarse_rows_and_a_target_that_is_scored_in_sample_lose_nothing(recwarn):
    coarse = [Dataset(RNG.integers(2, size=(300, 3)), RNG.integers(2, size=300)) for _ in range(2)]
    for tasks in (coarse, [Dataset(X, Y), Dataset(X, Y, X[:30], Y[:30])]):
        assert [stage.task for stage in cl.Curriculum(map(cl.Stage, tasks))] == tasks
    assert coarse[0].rows == 210
    assert not recwarn


def test_a_source_of_nothing_but_test_rows_is_refused():
    with pytest.raises(ValueError, match="held-out rows"), pytest.warns(UserWarning, match="copies"):
        cl.Curriculum(
            [cl.Stage(Dataset(X[:30], Y[:30], X, Y)), cl.Stage(Dataset(X[30:], Y[30:], X[:30], Y[:30]))]
        )


def one_weight_a_row(w, rows, key):
    return (w[rows] + w[-1] - 1) ** 2


def zeros(key):
    return jnp.zeros(101)


@pytest.mark.parametrize(
    ("control", "first_validates"), [("unanchored", True), ("unanchored", False), ("pooled", True)]
)
def test_early_stopping_validates_on_no_row_that_was_trained_on(control, first_validates):
    easy, whole = (
        FromLoss(one_weight_a_row, zeros, rows, rows) for rows in (np.arange(70)[::-1].copy(), np.arange(100))
    )
    solver = cl.Descent(optax.sgd(0.01), 5, validation=0.2)
    stages = [
        cl.Stage(easy, solver=None if first_validates else cl.Descent(optax.sgd(0.01), 5)),
        cl.Stage(whole),
    ]
    first, second = np.asarray(cl.run(getattr(cl.Curriculum(stages), control)(), KEY, solver).stage_params)[
        :, :100
    ]
    held = first == second
    assert 8 < held.sum() < 35
    assert not second[held].any()
    assert first[:70][~held[:70]].all()


def test_a_row_without_a_loss_does_not_undo_early_stopping():
    rows = np.where(np.arange(40) % 4, 2.0, np.nan)

    def loss(w, rows, key):
        return jnp.where(jnp.isnan(rows), jnp.nan, (w - jnp.nan_to_num(rows)) ** 2)

    curriculum = cl.Curriculum([cl.Stage(FromLoss(loss, lambda key: 0.0, rows, rows[1:4]))])
    result = cl.run(curriculum, KEY, cl.Descent(optax.sgd(0.2), 60, batch_size=8, validation=0.5))
    assert (result.params, result.converged[0]) == (pytest.approx(2, abs=1e-3), True)


def test_restored_weights_are_flagged_and_leave_a_live_optimiser():
    loss, init = lambda w, rows, key: (w - rows) ** 2, lambda key: 0.0
    curriculum = cl.Curriculum(
        cl.Stage(FromLoss(loss, init, rows, rows)) for rows in (np.ones(10), np.full(10, 3.0))
    )
    rate = lambda step: jnp.where((step > 56) & (step < 60), 1e25, 0.2)  # noqa: E731
    solver = cl.Descent(optax.sgd(rate, momentum=0.9), 60, validation=0.2, carry_state=True)
    result = cl.run(curriculum, KEY, solver)
    np.testing.assert_allclose(result.stage_params, [1, 3], atol=0.05)
    assert (result.diverged.tolist(), result.converged.tolist()) == ([True, False], [False, True])


def test_linear_self_training_that_gives_every_row_one_class_is_flagged():
    near = np.c_[X[:, 0] + 6 * Y - 3, np.ones(100)]
    for shift, collapses in ((0, False), (20, True)):
        unlabelled = cl.tasks.SelfLabelled(Dataset(*[near + np.array([shift, 0]), Y] * 2))
        result = cl.run(
            cl.Curriculum([cl.Stage(Dataset(near, Y, near, Y), mu=0.1), cl.Stage(unlabelled, mu=0.1)]), KEY
        )
        assert result.converged.tolist() == [True, not collapses]
