"""A bound carried through a whole curriculum."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cl_theory.bounds._arithmetic import Number, Numbers, Value
from cl_theory.bounds._assumptions import array_module


def unroll(bound: Callable[..., Value], *, initial: Number, **settings: Any) -> Numbers:
    """A bound after each stage of a curriculum, each stage's `previous` being the bound before it.

    For `lipschitz` the last is α^T · initial + Σ α^(T − t) · 2rρ/√n over the stages t. For `nonconvex`, the
    chances of failure add up over the stages.

    The bounds are from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        bound: `lipschitz`, `smooth` or `nonconvex`.
        initial: The excess risk before the first stage.
        **settings: The bound's other arguments, each one value for all stages or a list with one a stage.

    Returns:
        An array with one bound a stage.

    Example:
        >>> shared = {"lipschitz": 1, "n": 100, "alpha": 0.5}
        >>> print(cl.bounds.unroll(cl.bounds.lipschitz, initial=1, radius=[2, 1], **shared))
        [0.9  0.65]
    """
    varying = {
        name: value for name, value in settings.items() if isinstance(value, list | tuple) or np.ndim(value)
    }
    lengths = {name: len(value) for name, value in varying.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise ValueError(
            f"The lists have the lengths {lengths}. Give at least one, each with one entry a stage."
        )
    values = [initial]
    for stage in zip(*varying.values(), strict=True):
        values.append(bound(**settings | dict(zip(varying, stage, strict=True)), previous=values[-1]))
    return array_module(*values).stack(values[1:])
