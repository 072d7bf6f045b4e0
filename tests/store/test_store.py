"""Stored sweeps within one process."""

import errno
import functools
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
import xarray as xr
from commands import ROOT, invoke
from hypothesis import example, given
from hypothesis import strategies as st

import cl_theory as cl
from cl_theory._cli.sweep_file import ExperimentFile
from cl_theory._store import chunk_file, manifest, writer
from cl_theory._store.fingerprint import fingerprint, is_judged_by_behaviour
from cl_theory._sweep import durable, execute
from cl_theory._sweep.api import SHARING
from cl_theory._sweep.experiment import make_experiment

GRID = {"stages": [1, 2], "mu": [0.5, 2.0]}
EXAMPLES = ROOT / "experiments"


def build(stages=2, mu=1.0, optimum=(1.0, 2.0)):
    return cl.Curriculum([cl.Stage(cl.tasks.LinearRegression(np.array(optimum)), 20, mu)] * stages)


def sweep(store=None, seeds=200, **changes):
    options = {"build": build, "grid": GRID, "solver": cl.SGD(), "keep_params": True}
    return cl.sweep(seeds=seeds, store=store, **options | changes)


def chunks(store):
    return sorted(store.glob("chunks/*.nc"))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def computed(monkeypatch):
    """The seeds that stored sweeps compute. Each chunk gets a file of its own."""
    seen = []

    def spy(plan, layout, seeds, *more):
        seen.extend(seeds.tolist())
        execute.execute(plan, layout, seeds, *more)

    monkeypatch.setattr(durable, "execute", spy)
    monkeypatch.setattr(writer, "_FILE_BYTES", 1)
    return seen


def test_a_rerun_computes_only_new_seeds_and_equals_a_sweep_in_memory(tmp_path, computed):
    xr.testing.assert_identical(sweep(tmp_path, 100), sweep(seeds=100))
    computed.clear()
    seeds = [2**32 - 1, 99, 150, 3]
    xr.testing.assert_identical(sweep(tmp_path, seeds), sweep(seeds=seeds))
    assert computed == [2**32 - 1, 150]
    before = files(tmp_path)
    sweep(tmp_path, 100, chunk_size=7)
    assert (files(tmp_path), len(computed)) == (before, 2)
    xr.testing.assert_identical(xr.load_dataset(tmp_path), sweep(seeds=[*range(100), 150, 2**32 - 1]))


def test_xarray_alone_reads_a_chunk(tmp_path):
    whole = sweep(tmp_path, [7, 2**31 + 1])
    chunk = xr.load_dataset(chunks(tmp_path)[0], engine="scipy")
    assert (chunk.seed.values.tolist(), chunk.converged.dtype, chunk.format_version) == (
        [7, 2**31 + 1],
        bool,
        3,
    )
    np.testing.assert_array_equal(chunk["params"][3], whole["params"].sel(stages=2, mu=2.0))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    for seeds in (range(100, 200), range(0, 100, 2)):
        sweep(folder, seeds)
    return folder, sweep(folder)


@given(
    seed=st.slices(200) | st.integers(-200, 199) | st.lists(st.integers(0, 199), min_size=1),
    mu=st.slices(2) | st.just(1),
)
@example(seed=slice(0, 0, -1), mu=1)
def test_any_selection_reads_what_is_in_memory(finished, seed, mu):
    folder, whole = finished
    wanted = {"seed": seed, "mu": mu, "stage": -1}
    xr.testing.assert_identical(cl.open_sweep(folder).isel(wanted).load(), whole.isel(wanted))


def test_large_results_are_read_only_when_used(finished, monkeypatch):
    reads, read = [], chunk_file.read_variable
    monkeypatch.setattr(durable, "_LOADED_BYTES", 0)
    monkeypatch.setattr(
        chunk_file, "read_variable", lambda path, name: reads.append(name) or read(path, name)
    )
    lazy = sweep(finished[0])
    assert reads == []
    assert lazy["risk"].sel(seed=150).equals(finished[1]["risk"].sel(seed=150))
    assert sorted(reads) == ["diverged", "risk"]


