"""Run many independent jobs as a few vectorised calls."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from cl_theory._compare.kernels import Curved, Plain, Tuned, train
from cl_theory._losses import Loss
from cl_theory._threads import cores, with_this_threads_settings

_CACHE_BYTES, _ACCELERATOR_BYTES = 1 << 20, 256 << 20
_MAX_CPU_LANES, _MAX_ACCELERATOR_LANES = 4, 32
_LARGE_BYTES = 64 << 20  # XLA spreads such a job over the cores by itself, and two would double the memory.


@functools.partial(jax.jit, static_argnums=0)
def train_lanes(loss: Loss, jobs: Plain | Curved) -> Tuned:
    return jax.vmap(functools.partial(train, loss))(jobs)


def train_all(loss: Loss, jobs: Sequence[Plain | Curved], alone: bool = False) -> list[Tuned]:
    """The number of lanes follows a job's size, not the count of jobs, so each shape compiles once.

    `alone` takes one job a call, for a single model that would leave the other lanes empty.
    """
    shapes: dict[Hashable, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        shapes[tuple(np.shape(leaf) for leaf in jax.tree.leaves(job))].append(index)
    results: list[Any] = [None] * len(jobs)

    @with_this_threads_settings
    def call(indices: list[int], lanes: int) -> None:
        filled = [jobs[index] for index in np.resize(indices, lanes)]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves) if lanes > 1 else leaves[0][None], *filled)
        done = jax.device_get(train_lanes(loss, stacked))
        for lane, index in enumerate(indices):
            results[index] = jax.tree.map(lambda leaf, lane=lane: leaf[lane], done)

    for indices in shapes.values():
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(jobs[indices[0]]))
        lanes = 1 if alone else _lanes(size)
        calls = [indices[start : start + lanes] for start in range(0, len(indices), lanes)]
        # Threads that ask for a program at the same time wait for one compilation.
        with ThreadPoolExecutor(1 if size > _LARGE_BYTES else cores()) as pool:
            list(pool.map(call, calls, [lanes] * len(calls)))
    return results


def _lanes(size: int) -> int:
    on_cpu = jax.default_backend() == "cpu"
    room, most = (_CACHE_BYTES, _MAX_CPU_LANES) if on_cpu else (_ACCELERATOR_BYTES, _MAX_ACCELERATOR_LANES)
    return 1 << (min(max(room // size, 1), most).bit_length() - 1)
