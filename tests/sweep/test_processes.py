"""Sweeps in real processes: on several devices, on several hosts over loopback, and killed."""

import json
import os
import random
import signal
import time

import numpy as np
import pytest
import xarray as xr
from commands import COMMAND, finish, free_address, invoke, start

import cl_theory as cl
from cl_theory._cli.sweep_file import ExperimentFile

KILLS = int(os.environ.get("CL_THEORY_KILLS", "2"))
ENDLESS = 10**6
FILE = """
chunk_size = 4
keep_params = true
[grid]
mu = [0.1, 1.0]
[[stages]]
task = { kind = "GaussianMixture", dim = 5, margin = 2.0 }
n = 20
mu = "$mu"
[[stages]]
task = { kind = "GaussianMixture", dim = 5, margin = 1.0 }
n = 20
mu = "$mu"
"""
STUDY = """
import numpy as np
x = np.random.default_rng(0).normal(size=(70, 4))
y = x.sum(axis=1) + np.sin(np.arange(70))
study = cl.compare([(x[:40], y[:40]), (x[40:], y[40:])], seeds=5)
"""


class Lab:
    """Starts processes on the CPU."""

    def __init__(self, folder, text):
        self.file, self.cache, self.started = folder / "sweep.toml", folder / "cache", []
        self.file.write_text(text)

    def python(self, code, *arguments, devices=1):
        # A shell that runs the tests in the background makes its children ignore Ctrl-C.
        code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + code
        self.started.append(start(code, *arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=devices))
        return self.started[-1]

    def sweep(self, store, seeds, *options, devices=1):
        arguments = "sweep", self.file, "--store", store, "--seeds", seeds, "--compile-cache", self.cache
        return self.python(COMMAND, *arguments, *options, devices=devices)

    def expected(self, seeds):
        file = ExperimentFile(self.file)
        return cl.sweep(file.build, file.grid, seeds, keep_params=True)

    def check(self, results):
        expected = self.expected(results.seed.values)
        assert results["converged"].all()
        # Two solutions within the gap of 1e-5 lie within this distance at the least μ, if the anchors agree.
        xr.testing.assert_allclose(results["params"], expected["params"], atol=2 * (2e-5 / 0.1) ** 0.5)
        assert abs(results["error"] - expected["error"]).mean() < 1e-5


@pytest.fixture
def lab(request, tmp_path_factory):
    """SGD is the quickest solver to trace, so tests that start many processes use it."""
    solver = getattr(request, "param", "SGD")
    lab = Lab(tmp_path_factory.mktemp("lab"), f'solver = {{ kind = "{solver}" }}' + FILE)
    yield lab
    for process in lab.started:
        if process.returncode is None:
            process.kill()
            process.communicate()


def wait_for(condition, *processes):
    deadline = time.monotonic() + 600
    while not condition():
        assert all(process.poll() is None for process in processes), [
            p.communicate() for p in processes if p.poll()
        ]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stored(store):
    """When each chunk was written."""
    return {path: path.stat().st_mtime_ns for path in store.glob("chunks/*.nc")}


def assert_each_seed_was_computed_once(store, earlier):
    assert earlier.items() <= stored(store).items()
    seeds = np.concatenate([xr.load_dataset(path, engine="scipy").seed for path in stored(store)])
    assert len(seeds) == len(set(seeds))


@pytest.mark.slow
def test_a_sweep_killed_at_random_moments_ends_equal_to_an_unbroken_one(lab, tmp_path):
    moments, kept = random.Random(0), {}

    def has_grown():
        return len(stored(tmp_path)) > len(kept)

    for attempt in range(KILLS):
        process = lab.sweep(tmp_path, ENDLESS)
        if attempt % 10 == 9:
            time.sleep(moments.uniform(0, 4))  # While it starts, or reads the store.
        else:
            wait_for(has_grown, process)
            time.sleep(moments.uniform(0, 0.3))
        process.kill()
        finish(process, -signal.SIGKILL)
        assert kept.items() <= stored(tmp_path).items()
        kept.update(stored(tmp_path))
        if attempt == 0:
            compiled = set(lab.cache.iterdir())

    process = lab.sweep(tmp_path, ENDLESS)
    wait_for(has_grown, process)
    process.send_signal(signal.SIGINT)
    assert "the same command resumes" in finish(process, 130)[1]
    assert compiled == set(lab.cache.iterdir()) != set()  # Later processes compiled nothing new.

    seeds = cl.open_sweep(tmp_path).seed.max().item() + 50
    for store in (tmp_path, tmp_path / "unbroken"):
        arguments = ["sweep", str(lab.file), "--store", str(store), "--seeds", str(seeds)]
        assert "finished" in invoke(*arguments).stdout
    assert_each_seed_was_computed_once(tmp_path, kept)
    xr.testing.assert_identical(cl.open_sweep(tmp_path).load(), cl.open_sweep(tmp_path / "unbroken").load())