@pytest.mark.parametrize(
    "harm", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-9] + b"?" + b[-8:]]
)
def test_a_damaged_chunk_alone_is_computed_again(tmp_path, computed, harm):
    whole, victim = sweep(tmp_path, chunk_size=64), chunks(tmp_path)[1]
    victim.write_bytes(harm(victim.read_bytes()))
    assert "136 of 200 seeds" in invoke("show", tmp_path).stdout
    computed.clear()
    with pytest.warns(RuntimeWarning, match="damaged"):
        xr.testing.assert_identical(sweep(tmp_path, chunk_size=64), whole)
    assert computed == list(range(64, 128))


def test_a_flipped_byte_is_never_read_as_a_result(finished, tmp_path):
    victim = chunks(shutil.copytree(finished[0], tmp_path / "copy"))[0]
    victim.write_bytes(victim.read_bytes().replace(b"\x3f\x80\x00\x00", b"\x3f\x81\x00\x00", 1))
    with pytest.raises(ValueError, match="Run the sweep again"):
        cl.open_sweep(tmp_path / "copy").load()


def test_a_damaged_manifest_is_repaired_by_its_own_sweep_only(finished, tmp_path, computed):
    store = shutil.copytree(finished[0], tmp_path / "copy")
    (store / "sweep.json").write_text("{")
    with pytest.raises(ValueError, match="damaged"):
        sweep(store, solver=cl.SGD(0.1))
    xr.testing.assert_identical(sweep(store), finished[1])
    assert computed == []


def test_a_full_disk_loses_nothing_that_was_stored(tmp_path, computed, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if chunks(tmp_path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"No space left.*Free some space"):
            sweep(tmp_path, 500, chunk_size=64)
    kept = cl.open_sweep(tmp_path).seed.values
    assert len(kept) >= 64
    assert not list(tmp_path.rglob("*.partial"))
    computed.clear()
    xr.testing.assert_identical(sweep(tmp_path, 500, chunk_size=64), sweep(seeds=500, chunk_size=64))
    assert sorted([*kept, *computed]) == list(range(500))


def test_jobs_that_share_a_store_agree(tmp_path, computed):
    ranges = [range(300), range(100, 400), range(300)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda seeds: sweep(tmp_path / "new", seeds, chunk_size=64), ranges))
    whole = sweep(seeds=400, chunk_size=64)
    xr.testing.assert_identical(cl.open_sweep(tmp_path / "new").load(), whole)
    xr.testing.assert_identical(results[1], whole.sel(seed=ranges[1]))


def test_stored_failures_are_warned_of_again(tmp_path):
    for _ in range(2):
        with pytest.warns(cl.ConvergenceWarning, match="18 of"):
            sweep(tmp_path, 3, solver=cl.SGD(100.0))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"grid": GRID | {"mu": [0.5, 3.0]}}, "the grid"),
        ({"build": lambda stages, mu: build(stages, 2 * mu)}, "the stages"),
        ({"build": lambda stages, mu: build(stages, mu, (1.0, 2.0001))}, "the data"),
        ({"solver": cl.SGD(0.1)}, "the solver"),
        ({"init": np.ones(2)}, "init"),
        ({"keep_params": False}, "the precision or keep_params"),
    ],
)
def test_another_experiment_is_refused(finished, change, named):
    before = files(finished[0])
    with pytest.raises(ValueError, match=f"differs in {named}"):
        sweep(finished[0], 300, **change)
    assert files(finished[0]) == before


def test_the_fingerprint_sees_into_optimisers():
    makers = [
        (lambda rate: cl.Descent(optax.adam(rate)), 0.1, 0.2),
        (lambda steps: cl.Descent(optax.adam(optax.cosine_decay_schedule(0.1, steps))), 10, 11),
        (lambda every: cl.Descent(optax.MultiSteps(optax.sgd(0.1), every)), 2, 3),
        (cl.Descent, optax.adam(0.1), optax.sgd(0.1)),
        (lambda b1: cl.Descent(cl.optim.proximal_adam(0.1, 1.0, b1=b1)), 0.8, 0.9),
        (lambda make: cl.Descent(make(0.1)), cl.optim.add_anchor_penalty, cl.optim.add_curvature_penalty),
    ]
    for make, one, other in makers:
        first, again, second = (fingerprint({"it": make(value)}) for value in (one, one, other))
        assert first == again != second, one


def digest(thing):
    return fingerprint({"it": thing})["data"][:8]


