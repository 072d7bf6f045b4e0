"""Spreading independent runs over this process's devices."""

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cl_theory._core.programs import DRAWING, PER_CORE, program

T = TypeVar("T")
Devices = tuple[jax.Device, ...]
_RUNS = "runs"
_ASSUMED_MEMORY = 8 << 30
_WORTH_RETURNING = 16 << 20


def local_devices() -> Devices:
    """All of them, unless `jax.default_device` names one."""
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        return tuple(jax.local_devices(backend=default))
    return (default,)


def on_cpu(devices: Devices) -> bool:
    return bool(devices[0].platform == "cpu")


def memory(devices: Devices) -> int:
    """The bytes that JAX may use on the smallest accelerator."""
    return min(int((device.memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)) for device in devices)


def capacity(devices: Devices) -> int:
    """All the memory of one of these devices, which for a CPU is the host's."""
    return psutil.virtual_memory().total if on_cpu(devices) else memory(devices)


def return_freed_memory(weights: object) -> None:
    """glibc keeps what one thread has freed from the others, which on a CPU doubled a large model's peak."""
    if (
        sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) > _WORTH_RETURNING
        and platform.libc_ver()[0] == "glibc"
    ):
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    told = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    return isinstance(error, MemoryError) or (told and isinstance(error, RuntimeError | ValueError))


@functools.lru_cache(maxsize=256)
def sharded(function: Callable[..., T], devices: Devices, drawing: bool = False) -> Callable[..., T]:
    """Compile `function(common, runs)`, with the first axis of `runs` and of the results cut across devices.

    Each device runs the whole function on its share, so loops end when its own runs do, and no device
    waits for or talks to another.
    """
    options = PER_CORE | (DRAWING if drawing else {})
    if len(devices) == 1:
        return program(function, options)
    specs, mesh = (PartitionSpec(), PartitionSpec(_RUNS)), _mesh(devices)
    each = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
    compiled, split = program(each, options), NamedSharding(mesh, specs[1])
    # Among several processes, jit would not cut a NumPy array across devices itself.
    return lambda common, runs, **more: compiled(common, jax.device_put(runs, split), **more)


def is_spread(tree: object) -> bool:
    """Whether any array is cut across devices."""
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree))
    return any(
        isinstance(each, NamedSharding) and each.mesh.size > 1 and any(each.spec) for each in shardings
    )


def by_rows(devices: Devices) -> NamedSharding | None:
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise ValueError(f"devices is {devices!r}. Pass a list of some of jax.local_devices().")
    return NamedSharding(_mesh(devices), PartitionSpec(_RUNS)) if devices != local_devices()[:1] else None


def replicator(devices: Devices) -> Callable[[T], T]:
    """A function that puts a pytree's tables on every device, each once however often it is met."""
    where = NamedSharding(_mesh(devices), PartitionSpec())
    placed: dict[int, tuple[jax.Array, jax.Array]] = {}

    def place(leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        if id(leaf) not in placed:
            placed[id(leaf)] = leaf, jax.device_put(leaf, where)  # Holding the leaf keeps its id its own.
        return placed[id(leaf)][1]

    return (lambda tree: tree) if len(devices) == 1 else functools.partial(jax.tree.map, place)


def _mesh(devices: Devices) -> Mesh:
    return Mesh(np.array(devices), (_RUNS,), axis_types=(jax.sharding.AxisType.Auto,))
