"""What the benchmarks share: the grid, the clock and the table."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from threadpoolctl import threadpool_limits

DIM, SIZES, TOL = 100, (200, 1000), 1e-5
MUS = np.logspace(-2, 1.5, 8)
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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


def compiled(name: str, solve: Callable[..., Any], x: Any, y: Any, batch: int, ours: bool = True) -> Entry:
    arrays = jax.device_put((x.astype(np.float32), y.astype(np.float32)))
    start = time.perf_counter()
    mapped = jax.jit(lambda arrays: jax.lax.map(lambda pair: solve(*pair), arrays, batch_size=batch))
    program = mapped.lower(arrays).compile()
    seconds = time.perf_counter() - start
    return Entry(f"{name}, {batch} at a time", lambda: program(arrays).block_until_ready(), ours, 1, seconds)


def on_one_core(name: str, solve: Callable[..., Any], x: Any, y: Any) -> Entry:
    def call() -> np.ndarray:
        return np.array([solve(*pair) for pair in zip(x, y, strict=True)])

    return Entry(name, call, credit=CORES)


def race(
    title: str, entries: list[Entry], error: Callable[[np.ndarray], np.ndarray], rounds: int = 7
) -> float:
    """Time the entries in turn, print their median rates, and give our best over the best peer's.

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
    errors = [error(w).max() for w in solutions]
    rates = [
        e.credit * w[..., 0].size / np.median(t) for e, w, t in zip(entries, solutions, seconds, strict=True)
    ]
    # The margin is for a peer that stops on its own float32 estimate of the gap.
    fair = [
        (e.ours, rate) for e, rate, worst in zip(entries, rates, errors, strict=True) if worst <= 1.01 * TOL
    ]
    ours, peer = (max(rate for side, rate in fair if side == wanted) for wanted in (True, False))

    table = Table("", "solves/s", "ratio", "worst error", "compile (s)", title=title, box=box.MARKDOWN)
    for entry, rate, worst in zip(entries, rates, errors, strict=True):
        compiling = "" if entry.compile_seconds is None else f"{entry.compile_seconds:.1f}"
        table.add_row(entry.name, f"{rate:,.0f}", f"{rate / peer:.2f}", f"{worst:.1e}", compiling)
    Console(width=120).print(table)
    return ours / peer


def describe_machine() -> None:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    cpu = names[0].partition(": ")[2] if names else platform.processor()
    print(f"{cpu}, {CORES} cores; jax {jax.__version__} on {jax.devices()[0].device_kind}")
