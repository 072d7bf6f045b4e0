import atexit
import gc
import importlib.util
import os
import pkgutil
import socket
import time
from pathlib import Path

import jax
import matplotlib
import pytest
from _pytest import runner
from commands import ROOT
from hypothesis import HealthCheck, is_hypothesis_test, settings

import cl_theory as cl
from cl_theory._core.programs import QUICK_COMPILING

_MAPPINGS, _NEXT_COUNT = Path("/proc/self/maps"), pytest.StashKey[float]()
gc.set_threshold(100_000)  # Tracing makes many short-lived objects, and JAX's caches make collections slow.
matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=15,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    """Compiling is most of the suite's time. These settings also reach the processes that tests start."""
    options = QUICK_COMPILING | {"xla_cpu_parallel_codegen_split_count": 1}  # Every core has a worker.
    flags = " ".join(f"--{name}={str(value).lower()}" for name, value in options.items())
    if flags not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"
    # Python's tracebacks in every operation's location make lowering and the cache's keys slower.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Idle threads would spin on the other workers' cores.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # A worker has its parent's choice.
        os.environ.setdefault("CL_THEORY_COMPILE_CACHE", str(ROOT / "build" / "compiled"))
    if (folder := cl.enable_compile_cache()) is not None:
        os.environ.pop("CL_THEORY_COMPILE_CACHE", None)  # Each command would check the folder anew.
        os.environ.update(
            JAX_COMPILATION_CACHE_DIR=str(folder), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
        )


def pytest_collection_modifyitems(items):
    # A worker takes a run of neighbours, so only one has to load PyTorch and transformers.
    with_extras = {item.path for item in items if "needs" in item.fixturenames}
    items.sort(key=lambda item: (item.get_closest_marker("optimised") is None, item.path not in with_extras))
    # Hypothesis draws on the constants of our modules that are loaded, so loading them on demand would let
    # the order of the tests choose their examples.
    if any(is_hypothesis_test(getattr(item, "function", None)) for item in items):
        for module in pkgutil.walk_packages(cl.__path__, "cl_theory."):
            importlib.import_module(module.name)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Python keeps its frames in blocks of 16 kB, and tracing maps and unmaps thousands a second.

    A frame this large gets a block with room for all the deeper ones.
    """
    return runner.pytest_runtest_protocol(item, nextitem)


pytest_runtest_protocol.__code__ = pytest_runtest_protocol.__code__.replace(co_stacksize=1 << 17)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only tests of rounding and long runs wait for XLA's optimisations."""
    quick = item.get_closest_marker("optimised") is None
    if quick != jax.config.values["jax_disable_most_optimizations"]:
        jax.config.update("jax_disable_most_optimizations", quick)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(quick))
        # Otherwise a test would get the other kind of program or not, by which tests ran before it.
        jax.clear_caches()


def pytest_runtest_teardown(item, nextitem):
    """transformers and others call `gc.collect`, which would walk through all that JAX has cached."""
    # Each program keeps some mappings of memory, and Linux ends a process that has 65,530.
    if _MAPPINGS.exists() and time.monotonic() > item.session.stash.get(_NEXT_COUNT, 0):
        item.session.stash[_NEXT_COUNT] = time.monotonic() + 3
        if _MAPPINGS.read_bytes().count(b"\n") > 58_000:
            jax.clear_caches()
            gc.unfreeze()
            gc.collect()
    if nextitem is not None and nextitem.path != item.path:
        gc.freeze()


def pytest_sessionfinish(session):
    """Freeing all that JAX has cached would take several seconds, and a worker's status is never read."""
    gc.freeze()
    if hasattr(session.config, "workerinput"):
        atexit.register(os._exit, 0)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path, request):
    """No test may touch the user's cache, or reach another host unless it is marked to fetch a model."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
    if request.node.get_closest_marker("hub"):
        return
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost"), f"a test tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def real_data(monkeypatch):
    """Point CL_THEORY_DATA at a folder that holds the named data set."""

    def find(name):
        for root in filter(None, (os.environ.get("CL_THEORY_DATA"), "/usr/share/datasets")):
            if (Path(root) / name).is_dir():
                monkeypatch.setenv("CL_THEORY_DATA", root)
                return Path(root) / name
        return _lacking(f"needs {name} in $CL_THEORY_DATA/{name}/")

    return find


@pytest.fixture
def needs():
    """Name a module of the `examples` extra."""
    return lambda name: importlib.util.find_spec(name) or _lacking(f"needs {name}, from the examples extra")


def _lacking(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            seen.append(kwargs.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: x + 1)(1.0)
    assert seen, "JAX no longer reports compilations under this name"
    seen.clear()
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
