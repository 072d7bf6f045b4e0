import itertools

import jax
import numpy as np
import optax
import pytest
import xarray as xr
from commands import finish, start

import cl_theory as cl
from cl_theory._sweep.api import SHARING
from cl_theory._sweep.grid import build_points, read_axes
from cl_theory._sweep.plan import make_plan
from cl_theory.tasks import Dataset, GaussianMixture, LinearRegression

GRID = {"margin": [0.5, 1.0], "mu": [10.0, 0.1, 1.0]}


def build(margin=1.0, mu=1.0, n=20):
    easy, hard = GaussianMixture(8, 3.0, 0.5), GaussianMixture(8, margin, 1.0)
    return cl.Curriculum([cl.Stage(easy, 20, 0.1), cl.Stage(hard, n, mu)])


def test_every_point_and_seed_equals_a_single_run():
    grid, solver = GRID | {"n": np.array([0, 15, 20])}, cl.Exact(tol=1e-11)
    ds = cl.sweep(build, grid, seeds=[7, 2**31 + 5], solver=solver, init=np.ones(8), keep_params=True)
    assert ds["error"].dims == ("margin", "mu", "n", "seed", "stage")
    for *values, seed in itertools.product(*grid.values(), ds["seed"].values):
        point = dict(zip(grid, values, strict=True))
        result, cell = (
            cl.run(build(**point), jax.random.key(seed), solver, init=np.ones(8)),
            ds.sel(**point, seed=seed),
        )
        np.testing.assert_allclose(cell["params"], result.stage_params, atol=1e-4)
        for name in ("error", "risk", "excess_risk", "stage_mu"):
            np.testing.assert_allclose(cell[name], getattr(result, name), atol=1e-4)


@pytest.mark.optimised
def test_a_seed_does_not_depend_on_the_other_seeds():
    many = cl.sweep(build, GRID, seeds=300)
    xr.testing.assert_identical(cl.sweep(build, GRID, seeds=3), many.isel(seed=slice(3)))
    xr.testing.assert_identical(cl.sweep(build, GRID, seeds=[299, 70]), many.sel(seed=[299, 70]))


def test_a_seed_does_not_depend_on_the_chunk_size():
    small, usual = (cl.sweep(build, GRID, seeds=300, chunk_size=size) for size in (7, None))
    xr.testing.assert_allclose(small, usual, atol=1e-5)


def test_shared_stages_are_trained_once_and_mu_forms_a_path():
    plan = make_plan(build_points(build, read_axes(GRID)), None, SHARING)
    assert [len(level) for level in plan.levels] == [1, 2]  # A draw for each task.
    assert [len(job.points) for job in plan.jobs()] == [6, 3, 3]


def test_tables_made_anew_at_each_point_are_recognised():
    x = np.random.default_rng(0).normal(size=(50, 3))

    def from_table(mu):
        return cl.Curriculum([cl.Stage(Dataset(x, x[:, 0], loss="squared"), 10, mu)])

    assert len(make_plan(build_points(from_table, read_axes({"mu": [1, 2, 3]})), None, SHARING).jobs()) == 1


def test_other_values_and_more_seeds_do_not_compile_again(compilations):
    cl.sweep(build, GRID, seeds=4)
    compilations.clear()
    cl.sweep(build, {"margin": [2, 3], "mu": [0.2, 0.3, 0.4]}, seeds=200)
    cl.sweep(build, {"margin": [2, 3, 4], "mu": [0.2, 0.3, 0.4, 0.5], "n": [20, 21]}, seeds=5)
    assert compilations == []


@pytest.mark.slow
def test_the_number_of_stages_and_many_tasks_can_vary_in_float64(float64):
    def ramp(count, noise):
        return cl.Curriculum([cl.Stage(LinearRegression(np.ones(3), noise=noise), 10)] * count)

    noises = np.linspace(0, 1, 19)
    ds = cl.sweep(ramp, {"count": [1, 3], "noise": noises}, seeds=200)
    assert ds["error"].dtype == np.float64
    np.testing.assert_array_equal(ds["error"].sel(count=1, stage=2), ds["error"].sel(count=3, stage=0))
    for noise in noises[[0, 9, 10, 18]]:
        expected = cl.run(ramp(3, noise), jax.random.key(199)).error
        np.testing.assert_allclose(ds["error"].sel(count=3, noise=noise, seed=199), expected, atol=1e-9)


def test_chunks_that_factorise_at_the_same_time_do_not_deadlock():
    code = """
import cl_theory as cl
task = cl.tasks.GaussianMixture(60, loss="hinge")
assert cl.sweep(cl.Curriculum([cl.Stage(task, 50)]), seeds=256)["converged"].all()
"""
    # Four chunks are enough: with batched LAPACK calls in place of _linalg's loops, this hangs.
    finish(start(code))


def test_failed_runs_are_kept_marked_and_warned_of():
    def by_rate(rates):
        solvers = (cl.Descent(optax.sgd, 50, learning_rate=rate) for rate in rates)
        return cl.Curriculum(cl.Stage(LinearRegression(np.ones(3)), 20, solver=solver) for solver in solvers)

    with pytest.warns(cl.ConvergenceWarning, match="5 of 20 stages"):
        ds = cl.sweep(by_rate, {"rates": [[0.1, 0.2], [100.0]]}, seeds=5)
    assert ds["converged"].isel(stage=-1).any("seed").to_series().to_dict() == {
        (0.1, 0.2): True,
        (100.0,): False,
    }


def test_the_progress_bar_goes_to_standard_error_and_only_when_wanted(capsys):
    cl.sweep(build, GRID, seeds=4)
    assert capsys.readouterr() == ("", "")
    cl.sweep(build, GRID, seeds=100, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert "100%" in err


def test_results_survive_a_netcdf_file(tmp_path):
    ds = cl.sweep(build, GRID, seeds=4)
    ds.to_netcdf(tmp_path / "sweep.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "sweep.nc"), ds)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": {"mu": []}}, "empty"),
        ({"grid": {"mu": 1.0}}, "list of values"),
        ({"grid": {"mu": [1.0, 1.0]}}, "repeats"),
        ({"grid": {"mu": [1.0, -1.0]}}, "negative"),
        ({"grid": {"n": [10.5]}}, "whole number"),
        ({"grid": {"typo": [1]}}, "one keyword for each axis"),
        ({"grid": {"seed": [1]}}, "already uses"),
        ({"grid": {"mu": range(1000), "n": range(1000)}}, "limit"),
        ({"grid": [1.0]}, "must map"),
        ({"seeds": 0}, "seeds is 0"),
        ({"seeds": 10**12}, "seeds is"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"seeds": 10**7, "grid": {"mu": range(1, 200)}}, "GiB"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"build": lambda: [1]}, "build returned a list"),
    ],
)
def test_bad_input_is_refused_before_any_work(change, message, compilations):
    with pytest.raises(ValueError, match=message):
        cl.sweep(**{"build": build} | change)
    assert compilations == []


@pytest.mark.parametrize(
    "setting",
    [jax.default_prng_impl("rbg"), pytest.param(jax.threefry_partitionable(False), marks=pytest.mark.slow)],
)
def test_a_seed_is_independent_of_its_neighbours_however_jax_draws(setting):
    curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(5), 20)])
    with setting:  # It holds for this thread alone, and the chunks run on others.
        many = cl.sweep(curriculum, seeds=8, solver=cl.SGD(), chunk_size=2)
        alone = cl.run(curriculum, jax.random.key(5), cl.SGD())
    np.testing.assert_allclose(many["risk"].sel(seed=5), alone.risk, rtol=1e-5)
