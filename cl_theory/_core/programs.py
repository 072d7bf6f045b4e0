"""Compiling the programs that the host calls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# XLA's older emitters compile many small kernels in half the time. Later versions of XLA lack them.
# One module for each core costs less than the usual 32.
QUICK_COMPILING: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 2}
    if jax.__version_info__ < (0, 11)
    else {}
)
# For a program that every core runs a copy of, so that its loops stay on their own core.
PER_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# Random bits are drawn as fast so, and compile in a quarter of the time. A solver's loops slow by a tenth.
DRAWING = {"xla_backend_optimization_level": 1}


def is_eager() -> bool:
    """Whether no JAX transformation is under way, so that a result can be looked at before going on."""
    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(now == get_opaque_trace_state())


class program:
    """`jax.jit`, with our options for a CPU's compiler unless it is part of a caller's own program.

    `jitted` is without them. Use it for networks, whose large kernels compile no faster so and run slower.
    """

    def __init__(
        self, function: Callable[..., Any], on_cpu: dict[str, Any] | None = None, **options: Any
    ) -> None:
        self.jitted = jax.jit(function, **options)
        self._tuned = jax.jit(function, compiler_options=QUICK_COMPILING | (on_cpu or {}), **options)
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        tuned = is_eager() and jax.default_backend() == "cpu"
        return (self._tuned if tuned else self.jitted)(*arguments, **keywords)
