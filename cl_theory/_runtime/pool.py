"""Independent runs side by side: one on each core or device, each driven by a thread of its own."""

import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
from jax import Array

from cl_theory._runtime import sharding
from cl_theory._runtime.threads import cores, with_this_threads_settings

J = TypeVar("J")
R = TypeVar("R")
T = TypeVar("T")
_SIDE_BY_SIDE_BYTES = 64 << 20  # A larger model fills the cores by itself, and runs alone on its device.
_SMALL_BYTES = 1 << 20


class Workers(NamedTuple):
    """For a model with so many bytes of weights. A `sharded` one uses all the devices at once."""

    weight_bytes: int = 0
    sharded: bool = False

    @classmethod
    def of(cls, weights: object) -> "Workers":
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))
        return cls(size, sharding.is_spread(weights))

    @property
    def is_small(self) -> bool:
        """Whether calling a program, or a kernel, costs about as much as the model's own arithmetic."""
        return self.weight_bytes <= _SMALL_BYTES and not self.sharded

    @property
    def places(self) -> list[jax.Device | None]:
        """One for each run that can be under way. None is wherever its arrays already are."""
        devices = sharding.local_devices()
        each = max(cores() // len(devices), 1) if sharding.on_cpu(devices) else 2
        own = [None] if len(devices) == 1 or self.sharded else list(devices)
        return own * (each if self.weight_bytes < _SIDE_BY_SIDE_BYTES and not self.sharded else 1)

    def map(self, work: Callable[[J, jax.Device | None], R], jobs: Iterable[J]) -> Iterator[R]:
        """The results, in the jobs' order."""
        places, free = self.places, queue.SimpleQueue[jax.Device | None]()
        if len(places) == 1:  # The caller's own thread has its mesh, and hears Ctrl-C at once.
            yield from (work(job, None) for job in jobs)
            return
        for place in places:
            free.put(place)

        @with_this_threads_settings
        def placed(job: J) -> R:
            device = free.get()
            try:
                return work(job, device)
            finally:
                free.put(device)

        pool = ThreadPoolExecutor(len(places))
        try:
            yield from pool.map(placed, jobs)
        finally:
            pool.shutdown(cancel_futures=True)


def moved(tree: T, device: jax.Device | None) -> T:
    """Each array once, however often the tree holds it."""
    if device is None:
        return tree
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)}
    placed = jax.device_put(arrays, device)
    return jax.tree.map(lambda leaf: placed.get(id(leaf), leaf), tree)
