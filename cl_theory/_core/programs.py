"""Compiling the programs that the host calls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# XLA's older emitters compile many small kernels in half the time, and run them as fast. Later versions of
# XLA lack them. One module for each core costs less than the usual 32.
QUICK_COMPILING: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 2}
    if jax.__version_info__ < (0, 11)
    else {}
)


def is_eager() -> bool:
    """Whether no JAX transformation is under way, so that a result can be looked at before going on."""
    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(now == get_opaque_trace_state())


def program(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with our options for the compiler unless it is part of a caller's own program."""
    nested = jax.jit(function, **options)
    alone = jax.jit(function, compiler_options=QUICK_COMPILING, **options)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (alone if is_eager() else nested)(*arguments, **keywords)

    return call
