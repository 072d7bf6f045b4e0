import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import cvxpy_solution, objective, real_problem

import cl_theory as cl
from cl_theory._convex.hessian import FactoredPenalty, row_curvature
from cl_theory._core.losses import get_loss

X, Y, ANCHOR, WEIGHTS = real_problem("logistic", 60)


@pytest.mark.optimised
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_bad_lanes_say_so_and_leave_the_others_alone(loss):
    good = {"x": X, "y": Y, "mu": 0.01, "anchor": ANCHOR, "weights": WEIGHTS}
    faults = [
        {"x": np.where(np.arange(60)[:, None] == 5, np.nan, X)},
        {"x": np.where(np.arange(60)[:, None] == 5, np.inf, X)},
        {"y": np.where(np.arange(60) == 5, np.nan, Y)},
        {"y": Y + 1},
        {"mu": np.nan},
        {"mu": -1.0},
        {"mu": 0.0},
        {"anchor": ANCHOR * np.nan},
        {"weights": WEIGHTS - 0.5},
        {"weights": WEIGHTS * 0},
        {"x": X * np.nan, "mu": np.inf},
    ]
    solve = jax.jit(jax.vmap(lambda lane: cl.solve(loss=loss, **lane)))

    def solve_beside(changes):
        return solve(
            jax.tree.map(lambda *lanes: np.stack(lanes), good, *(good | change for change in changes))
        )

    mixed, clean, slow = solve_beside(faults), solve_beside([{}] * 11), solve_beside([{"x": 50 * X}] * 11)
    assert mixed.converged.tolist() == [True] + [False] * len(faults)
    assert np.isnan(mixed.gap[1:]).all()
    assert np.isnan(mixed.params[1:]).all()
    assert not mixed.steps[1:].any()
    assert slow.steps[1] > slow.steps[0]
    for other in (mixed, slow):
        np.testing.assert_array_equal(other.params[0], clean.params[0])
        assert (other.gap[0], other.steps[0]) == (clean.gap[0], clean.steps[0])


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_huge_and_infinite_mu_hold_the_anchor(loss):
    path = cl.solve_path(X, Y, loss, [np.inf, 1e30, 1e7], ANCHOR, WEIGHTS)
    assert path.converged.all()
    np.testing.assert_array_equal(path.params[0], ANCHOR)
    assert path.gap[0] == 0
    np.testing.assert_allclose(path.params[1:], [ANCHOR] * 2, atol=2e-6)


def test_a_path_keeps_the_order_given_and_matches_single_solves():
    mus = np.array([0.1, 10.0, 0.1])
    path = cl.solve_path(X, Y, "logistic", mus, ANCHOR, WEIGHTS)
    singles = jax.vmap(lambda mu: cl.solve(X, Y, "logistic", mu, ANCHOR, WEIGHTS))(mus)
    assert (np.linalg.norm(path.params - singles.params, axis=1) <= 2 * np.sqrt(2e-5 / mus)).all()
    assert path.steps.sum() < singles.steps.sum()


def test_label_codes_weights_and_padding_mean_what_they_say():
    counts = np.arange(60) % 3
    weighted = cl.solve(X, Y, weights=counts, tol=1e-10)
    repeated = np.repeat(X, counts, axis=0), np.repeat(2 * Y - 1, counts)
    padded = np.pad(repeated[0], [(0, 4), (0, 0)]), np.pad(repeated[1], (0, 4))
    fit = cl.solve(*padded, weights=1e37 * (np.arange(64) < 60), tol=1e-10)
    np.testing.assert_allclose(fit.params, weighted.params, atol=1e-4)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_an_unreachable_tolerance_fails_honestly_with_a_good_answer(loss):
    fit = cl.solve(X, Y, loss, tol=0.0)
    assert not fit.converged
    assert 0 < fit.gap < 1e-5
    assert fit.steps < 100


def test_the_number_of_classes_comes_from_the_option_the_anchor_or_the_labels():
    def shape(**options):
        return jax.eval_shape(lambda x: cl.solve(x, np.arange(60) % 3, "softmax", **options), X).params.shape

    assert [shape(), shape(classes=5), shape(anchor=np.zeros((31, 4)))] == [(31, 3), (31, 5), (31, 4)]
    with pytest.raises(ValueError, match="classes="):
        jax.jit(lambda y: cl.solve(X, y, "softmax"))(jnp.zeros(60, int))


