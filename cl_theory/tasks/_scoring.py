"""Scoring a model on held-out examples, for tasks that have no exact risk."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, subjaxprs
from jax.typing import ArrayLike

from cl_theory._core.losses import Loss
from cl_theory._core.pytree import pytree, static
from cl_theory.tasks._base import Score, Task

T = TypeVar("T")
_DRAWN_ROWS = 4096
_SCORING_SEED = 2**31 - 1
# The largest array that scoring a batch may make on a CPU. An accelerator takes 16 times the rows and bytes.
_BATCH_ROWS, _BATCH_BYTES, _ON_ACCELERATORS = 128, 4 << 20, 16
ATTACK_BYTES = 128 << 20  # An attack's random starts go by the batch, so only a very large model's is cut.


@pytree
class RowScores:
    """How good some parameters are on each of a task's test rows.

    Attributes:
        error: Each row's error. For a regression this is its squared error.
        loss: Each row's loss.
        error_weights: How much each row counts in the mean error: 1, or its number of scored tokens.
        loss_weights: The same for the mean loss.
        squared: Whether the task's error is the root of the mean of `error`.

    Example:
        >>> task = cl.tasks.Dataset([[1.0]], [1.0], [[1.0], [2.0]], [1.0, 0.0], loss="squared")
        >>> scores = task.score_rows(jnp.ones(1))
        >>> print(scores.error, scores.mean().risk)
        [0. 4.] 1.0
    """

    error: Array
    loss: Array
    error_weights: Array
    loss_weights: Array
    squared: bool = static(default=False)

    def mean(self, chosen: ArrayLike = True) -> Score:
        """The task's scores on all the rows, or on those that a mask chooses."""

        def mean(values: Array, weights: Array) -> Array:
            weights = weights * chosen
            return jnp.sum(jnp.where(weights > 0, weights * values, 0)) / jnp.sum(weights)

        error, risk = mean(self.error, self.error_weights), mean(self.loss, self.loss_weights)
        return Score(jnp.sqrt(error) if self.squared else error, risk, jnp.full_like(risk, jnp.nan))


class HeldOut(NamedTuple):
    """Examples as `sample` gives them, of which the first `rows` count. `y` may be classes' one-hot rows."""

    x: Array
    y: Array
    rows: ArrayLike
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


def is_scored_by_row(task: Task) -> bool:
    """Whether its scores are means over a fixed set of rows, and so have the noise of that set."""
    return hasattr(task, "score_rows") and not getattr(task, "_has_exact_scores", False)


def score_predictions(loss: Loss, p: Array, examples: HeldOut) -> RowScores:
    y, weights = loss.encode(examples.y, p), (jnp.arange(len(p)) < examples.rows).astype(p.dtype)
    squared = False
    if examples.one_hot or loss.labels == "classes":
        # A tie counts as a random guess among the tied classes.
        best = p == jnp.max(p, axis=1, keepdims=True)
        errors = 1 - jnp.any(best & (y > 0), axis=1).astype(p.dtype) / jnp.sum(best, axis=1)
    elif loss.labels == "binary":
        errors = (1 - jnp.sign(p) * y) / 2
    else:
        errors, squared = ((p - y) ** 2).reshape(len(p), -1).mean(axis=1), True
    return RowScores(errors, loss.value(p, y), weights, weights, squared)


def in_batches(function: Callable[..., T], *arrays: Array, max_bytes: int | None = None) -> T:
    """Apply a function of (batch number, *batches) to a few rows at a time, so that memory stays flat.

    A batch is cut, down to one row, until no array that the function makes is much larger than `max_bytes`.
    So scoring a large model needs no more memory than training it. A derivative recomputes each batch.
    """
    scale = 1 if jax.default_backend() == "cpu" else _ON_ACCELERATORS
    rows, limit = len(arrays[0]), max_bytes or scale * _BATCH_BYTES
    each = jax.checkpoint(lambda batch: function(*batch), prevent_cse=False)

    def even(size: int) -> int:
        return -(-rows // -(-rows // size))

    def largest(size: int) -> int:
        return _largest(jax.make_jaxpr(each)((jnp.arange(1)[0], *(a[:size] for a in arrays))).jaxpr)

    size = even(scale * _BATCH_ROWS)
    # An array that is as large with fewer rows belongs to the model, and is no reason to slow down.
    if (found := largest(size)) > limit and largest(fewer := even(max(size * limit // found, 1))) < found:
        size = fewer
    count = -(-rows // size)
    padded = (jnp.pad(a, [(0, count * size - rows)] + [(0, 0)] * (a.ndim - 1), mode="edge") for a in arrays)
    batches = [array.reshape(count, size, *array.shape[1:]) for array in padded]
    outputs = lax.map(each, (jnp.arange(count), *batches))
    return jax.tree.map(lambda output: output.reshape(count * size, *output.shape[2:])[:rows], outputs)


def _largest(program: Jaxpr) -> int:
    """The bytes of the largest array that it makes."""
    made = (each.aval for equation in program.eqns for each in equation.outvars)
    sizes = (
        math.prod(each.shape) * each.dtype.itemsize for each in made if isinstance(each, jax.core.ShapedArray)
    )
    return max([*sizes, *map(_largest, subjaxprs(program))], default=0)
