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

from cl_theory import _weights
from cl_theory._curriculum.anchors import curvature_size
from cl_theory._curriculum.step import Outcome, Step, first_anchor
from cl_theory._pytree import Stack
from cl_theory._sweep.plan import Job, Plan
from cl_theory._threads import cores, with_this_threads_settings
from cl_theory._weights import Params
from cl_theory.tasks import Dataset, Task
from cl_theory.tasks._base import input_size, params_like

_CACHE_BYTES = 4 << 20  # One chunk's examples, which a solver reads many times.
_MEMORY_BYTES = 128 << 20  # One chunk's largest temporary array.
_MAX_CPU_CHUNK, _MAX_ACCELERATOR_CHUNK = 64, 1024
_MAX_NETWORK_CHUNK = 8  # On an accelerator. A network's activations cannot be sized from outside.


@jax.jit
def _start(task: Task, init: Params | None, seeds: Array) -> tuple[Array, Params]:
    keys = jax.vmap(jax.random.key)(seeds)
    return keys, jax.vmap(first_anchor, (None, None, 0))(task, init, keys)


@jax.jit
def _draw(sources: Stack[Step], keys: Array, position: int) -> list[Any]:
    # The keys are not batched over tasks, so vmap draws the random numbers once for all of them.
    samples = jax.vmap(lambda i: jax.vmap(sources.at(i).draw, (0, None))(keys, position))(
        jnp.arange(sources.size)
    )
    return [jax.tree.map(lambda stacked, i=i: stacked[i], samples) for i in range(sources.size)]


@jax.jit
def _train(step: Step, samples: Any, before: Any, keys: Array, position: int) -> tuple[Outcome, Array | None]:
    def train(run: Any) -> tuple[Outcome, Array | None]:
        sample, (previous, curvature), key = run
        return step.train(sample, previous, curvature, key, position)

    return step.each(train, (samples, before, keys))


def default_chunk_size(plan: Plan) -> int:
    """A size that follows the experiment but not the number of seeds, so that it cannot move a result."""
    on_cpu = jax.default_backend() == "cpu"
    most = _MAX_CPU_CHUNK if on_cpu else _MAX_ACCELERATOR_CHUNK
    for job in plan.jobs():
        task, rows = job.step.task, job.step.capacity
        like, inputs = params_like(task), input_size(task)
        width = _weights.float_type(like).itemsize
        scored = len(task.x_test) if isinstance(task, Dataset) else 0
        outputs = np.size(job.step.mu) * _weights.count(like) // inputs
        examples = max(rows * inputs * width, 1)
        most = min(most, _MEMORY_BYTES // max(examples, max(rows, scored, inputs) * outputs * width))
        if job.step.remembers:
            most = min(
                most, _MEMORY_BYTES // (np.size(job.step.mu) * (curvature_size(task) or 1) ** 2 * width)
            )
        if on_cpu:
            most = min(most, _CACHE_BYTES // examples)
        if not _weights.is_array(like):
            most = min(most, 1 if on_cpu else _MAX_NETWORK_CHUNK)
    # A power of two lets experiments of similar size share compiled programs.
    return 1 << (int(max(most, 1)).bit_length() - 1)


def _run_chunk(plan: Plan, seeds: np.ndarray) -> Iterator[tuple[Job, int, Outcome]]:
    starts = [_start(task, plan.init, seeds) for task in plan.roots]
    keys, anchors = (
        starts[0][0],
        {number: (jax.device_get(start[1]), None) for number, start in enumerate(starts)},
    )
    for position, level in enumerate(plan.levels):
        solutions: dict[int, Any] = {}
        for draw in level:
            for sample, jobs in zip(_draw(draw.sources, keys, position), draw.jobs, strict=True):
                for job in jobs:
                    trained = _train(job.step, sample, anchors[job.anchor], keys, position)
                    outcome, curvature = jax.device_get(trained)
                    for column in range(job.columns.max() + 1):
                        pick = operator.itemgetter(np.s_[:, column])
                        solutions[job.first + column] = jax.tree.map(pick, (outcome.params, curvature))
                    yield job, position, outcome
        anchors = solutions


def execute(
    plan: Plan,
    seeds: np.ndarray,
    chunk_size: int,
    results: dict[str, np.ndarray],
    advance: Callable[[int], None],
) -> None:
    """Fill in `results`, each of shape (points, seeds, stages, ...), and tell `advance` of each job done."""
    starts = iter(range(0, len(seeds), chunk_size))
    lock, stop = threading.Lock(), threading.Event()

    def next_chunk() -> bool:
        with lock:
            start = next(starts, None)
        if start is None:
            return False
        real = seeds[start : start + chunk_size]
        # The last chunk is filled up, so that every seed runs through the same compiled programs.
        for job, position, outcome in _run_chunk(plan, np.resize(real, chunk_size).astype(np.uint32)):
            for name, array in results.items():
                values = _joined(getattr(outcome, name))[: len(real), job.columns]
                array[job.points, start : start + len(real), position] = values.swapaxes(0, 1)
            advance(len(real))
            if stop.is_set():
                return False
        return True

    @with_this_threads_settings
    def work() -> None:
        while next_chunk():
            pass

    next_chunk()  # Alone, so that each program is compiled once.
    threads = _thread_count(plan)
    with ThreadPoolExecutor(threads) as pool:
        try:
            for future in wait([pool.submit(work) for _ in range(threads)], return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            stop.set()


def _joined(field: Any) -> np.ndarray:
    """An outcome's field as one array over seeds and μ."""
    if isinstance(field, np.ndarray):
        return field
    return np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in jax.tree.leaves(field)], axis=2)


def _thread_count(plan: Plan) -> int:
    """XLA spreads one program of small steps poorly over a CPU's cores, so each core runs its own chunks."""
    if jax.default_backend() != "cpu":
        return 2
    # A user's own task or solver may call LAPACK in batches, which needs a thread to spare: see _linalg.
    kinds = {
        type(part) for job in plan.jobs() for part in (job.step.task, job.step.solver) if part is not None
    }
    foreign = any(not kind.__module__.startswith("cl_theory.") for kind in kinds)
    return max(cores() - foreign, 1)
