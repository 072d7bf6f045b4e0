"""The exact solver on many independent stages, as a few vectorised calls."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from cl_theory._convex.staging import with_fallback
from cl_theory._core.losses import Loss
from cl_theory._core.numerics import vectorised
from cl_theory._runtime import sharding
from cl_theory._runtime.executor import Executor, fitting
from cl_theory._runtime.sharding import Devices
from cl_theory._runtime.threads import cores
from cl_theory._solvers.tuning import Job, Tuned, has_fallback, train

_MAX_CPU_LANES, _MAX_ACCELERATOR_LANES = 4, 32
_FITS_AT_ONCE = 4  # A job is solved for several folds and values of μ, whose arrays outweigh its own.
_LARGE_BYTES = 64 << 20  # XLA spreads such a job over the cores by itself, and two would double the memory.


@functools.cache
def program(loss: Loss, first_order: bool = False) -> Callable[[None, Job], Tuned]:
    def train_lanes(common: None, jobs: Job) -> Tuned:
        return vectorised(functools.partial(train, loss, first_order=first_order), jobs)

    return train_lanes


def solve_all(loss: Loss, jobs: Sequence[Job], alone: bool, advance: Callable[[float], None]) -> list[Tuned]:
    """`alone` solves one job at a time. `advance` hears of the rows that have been trained on.

    The lanes on each device follow a job's size, not the count of jobs, so each shape compiles once.
    """
    shapes: dict[Hashable, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        shapes[tuple(np.shape(leaf) for leaf in jax.tree.leaves(job))].append(index)
    devices = sharding.local_devices()[: 1 if alone else None]
    results: dict[int, Tuned] = {}

    def work(indices: list[int], positions: range, length: int) -> None:
        chosen = indices[positions.start : positions.stop]
        filled = [jobs[index] for index in np.resize(chosen, length)]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves) if leaves[1:] else leaves[0][None], *filled)
        done = _solve(loss, devices, stacked)
        for lane, index in enumerate(chosen):
            results[index] = jax.tree.map(lambda leaf, lane=lane: leaf[lane], done)
            advance(int(np.count_nonzero(jobs[index].rows.weights)))

    most = (
        1 if alone else _MAX_CPU_LANES if sharding.on_cpu(devices) else _MAX_ACCELERATOR_LANES // len(devices)
    )
    for indices in shapes.values():
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(jobs[indices[0]]))
        lanes = fitting(_FITS_AT_ONCE * size, len(indices), devices, most)
        # The squared loss goes through its rows in blocks, on one core and in little memory.
        spare = 1 if size <= _LARGE_BYTES else 0 if loss.name == "squared" else -cores()
        Executor(len(indices), lanes, devices, spare).run(functools.partial(work, indices))
    return [results[index] for index in range(len(jobs))]


def _solve(loss: Loss, devices: Devices, stacked: Job) -> Tuned:
    def attempt(first_order: bool) -> Tuned:
        return sharding.sharded(program(loss, first_order), devices)(None, stacked)

    if not has_fallback(loss, jax.tree.map(lambda leaf: leaf[0], stacked)):
        return jax.device_get(attempt(False))
    return with_fallback(attempt, lambda fits: fits.converged.reshape(len(stacked.rows.x), -1).all(axis=1))
