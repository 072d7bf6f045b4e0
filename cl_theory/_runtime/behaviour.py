"""Judging code by what it does. The same program needs no check, and another must give the same numbers."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from cl_theory._runtime.versions import versions

T = TypeVar("T")
_AMPLIFIED = 10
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


class Rounding(NamedTuple):
    """How far two runs of one experiment may differ.

    Attributes:
        share: Of any value.
        perturbation: The share by which to move the first weights, to see how training amplifies rounding.
        max_share: The greatest share of a value that amplified rounding may explain.
        error_rate: The change in an error rate, which moves in steps.
    """

    share: float
    perturbation: float
    max_share: float
    error_rate: float

    def explains(
        self, old: np.ndarray, new: np.ndarray, moved: float | np.ndarray = 0, more: float | np.ndarray = 0
    ) -> np.ndarray:
        """`moved` is what the perturbation did to these values, and `more` any further allowance."""
        with np.errstate(invalid="ignore"):
            size = np.abs(old) + 0.01
            allowed = self.share * size + np.minimum(_AMPLIFIED * moved, self.max_share * size) + more
            return (np.abs(new - old) <= allowed) | ~(np.isfinite(old) | np.isfinite(new))


SAME_SETUP = Rounding(1e-5, 3e-7, 3e-3, 1e-3)
_ON_CPUS = Rounding(1e-4, 1e-5, np.inf, 0.02)
_ELSEWHERE = Rounding(2e-2, 2e-2, np.inf, 0.02)  # An accelerator's products keep three digits.


def rounding_since(earlier: list[Mapping[str, str]]) -> Rounding:
    """`earlier` are the versions that stored results were computed with, as far as they are known."""
    now = versions()
    if any(each.get("device") != "cpu" for each in (now, *earlier)):
        return _ELSEWHERE
    return SAME_SETUP if earlier and all(each == now for each in earlier) else _ON_CPUS
