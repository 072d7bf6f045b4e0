import jax
import numpy as np
import pytest
from reference import cvxpy_solution, objective, real_problem

import cl_theory as cl

MUS = [0.1, 10.0, 0.01]


def problems(loss, sets=5):
    """x, y, anchors and weights."""
    return [np.stack(part) for part in zip(*(real_problem(loss, 60, s) for s in range(sets)), strict=True)]


X, Y, ANCHORS, WEIGHTS = problems("logistic", 70)


@pytest.mark.parametrize("loss", ["logistic", "softmax", "hinge"])
def test_each_data_set_gets_its_own_minimum_in_the_order_given(loss):
    x, y, anchors, weights = problems(loss)
    fits = jax.device_get(cl.solve_many(x, y, loss, MUS, anchors, weights))
    assert fits.params.shape == (5, 3, *anchors.shape[1:])
    assert fits.converged.all()
    for i, j in [(0, 0), (2, 1), (4, 2)]:
        problem = x[i], y[i], loss, MUS[j], anchors[i], weights[i]
        error = objective(fits.params[i, j], *problem) - objective(cvxpy_solution(*problem), *problem)
        assert -1e-7 <= error <= fits.gap[i, j] <= 2e-5


def test_a_result_does_not_depend_on_the_other_data_sets_even_if_they_need_the_fallback():
    whole = jax.device_get(cl.solve_many(X, Y, mus=MUS))
    order = [69, 3, 40]
    hard = X[order]
    hard[1] = 100 * X[3] + 1000  # Large and nearly parallel columns.
    few = jax.device_get(cl.solve_many(hard, Y[order], mus=MUS))
    assert few.converged.all()
    assert few.steps[1].max() > 200
    for field, expected in zip(few, whole, strict=True):
        np.testing.assert_array_equal(field[[0, 2]], expected[[69, 40]])


def test_one_anchor_and_one_set_of_weights_serve_all_and_a_file_is_read_in_place(tmp_path):
    np.save(tmp_path / "x.npy", X)
    shared = cl.solve_many(np.load(tmp_path / "x.npy", "r"), Y, "logistic", MUS, ANCHORS[0], WEIGHTS[0])
    stacked = cl.solve_many(X, Y, "logistic", MUS, ANCHORS[[0] * 70], WEIGHTS[[0] * 70])
    np.testing.assert_array_equal(shared.params, stacked.params)


def test_large_data_sets_give_the_same_whether_read_in_place_or_copied():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(35, 601, 29)).astype("f"), rng.normal(size=(35, 601)).astype("f")
    wanted = np.linalg.solve(x.mT @ x / 601 + 0.1 * np.eye(29), x.mT @ y[..., None] / 601)[..., 0]
    in_place, copied = (
        cl.solve_many(each, y, "squared", [0.1]) for each in (jax.device_put(x), x.astype(float))
    )
    assert (
        np.linalg.norm(in_place.params[:, 0] - wanted, axis=1) <= np.sqrt(2 * in_place.gap[:, 0] / 0.1) + 1e-6
    ).all()
    assert in_place.converged.all()
    np.testing.assert_array_equal(in_place.params, copied.params)


def test_other_counts_of_sets_rows_and_strengths_compile_nothing(compilations):
    cl.solve_many(X, Y, mus=MUS)
    compilations.clear()
    assert cl.solve_many(X[:9, :59], Y[:9, :59], mus=[*MUS, 1.0]).params.shape == (9, 4, 31)
    assert compilations == []


def test_it_can_be_differentiated():
    x, y = np.array([[[1.0], [2.0]]] * 2), np.array([[1.0, 2.0], [2.0, 4.0]])
    # The solutions are (2.5, 5) / (2.5 + μ).
    slope = jax.grad(lambda mu: cl.solve_many(x, y, "squared", mu[None]).params.sum())(np.float32(2.5))
    assert slope == pytest.approx(-7.5 / 25, rel=1e-4)


def test_the_progress_bar_goes_to_standard_error_and_only_when_wanted(capsys):
    cl.solve_many(X, Y)
    assert capsys.readouterr() == ("", "")
    cl.solve_many(X, Y, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "100%" in err


def spoilt(array, value):
    array = array.copy()
    array[66, 5] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[0], "y": Y[0]}, "use cl.solve_path"),
        ({"x": X[:0], "y": Y[:0]}, "at least one data set"),
        ({"y": Y[0]}, "one label a row"),
        ({"anchor": ANCHORS[:2]}, r"Pass \(31,\) for all data sets, or \(70, 31\)"),
        ({"weights": WEIGHTS[:, 1:]}, "weights has shape"),
        ({"mus": [0.0]}, "mu = 0"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"x": spoilt(X, np.nan)}, "In data set 66: x holds NaN"),
        ({"y": spoilt(Y, 2)}, "In data set 66: .*-1 and 1, or 0 and 1"),
        ({"weights": spoilt(WEIGHTS, -1)}, "In data set 66: weights must not be negative"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        cl.solve_many(**{"x": X, "y": Y} | change)


def test_many_rows_in_blocks_give_scikit_learns_leave_one_out_errors():
    from sklearn.linear_model import RidgeCV

    from cl_theory._core.losses import get_loss
    from cl_theory._solvers.tuning import Plain, Rows, train

    rng, real, mus = np.random.default_rng(0), 13_000, np.float32([1, 0.1])
    x = rng.normal(size=(16_384, 4)).astype(np.float32)
    y, places = x[:, :1] + rng.normal(size=(len(x), 1)).astype(np.float32), np.arange(len(x))
    rows = Rows(x, y, np.float32(places < real), np.where((places > 9000) & (places < real), 0, -1))
    found = jax.jit(lambda job: train(get_loss("squared"), job))(
        Plain(rows, np.zeros((4, 1), "f"), None, mus)
    )
    peer = RidgeCV(real * mus, fit_intercept=False, store_cv_results=True).fit(x[:real], y[:real, 0])
    assert found.score == pytest.approx(peer.cv_results_[9001:, 1].mean() / 2, rel=1e-4)
    np.testing.assert_allclose(found.params[:, 0], peer.coef_, atol=1e-4)
