import gc
import os
import socket
from pathlib import Path

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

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


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """No test may reach another host, or touch the user's cache."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost"), f"a test tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)


@pytest.fixture(autouse=True)
def quick_compiling(request, monkeypatch):
    """Most of the suite's time is compiling. Tests of rounding and long runs keep the real compiler."""
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("optimised"))
    if jax.__version__.startswith("0.10."):
        # XLA's older kernel emitters compile a third faster. JAX has no public switch for one test.
        monkeypatch.setattr("jax._src.compiler.get_compile_options", _with_older_emitters)


def _with_older_emitters(*args, usual=jax._src.compiler.get_compile_options, **kwargs):
    options = usual(*args, **kwargs)
    if jax.config.values["jax_disable_most_optimizations"]:
        options.env_option_overrides = [*options.env_option_overrides, ("xla_cpu_use_fusion_emitters", False)]
    # The workers already fill the cores, so splitting a program among threads only adds work.
    options.env_option_overrides = [
        *options.env_option_overrides,
        ("xla_cpu_parallel_codegen_split_count", 1),
    ]
    return options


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
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        return missing(f"needs {name} in $CL_THEORY_DATA/{name}/")

    return find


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
