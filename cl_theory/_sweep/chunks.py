"""How many seeds run together, and handing them out."""

import threading
import warnings

import numpy as np

from cl_theory._core import parameters
from cl_theory._curriculum.anchors import curvature_size
from cl_theory._runtime import sharding
from cl_theory._runtime.sharding import Devices
from cl_theory._store.layout import Layout
from cl_theory._sweep.plan import Plan
from cl_theory.tasks import Dataset
from cl_theory.tasks._base import input_size, params_like

_CACHE_BYTES = 4 << 20  # One chunk's examples on a CPU, which a solver reads many times.
_HOST_BYTES = 128 << 20  # One chunk's results, and on a CPU its largest temporary array.
_ARRAYS_AT_ONCE = 64  # An accelerator holds two chunks, each with up to 16 tasks' draws and their copies.
_MAX_CPU_CHUNK, _MAX_ACCELERATOR_CHUNK = 64, 16_384
_MAX_NETWORK_CHUNK = 8  # On an accelerator. A network's activations cannot be sized from outside.


def default_chunk_size(plan: Plan, layout: Layout, seeds: int, devices: Devices) -> int:
    """Seeds for each device. On a CPU this ignores their number, so that it cannot move a result."""
    on_cpu = sharding.on_cpu(devices)
    room = _HOST_BYTES if on_cpu else sharding.memory(devices) // _ARRAYS_AT_ONCE
    # An accelerator's chunk is large, so a short sweep should not have to fill it.
    most = (
        _MAX_CPU_CHUNK if on_cpu else min(_MAX_ACCELERATOR_CHUNK, 2 * max(-(-seeds // len(devices)), 32) - 1)
    )
    most = min(most, _HOST_BYTES // layout.bytes_a_seed)
    for job in plan.jobs():
        task, rows, mus = job.step.task, job.step.capacity, np.size(job.step.mu)
        like, inputs = params_like(task), input_size(task)
        width = parameters.float_type(like).itemsize
        scored = len(task.x_test) if isinstance(task, Dataset) else 0
        outputs = mus * parameters.count(like) // inputs
        hessians = mus * (curvature_size(task) or 0) ** 2 if job.step.remembers else 0
        examples = max(rows * inputs, 1)
        most = min(most, room // (width * max(examples, max(rows, scored, inputs) * outputs, hessians)))
        if on_cpu:
            most = min(most, _CACHE_BYTES // (width * examples))
        if not parameters.is_array(like):
            most = min(most, 1 if on_cpu else _MAX_NETWORK_CHUNK)
    # A power of two lets experiments of similar size share compiled programs.
    return 1 << (int(max(most, 1)).bit_length() - 1)


class Chunks:
    """Deals out the positions up to `total` to any thread, `size` for each device at a time."""

    def __init__(self, total: int, size: int, devices: int) -> None:
        self._size, self._devices, self._lock = size, devices, threading.Lock()
        self._waiting = [range(total)] if total else []

    def take(self) -> tuple[range, int] | None:
        """Some positions, and the length to fill them up to."""
        with self._lock:
            if not self._waiting:
                return None
            length, first = self._size * self._devices, self._waiting.pop()
            self._waiting += [first[length:]] if first[length:] else []
            return first[:length], length

    def halve(self, positions: range, length: int) -> None:
        """Take back a chunk that ran out of memory, and deal smaller ones from now on."""
        half = length // self._devices // 2
        if not half:
            raise MemoryError(
                "Even one run does not fit in the device's memory. Use fewer examples or features."
            )
        with self._lock:
            if half < self._size:
                self._size = half
                warnings.warn(
                    f"The memory ran out. Going on with chunk_size={half}.", RuntimeWarning, stacklevel=2
                )
            self._waiting.append(positions)
