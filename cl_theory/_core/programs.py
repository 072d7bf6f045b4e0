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
# For a program that every core runs a copy of: its loops stay on their own core, and fill its widest vectors.
PER_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_prefer_vector_width": 512}


def is_eager() -> bool:
    """Whether no JAX transformation is under way, so that a result can be looked at before going on."""
    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(now == get_opaque_trace_state())


class program:
    """`jax.jit`, with our options for the compiler unless it is part of a caller's own program.

    `jitted` is without them. Use it for networks, whose large kernels compile no faster so and run slower.
    """

    def __init__(self, function: Callable[..., Any], per_core: bool = False, **options: Any) -> None:
        self.jitted = jax.jit(function, **options)
        ours = QUICK_COMPILING | (PER_CORE if per_core else {})
        self._alone = jax.jit(function, compiler_options=ours, **options)
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return (self._alone if is_eager() else self.jitted)(*arguments, **keywords)
