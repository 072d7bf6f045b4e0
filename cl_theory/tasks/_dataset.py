"""A task made of the user's own arrays."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._convex.minimum import minimum_loss
from cl_theory._convex.problem import Problem, make_problem
from cl_theory._core import checks
from cl_theory._core.copies import originals
from cl_theory._core.holdout import split_rows
from cl_theory._core.losses import Loss, get_loss, output_shape
from cl_theory._core.numerics import matmul
from cl_theory._core.padding import padded
from cl_theory._core.pytree import as_array, assign, on_device, pytree, static
from cl_theory.tasks._base import Constants, Score
from cl_theory.tasks._objective import Rows
from cl_theory.tasks._scoring import HasTestRows, HeldOut, RowScores, score_predictions
from cl_theory.tasks._shuffle import shuffled_prefix


@pytree
class Dataset(Constants, HasTestRows):
    """Training rows that stages draw from without replacement, and held-out rows that score them.

    The best risk on new rows is unknown, so the excess risk is NaN. For `cl.bounds` and `cl.transfer`,
    the training rows stand for the distribution.

    Args:
        x: Features, (rows, d). Add a constant column for an intercept. Inputs with more axes, such as
            images, are flattened for a linear model and keep their shape for a `Network`. Integers, such
            as tokens, reach a `Network` as integers.
        y: Labels, as for `cl.solve`.
        x_test: Held-out features. Without them, a share of `x` is held out, and any copies of those rows
            are left out of training.
        y_test: Held-out labels.
        loss: Any of `cl.solve`'s losses.
        classes: The number of classes, for softmax, or to fit class labels by the squared loss on their
            one-hot rows. Softmax can read it from the labels.
        held_out: The share to hold out when there is no `x_test`.
        seed: Chooses those rows. All runs are scored on the same ones.

    Example:
        >>> cl.tasks.Dataset([[float(i)] for i in range(10)], [0] * 5 + [1] * 5)
        Dataset(rows=7, test_rows=3, loss='logistic')
    """

    x: Array
    y: Array
    x_test: Array
    y_test: Array
    rows: Any
    test_rows: Any
    loss: str | Loss = static()
    classes: int | None = static()
    shape: tuple[int, ...] = static()

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        x_test: ArrayLike | None = None,
        y_test: ArrayLike | None = None,
        *,
        loss: str | Loss = "logistic",
        classes: int | None = None,
        held_out: float = 0.3,
        seed: int = 0,
    ) -> None:
        train = checks.table(x, y, flat=False)
        if x_test is None and y_test is None:
            train, test = _split(*train, held_out, seed)
        elif x_test is None or y_test is None:
            raise ValueError("x_test and y_test belong together. Pass both, or neither to hold out a share.")
        else:
            test = checks.table(x_test, y_test, "x_test", "y_test", flat=False)
        if any(a.shape[1:] != b.shape[1:] for a, b in zip(train, test, strict=True)):
            raise ValueError(
                f"x and y have shapes {train[0].shape} and {train[1].shape}, but x_test and y_test have "
                f"{test[0].shape} and {test[1].shape}. Give both parts the same columns."
            )

        one_hot = get_loss(loss).name == "squared" and classes is not None
        rules = get_loss("softmax" if one_hot else loss)
        join = jnp.concatenate if checks.is_traced((train[1], test[1])) else np.concatenate
        outputs = output_shape(rules, join([train[1], test[1]]), classes)
        assign(self, shape=train[0].shape[1:])
        train, test = ((x if x.ndim == 2 else x.reshape(len(x), -1), y) for x, y in (train, test))
        whole = all(jnp.issubdtype(part[0].dtype, jnp.integer) for part in (train, test))
        inputs = _as_integers if whole else as_array
        assign(
            self, x=inputs(train[0]), y=as_array(train[1]), x_test=inputs(test[0]), y_test=as_array(test[1])
        )
        assign(self, rows=len(train[0]), test_rows=len(test[0]), loss=loss)
        assign(self, classes=outputs[0] if rules.labels == "classes" else None)

    def __repr__(self) -> str:
        return f"Dataset(rows={self.rows}, test_rows={self.test_rows}, loss={self.loss!r})"

    @property
    def optimal_loss(self) -> Array:
        """L* on the training rows, rounded up."""
        return minimum_loss(training_problem(self)).upper

    def _input_squares(self) -> tuple[ArrayLike, ArrayLike]:
        squares = jnp.where(
            jnp.arange(len(self.x)) < self.rows, jnp.sum(self.x.astype(float) ** 2, axis=1), 0
        )
        return jnp.sum(squares) / self.rows, jnp.max(squares)

    def init(self, key: Array) -> Array:
        """Zeros, of shape (d,) or (d, outputs)."""
        outputs = (self.classes,) if self.classes else self.y.shape[1:]
        return jnp.zeros((self.x.shape[1], *outputs), self.y.dtype)

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """The first n training rows (x, y) of a random order."""
        chosen = shuffled_prefix(key, n, self.rows)
        return self.x[chosen], self._targets(self.y[chosen])

    def evaluate(self, params: Array) -> Score:
        """The error and the mean loss on the held-out rows."""
        return self.score_rows(params).mean()

    def score_rows(self, params: Array) -> RowScores:
        """The error and the loss of each held-out row."""
        p = matmul(self.x_test, jnp.asarray(params))
        return score_predictions(get_loss(self.loss), p, self._held_out())

    def _held_out(self) -> HeldOut:
        return HeldOut(self.x_test, self._targets(self.y_test), self.test_rows, self.classes is not None)

    def _targets(self, y: Array) -> Array:
        if self.classes and self.loss == "squared":
            return (y[:, None] == jnp.arange(self.classes)).astype(y.dtype)
        return y


def training_problem(task: Dataset, counts: Array | None = None) -> Problem:
    """The mean loss on the training rows, each counted once or as often as `counts` says."""
    anchor = task.init(jax.random.key(0))
    weights = (jnp.arange(len(task.x)) < task.rows) * (1 if counts is None else counts)
    x, y = task.x.astype(anchor.dtype), task._targets(task.y)
    return make_problem(get_loss(task.loss), x, y, weights.astype(anchor.dtype), anchor, None)[0]


def pad_rows(task: Dataset, rows: int, test_rows: int) -> Dataset:
    """The same task in longer arrays, so that tables of several lengths share one compiled program."""

    def pad(array: Array, length: int) -> Array:
        if length == len(array):
            return array
        longer = padded(array, (length,), array.dtype)
        return jax.device_put(longer) if isinstance(longer, np.ndarray) else longer

    task = copy.copy(task)
    assign(task, x=pad(task.x, rows), y=pad(task.y, rows))
    assign(task, x_test=pad(task.x_test, test_rows), y_test=pad(task.y_test, test_rows))
    return task


def _as_integers(x: Array | np.ndarray) -> Array:
    """One signed type, so that a model's own arithmetic on bytes does not wrap round."""
    dtype = jax.dtypes.canonicalize_dtype(int)
    if isinstance(x, jax.Array) and (checks.is_traced(x) or x.dtype == dtype):
        return x if x.dtype == dtype else x.astype(dtype)
    checks.fits("The inputs", np.asarray(x), dtype)
    return on_device(np.array(x, dtype))


def _split(x: Array | np.ndarray, y: Array | np.ndarray, held_out: float, seed: int) -> list[Rows]:
    kept, held = split_rows(len(x), held_out, checks.whole("seed", seed, 0, 2**128))
    if not checks.is_traced((x, y)):
        x, y = np.asarray(x), np.asarray(y)
        first = originals(x, y)
        kept = kept[~np.isin(first[kept], first[held])]
        if not len(kept):
            raise ValueError(
                "Every row is a copy of a held-out row. Drop the copies, or pass x_test and y_test."
            )
    return [(x[rows], y[rows]) for rows in (kept, held)]
