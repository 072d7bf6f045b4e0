"""Scoring a model on held-out examples, for tasks that have no exact risk."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core.losses import Loss
from cl_theory.tasks._base import Score, Task

_DRAWN_ROWS = 4096
_SCORING_SEED = 2**31 - 1


class HeldOut(NamedTuple):
    """Examples as `sample` gives them, of which the first `rows` count. `y` may be classes' one-hot rows."""

    x: Array
    y: Array
    rows: Any
    one_hot: bool = False


class HasTestRows:
    """A task that is scored on rows of its own."""

    def _held_out(self) -> HeldOut:
        raise NotImplementedError


def held_out(task: Task) -> HeldOut:
    """A task's own test examples, or else a fixed draw that no run trains on."""
    if isinstance(task, HasTestRows):
        return task._held_out()
    return HeldOut(*task.sample(jax.random.key(_SCORING_SEED), _DRAWN_ROWS), _DRAWN_ROWS)


def score_predictions(loss: Loss, p: Array, examples: HeldOut) -> Score:
    y = loss.encode(examples.y, p)

    def mean(values: Array) -> Array:
        return jnp.sum(jnp.where(jnp.arange(len(p)) < examples.rows, values, 0)) / examples.rows

    if examples.one_hot or loss.labels == "classes":
        # A tie counts as a random guess among the tied classes.
        best = p == jnp.max(p, axis=1, keepdims=True)
        error = mean(1 - jnp.any(best & (y > 0), axis=1).astype(p.dtype) / jnp.sum(best, axis=1))
    elif loss.labels == "binary":
        error = mean((1 - jnp.sign(p) * y) / 2)
    else:
        error = jnp.sqrt(mean(((p - y) ** 2).reshape(len(p), -1).mean(axis=1)))
    risk = mean(loss.value(p, y))
    return Score(error, risk, jnp.full_like(risk, jnp.nan))


def in_batches(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply a function of (batch number, *batches) to a few rows at a time, so that memory stays flat.

    A derivative recomputes each batch, for the same reason.
    """
    rows, max_size = len(arrays[0]), 128 if jax.default_backend() == "cpu" else 2048
    count = -(-rows // max_size)
    size = -(-rows // count)
    padded = (jnp.pad(a, [(0, count * size - rows)] + [(0, 0)] * (a.ndim - 1), mode="edge") for a in arrays)
    batches = [array.reshape(count, size, *array.shape[1:]) for array in padded]
    outputs = lax.map(
        jax.checkpoint(lambda batch: function(*batch), prevent_cse=False), (jnp.arange(count), *batches)
    )
    return outputs.reshape(count * size, *outputs.shape[2:])[:rows]
