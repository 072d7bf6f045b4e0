"""Handing JAX work to other threads."""

import contextlib
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")
_MAX_THREADS = 16


def cores() -> int:
    """The cores that this process may use, up to as many as Python's one lock can feed."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, _MAX_THREADS)


def with_this_threads_settings(function: Callable[P, T]) -> Callable[P, T]:
    """Some of JAX's settings can be set for one thread alone, and other threads would not inherit them."""
    known = (
        jax.enable_x64,
        jax.default_device,
        jax.default_prng_impl,
        jax.default_matmul_precision,
        jax.threefry_partitionable,
    )
    settings = [(option, option.value) for option in known]

    def call(*arguments: P.args, **options: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for option, value in settings:
                stack.enter_context(option(value))
            return function(*arguments, **options)

    return call
