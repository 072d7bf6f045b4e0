"""Digests of what code does: those of the programs that JAX makes of it."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

T = TypeVar("T")
_LARGE_CONSTANTS = 1 << 20  # Bytes.


def program_digest(function: Callable[..., object], *arguments: object) -> str | None:
    """Of the program that JAX would compile, constants included. None if it calls back into Python."""
    # A new function, since JAX would give a known one's old trace though a global has changed.
    traced = jax.jit(lambda *given: function(*given)).trace(*arguments)
    digest = hashlib.sha256()
    if has_large_constants(traced.jaxpr):  # As text they would take several times their own memory.
        for constant in traced.jaxpr.consts:
            digest.update(bytes_of(constant))
        open_program = functools.partial(jax.core.eval_jaxpr, traced.jaxpr.jaxpr)
        traced = jax.jit(open_program).trace(traced.jaxpr.consts, *traced.jaxpr.in_avals)
    digest.update((text := traced.lower().as_text()).encode())
    return None if "_callback" in text else digest.hexdigest()[:32]


def has_large_constants(program: ClosedJaxpr) -> bool:
    """Such as pretrained weights that a function closes over. XLA would copy them into its program."""
    return sum(getattr(constant, "nbytes", 0) for constant in program.consts) > _LARGE_CONSTANTS


def bytes_of(array: jax.Array | np.ndarray) -> memoryview:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@functools.lru_cache(maxsize=256)
def retraced(function: Callable[..., T], code: Hashable) -> Callable[..., T]:
    """A copy that JAX traces anew for each digest of the code, since it would not see a changed global."""
    return functools.wraps(function)(lambda *given, **more: function(*given, **more)) if code else function


def joined(digests: Iterable[object]) -> str | None:
    digests = list(digests)
    return None if None in digests else hashlib.sha256(repr(digests).encode()).hexdigest()[:32]
