import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import cl_theory as cl

RNG = np.random.default_rng(0)
ARMS = ["_plain", r"$\nonsense{$"]
DATA = xr.DataArray(
    RNG.normal(size=(2, 3, 12, 2)) / 10 + RNG.normal(size=(12, 1)),
    coords={"arm": ARMS, "mu": [10.0, 0.1, 1.0], "seed": range(12), "stage": range(2)},
    name="error",
)


def test_intervals_match_scipy():
    a, b = DATA[:, 0, :, 0].values
    summary = cl.summarize(DATA, level=0.9).isel(arm=0, mu=0, stage=0)
    np.testing.assert_allclose(
        [summary["low"], summary["high"]], stats.ttest_1samp(a, 0).confidence_interval(0.9)
    )
    paired = cl.paired_difference(DATA, {"arm": ARMS[0]}).isel(arm=1, mu=0, stage=0)
    np.testing.assert_allclose([paired["low"], paired["high"]], stats.ttest_rel(b, a).confidence_interval())


def test_a_failed_run_is_not_skipped_and_one_seed_gives_no_interval():
    assert cl.summarize(DATA.where(DATA["seed"] != 3))["mean"].isnull().all()
    assert cl.summarize(DATA.isel(seed=[0]))["low"].isnull().all()


def test_curves_draw_the_last_stages_means_in_order_and_keep_text_as_text():
    ax = cl.plot.curves(DATA, "mu", "arm", ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[1].get_ydata(), DATA.values[1, [1, 2, 0], :, 1].mean(1))
    assert ax.get_xscale() == "log"
    assert len(ax.get_legend().get_texts()) == 2
    ax.figure.draw_without_rendering()
    cl.plot.curves(DATA.sel(mu=1.0), "arm").figure.draw_without_rendering()


def test_a_heatmap_brackets_differences_that_may_be_zero():
    data = DATA - DATA.mean("seed") + xr.DataArray([0, 5], dims="arm")
    ax = cl.plot.heatmap(cl.summarize(data), "mu", "arm", difference=True, ax=Figure().subplots())
    assert [text.get_text().startswith("(") for text in ax.texts] == [True] * 3 + [False] * 3
    ax.figure.draw_without_rendering()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cl.summarize(DATA.mean("seed")), "seed axis"),
        (lambda: cl.summarize(DATA, level=95), "between 0 and 1"),
        (lambda: cl.paired_difference(DATA, {"arm": "other"}), "No arm"),
        (lambda: cl.paired_difference(DATA.to_dataset(), {"mu": 1.0}), "one variable"),
        (lambda: cl.plot.curves(DATA, "mu"), r"\.sel"),
        (lambda: cl.plot.heatmap(DATA, "mu", "typo"), "typo"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
