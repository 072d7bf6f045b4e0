"""Run many independent jobs as a few vectorised calls."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from cl_theory._compare.kernels import Curved, Plain, Tuned, train
from cl_theory._core.losses import Loss
from cl_theory._runtime import sharding
from cl_theory._runtime.sharding import Devices
from cl_theory._runtime.threads import cores, with_this_threads_settings

_CACHE_BYTES = 1 << 20
_COPIES_ON_ACCELERATOR = 256  # A job is solved for several folds and values of μ, on two threads.
_MAX_CPU_LANES, _MAX_ACCELERATOR_LANES = 4, 32
_LARGE_BYTES = 64 << 20  # XLA spreads such a job over the cores by itself, and two would double the memory.


@functools.cache
def program(loss: Loss) -> Callable[[None, Plain | Curved], Tuned]:
    def train_lanes(common: None, jobs: Plain | Curved) -> Tuned:
        return jax.vmap(functools.partial(train, loss))(jobs)

    return train_lanes


def train_all(loss: Loss, jobs: Sequence[Plain | Curved], alone: bool = False) -> list[Tuned]:
    """The lanes on each device follow a job's size, not the count of jobs, so each shape compiles once.

    `alone` takes one job a call, for a single model that would leave the other lanes empty.
    """
    shapes: dict[Hashable, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        shapes[tuple(np.shape(leaf) for leaf in jax.tree.leaves(job))].append(index)
    devices = sharding.local_devices()[: 1 if alone else None]
    results: list[Any] = [None] * len(jobs)

    @with_this_threads_settings
    def call(indices: list[int], lanes: int) -> None:
        filled = [jobs[index] for index in np.resize(indices, lanes * len(devices))]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves) if leaves[1:] else leaves[0][None], *filled)
        try:
            done = jax.device_get(sharding.sharded(program(loss), devices)(None, stacked))
        except Exception as error:
            if not sharding.is_out_of_memory(error):
                raise
            if lanes == 1:
                raise MemoryError(
                    "One fit is too large for the device. Use fewer rows or features."
                ) from None
            for part in _cut(indices, lanes // 2 * len(devices)):
                call(part, lanes // 2)
            return
        for lane, index in enumerate(indices):
            results[index] = jax.tree.map(lambda leaf, lane=lane: leaf[lane], done)

    for indices in shapes.values():
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(jobs[indices[0]]))
        lanes = 1 if alone else _lanes(size, devices)
        threads = max(cores() // len(devices), 1) if sharding.on_cpu(devices) else 2
        # Threads that ask for a program at the same time wait for one compilation.
        with ThreadPoolExecutor(1 if size > _LARGE_BYTES else threads) as pool:
            list(pool.map(functools.partial(call, lanes=lanes), _cut(indices, lanes * len(devices))))
    return results


def _cut(indices: list[int], length: int) -> list[list[int]]:
    return [indices[start : start + length] for start in range(0, len(indices), length)]


def _lanes(size: int, devices: Devices) -> int:
    if sharding.on_cpu(devices):
        most = min(_CACHE_BYTES // size, _MAX_CPU_LANES)
    else:
        room = sharding.memory(devices) // _COPIES_ON_ACCELERATOR
        most = min(room // size, _MAX_ACCELERATOR_LANES // len(devices))
    return 1 << (max(most, 1).bit_length() - 1)
