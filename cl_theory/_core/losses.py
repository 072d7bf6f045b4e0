"""The seven losses, as functions of a prediction p and an encoded label y."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.text import did_you_mean

MAX_CLASSES = 100_000


@dataclasses.dataclass(frozen=True, repr=False)
class Loss:
    """What all losses have. Labels are encoded as ±1, as one-hot rows, or left as real numbers."""

    name: str
    labels: Literal["binary", "classes", "real"]
    terms: Callable[[Array, Array], Array]
    lipschitz: float  # In p.
    # The arguments that made a user's loss. A store knows the loss by them.
    definition: tuple[Any, ...] = dataclasses.field(default=(), kw_only=True, compare=False)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Loss({self.name!r})"

    def value(self, p: Array, y: Array) -> Array:
        """One loss a row."""
        return self.terms(p, y).reshape(len(p), -1).sum(axis=1)

    def encode(self, y: Array, like: Array) -> Array:
        """Encode labels for parameters shaped `like`."""
        if self.labels == "binary":
            return jnp.where(y > 0, 1, -1).astype(like.dtype)
        if self.labels == "classes":
            return (y[:, None] == jnp.arange(like.shape[-1])).astype(like.dtype)
        return y.astype(like.dtype)

    def misfits(self, y: Any, counted: Any, classes: int) -> list[Any]:
        """For each way to write this loss's labels, the counted rows that are not written so."""
        if self.labels == "binary":
            return [counted & (y != 1) & (y != negative) for negative in (-1, 0)]
        if self.labels == "classes":
            return [counted & ~((y >= 0) & (y < classes) & (y % 1 == 0))]
        return [y != y]

    def accepts(self, y: Any, counted: Any, classes: int) -> Any:
        """Whether the labels of the counted rows suit this loss, for NumPy and JAX arrays alike."""
        return functools.reduce(operator.or_, (~rows.any() for rows in self.misfits(y, counted, classes)))


@dataclasses.dataclass(frozen=True, repr=False)
class SmoothLoss(Loss):
    """A loss with a Lipschitz slope.

    `curvature(p, slope, y)` is given the slope, which solvers already hold, to spare an exponential.
    The Hessian in p is diag(curvature), less curvature·curvatureᵀ for softmax.
    """

    slope: Callable[[Array, Array], Array]
    curvature: Callable[[Array, Array, Array], Array]
    smoothness: float


@dataclasses.dataclass(frozen=True, repr=False)
class KinkedLoss(Loss):
    """The largest β·(p − y) over low ≤ β ≤ high: two lines that meet at p = y."""

    slopes: Callable[[Array], tuple[Array, Array]]


def _huber(p: Array, y: Array) -> Array:
    clipped = jnp.clip(p - y, -1, 1)
    return clipped * (p - y - clipped / 2)


@functools.cache
def softmax(axis: int) -> SmoothLoss:
    return SmoothLoss(
        "softmax",
        "classes",
        lipschitz=2**0.5,
        terms=lambda p, y: -y * jax.nn.log_softmax(p, axis),
        slope=lambda p, y: jax.nn.softmax(p, axis) - y,
        curvature=lambda p, slope, y: slope + y,
        smoothness=0.5,
    )


_ALL = (
    SmoothLoss(
        "logistic",
        "binary",
        lipschitz=1.0,
        terms=lambda p, y: jax.nn.softplus(-y * p),
        slope=lambda p, y: -y * jax.nn.sigmoid(-y * p),
        curvature=lambda p, slope, y: jnp.abs(slope) * (1 - jnp.abs(slope)),
        smoothness=0.25,
    ),
    KinkedLoss(
        "hinge",
        "binary",
        lipschitz=1.0,
        terms=lambda p, y: jax.nn.relu(1 - y * p),
        slopes=lambda y: (jnp.minimum(-y, 0), jnp.maximum(-y, 0)),
    ),
    SmoothLoss(
        "squared_hinge",
        "binary",
        lipschitz=np.inf,
        terms=lambda p, y: jax.nn.relu(1 - y * p) ** 2,
        slope=lambda p, y: -2 * y * jax.nn.relu(1 - y * p),
        curvature=lambda p, slope, y: 2 * (slope != 0).astype(slope.dtype),
        smoothness=2.0,
    ),
    softmax(axis=-1),
    SmoothLoss(
        "squared",
        "real",
        lipschitz=np.inf,
        terms=lambda p, y: (p - y) ** 2 / 2,
        slope=lambda p, y: p - y,
        curvature=lambda p, slope, y: jnp.ones_like(slope),
        smoothness=1.0,
    ),
    KinkedLoss(
        "absolute",
        "real",
        lipschitz=1.0,
        terms=lambda p, y: jnp.abs(p - y),
        slopes=lambda y: (-jnp.ones_like(y), jnp.ones_like(y)),
    ),
    SmoothLoss(
        "huber",
        "real",
        lipschitz=1.0,
        terms=_huber,
        slope=lambda p, y: jnp.clip(p - y, -1, 1),
        curvature=lambda p, slope, y: (jnp.abs(slope) < 1).astype(slope.dtype),
        smoothness=1.0,
    ),
)
LOSSES: dict[str, Loss] = {loss.name: loss for loss in _ALL}


def get_loss(name: str | Loss) -> Loss:
    if isinstance(name, Loss):
        return name
    if isinstance(name, str) and name in LOSSES:
        return LOSSES[name]
    if callable(name):
        raise ValueError(
            "This needs a loss of predictions and labels, not a function. Name one, or make one with "
            "cl.losses. A cl.tasks.FromLoss has none, and serves only cl.Descent."
        )
    hint = did_you_mean(str(name).lower(), LOSSES)
    raise ValueError(
        f"Unknown loss {name!r}.{hint} Choose one of: {', '.join(LOSSES)}. Or make one with cl.losses."
    )


def output_shape(loss: Loss, y: Any, classes: int | None, weights: Any = None) -> tuple[int, ...]:
    """Check that labels suit a loss, and give the shape of one prediction: () or (k,)."""
    if y.ndim != 1 and not (y.ndim == 2 and loss.name == "squared"):
        remedy = "Use y.argmax(1) for one-hot rows" if loss.labels == "classes" else "Flatten a column"
        raise ValueError(
            f"The {loss.name} loss needs one label a row, but the labels have shape {y.shape}. "
            f"{remedy}; only the squared loss takes labels of shape (n, k)."
        )
    if loss.labels == "classes":
        if classes is None and checks.is_traced(y):
            raise ValueError("Traced labels do not tell the number of classes. Pass classes= or an anchor.")
        if classes is None:
            classes = max(int(np.asarray(y).max()) + 1, 2)
        classes = checks.whole("The number of classes", classes, 2, MAX_CLASSES)
    elif classes is not None:
        raise ValueError(f"classes= belongs to the softmax loss, not to {loss.name}. Leave it out.")

    if not checks.is_traced((y, weights)):
        labels = np.asarray(y)
        counted = np.ones(len(labels), bool) if weights is None else np.asarray(weights) > 0
        if not loss.accepts(labels, counted, classes or 0):
            found = np.array2string(np.unique(labels[counted]), separator=", ", threshold=12)
            wanted = (
                f"whole numbers from 0 to {classes - 1}. Recode them, or raise classes="
                if classes
                else "-1 and 1, or 0 and 1. Recode them, or use loss='softmax' for more classes"
            )
            raise ValueError(f"The labels are {found}, but the {loss.name} loss needs {wanted}.")
    return (classes,) if classes else y.shape[1:]
