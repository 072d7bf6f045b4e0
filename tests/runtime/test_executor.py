import threading

import jax
import pytest

from cl_theory._runtime import executor
from cl_theory._runtime.executor import Executor, fitting

ONE = tuple(jax.devices()[:1])
OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(executor, "cores", lambda: 2)


@pytest.mark.parametrize("total", [0, 1, 8, 29])
def test_every_position_is_dealt_once_in_chunks_of_one_length(total):
    dealt = []
    Executor(total, 8, ONE).run(lambda positions, length: dealt.append((positions, length)))
    assert sorted(position for positions, _ in dealt for position in positions) == list(range(total))
    assert all(length == 8 >= len(positions) for positions, length in dealt)


def test_chunks_run_at_the_same_time_with_the_callers_settings(float64):
    both, seen = threading.Barrier(2, timeout=600), []
    Executor(2, 1, ONE).run(lambda *_: (both.wait(), seen.append(jax.config.jax_enable_x64)))
    assert seen == [True, True]


def test_an_error_stops_the_rest_and_reaches_the_caller():
    dealer, begun = Executor(100, 1, ONE), []

    def work(positions, length):
        begun.append(positions)
        if positions.start == 0:
            raise KeyError("mine")
        dealer.stopping.wait(600)

    with pytest.raises(KeyError, match="mine"):
        dealer.run(work)
    assert len(begun) <= 2


def test_a_chunk_that_runs_out_of_memory_is_dealt_again_in_halves():
    done = []

    def work(positions, length, room=2):
        if length > room:
            raise OUT_OF_MEMORY
        done.extend(positions)

    with pytest.warns(RuntimeWarning, match="The memory ran out"):
        Executor(21, 8, ONE).run(work)
    assert sorted(done) == list(range(21))
    with pytest.raises(MemoryError, match="Even one run"):
        Executor(3, 1, ONE).run(lambda *chunk: work(*chunk, room=0))


def test_a_chunk_fits_a_cores_cache_or_an_accelerators_memory(monkeypatch):
    monkeypatch.setattr(executor, "cache_bytes", lambda: 1000)
    monkeypatch.setattr(executor.sharding, "on_cpu", lambda devices: True)
    assert [fitting(size, 1, ONE, 32) for size in (1, 100, 5000)] == [32, 8, 1]

    monkeypatch.setattr(executor.sharding, "on_cpu", lambda devices: False)
    monkeypatch.setattr(executor.sharding, "memory", lambda devices: 64 << 30)
    assert [fitting(1 << 20, items, ONE, 10**9) for items in (100, 10**6)] == [128, 1024]
