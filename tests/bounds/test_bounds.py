import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cl_theory as cl
from cl_theory import bounds
from cl_theory.tasks import Dataset, GaussianMixture, LinearRegression, SphereRegression

SIZE, SHARE = st.floats(0.05, 20), st.floats(0.05, 0.95)
LIPSCHITZ = {"radius": 1.0, "lipschitz": 2.0, "alpha": 0.5, "previous": 0.2}
SMOOTH = {"radius": 2.0, "smoothness": 0.5, "optimal_loss": 0.25, "alpha": 0.5, "previous": 0.4}
NONCONVEX = {"radius": 1, "lipschitz": 1, "loss_range": 1, "dim": 10, "failure": 0.05}


def test_values_worked_by_hand():
    assert bounds.lipschitz(**LIPSCHITZ, n=100) == pytest.approx(0.4 + 0.1)
    assert bounds.lipschitz(**LIPSCHITZ | {"alpha": 2}, n=100) == pytest.approx(0.4 + 0.4)
    assert bounds.smooth(**SMOOTH, n=100) == pytest.approx(0.4 + 0.36 + 0.3)
    assert bounds.nonconvex_samples(**NONCONVEX, accuracy=0.1) == 9527
    assert bounds.lipschitz_samples(**LIPSCHITZ, accuracy=0.5) == 100
    assert bounds.lipschitz_step(radius=1, lipschitz=2, n=100) == pytest.approx(0.05)
    assert bounds.smooth_step(radius=2, smoothness=0.5, optimal_loss=0.25, alpha=0.5, n=100) == pytest.approx(
        0.25
    )
    assert bounds.lipschitz_mu(radius=0, lipschitz=1, n=9) == np.inf
    assert bounds.smooth_mu(radius=0, smoothness=1, optimal_loss=0, alpha=0.5, n=9) == np.inf


@given(r=SIZE, size=SIZE, best=st.floats(0, 5), alpha=SHARE, previous=SIZE, n=st.integers(1, 10**5))
def test_each_mu_turns_the_stability_inequality_into_its_theorem(r, size, best, alpha, previous, n):
    mu = bounds.lipschitz_mu(radius=r, lipschitz=size, n=n)
    promised = bounds.lipschitz(radius=r, lipschitz=size, n=n, alpha=alpha, previous=previous)
    assert alpha * previous + mu * r * r / 2 + 2 * size**2 / (mu * n) == pytest.approx(promised)
    shared = {"radius": r, "smoothness": size, "optimal_loss": best, "alpha": alpha, "n": n}
    mu = bounds.smooth_mu(**shared)
    reached = (1 + size / (mu * n)) ** 2 * (best + alpha * previous + mu * r * r / 2) - best
    assert reached <= bounds.smooth(**shared, previous=previous)


@given(r=SIZE, room=st.floats(0.01, 2))
def test_each_inverse_gives_the_least_n(r, room):
    for bound, inverse, settings in [
        (bounds.lipschitz, bounds.lipschitz_samples, LIPSCHITZ | {"radius": r}),
        (bounds.smooth, bounds.smooth_samples, SMOOTH | {"radius": r}),
    ]:
        n = inverse(**settings, accuracy=0.3 + room)
        assert bound(**settings, n=n) <= 0.3 + room + 1e-12
        assert n == 1 or bound(**settings, n=n - 1) > 0.3 + room
    n = bounds.nonconvex_samples(**NONCONVEX | {"radius": r}, accuracy=room)
    before, at = bounds.nonconvex(**NONCONVEX | {"radius": r}, n=np.array([n - 1, n]), alpha=0.5, previous=1)
    assert at <= 2 * room + 0.5 < before


def test_unrolling_matches_the_closed_form():
    r, n = np.array([1.0, 2.0, 0.5]), np.array([10, 40, 90])
    tasks = [SphereRegression(np.ones(3), scale, loss="absolute") for scale in (4, 2, 1)]
    values = bounds.unroll(bounds.lipschitz, initial=3.0, radius=r, task=tasks, n=n, alpha=0.5)
    assert values[-1] == pytest.approx(3 / 8 + np.sum([0.25, 0.5, 1] * (2 * r * [4, 2, 1] / n**0.5)))


def test_bounds_work_under_jit_vmap_and_grad():
    for bound in [
        lambda r: bounds.lipschitz(**LIPSCHITZ | {"radius": r}, n=50),
        lambda r: bounds.smooth(**SMOOTH | {"radius": r, "optimal_loss": 0}, n=50),
        lambda r: bounds.smooth_mu(radius=r, task=SphereRegression(np.ones(2), r, 9.0), alpha=0.5, n=50),
        lambda r: bounds.nonconvex(**NONCONVEX | {"radius": r}, n=500, alpha=0.5, previous=1),
        lambda r: bounds.unroll(bounds.lipschitz, initial=1, radius=[r, 2 * r], lipschitz=1, n=9, alpha=0.5)[
            -1
        ],
    ]:
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(bound)))(jnp.array([1.0, 2.0]))
        assert values[1] == pytest.approx(bound(2.0), rel=1e-5)
        assert slopes[1] == pytest.approx((bound(2.01) - bound(1.99)) / 0.02, rel=1e-3, abs=1e-4)
    assert jax.jit(lambda goal: bounds.lipschitz_samples(**LIPSCHITZ, accuracy=goal))(0.05) == np.inf


