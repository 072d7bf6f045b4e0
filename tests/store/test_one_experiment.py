"""Stores of networks, and manifests that do not belong to their results."""

import shutil
import types

import numpy as np
import optax
import pytest
import xarray as xr
from commands import ROOT
from flax import nnx

import cl_theory as cl
from cl_theory._sweep import durable

options = types.SimpleNamespace(scale=1.0)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(2, 1, rngs=rngs)

    def __call__(self, x):
        return self.layer(options.scale * x)


def network(store, seeds, n=16):
    task = cl.tasks.Network(cl.tasks.GaussianMixture(2), Model)
    solver = cl.Descent(optax.adam, 20, learning_rate=0.1)
    return cl.sweep(cl.Curriculum([cl.Stage(task, n, 0.1)]), seeds=seeds, store=store, solver=solver)


def test_a_global_that_changes_within_a_process_is_not_hidden_by_compiled_programs(tmp_path, monkeypatch):
    network(tmp_path, 2)
    monkeypatch.setattr(options, "scale", 1.01)
    with pytest.raises(ValueError, match="today's code gives"):
        network(tmp_path, 3)


def test_a_store_whose_digests_took_in_syntax_is_judged_by_behaviour(tmp_path, monkeypatch):
    """Release 6ae0127 wrote it, by `network(folder, 2)`."""
    store = shutil.copytree(ROOT / "tests/stored/v1-network", tmp_path / "store")
    with monkeypatch.context() as patch:
        patch.setattr(options, "scale", 1.01)
        with pytest.raises(ValueError, match="today's code gives"):
            network(store, 3)
    with pytest.raises(ValueError, match="today's code gives"):
        network(store, 3, n=17)
    with pytest.warns(UserWarning, match="cover the seeds alone"):
        extended = network(store, 3)
    xr.testing.assert_allclose(
        *(each.reset_coords(drop=True) for each in (extended, network(tmp_path / "new", 3))), rtol=1e-4
    )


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
