"""What the solvers' benchmarks share: the grid and the race."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from _report import CORES, in_turns, needs, record, timed

import cl_theory as cl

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


def many(loss: str, x: np.ndarray, y: np.ndarray) -> Entry:
    """`cl.solve_many` as a user calls it, checks and copies included."""
    arrays = on_device(x, y)

    def call() -> np.ndarray:
        fits = cl.solve_many(*arrays, loss, MUS, progress=False)
        return np.asarray(fits.params).reshape(len(x), len(MUS), -1)

    first, second = timed(call)[0], timed(call)[0]
    return Entry("cl.solve_many", call, ours=True, compile_seconds=first - second)


def loosest(
    name: str, solve: Callable[..., Any], x: Any, y: Any, error: Callable[..., np.ndarray], tols: np.ndarray
) -> Entry:
    """A peer on one core, with the loosest of its `tols` that is enough for each μ."""
    for _ in range(40):
        entry = on_one_core(name, functools.partial(solve, tols=tols), x, y)
        rough = error(entry.call()).max(axis=0) > TOL
        if not rough.any():
            break
        tols = np.where(rough, 0.7 * tols, tols)
    return entry


def on_one_core(name: str, solve: Callable[..., Any], x: Any, y: Any) -> Entry:
    def call() -> np.ndarray:
        return np.array([solve(*pair) for pair in zip(x, y, strict=True)])

    return Entry(name, call, credit=CORES)


def race(
    title: str, entries: list[Entry], error: Callable[[np.ndarray], np.ndarray], rounds: int
) -> dict[str, float]:
    """Time the entries in turn, record their median rates, and give the first one's over each library's best.

    `error` judges every entry's solutions alike, in float64. An entry above the tolerance does not count.
    """
    with threadpool_limits(1):
        solutions = [np.asarray(entry.call(), np.float64) for entry in entries]
        seconds = in_turns((entry.call for entry in entries), rounds)
    best: dict[str, float] = {}
    for entry, w, took in zip(entries, solutions, seconds, strict=True):
        rate, worst = entry.credit * w[..., 0].size / took, error(w).max()
        # The margin is for a peer that stops on its own float32 estimate of the gap.
        if accurate := worst <= 1.01 * TOL:
            library = entry.name.split()[0].strip(",")
            best[library] = max(best.get(library, 0), rate)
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
    peers = {name: rate for name, rate in best.items() if not name.startswith("cl.")}
    if not peers or entries[0].name not in best:
        raise RuntimeError(f"{title}: {entries[0].name if peers else 'every peer'} missed {TOL:g}.")
    return {name: best[entries[0].name] / rate for name, rate in peers.items()}


def record_means(races: list[dict[str, float]]) -> None:
    names = [name for name in races[0] if all(name in race for race in races)]
    means = {f"times_{name}": np.exp(np.mean([np.log(race[name]) for race in races])) for name in names}
    record("Geometric mean", "cl.solve_many", **means)
