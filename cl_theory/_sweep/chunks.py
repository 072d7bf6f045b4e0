"""How many seeds run together."""

import numpy as np

from cl_theory._core import parameters
from cl_theory._curriculum.anchors import curvature_size
from cl_theory._runtime import sharding
from cl_theory._runtime.executor import fitting
from cl_theory._runtime.sharding import Devices
from cl_theory._store.layout import Layout
from cl_theory._sweep.plan import Plan
from cl_theory.tasks import Dataset
from cl_theory.tasks._base import input_size, params_like

_HOST_BYTES = 128 << 20  # One chunk's results, and on a CPU its largest temporary array.
_CACHES = 4  # A chunk takes many calls from Python, which outweigh reading its examples from further away.
_MAX_CPU_CHUNK = 64
_MAX_NETWORK_CHUNK = 8  # On an accelerator. A network's activations cannot be sized from outside.


def default_chunk_size(plan: Plan, layout: Layout, seeds: int, devices: Devices) -> int:
    """Seeds for each device. On a CPU this ignores their number, so that it cannot move a result."""
    on_cpu = sharding.on_cpu(devices)
    limit, size = _HOST_BYTES // layout.bytes_a_seed, 0
    for draws, job in ((draws, job) for level in plan.levels for draws, jobs in level for job in jobs):
        task, rows, mus = (
            job.step.task,
            0 if draws is None else sum(part.capacity for part in draws.parts),
            len(job.step.mu) if isinstance(job.step.mu, np.ndarray) else 1,
        )
        like, inputs = params_like(task), input_size(task)
        width = parameters.float_type(like).itemsize
        scored = len(task.x_test) if isinstance(task, Dataset) else 0
        outputs = parameters.count(like) // inputs
        hessians = mus * (curvature_size(task) or 0) ** 2 if job.step.remembers else 0
        largest = width * max(rows * inputs, max(mus * max(rows, inputs), scored) * outputs, hessians, 1)
        size = max(size, width * rows * inputs // _CACHES if on_cpu else largest)
        if on_cpu:
            limit = min(limit, _MAX_CPU_CHUNK, _HOST_BYTES // largest)
        if not parameters.is_array(like):
            limit = min(limit, 1 if on_cpu else _MAX_NETWORK_CHUNK)
    return fitting(size, seeds, devices, limit)
