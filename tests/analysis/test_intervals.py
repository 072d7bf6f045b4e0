"""Intervals allow for fixed test rows, and runs that failed give no confident answer."""

import json

import numpy as np
import optax
import pytest
import xarray as xr
from commands import invoke

import cl_theory as cl


def coin_tosses(table, **options):
    rng = np.random.default_rng(table)
    source, target = (
        cl.tasks.Dataset(rng.normal(size=(300, 10)), rng.integers(2, size=300)) for _ in range(2)
    )
    curriculum = cl.Curriculum([cl.Stage(source, 100, 0.1), cl.Stage(target, 50, 1.0)])
    arms = {"curriculum": curriculum, "alone": curriculum.target_only()}
    return cl.sweep(lambda arm: arms[arm], {"arm": list(arms)}, **options)


def test_intervals_on_coin_tosses_cover_the_truth():
    misses = np.zeros(2)
    for table in range(30):
        error = coin_tosses(table, seeds=64)["error"].isel(stage=-1)
        gain, own = (
            each.sel(arm="curriculum")
            for each in (cl.paired_difference(error, {"arm": "alone"}), cl.summarize(error))
        )
        misses += not gain["low"] < 0 < gain["high"], not own["low"] < 0.5 < own["high"]
    assert (misses <= 4).all()  # Over seeds alone, about 20.


def test_the_test_rows_add_their_binomial_variance_in_any_units_and_through_a_store(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1300, 10))
    task = cl.tasks.Dataset(x[:300], x[:300, 0] > 0, x[300:], x[300:, 0] + rng.normal(size=1000) > 0)
    results = cl.sweep(cl.Curriculum([cl.Stage(task, mu=0.1)]), seeds=64, store=tmp_path, every=1)
    error, summary = results["error"], cl.summarize(results["error"].isel(stage=-1))
    mean, sem = float(summary["mean"]), float(summary["sem"])
    assert sem == pytest.approx(np.sqrt(mean * (1 - mean) / 1000), rel=0.3)
    for other in (error, cl.open_sweep(tmp_path)["error"], results["curve"]):
        assert cl.summarize((100 - 100 * other).rename("accuracy"))["sem"].item() == pytest.approx(
            100 * sem, rel=1e-3
        )
    shown = json.loads(invoke("show", tmp_path, "--json").stdout)["points"][0]["error"]
    assert shown["high"] == pytest.approx(summary["high"].item())
    assert cl.summarize(error.drop_vars("fixed_test_rows"))["sem"] < 1e-3


def test_a_difference_made_by_hand_is_refused_and_not_given_a_narrow_interval():
    error = coin_tosses(0, seeds=64)["error"]
    with pytest.raises(ValueError, match="paired_difference"):
        cl.summarize(error.sel(arm="curriculum") - error.sel(arm="alone"))


def test_a_diverged_run_is_named_and_is_no_confident_loss():
    def build(rate):
        return cl.Curriculum(
            [cl.Stage(cl.tasks.GaussianMixture(5), 40, 1.0, cl.Descent(optax.sgd, 100, learning_rate=rate))]
        )

    with pytest.warns(cl.ConvergenceWarning):
        results = cl.sweep(build, {"rate": [0.1, 0.2, 2.2]}, 4, every=50)
    with pytest.warns(UserWarning, match="diverged: rate=2.2, seed=0"):
        found = cl.paired_difference(results["error"].isel(stage=-1), {"rate": 0.1})
    assert found["high"].isnull().values.tolist() == [False, False, True]
    with pytest.warns(UserWarning, match="before reaching"):
        later = cl.updates_to_reach(results["curve"], 0.25, {"rate": 0.1}).sel(rate=2.2)
    assert not later["low"] > 0


@pytest.mark.parametrize("baseline", ["whole", "crashed"])
def test_a_run_that_crashed_is_neither_sooner_nor_surely_later(baseline):
    errors = [[[0.9, 0.4, 0.1]] * 3, [[0.9, np.nan, np.nan]] * 3]
    curve = xr.DataArray(errors, {"arm": ["whole", "crashed"], "seed": [0, 1, 2], "step": [50, 100, 150]})
    with pytest.warns(UserWarning, match="arm='crashed', seed=0"):
        found = cl.updates_to_reach(curve, 0.5, {"arm": baseline}).drop_sel(arm=baseline).squeeze()
    assert (found["low"], found["high"]) == (-50, 50)
    assert found["mean"] == (50 if baseline == "whole" else -50)