def test_invalid_traced_arguments_give_nan():
    values = jax.vmap(lambda alpha: bounds.smooth(**SMOOTH | {"alpha": alpha}, n=10))(
        jnp.array([0.5, 1.5, -1])
    )
    assert np.isnan(values).tolist() == [False, True, True]


def test_sgd_reports_divergence():
    curriculum = cl.Curriculum(cl.Stage(LinearRegression(np.ones(20)), 100, mu) for mu in (1.0, 0.05))
    assert cl.run(curriculum, jax.random.key(0), cl.SGD()).converged.tolist() == [True, False]


def test_a_tables_constants():
    x, y = np.array([[3.0, 4], [0, 1], [0, 1], [3, 4]]), np.array([1, 0, 1, 0])
    task = Dataset(x, y, x, y)
    np.testing.assert_allclose(
        [task.lipschitz, task.smoothness, task.optimal_loss], [13**0.5, 25 / 4, np.log(2)], 1e-5
    )


@pytest.mark.parametrize("solver", [cl.Exact(), cl.SGD()], ids=["exact", "sgd"])
@pytest.mark.parametrize(
    ("loss", "noise"),
    [("absolute", 0.0), pytest.param("squared", 0.0, marks=pytest.mark.slow), ("squared", 0.3)],
)
def test_each_familys_bound_holds_and_needs_its_anchor(loss, noise, solver):
    dim, n, alpha = 30, 200, 0.5
    start, step = np.full(dim, 50 / dim**0.5), np.eye(dim)[0]
    shrink = alpha if loss == "absolute" else alpha**0.5
    tasks = [SphereRegression(start + t * step, shrink**t, noise, loss) for t in (1, 2, 3)]
    if loss == "absolute":
        bound, mus = bounds.lipschitz, [bounds.lipschitz_mu(radius=1, n=n, task=task) for task in tasks]
    else:
        bound, mus = (
            bounds.smooth,
            [bounds.smooth_mu(radius=1, n=n, alpha=alpha, task=task) for task in tasks],
        )
    promised = bounds.unroll(bound, initial=0.0, radius=1, n=n, alpha=alpha, task=tasks)

    curriculum = cl.Curriculum(map(cl.Stage, tasks, [n] * 3, mus))

    def from_near_and_far(key):
        return jax.vmap(lambda init: cl.run(curriculum, key, solver, init=init))(np.stack([start, 0 * start]))

    runs = jax.lax.map(from_near_and_far, jax.random.split(jax.random.key(0), 100), batch_size=20)
    assert np.all(np.asarray(runs.converged))
    near, far = np.asarray(runs.excess_risk).mean(axis=0)
    assert (near < promised).all()
    assert (far > promised).all()


def test_sgd_is_one_averaged_pass_at_the_theorys_step(float64):
    task, key = SphereRegression(np.arange(4.0), 2.0, loss="absolute"), jax.random.key(1)
    settings = {"radius": 3, "n": 25, "task": task}
    x, y = map(np.asarray, task.sample(jax.random.fold_in(key, 0), 25))
    iterates = [np.ones(4)]
    for row, label in zip(x[:-1], y[:-1], strict=True):
        iterates.append(iterates[-1] - 0.3 * np.sign(row @ iterates[-1] - label) * row)
    # The second stage pads the first.
    curriculum = cl.Curriculum([cl.Stage(task, 25, bounds.lipschitz_mu(**settings)), cl.Stage(task, 31)])
    for solver in (cl.SGD(), cl.SGD(bounds.lipschitz_step(**settings))):
        np.testing.assert_allclose(
            cl.run(curriculum, key, solver, init=np.ones(4)).stage_params[0], np.mean(iterates, 0)
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.lipschitz(**LIPSCHITZ | {"radius": -1}, n=1), "radius must not be negative"),
        (lambda: bounds.lipschitz(**LIPSCHITZ | {"alpha": -0.1}, n=1), "alpha must not be negative"),
        (lambda: bounds.lipschitz(**LIPSCHITZ, n=0), "n is 0"),
        (lambda: bounds.smooth(**SMOOTH | {"alpha": 1.0}, n=1), "alpha < 1"),
        (lambda: bounds.nonconvex_samples(**NONCONVEX | {"failure": 1}, accuracy=1), "probability"),
        (lambda: bounds.lipschitz_samples(**LIPSCHITZ, accuracy=0.1), "No n reaches"),
        (lambda: bounds.lipschitz_mu(radius=1, n=1), "either lipschitz= or task="),
        (lambda: bounds.lipschitz_mu(radius=1, n=1, task=LinearRegression([1.0])), "not Lipschitz"),
        (lambda: bounds.smooth_mu(radius=1, n=1, alpha=0.5, task=GaussianMixture(2)), "unbounded inputs"),
        (
            lambda: bounds.smooth_mu(radius=1, n=1, alpha=0.5, task=GaussianMixture(2, loss="hinge")),
            "not smooth",
        ),
        (
            lambda: bounds.unroll(bounds.lipschitz, initial=0, radius=[1, 2], n=[1], lipschitz=1, alpha=1),
            "lengths",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_infinite_radius_gives_an_infinite_bound():
    def bound(radius):
        return bounds.nonconvex(**NONCONVEX | {"radius": radius}, n=100, alpha=0.5, previous=0.1)

    assert bound(np.inf) == jax.jit(bound)(np.inf) == np.inf
