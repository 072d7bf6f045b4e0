"""What the solvers' benchmarks share: the grid and the race."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from _report import CORES, needs, record

with needs():
    from threadpoolctl import threadpool_limits

DIM, SIZES, TOL = 100, (200, 1000), 1e-5
MUS = np.logspace(-2, 1.5, 8)
ON_CPU = jax.default_backend() == "cpu"


class Entry(NamedTuple):
    """A call that returns solutions of shape (data sets, values of μ, features)."""

    name: str
    call: Callable[[], Any]
    ours: bool = False
    credit: int = 1  # A one-core peer's rate is multiplied by the cores, as if it scaled perfectly.
    compile_seconds: float | None = None


def mixture(count: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Data sets from the Gaussian mixture with γ = σ = 1, as float64 values that float32 holds exactly."""
    rng = np.random.default_rng(n)
    y = rng.choice([-1.0, 1.0], (count, n))
    x = rng.standard_normal((count, n, DIM), dtype=np.float32)
    x[..., 0] += y
    return x.astype(np.float64), y


def on_device(x: np.ndarray, y: np.ndarray) -> tuple[jax.Array, jax.Array]:
    return jax.device_put((x.astype(np.float32), y.astype(np.float32)))


def compiled(name: str, solve: Callable[..., Any], arrays: Any, batch: int, ours: bool = True) -> Entry:
    def mapped(arrays: Any) -> jax.Array:
        if batch >= len(arrays[0]):
            return jax.vmap(solve)(*arrays)
        return jax.lax.map(lambda pair: solve(*pair), arrays, batch_size=batch)

    start = time.perf_counter()
    program = jax.jit(mapped).lower(arrays).compile()
    seconds = time.perf_counter() - start
    return Entry(
        f"{name}, {batch:,} at a time", lambda: program(arrays).block_until_ready(), ours, 1, seconds
    )


def on_one_core(name: str, solve: Callable[..., Any], x: Any, y: Any) -> Entry:
    def call() -> np.ndarray:
        return np.array([solve(*pair) for pair in zip(x, y, strict=True)])

    return Entry(name, call, credit=CORES)


def race(title: str, entries: list[Entry], error: Callable[[np.ndarray], np.ndarray], rounds: int) -> float:
    """Time the entries in turn, record their median rates, and give our best over the best peer's.

    `error` judges every entry's solutions alike, in float64. An entry above the tolerance does not count.
    """
    seconds: list[list[float]] = [[] for _ in entries]
    with threadpool_limits(1):
        solutions = [np.asarray(entry.call(), np.float64) for entry in entries]
        for _ in range(rounds):
            for entry, times in zip(entries, seconds, strict=True):
                start = time.perf_counter()
                entry.call()
                times.append(time.perf_counter() - start)
    fair: dict[bool, list[float]] = {True: [], False: []}
    for entry, w, times in zip(entries, solutions, seconds, strict=True):
        rate, worst = entry.credit * w[..., 0].size / np.median(times), error(w).max()
        # The margin is for a peer that stops on its own float32 estimate of the gap.
        if accurate := worst <= 1.01 * TOL:
            fair[entry.ours].append(rate)
        record(
            title,
            entry.name,
            rate,
            "solves/s",
            peer=not entry.ours,
            compile_seconds=entry.compile_seconds,
            accuracy=("worst error", worst),
            accurate=accurate,
            data_sets=len(w),
        )
    if not all(fair.values()):
        raise RuntimeError(f"{title}: {'no peer' if fair[True] else 'none of ours'} reached {TOL:g}.")
    return max(fair[True]) / max(fair[False])