def test_this_release_knows_the_stores_of_earlier_ones():
    """Never update these digests: users' stores hold them, and would no longer resume."""
    x, mixture = np.arange(40.0).reshape(20, 2), cl.tasks.GaussianMixture(20)
    things = {
        "table": cl.Stage(
            cl.tasks.Dataset(x, x[:, 0], x, x[:, 1], loss="squared"), 5, cl.LeaveOneOut([1, 2])
        ),
        "robust": cl.Stage(cl.tasks.Adversarial(mixture, 0.1), 5, solver=cl.SGD(), anchor=cl.Rescaled()),
        "sphere": cl.tasks.SphereRegression(np.ones(2)),
        "proximal": cl.Descent(cl.optim.proximal_adam(0.1, 1.0)),
    }
    found = {name: digest(thing) for name, thing in things.items()}
    for path in EXAMPLES.glob("*.toml"):  # This also shows that each is a valid sweep.
        file = ExperimentFile(path)
        experiment = make_experiment(file.build, file.grid, None, None, False, SHARING)
        if not is_judged_by_behaviour(experiment.curricula, 0):
            found[path.stem] = digest(experiment.digests())
    assert found == {
        "table": "f5ad5218",
        "robust": "fac6046b",
        "sphere": "b50e84f2",
        "proximal": "a72b185d",
        "drift": "b7d80a80",
        "gaussian": "89ffd4ff",
    }


def test_the_fingerprint_does_not_see_where_this_package_keeps_things(monkeypatch):
    def things():
        model = functools.partial(cl.models.MLP, [3, 2, 1], dropout=0.1)
        network = cl.tasks.Network(cl.tasks.GaussianMixture(3), model)
        return cl.Stage(network, 5, solver=cl.Descent(optax.sgd, learning_rate=0.1)), cl.Exact()

    before = digest(things())
    for kind in (cl.Stage, cl.Exact, cl.Descent, cl.models.MLP, type(things()[0].task.model)):
        monkeypatch.setattr(kind, "__module__", "cl_theory._moved")
    monkeypatch.setattr(cl.Exact, "fit", lambda *_: None)
    assert digest(things()) == before


def test_a_newer_store_and_a_folder_of_other_files_are_left_alone(finished, tmp_path):
    store = shutil.copytree(finished[0], tmp_path / "newer")
    (store / "sweep.json").write_text(json.dumps({"format": "cl-theory sweep", "format_version": 4}))
    before = files(tmp_path)
    for folder, message in {store: "Upgrade", tmp_path: "not a sweep's store"}.items():
        with pytest.raises(ValueError, match=message):
            sweep(folder)
        assert message in invoke("show", folder).stderr
    with pytest.raises(ValueError, match="a file has that name"):
        sweep(store / "sweep.json")
    assert files(tmp_path) == before


def test_show_gives_the_means_that_summarize_does(finished):
    shown = json.loads(invoke("show", finished[0], "--json").stdout)
    assert (shown["seeds_done"], shown["seeds_wanted"], len(shown["jobs"])) == (200, 200, 3)
    assert shown["jobs"][0]["versions"]["jax"] == jax.__version__
    expected = cl.summarize(finished[1]["excess_risk"].isel(stage=-1))
    for point in shown["points"]:
        for end, value in point["excess_risk"].items():
            assert value == pytest.approx(expected[end].sel(point["at"]).item())


def test_show_counts_every_jobs_seeds_and_sweep_its_own(tmp_path):
    (path := tmp_path / "a.toml").write_text('store = "out"' + FILE)
    invoke("sweep", path)
    manifest.note_job(tmp_path / "out", np.arange(1000))  # As a job does before it is killed.
    assert "250 of 250 seeds, finished" in invoke("sweep", path, "--seeds", 250).stdout
    shown = invoke("show", tmp_path / "out").stdout
    assert "250 of 1,000 seeds, 25% done" in shown
    assert "The latest of 3 jobs asked for 250 seeds" in shown


