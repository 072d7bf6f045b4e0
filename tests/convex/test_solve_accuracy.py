import functools
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from cases import slow_except
from hypothesis import given
from hypothesis import strategies as st
from reference import LOSSES, cvxpy_solution, objective, real_problem
from sklearn import datasets
from sklearn.linear_model import Ridge

import cl_theory as cl

pytestmark = [pytest.mark.optimised, pytest.mark.filterwarnings("ignore:Solution may be inaccurate")]
MUS = [1.0, 1e-4, 100.0, 1e-2]
TALL, WIDE = 170, 9
GAPS = "logistic", "squared", "hinge"  # Smooth, quadratic and kinked.


@functools.cache
def minima(loss, rows):
    x, y, anchor, weights = real_problem(loss, rows)
    solutions = [cvxpy_solution(x, y, loss, mu, anchor, weights) for mu in MUS]
    return solutions, [
        objective(w, x, y, loss, mu, anchor, weights) for w, mu in zip(solutions, MUS, strict=True)
    ]


@pytest.mark.parametrize(
    ("loss", "rows", "dtype"),
    slow_except(
        list(itertools.product(LOSSES, (TALL, WIDE), (np.float32, np.float64))),
        *((loss, TALL, np.float32) for loss in LOSSES),
        *((loss, WIDE, np.float32) for loss in ("logistic", "squared", "softmax", "hinge")),
        *((loss, TALL, np.float64) for loss in GAPS),
    ),
)
def test_agrees_with_cvxpy_and_the_gap_covers_the_error(loss, rows, dtype):
    x, y, anchor, weights = real_problem(loss, rows)
    double = dtype == np.float64
    for tol in [0.1, 1e-3, 1e-9] if double else [None]:
        with jax.enable_x64(double):
            path = jax.device_get(cl.solve_path(x, y, loss, MUS, anchor, weights, tol=tol))
        assert path.params.dtype == dtype
        assert path.converged.all()
        for w, gap, mu, best, least in zip(path.params, path.gap, MUS, *minima(loss, rows), strict=True):
            assert gap <= (tol or max(1e-5, 2e-6 * least))
            assert -1e-7 <= objective(w, x, y, loss, mu, anchor, weights) - least <= gap + 1e-13
            assert np.linalg.norm(w - best) <= np.sqrt(2 * (gap + 1e-8) / mu)


@pytest.mark.parametrize("loss", slow_except(LOSSES, *GAPS))
@given(
    seed=st.integers(0, 10**6),
    scale=st.sampled_from([0.01, 1.0, 30.0]),
    far=st.sampled_from([0.0, 1.0, 20.0]),
)
def test_the_float32_gap_covers_the_error_even_when_it_cannot_converge(loss, seed, scale, far):
    x, y, anchor, weights = real_problem(loss, TALL, seed)
    x, anchor = (np.float64(np.float32(array)) for array in (scale * x, far * anchor))
    path = jax.device_get(cl.solve_path(x, y, loss, MUS, anchor, weights))
    # Any point's objective bounds the minimum from above, so this reference need not be trusted.
    with jax.enable_x64(True):
        rivals = np.asarray(cl.solve_path(x, y, loss, MUS, anchor, weights, tol=1e-10).params)
    for w, rival, gap, mu in zip(path.params, rivals, path.gap, MUS, strict=True):
        ours, theirs = (objective(v, x, y, loss, mu, anchor, weights) for v in (w, rival))
        assert ours - theirs <= gap + 1e-14 * theirs


def test_several_outputs_match_ridge_regression(float64):
    x, y = datasets.load_linnerud(return_X_y=True)
    fit = cl.solve(x, y, "squared", mu=0.3, tol=1e-12)
    expected = Ridge(alpha=0.3 * len(x), fit_intercept=False).fit(x, y).coef_.T
    np.testing.assert_allclose(fit.params, expected, atol=3e-6)


def test_columns_of_very_different_sizes_converge():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    fit = cl.solve(x, y, mu=1e-4)
    best = cvxpy_solution(x, y, "logistic", 1e-4, np.zeros(30), np.ones(len(x)))
    assert fit.converged
    assert objective(fit.params, x, y, "logistic", 1e-4) - objective(best, x, y, "logistic", 1e-4) <= fit.gap


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_the_default_tolerance_grows_with_the_objective(loss):
    x, y, anchor, weights = real_problem(loss, TALL)
    path = cl.solve_path(x, 1e4 * y, loss, MUS, anchor, weights)
    assert path.converged.all()
    for w, gap, mu in zip(path.params, path.gap, MUS, strict=True):
        assert gap <= 2e-6 * objective(w, x, 1e4 * y, loss, mu, anchor, weights)


def test_the_absolute_loss_converges_on_nearly_singular_data():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(64, 40, 3)) @ rng.normal(size=(64, 3, 100)) + rng.normal(size=(64, 40, 100)) / 10
    x /= x.std(axis=1, keepdims=True)
    paths = jax.vmap(lambda x, y: cl.solve_path(x, y, "absolute", MUS))(
        x, x[..., 0] + rng.normal(size=(64, 40))
    )
    assert paths.converged.all()


def test_rows_of_weight_zero_do_not_hinder_the_hinge_loss():
    x, y, _, _ = real_problem("hinge", 560)
    solve = jax.vmap(lambda x, y: cl.solve_path(x, y, "hinge", MUS, weights=np.arange(20) < 6))
    rows = np.random.default_rng(0).integers(560, size=(256, 20))
    assert solve(x[rows], y[rows]).converged.all()


def test_large_whole_labels_and_mixed_data_frames_keep_their_values():
    frame = pd.DataFrame({"one": [True, True], "zero": [0.0, 0.0]})
    fit = cl.solve(frame, np.array([3_000_000_000] * 2), "squared", mu=1.0)
    np.testing.assert_allclose(fit.params, [1.5e9, 0], rtol=1e-6)
