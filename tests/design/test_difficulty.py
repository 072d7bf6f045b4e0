import jax
import numpy as np
import optax
from sklearn import linear_model, model_selection

import cl_theory as cl

KEY, X = jax.random.key(0), np.random.default_rng(0).normal(size=(12, 2))
Y = X @ [1.0, -2.0] + np.sin(np.arange(12))


def test_held_out_losses_are_scikit_learns_and_the_test_rows_play_no_part():
    ridge = linear_model.Ridge(11 * 0.1, fit_intercept=False)
    peer = model_selection.cross_val_predict(ridge, X, Y, cv=model_selection.LeaveOneOut())
    task = cl.tasks.Dataset(X, Y, 1e6 * X, -Y, loss="squared")
    found = cl.design.held_out_losses(task, KEY, cl.Exact(tol=1e-9), mu=0.1, folds=12)
    np.testing.assert_allclose(found, (peer - Y) ** 2 / 2, atol=1e-3)
    np.testing.assert_allclose(cl.design.teacher_losses(task, np.ones(2)), (X.sum(1) - Y) ** 2 / 2, atol=1e-5)


def test_learning_times_follow_gradient_descent_by_hand():
    w, times = np.zeros(2), np.full(12, 2)
    for step in range(1, 41):
        w -= 0.1 * X.T @ (X @ w - Y) / 12
        times[((X @ w - Y) ** 2 / 2 >= 0.3) & (step % 2 == 0)] = step + 2
    rows = {"x": X, "y": Y}
    task = cl.tasks.FromLoss(
        lambda w, rows, key: (rows["x"] @ w - rows["y"]) ** 2 / 2, lambda key: np.zeros(2), rows, rows
    )
    assert (
        cl.design.learning_times(task, KEY, cl.Descent(optax.sgd(0.1), 40), threshold=0.3).tolist()
        == times.tolist()
    )
    assert len(set(times)) > 3
