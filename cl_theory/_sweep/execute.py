"""Carry out a plan, a chunk of seeds at a time."""

import operator
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core.parameters import Params
from cl_theory._core.pytree import Stack
from cl_theory._curriculum.step import Outcome, Step, first_anchor
from cl_theory._runtime import sharding
from cl_theory._runtime.sharding import Devices
from cl_theory._runtime.threads import cores, with_this_threads_settings
from cl_theory._store.layout import Arrays, Layout
from cl_theory._sweep.chunks import Chunks, default_chunk_size
from cl_theory._sweep.plan import Job, Plan
from cl_theory.tasks import Task

# The three programs of a sweep. Each takes what all runs have in common, and then what differs by seed.


def start(common: tuple[Task, Params | None], seeds: Array) -> tuple[Array, Params]:
    keys = jax.vmap(jax.random.key)(seeds)
    return keys, jax.vmap(first_anchor, (None, None, 0))(*common, keys)


def draw(common: tuple[Stack[Step], int], keys: Array) -> list[Any]:
    sources, position = common
    # The keys are not batched over tasks, so vmap draws the random numbers once for all of them.
    samples = jax.vmap(lambda i: jax.vmap(sources.at(i).draw, (0, None))(keys, position))(
        jnp.arange(sources.size)
    )
    return [jax.tree.map(lambda stacked, i=i: stacked[i], samples) for i in range(sources.size)]


def train(common: tuple[Step, int], runs: tuple[Any, Any, Array]) -> tuple[Outcome, Array | None]:
    step, position = common

    def one(run: Any) -> tuple[Outcome, Array | None]:
        sample, (previous, curvature), key = run
        return step.train(sample, previous, curvature, key, position)

    return step.each(one, runs)


def execute(
    plan: Plan,
    layout: Layout,
    seeds: np.ndarray,
    chunk_size: int | None,
    deliver: Callable[[range, Arrays], None],
    advance: Callable[[float], None],
) -> None:
    """Hand each chunk's positions and results to `deliver`, and tell `advance` of the seeds done."""
    devices, stop = sharding.local_devices(), threading.Event()
    if chunk_size is None:
        chunk_size = default_chunk_size(plan, layout, len(seeds), devices)
    else:
        chunk_size = max(min(int(chunk_size), -(-len(seeds) // len(devices))), 1)
    chunks, jobs = Chunks(len(seeds), chunk_size, len(devices)), len(plan.jobs())
    replicate = sharding.replicator(devices)

    def run(function: Any, common: Any, runs: Any) -> Any:
        return sharding.sharded(function, devices)(replicate(common), runs)

    def next_chunk() -> bool:
        if stop.is_set() or (taken := chunks.take()) is None:
            return False
        positions, length = taken
        results, count, done = layout.empty(len(positions)), len(positions), 0
        # The last chunk is filled up, so that every seed runs through the same compiled programs.
        filled = np.resize(seeds[positions.start : positions.stop], length).astype(np.uint32)
        try:
            for job, position, outcome in _outcomes(plan, filled, run):
                for name, array in results.items():
                    values = _joined(getattr(outcome, name))[:count, job.columns]
                    array[job.points, :, position] = values.swapaxes(0, 1)
                done += 1
                advance(count / jobs)
                if stop.is_set() and done < jobs:
                    return False
        except Exception as error:
            if not sharding.is_out_of_memory(error):
                raise
            advance(-done * count / jobs)
            chunks.halve(positions, length)
            return True
        _repeat_last_stages(plan, results)
        deliver(positions, results)
        return True

    @with_this_threads_settings
    def work() -> None:
        while next_chunk():
            pass

    threads = _thread_count(plan, devices)
    with ThreadPoolExecutor(threads) as pool:
        try:
            for future in wait([pool.submit(work) for _ in range(threads)], return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stop.set()


def _outcomes(plan: Plan, seeds: np.ndarray, run: Callable[..., Any]) -> Iterator[tuple[Job, int, Outcome]]:
    starts = [run(start, (task, plan.init), seeds) for task in plan.roots]
    keys, anchors = starts[0][0], {i: (jax.device_get(params), None) for i, (_, params) in enumerate(starts)}
    for position, level in enumerate(plan.levels):
        solutions: dict[int, Any] = {}
        for sources, users in level:
            for sample, jobs in zip(run(draw, (sources, position), keys), users, strict=True):
                for job in jobs:
                    trained = run(train, (job.step, position), (sample, anchors[job.anchor], keys))
                    outcome, curvature = jax.device_get(trained)
                    for column in range(job.columns.max() + 1):
                        pick = operator.itemgetter(np.s_[:, column])
                        solutions[job.first + column] = jax.tree.map(pick, (outcome.params, curvature))
                    yield job, position, outcome
        anchors = solutions


def _joined(field: Any) -> np.ndarray:
    """An outcome's field as one array over seeds and μ."""
    if isinstance(field, np.ndarray):
        return field
    return np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in jax.tree.leaves(field)], axis=2)


def _repeat_last_stages(plan: Plan, results: Arrays) -> None:
    for position in range(plan.lengths.min(), len(plan.levels)):
        ended = plan.lengths <= position
        for array in results.values():
            array[ended, :, position] = array[ended, :, position - 1]


def _thread_count(plan: Plan, devices: Devices) -> int:
    """XLA spreads one program of small steps poorly over a CPU's cores, so each core runs its own chunks."""
    if not sharding.on_cpu(devices):
        return 2
    # A user's own task or solver may call LAPACK in batches, which needs a thread to spare: see _linalg.
    kinds = {
        type(part) for job in plan.jobs() for part in (job.step.task, job.step.solver) if part is not None
    }
    foreign = any(not kind.__module__.startswith("cl_theory.") for kind in kinds)
    return max((cores() - foreign) // len(devices), 1)