def test_changing_numbers_does_not_compile_again(compilations):
    cl.solve(X, Y, mu=0.1, anchor=ANCHOR)
    compilations.clear()
    cl.solve(2 * X, Y, mu=3.0, anchor=-ANCHOR)
    assert compilations == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[0]}, r"shape \(rows, features\)"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": X[:, :0]}, "no columns"),
        ({"x": [[1.0, 2.0], [3.0]]}, "unequal length"),
        ({"x": X * np.nan}, "NaN"),
        ({"x": X * 1e300}, "too large"),
        ({"y": Y[:-1]}, "60 rows"),
        ({"y": Y[:, None]}, "one label a row"),
        ({"y": Y + 1}, "-1 and 1, or 0 and 1"),
        ({"y": np.arange(60) % 3 - 1}, "softmax"),
        ({"y": Y.astype(str)}, "real numbers"),
        ({"y": Y + 0.5, "loss": "softmax"}, "whole numbers"),
        ({"y": Y - 1, "loss": "softmax"}, "whole numbers"),
        ({"y": Y + 2, "loss": "softmax", "classes": 3}, "from 0 to 2"),
        ({"y": Y * 1e8, "loss": "softmax"}, "number of classes"),
        ({"classes": 2}, "softmax"),
        ({"loss": "logistc"}, "Did you mean 'logistic'"),
        ({"mu": -1.0}, "mu must not be negative"),
        ({"mu": np.nan}, "NaN"),
        ({"mu": 0.0}, "mu = 0"),
        ({"mu": [0.1, 1.0]}, "one number"),
        ({"anchor": ANCHOR[1:]}, "anchor has shape"),
        ({"anchor": ANCHOR * np.inf}, "anchor holds"),
        ({"weights": -WEIGHTS}, "weights must not be negative"),
        ({"weights": WEIGHTS[1:]}, "weights has shape"),
        ({"weights": 0 * WEIGHTS}, "All weights are zero"),
        ({"tol": -1.0}, "tol"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        cl.solve(**{"x": X, "y": Y} | change)


def test_concrete_arguments_are_checked_under_jit_too():
    with pytest.raises(ValueError, match="negative"):
        jax.jit(lambda x: cl.solve_path(x, Y, mus=[1.0, -1.0]))(X)
    with pytest.raises(ValueError, match="at least one"):
        cl.solve_path(X, Y, mus=[])


@pytest.mark.parametrize(("loss", "classes"), [("logistic", 2), ("softmax", 20)])
def test_a_path_extrapolates_and_copes_with_repeated_and_skipped_strengths(loss, classes):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=120)
    x = (rng.normal(size=(120, 40)) + rng.normal(size=(classes, 40))[y] / 4).astype(np.float32)
    mus = np.logspace(1, -2, 12)
    path = cl.solve_path(x, y, loss, mus)
    alone = jax.vmap(lambda mu: cl.solve(x, y, loss, mu))(mus)
    assert path.converged.all()
    assert path.steps.sum() < 0.6 * alone.steps.sum()
    # Moves of zero, and moves far apart, must not derail the next guess.
    odd = cl.solve_path(x, y, loss, [np.inf, 1e9, *mus[[0, 0, 0, 0, 5, 5, 11, 11, 11, 11]]])
    assert odd.converged.all()
    assert np.linalg.norm(odd.params[-1] - alone.params[-1]) <= 2 * np.sqrt(2e-5 / mus[-1])


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_nearby_size_compiles_nothing_and_gives_what_no_padding_would(loss, compilations):
    x, y, anchor, _ = real_problem(loss, 101)
    cl.solve(x[:100], y[:100], loss)
    compilations.clear()
    fit = cl.solve(x, y, loss, anchor=anchor)
    assert compilations == []
    problem = x, y, loss, 0.1, anchor, np.ones(101)
    assert objective(fit.params, *problem) - objective(cvxpy_solution(*problem), *problem) <= fit.gap <= 1e-5


@pytest.mark.parametrize("loss", ["softmax", "logistic"])
def test_a_curvature_kept_as_its_rows_multiplies_as_the_hessian_does(loss):
    x, y, w, weights = (np.float32(array) for array in real_problem(loss, 20))
    v, kind = np.cos(w), get_loss(loss)

    @jax.jit
    def product(x, y, w):
        return FactoredPenalty(kind, x, weights, row_curvature(kind, x, kind.encode(y, w), w), w).times(v)

    def risk(u):
        return weights.sum() * objective(u, x, y, loss, 0.0, weights=weights)

    # A mixed second difference, in float64.
    u, h = np.sin(w), 1e-3
    corners = [a * b * risk(np.float64(w) + a * h * u + b * h * v) for a in (1, -1) for b in (1, -1)]
    assert np.vdot(u, product(x, y, w)) == pytest.approx(sum(corners) / (4 * h * h), rel=1e-3)