@pytest.mark.parametrize("lab", ["Exact"], indirect=True)
def test_four_devices_give_what_one_does(lab, tmp_path):
    code = f"""
import json, pathlib, sys, jax, cl_theory as cl
from cl_theory._runtime import sharding
from cl_theory._cli.sweep_file import ExperimentFile
used, fetch = set(), jax.device_get
jax.device_get = lambda tree: used.add(len(jax.tree.leaves(tree)[0].devices())) or fetch(tree)
file = ExperimentFile(pathlib.Path(sys.argv[1]))
cl.sweep(file.build, file.grid, 37, store=sys.argv[2], keep_params=True, chunk_size=4)
{STUDY}
fits = cl.solve_many(x.reshape(7, 10, 4), y.reshape(7, 10), "squared", [0.5], tol=1e-9, chunk_size=1)
print(json.dumps([sorted(used), study.arms, fits.params.tolist()]))
"""
    process, names = lab.python(code, lab.file, tmp_path, devices=4), {"cl": cl}
    exec(STUDY, names)
    used, arms, solutions = json.loads(finish(process)[0])
    assert used == [4]
    x, y = names["x"].reshape(7, 10, 4), names["y"].reshape(7, 10, 1)
    ridge = np.linalg.solve(x.mT @ x / 10 + 0.5 * np.eye(4), x.mT @ y / 10)
    np.testing.assert_allclose(solutions, ridge.mT, atol=1e-4)
    for name, arm in names["study"].arms.items():
        assert arms[name] == pytest.approx(arm, rel=1e-3)
    file = ExperimentFile(lab.file)
    lab.check(cl.sweep(file.build, file.grid, 50, store=tmp_path, keep_params=True))  # It resumes on one.


@pytest.mark.parametrize("lab", ["Exact"], indirect=True)
def test_two_processes_give_what_one_does_fail_together_and_outlive_a_dead_worker(lab, tmp_path):
    """One pair does all three, because starting processes is most of the cost. One has two devices."""
    code = """
import os, pathlib, signal, sys, cl_theory as cl
from cl_theory._cli import app
from cl_theory._cli.sweep_file import ExperimentFile
from cl_theory._store import folder as stores, writer
_, path, folder, address, index = sys.argv
file = ExperimentFile(pathlib.Path(path))
def sweep(seeds, store=None):
    return cl.sweep(file.build, file.grid, seeds, store=store, keep_params=True, chunk_size=4)
hosts = ["--coordinator", address, "--processes", "2", "--process", index]
app(["sweep", path, "--store", f"{folder}/store", "--seeds", "8", *hosts], standalone_mode=False)
assert sweep(8, f"{folder}/store").sizes["seed"] == 8  # Nothing is left to share.
assert sweep(37, f"{folder}/store").sizes["seed"] == 37
sweep(37).to_netcdf(f"{folder}/{index}.nc", engine="scipy")
for seeds in (5 + int(index), -int(index) or 5):
    try:
        sweep(seeds)
    except (ValueError, ChildProcessError) as error:
        print(error, flush=True)

if index == "1":  # It dies once it has stored its first chunk.
    writer._FILE_BYTES, add = 1, stores.Store.add
    stores.Store.add = lambda *chunk: (add(*chunk), os.kill(os.getpid(), signal.SIGKILL))
app(["sweep", path, "--store", f"{folder}/broken", "--seeds", "64"])
"""
    address = free_address()
    survivor, victim = (lab.python(code, lab.file, tmp_path, address, i, devices=1 + i) for i in (0, 1))
    (second, _), (first, complaint) = finish(victim, -signal.SIGKILL), finish(survivor, 1)
    assert "8 of 8 seeds, finished" in first
    assert "another sweep" in first
    assert "Process 1 of this sweep failed" in first
    assert "seeds is -1" in second
    for results in (
        *map(xr.load_dataset, (tmp_path / "0.nc", tmp_path / "1.nc")),
        cl.open_sweep(tmp_path / "store"),
    ):
        assert results.sizes["seed"] == 37
        lab.check(results.assign_coords(seed=results.seed.astype(int)))
    assert_each_seed_was_computed_once(tmp_path / "store", {})

    assert "has died" in complaint
    broken, file = tmp_path / "broken", ExperimentFile(lab.file)
    kept = stored(broken)
    assert 32 < cl.open_sweep(broken).sizes["seed"] < 64
    lab.check(cl.sweep(file.build, file.grid, 64, store=broken, keep_params=True))
    assert_each_seed_was_computed_once(broken, kept)


@pytest.mark.slow
def test_a_process_that_is_late_or_slow_times_no_other_out(lab, monkeypatch):
    code = """
import sys, time, jax, cl_theory as cl
index = int(sys.argv[2])
jax.distributed.initialize(sys.argv[1], 2, index, coordinator_bind_address=sys.argv[1])
jax.devices()
def build():
    time.sleep(6 * index)
    return cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(5), 20)])
for seconds in (35, 6):
    time.sleep(seconds * index)
    print(cl.sweep(build, seeds=3).sizes["seed"])
"""
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_collective_timeout_seconds=4")  # In place of 30 minutes.
    address = free_address()
    for process in [lab.python(code, address, index) for index in (0, 1)]:
        assert finish(process)[0].endswith("3\n3\n")


def test_a_coordinator_that_does_not_answer_is_named(lab, tmp_path):
    address = free_address()
    options = "--coordinator", address, "--processes", 2, "--process", 1, "--timeout", 0.5
    message = finish(lab.sweep(tmp_path / "store", 10, *options), 1)[1]
    assert f"The coordinator at {address} did not answer" in message
    assert "Traceback" not in message
    assert not (tmp_path / "store").exists()
