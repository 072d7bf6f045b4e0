"""Changes that no digest sees, and manifests that do not belong to their results."""

import shutil
import types

import jax
import numpy as np
import optax
import pytest
import xarray as xr
from flax import nnx

import cl_theory as cl
from cl_theory._sweep import durable

USUAL = {"squash": lambda x: x, "late_rate": 0.1, "scales": [1.0, 1.0]}
helpers = types.SimpleNamespace(**USUAL)


class Model(nnx.Module):
    def __init__(self, which, rngs):
        self.which, self.layer = which, nnx.Linear(2, 1, rngs=rngs)

    def __call__(self, x):
        return self.layer(helpers.scales[self.which] * helpers.squash(x))


def sweep(store, seeds):
    def build(which):
        task = cl.tasks.Network(cl.tasks.GaussianMixture(2), lambda rngs: Model(which, rngs))
        return cl.Curriculum([cl.Stage(task, 16, 0.1)])

    solver = cl.Descent(optax.sgd(lambda step: jax.lax.select(step < 18, 0.1, helpers.late_rate)), 20)
    return cl.sweep(build, {"which": [0, 1]}, seeds, store=store, solver=solver)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    sweep(folder, 2)
    return folder


@pytest.mark.parametrize(
    ("name", "value", "refusal"),
    [
        ("scales", [1.0, 1.01], "At which=1, seed 0"),
        ("late_rate", 0.05, "today's code gives"),
        ("squash", lambda x: x / 3 * 3.0000002, None),
    ],
)
def test_a_change_is_refused_if_it_moves_results_by_more_than_rounding(
    stored, tmp_path, monkeypatch, name, value, refusal
):
    store = shutil.copytree(stored, tmp_path / "copy")
    monkeypatch.setattr(helpers, name, value)
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            sweep(store, 3)
    else:
        sweep(store, 3)
    assert cl.open_sweep(store).sizes["seed"] == (2 if refusal else 3)


def small(store, mus=(0.1, 1.0), seeds=4):
    def build(mu):
        return cl.Curriculum([cl.Stage(cl.tasks.LinearRegression(np.array([1.0, 2.0])), 20, mu)])

    return cl.sweep(build, {"mu": mus}, seeds, store=store, solver=cl.SGD(0.1))


def test_an_edited_manifest_or_another_stores_relabels_nothing_and_is_repaired(tmp_path):
    whole, _ = small(tmp_path / "a"), small(tmp_path / "b", (0.7, 1.0))
    path = tmp_path / "a/sweep.json"
    path.write_text(path.read_text().replace("0.1", "0.7"))
    with pytest.raises(ValueError, match="damaged"):
        cl.open_sweep(path.parent)
    xr.testing.assert_identical(small(path.parent), whole)
    shutil.copy(tmp_path / "b/sweep.json", path)
    for use in (cl.open_sweep, lambda store: small(store, (0.7, 1.0))):
        with pytest.raises(ValueError, match="of another experiment than its"):
            use(path.parent)


def test_a_job_without_results_blocks_nothing_and_adds_nothing_later(tmp_path, monkeypatch):
    def overtaken(*arguments, execute=durable.execute):
        monkeypatch.undo()
        small(tmp_path, (0.5,))
        execute(*arguments)

    monkeypatch.setattr(durable, "execute", overtaken)
    with pytest.raises(ValueError, match="took over"):
        small(tmp_path)
    assert cl.open_sweep(tmp_path)["mu"].values.tolist() == [0.5]
    assert len(list(tmp_path.glob("chunks/*"))) == len(list(tmp_path.glob("jobs/*"))) == 1


def test_large_seeds_survive_a_netcdf_file_and_xarray_may_pass_its_options(tmp_path):
    seeds = [3, 2**31, 2**32 - 1]
    small(tmp_path / "store", seeds=seeds).to_netcdf(tmp_path / "a.nc", engine="scipy")
    for path in (tmp_path / "a.nc", tmp_path / "store"):
        assert xr.load_dataset(path, decode_times=False, mask_and_scale=True).seed.values.tolist() == seeds
