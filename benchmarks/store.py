"""What `store=` adds to the sweep of gaussian_sweep.py; then time and memory at 100,000 and 1,000,000 runs.

The stores are temporary folders, so TMPDIR chooses the disk that is measured.
"""

import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from _report import QUICK, Record, begin, compile_clock, needs, peaks, record, timed

with needs():
    import threadpoolctl  # noqa: F401  The children need it, and only this process can skip.

ROUNDS = 3 if QUICK else 7


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a new process. Only those import JAX, so each has the device and its peaks to itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def stored(sweep: Callable[..., Any], seeds: int) -> tuple[float, Any]:
    """Time a sweep into an empty store, without the time to remove it."""
    with tempfile.TemporaryDirectory() as folder:
        return timed(lambda: sweep(seeds, store=Path(folder, "store")))


def overhead() -> list[Record]:
    from _common import ON_CPU
    from gaussian_sweep import LARGE, POINTS, SEEDS, ours

    seeds = SEEDS if ON_CPU else LARGE
    ways = {"without a store": timed, "with a store": stored}
    rounds = [{name: way(ours, seeds) for name, way in ways.items()} for _ in range(1 + ROUNDS)]
    plain, kept = (
        {
            "case": f"{seeds:,} seeds × {POINTS} points",
            "name": name,
            "throughput": seeds * POINTS / seconds,
            "unit": "runs/s",
            "compile_seconds": max(rounds[0][name][0] - seconds, 0),
            "memory": peaks(),
            "seconds": seconds,
        }
        for name in ways
        for seconds in [statistics.median(each[name][0] for each in rounds[1:])]
    )
    # Each round is its own comparison, so that a drift in the machine's speed cancels.
    added = [100 * (each["with a store"][0] / each["without a store"][0] - 1) for each in rounds[1:]]
    difference = abs(rounds[-1]["with a store"][1] - rounds[-1]["without a store"][1]).max()
    kept |= {"overhead_percent": statistics.median(added), "least": min(added), "most": max(added)}
    return [plain, kept | {"accuracy": ("change in the mean errors", difference)}]


def resumed() -> Record:
    """The share of a resumed sweep of networks that goes to checking its code against the store."""
    import functools

    import optax

    import cl_theory as cl
    from cl_theory._sweep import durable, reproduce

    spent = []

    def clocked(function: Callable[..., Any], *arguments: Any) -> Any:
        seconds, value = timed(function, *arguments)
        spent.append(seconds)
        return value

    def build(mu: float, width: int) -> cl.Curriculum:
        tasks = (cl.tasks.GaussianMixture(100, margin) for margin in (3.0, 1.0))
        return cl.Curriculum(cl.Stage(cl.tasks.Network(task, models[width]), 500, mu) for task in tasks)

    models = {width: functools.partial(cl.models.MLP, [100, width, 1]) for width in (64, 128)}
    solver = cl.Descent(optax.adam, 200 if QUICK else 2000, batch_size=64, learning_rate=1e-3)
    with tempfile.TemporaryDirectory() as folder:
        sweep = functools.partial(
            cl.sweep, build, {"mu": [0.0, 0.01], "width": list(models)}, store=folder, solver=solver
        )
        sweep(2)
        reproduce.programs = functools.partial(clocked, reproduce.programs)
        durable.check_reproduces = functools.partial(clocked, durable.check_reproduces)
        seconds = timed(sweep, 48)[0]
    return {
        "case": "46 more seeds × 4 networks",
        "name": "resumed",
        "seconds": seconds,
        "checking_percent": 100 * sum(spent) / seconds,
    }


def scale(factor: int) -> Record:
    from gaussian_sweep import LARGE

    import cl_theory as cl

    def sweep(seeds: int, store: Path) -> Any:
        # Cheap runs, so that the store's own costs show.
        stages = [cl.Stage(cl.tasks.GaussianMixture(10, margin), 20, 1.0) for margin in (3.0, 1.0)]
        return cl.sweep(cl.Curriculum(stages), seeds=seeds, store=store, progress=False)

    runs, compiling = factor * LARGE, compile_clock()
    stored(sweep, LARGE // 10)
    beforehand = compiling()
    with tempfile.TemporaryDirectory() as folder:
        seconds, results = timed(sweep, runs, Path(folder, "store"))
        memory = peaks()  # Before any result is read back.
        gap = float(results["gap"].max())
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return {
        "case": f"{runs:,} runs of two stages",
        "name": "with a store, in a fresh process",
        "throughput": runs / seconds,
        "unit": "runs/s",
        "compile_seconds": beforehand,
        "accuracy": ("worst gap", gap),
        "memory": memory,
        "seconds": seconds,
        "of_which_compiling": compiling() - beforehand,  # Zero, unless the chunks grow with the seeds.
        "MiB_on_disk": size / 2**20,
    }


if __name__ == "__main__":
    begin(__doc__)
    for entry in fresh(overhead):
        record(**entry)
    record(**fresh(resumed))
    record(**(small := fresh(scale, 1)))
    large = fresh(scale, 10)
    memory = [entry["memory"]["process_peak_host_bytes"] for entry in (small, large)]
    record(**large, time_ratio=large["seconds"] / small["seconds"], memory_ratio=memory[1] / memory[0])
