"""The classifier under attack, what an attack maximises, and the best point found so far."""

import inspect
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax
from jax.tree_util import Partial

from cl_theory._core import checks
from cl_theory._core.numerics import select_rows
from cl_theory._core.pytree import pytree, static

T = TypeVar("T")
Logits = Callable[[Array], Array]
Objective = Callable[[Array, Array], Array]  # Of the scores and the labels' one-hot rows.


def log_odds(scores: Array, true: Array) -> Array:
    """Rises with the cross-entropy, along the same gradient, which here cannot round to zero."""
    return jax.nn.logsumexp(jnp.where(true, -jnp.inf, scores), axis=1) - _picked(scores, true)


def margin(scores: Array, true: Array) -> Array:
    """The best wrong class's score less the true one's."""
    return jnp.max(jnp.where(true, -jnp.inf, scores), axis=1) - _picked(scores, true)


def logit_ratio(scores: Array, true: Array) -> Array:
    """The DLR loss of Croce and Hein (2020): the margin over the spread of the top three scores."""
    top = lax.top_k(scores, 3)[0]
    return margin(scores, true) / (top[:, 0] - top[:, 2] + 1e-12)


def towards(target: Array) -> Objective:
    """The target class's score less the true one's."""
    return lambda scores, true: (
        _picked(scores, target[:, None] == jnp.arange(scores.shape[1])) - _picked(scores, true)
    )


def _picked(scores: Array, chosen: Array) -> Array:
    return jnp.sum(jnp.where(chosen, scores, 0), axis=1)


class Attempt(NamedTuple):
    """Inputs, with each one's objective and whether it is misclassified."""

    x: Array
    value: Array
    fooled: Array

    def or_better(self, other: "Attempt") -> "Attempt":
        """For each example, prefer an input that fools the model, and then the higher value."""
        better = jnp.where(self.fooled == other.fooled, other.value > self.value, other.fooled)
        return select_rows(better, other, self)


@pytree
class Victim:
    """A model, as a pytree, and the true labels of a batch."""

    logits: Logits
    y: Array
    reusable: bool = static()  # Whether a program compiled for it serves later calls.

    def run(self, attack: Callable[..., T], *arguments: object) -> T:
        """Run a jitted attack, without filling its cache with programs that no later call can use."""
        victim, *rest = (
            lax.stop_gradient(each) if checks.is_traced(each) else each for each in (self, *arguments)
        )
        return lax.stop_gradient((attack if self.reusable else inspect.unwrap(attack))(victim, *rest))

    def scores(self, x: Array) -> Array:
        """(batch, classes), whichever form the model gives."""
        scores = self.logits(x).reshape(len(x), -1).astype(x.dtype)
        return jnp.pad(scores, [(0, 0), (1, 0)]) if scores.shape[1] == 1 else scores

    def attempt(self, objective: Objective, x: Array) -> Attempt:
        scores = self.scores(x)
        value = objective(scores, self.y[:, None] == jnp.arange(scores.shape[1]))
        return Attempt(x, value, (jnp.argmax(scores, axis=1) != self.y) | jnp.any(jnp.isnan(scores), axis=1))

    def attempt_and_gradient(self, objective: Objective, x: Array) -> tuple[Attempt, Array]:
        def summed(x: Array) -> tuple[Array, Attempt]:
            attempt = self.attempt(objective, x)
            return jnp.sum(attempt.value), attempt

        return jax.grad(summed, has_aux=True)(x)[::-1]


def make_victim(logits: Logits, x: Array, y: npt.ArrayLike) -> tuple[Victim, int]:
    """Check that a model's output fits the labels, and count its classes."""
    (logits, reusable), y = _as_pytree(logits), checks.finite("y", y)
    if y.shape != x.shape[:1]:
        raise ValueError(f"x has {len(x)} inputs but y has shape {y.shape}. Give one class number for each.")
    shape = _output_shape(logits, x, reusable)
    if shape is None or shape[:1] != x.shape[:1] or len(shape) > 2:
        raise ValueError(
            f"For {len(x)} inputs the model returns {'no array' if shape is None else f'shape {shape}'}. "
            f"Make it return class scores of shape ({len(x)}, classes)."
        )
    single = shape[1:] in ((), (1,))
    classes = 2 if single else shape[1]
    if not checks.is_traced(y):
        found = np.unique(y)
        if not (np.isin(found, np.arange(classes)).all() or (classes == 2 and np.isin(found, (-1, 1)).all())):
            raise ValueError(
                f"The model scores {classes} classes, but the labels run from {found[0]:g} to {found[-1]:g}. "
                f"Use whole numbers from 0 to {classes - 1}, or give the model an output for each class."
            )
    return Victim(logits, jnp.asarray(y > 0 if classes == 2 else y, jnp.int32), reusable), classes


def _called(logits: Logits, x: Array) -> Array:
    return logits(x)


def _output_shape(logits: Logits, x: Array, reusable: bool) -> tuple[int, ...] | None:
    """Tracing a model takes as long as one pass of an attack, so a trace is kept if it can serve again."""
    mutation = getattr(sys.modules.get("flax.errors"), "TraceContextError", ())
    try:
        return getattr(jax.eval_shape(_called if reusable else Partial(_called), logits, x), "shape", None)
    except mutation as error:
        raise ValueError(
            "The model changes its own state, so it is in training mode. Call its eval() first, or pass the "
            "module itself as logits."
        ) from error


def _as_pytree(logits: object) -> tuple[Logits, bool]:
    """The model as a pytree, and whether its weights are the leaves."""
    # Looked up and not imported, so that a user without Flax models never loads it.
    modules = tuple(sys.modules[name].Module for name in ("flax.nnx", "flax.linen") if name in sys.modules)
    if isinstance(logits, modules):
        from cl_theory.models._flax import evaluation_mode

        return evaluation_mode(logits), True
    if not callable(logits):
        raise ValueError(f"logits is a {type(logits).__name__}. Pass a function from inputs to class scores.")
    if isinstance(logits, Partial):
        return logits, True
    # A function may close over weights that have changed since it was last compiled, so it gets a new name.
    return Partial(lambda x: logits(x)), False
