"""Arithmetic that stays finite at the bounds' edges, on the host and under a trace alike."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cl_theory.bounds._assumptions import Numbers, array_module

Number = ArrayLike
Constant = ArrayLike | None
Value = float | Numbers


def remaining_accuracy(accuracy: Numbers, carried: Numbers) -> Numbers:
    """What is left of the accuracy for this stage. Under a trace, none left gives an infinite n."""
    xp = array_module(accuracy, carried)
    if xp is np and np.any(accuracy <= carried):
        raise ValueError(
            f"No n reaches an excess risk of {accuracy}, since {carried} is carried over from the stage "
            "before. Ask for a larger one, or train that stage further."
        )
    return xp.maximum(accuracy - carried, 0)


def whole_count(n: Numbers) -> int | Numbers:
    """Round up, to an int where possible. Rounding in the last place must not add a whole example."""
    xp = array_module(n)
    n = xp.maximum(xp.ceil(n * (1 - 4 * xp.finfo(xp.result_type(n)).eps)), 1)
    if xp is jnp or not np.all(n < 2**63):
        return n
    return n.astype(int) if n.ndim else int(n)


def ratio(top: Value, bottom: Numbers) -> Numbers:
    """Infinite where the denominator is zero."""
    xp = array_module(top, bottom)
    return xp.where(bottom == 0, np.inf, top / xp.where(bottom == 0, 1, bottom))[()]
