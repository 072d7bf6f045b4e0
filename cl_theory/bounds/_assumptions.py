"""Check a bound's arguments, and that a task meets its assumptions."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.losses import SmoothLoss, get_loss
from cl_theory.tasks import Adversarial
from cl_theory.tasks._base import Task
from cl_theory.tasks._objective import is_linear

Numbers = np.ndarray | Array  # NumPy's float64 on the host, and JAX's under a trace.
_CONSTANTS = ("lipschitz", "smoothness", "optimal_loss")
_POSITIVE = ("n", "dim", "accuracy", "failure", "loss_range")


def array_module(*values: object) -> ModuleType:
    return jnp if checks.is_traced(values) else np


def arguments(task: Task | None, alpha_below_one: bool = False, **named: ArrayLike | None) -> list[Numbers]:
    """The named values, checked and in order, with missing constants taken from the task."""
    values: list[Numbers] = []
    for name, value in named.items():
        if name in _CONSTANTS and (value is None) == (task is None):
            raise ValueError(f"Pass either {name}= or task=, which gives its own.")
        if name in _CONSTANTS and task is not None:
            value = constant(task, name)
        value = checks.non_negative(
            name, value if name in ("radius", "previous") else checks.finite(name, value)
        )
        if checks.is_traced(value):
            below_one = name == "failure" or (name == "alpha" and alpha_below_one)
            valid = (value > 0 if name in _POSITIVE else value >= 0) & (value < 1 if below_one else True)
            values.append(jnp.where(valid, value.astype(float), jnp.nan))
            continue
        value = np.asarray(value, np.float64)
        if name in _POSITIVE and (value == 0).any():
            raise ValueError(f"{name} is 0, which no bound allows. Use a positive value.")
        if name == "failure" and (value >= 1).any():
            raise ValueError(f"failure is {value}, but it is a probability. Use a value below 1.")
        if name == "alpha" and alpha_below_one and (value >= 1).any():
            raise ValueError(f"alpha is {value}, but the smooth bound needs alpha < 1. Use a smaller one.")
        values.append(value)
    return values


def constant(task: Task, name: str) -> float | Array:
    """One of a task's constants, or an error that names the assumption that fails."""
    kind, loss = type(task).__name__, get_loss(task.loss)
    if not is_linear(task):
        raise ValueError(f"{kind} has a non-linear model, so it is not convex. Use bounds.nonconvex.")
    if name == "lipschitz" and loss.lipschitz == np.inf:
        raise ValueError(f"The {loss.name} loss is not Lipschitz. Use the smooth bound, or another loss.")
    if name == "smoothness" and not isinstance(loss, SmoothLoss):
        raise ValueError(f"The {loss.name} loss is not smooth. Use the Lipschitz bound.")
    if name == "smoothness" and isinstance(task, Adversarial):
        raise ValueError("A robust loss is not smooth. Use the Lipschitz bound.")
    value = getattr(task, name, None)
    if value is None:
        raise ValueError(f"{kind} does not know its {name}. Give it that attribute, or pass {name}=.")
    if not checks.is_traced(value) and value == np.inf:
        raise ValueError(
            f"{kind} has unbounded inputs, so no {name} constant holds for all its examples. "
            "Use a task with bounded inputs, or a Lipschitz loss and its bound."
        )
    return value