def test_a_chunk_is_halved_until_it_fits(monkeypatch):
    whole, outcomes, lengths = sweep(chunk_size=64), execute._outcomes, []

    def cramped(plan, seeds, *more):
        lengths.append(len(seeds) // jax.local_device_count())
        if lengths[-1] > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while allocating")
        return outcomes(plan, seeds, *more)

    monkeypatch.setattr(execute, "_outcomes", cramped)
    room = 64
    with pytest.warns(RuntimeWarning, match="chunk_size=64"):
        xr.testing.assert_identical(sweep(chunk_size=128), whole)
    assert set(lengths) == {128, 64}
    room = 0
    with pytest.raises(MemoryError, match="Even one run"), pytest.warns(RuntimeWarning):
        sweep()


FILE = """
seeds = 200
keep_params = true
solver = { kind = "SGD" }
[grid]
mu = [0.5, 2.0]
[[stages]]
task = { kind = "LinearRegression", optimum = [1.0, 2.0] }
n = 20
mu = "$mu"
"""


def test_a_file_gives_what_the_same_call_does(finished, tmp_path):
    (tmp_path / "a.toml").write_text('store = "out"' + FILE, "utf-8-sig", newline="\r\n")
    assert "200 of 200 seeds, finished" in invoke("sweep", tmp_path / "a.toml").stdout
    expected = finished[1].sel(stages=1, stage=[0], drop=True)
    xr.testing.assert_allclose(cl.open_sweep(tmp_path / "out"), expected)


@pytest.mark.parametrize(
    "wrong", ['"text"', "true", "1.5", "-1", "[]", '[1, "a"]', "{ a = 1 }", "2020-01-01", "nan"]
)
def test_no_value_of_a_wrong_type_gives_a_traceback(tmp_path, wrong):
    np.savez(tmp_path / "d.npz", x=np.ones((9, 2)), y=np.arange(9) % 3)
    text = """seeds = 2\nchunk_size = 2\ncontrol = "pooled"\n[[stages]]\nn = 5\nmu = 1.0
solver = { kind = "Descent", optimizer = "adam", steps = 2, batch_size = 2, learning_rate = 0.1 }
anchor = { kind = "Rescaled", scales = 0.5 }
task = { kind = "Dataset", file = "d.npz", loss = "softmax", classes = 3, held_out = 0.3, seed = 0 }"""
    values, refused = list(re.finditer(r'(?<== )("[^"]*"|[\d.]+)', text)), 0
    for value in values:
        (path := tmp_path / "a.toml").write_text(text[: value.start()] + wrong + text[value.end() :])
        try:
            file = ExperimentFile(path)
            make_experiment(file.build, file.grid, None, None, False, SHARING)
        except ValueError:
            refused += 1
    assert refused >= (len(values) if wrong[0] in '"[{2' else 8)


def test_a_files_data_is_found_beside_it_and_may_not_change(tmp_path):
    table = '{ kind = "Dataset", file = "data.npz", loss = "squared" }'
    (path := tmp_path / "a.toml").write_text(
        FILE.replace('{ kind = "LinearRegression", optimum = [1.0, 2.0] }', table)
    )
    x = np.random.default_rng(0).normal(size=(50, 2))
    for shift, status in ((0, 0), (1e-3, 1)):
        np.savez(tmp_path / "data.npz", x=x, y=x[:, 0] + shift)
        assert (result := invoke("sweep", path, "--store", tmp_path / "out")).exit_code == status
    assert "differs in the data" in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "Did you mean 'seeds'"),
        ("optimum", "optimun", "Did you mean 'optimum'"),
        ("n = 20", "", "say how many to draw"),
        ("n = 20", "n = 20\nreplay = 1", "'replay' is not a known key in stage 1"),
        ('"LinearRegression"', '"Linear"', "not a known kind"),
        ('"SGD"', '"Descent", learning_rat = 0.1', "Did you mean 'learning_rate'"),
        ('"SGD"', '"Descent", learning_rate = "0.1"', "learning_rate is '0.1'. Give a number"),
        ('"SGD"', '"Descent", learning_rate = 0.1, nesterov = 1.5', "Write true or false"),
        ('"SGD"', '"Descent", learning_rate = 4611686018427387904', "Choose a value from"),
        ('"$mu"', '"$nu"', "axis"),
        ('"$mu"', "1.0", "No setting uses the axis 'mu'"),
        ("[0.5, 2.0]", "[0.5, -2.0]", "negative"),
        ("200", '"many"', "a whole number"),
        ("seeds", "format_version = 2\nseeds", "Upgrade"),
        ("[grid]", "[grid", "line 5"),
    ],
)
def test_a_mistake_in_a_file_is_named_before_any_store_is_made(tmp_path, old, new, message):
    (tmp_path / "a.toml").write_text(FILE.replace(old, new))
    result = invoke("sweep", tmp_path / "a.toml", "--store", tmp_path / "out")
    assert (result.exit_code, (tmp_path / "out").exists()) == (1, False)
    assert message in result.stderr
