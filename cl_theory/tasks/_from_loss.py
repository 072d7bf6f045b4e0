"""A task made of any loss, any parameters and any rows."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from cl_theory._core import parameters
from cl_theory._core.constants import with_constants_hidden, with_constants_shown
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import assign, copied_once, pytree, static
from cl_theory.tasks._base import Score
from cl_theory.tasks._objective import HasObjective, Losses, Objective, Rows
from cl_theory.tasks._rows import HostRows, all_on_device, by_position, count_rows, placed, take
from cl_theory.tasks._scoring import RowScores, in_batches
from cl_theory.tasks._shuffle import shuffled_prefix

T = TypeVar("T")
PerRow = Array | tuple[Array, Array]


@pytree
class FromLoss(HasObjective):
    """Any model on any rows, for `cl.Descent`. Stages draw the training rows without replacement.

    The risk is the mean loss on the test rows, and the excess risk is NaN.

    Args:
        loss: `loss(params, rows, key)` gives one loss for each of a batch of rows. `key` is None when
            scoring. For a mean over tokens and not over rows, return a pair: each row's summed loss, and its
            number of tokens.
        init: `init(key)` gives the parameters: any pytree, such as an Equinox model. Its floating-point
            arrays are trained and anchored, and all else stays as it is.
        train: A pytree of arrays that share a leading axis. They keep their dtypes. Memory-mapped arrays,
            and any that are too large for the device, stay on the host and are read a batch at a time.
        test: The same, for scoring. These go to the device.
        error: `error(params, rows)` gives one number a row, whose mean is the task's error, or such a pair.
            None is the loss.
        frozen: A pytree of arrays that are not trained, such as a pretrained base. `loss` and `error` then
            get it as their last argument. It is held once, and is in no result and no checkpoint.

    Example:
        >>> rows = {"x": jnp.arange(8.0), "y": 2 * jnp.arange(8.0)}
        >>> loss = lambda w, rows, key: (w * rows["x"] - rows["y"]) ** 2
        >>> stage = cl.Stage(cl.tasks.FromLoss(loss, lambda key: jnp.zeros(()), rows, rows), n=8, mu=0.0)
        >>> print(cl.run(cl.Curriculum([stage]), jax.random.key(0), cl.Descent(optax.sgd(0.02), 50)).params)
        2.0
    """

    train: Rows
    test: Rows
    rows: Any
    frozen: Params
    loss: Any = static()
    error: Any = static()
    _init: Callable[[Array], Params] = static()

    def __init__(
        self,
        loss: Callable[..., PerRow],
        init: Callable[[Array], Params],
        train: Rows,
        test: Rows,
        error: Callable[..., PerRow] | None = None,
        *,
        frozen: Params = None,
    ) -> None:
        for name, function in {"loss": loss, "init": init, "error": loss if error is None else error}.items():
            if not callable(function):
                raise ValueError(
                    f"{name} is a {type(function).__name__}. Pass functions: loss(params, rows, key), "
                    "init(key) and error(params, rows). For given weights, use init=lambda key: weights."
                )
        train, test = by_position((train, test))
        rows, _ = count_rows("train", train), count_rows("test", test)
        frozen = jax.tree.map(
            lambda leaf: copied_once(leaf) if isinstance(leaf, np.ndarray) else leaf,
            with_constants_hidden(frozen),
        )
        assign(self, train=placed(train), test=all_on_device(test), frozen=frozen)
        assign(self, rows=rows, loss=loss, error=error, _init=init)
        self._check_shapes()

    def __repr__(self) -> str:
        return f"FromLoss({getattr(self.loss, '__name__', self.loss)}, rows={self.rows})"

    def init(self, key: Array) -> Params:
        """The parameters that `init` gives, with the leaves that are no arrays wrapped."""
        # One structure, though each call may make new functions, such as an activation.
        leaves = jax.tree.leaves(with_constants_hidden(self._init(key)))
        return jax.tree.unflatten(_structure(self._init), list(map(jnp.asarray, leaves)))

    def sample(self, key: Array, n: int) -> tuple[Rows, Rows]:
        """The first n training rows of a random order, and None in place of labels."""
        return take(self.train, shuffled_prefix(key, n, self.rows)), None

    def evaluate(self, params: Params) -> Score:
        """The mean error and the mean loss on the test rows."""
        return self.score_rows(params).mean()

    def score_rows(self, params: Params) -> RowScores:
        """The error and the loss of each test row."""

        def scores(_: Array, positions: Array) -> RowScores:
            rows, dtype = take(self.test, positions), parameters.float_type(params)
            losses = self._call(self.loss, params, rows, None)
            pair = losses if self.error is None else self._call(self.error, params, rows), losses
            values = [each.per_row.astype(dtype) for each in pair]
            ones = jnp.ones_like(values[0])
            weights = [ones if each.counts is None else each.counts.astype(dtype) for each in pair]
            return RowScores(values[0], values[1], weights[0], weights[1])

        return in_batches(scores, jnp.arange(count_rows("test", self.test)))

    def module(self, params: Params) -> Params:
        """A result's parameters just as `init` would give them. A result wraps leaves that are no arrays."""
        return with_constants_shown(params)

    def _objective(self) -> Objective:
        return Objective(lambda params, rows, key: (self._call(self.loss, params, rows, key), params))

    def _call(self, function: Callable[..., PerRow], params: Params, *more: Rows) -> Losses:
        frozen = () if self.frozen is None else (with_constants_shown(self.frozen),)
        found = function(self.module(params), *more, *frozen)
        return Losses(*found) if isinstance(found, tuple) and len(found) == 2 else Losses(found)

    def _check_shapes(self) -> None:
        def trace(task: FromLoss) -> dict[str, Losses]:
            key, some = jax.random.key(0), jnp.zeros(3, int)
            params, rows, test = task.init(key), take(task.train, some), take(task.test, some)
            if not jax.tree.leaves(parameters.trainable(params)):
                raise ValueError("init gives nothing to train. Return a pytree with floating-point arrays.")
            found = {"loss": task._call(task.loss, params, rows, key)}
            found["loss, when scoring,"] = task._call(task.loss, params, test, None)
            return found | ({} if task.error is None else {"error": task._call(task.error, params, test)})

        for name, (sums, counts) in jax.eval_shape(trace, self).items():
            for found in (sums,) if counts is None else (sums, counts):
                if (shape := getattr(found, "shape", None)) != (3,):
                    what = "no array" if shape is None else f"shape {shape}" if shape else "a scalar"
                    raise ValueError(
                        f"For a batch of 3 rows, {name} returns {what}. Return one number a row, or a pair "
                        "of each row's sum and count. Do not average over the rows."
                    )


@functools.lru_cache(maxsize=256)
def _structure(init: Callable[[Array], Params]) -> PyTreeDef:
    return jax.tree.structure(jax.eval_shape(lambda: with_constants_hidden(init(jax.random.key(0)))))


def as_if_on_device(tree: T) -> T:
    """With the mere shapes of any rows on the host, so that a trace has no call back into Python."""
    is_host = HostRows.__instancecheck__
    return jax.tree.map(lambda node: node.shapes if is_host(node) else node, tree, is_leaf=is_host)
