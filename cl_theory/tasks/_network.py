"""A task learnt by a Flax model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._core.losses import get_loss
from cl_theory._core.parameters import Params, Variables, count, float_type, is_array
from cl_theory._core.pytree import assign, copied_once, pytree, static
from cl_theory.tasks._base import Score, Task, Wrapper, check_wrappable, params_like
from cl_theory.tasks._objective import HasTrainingLoss, has_plain_loss, is_linear
from cl_theory.tasks._scoring import HasTestRows, HeldOut, RowScores, held_out, in_batches, score_predictions


@pytree
class Network(Wrapper, HasTrainingLoss, HasTestRows):
    """Another task's examples and loss, with a Flax model in place of the linear one. Use `cl.Descent`.

    The parameters are `Variables`. Training runs the model with dropout and updates its batch statistics;
    scoring and attacks do neither. Scores come from a `Dataset`'s held-out rows, or else from a fixed draw
    of 4,096 examples. The excess risk is NaN.

    Args:
        task: Gives the examples, the labels and the loss.
        model: A linen module, or a function from `rngs` to an NNX module: each seed then has its own start.
            Or a built NNX module, whose present weights are the start for every seed. It is not changed.
        trainable: An NNX filter for what is trained and anchored. None is `nnx.Param`. The other
            weights are frozen: they are held once, are the same for every seed, and are in no result.
        update_frozen: Whether a layer whose weights are all frozen still updates its batch statistics. By
            default it keeps them, and normalises by them in training too.

    Example:
        >>> mixture = cl.tasks.GaussianMixture(dim=5, margin=3.0)
        >>> task = cl.tasks.Network(mixture, lambda rngs: cl.models.MLP([5, 8, 1], rngs=rngs))
        >>> task.init(jax.random.key(0)).trainable["layers"][0]["kernel"].shape
        (5, 8)
    """

    task: Task
    start: Variables | None
    frozen: Params
    model: Any = static()
    update_frozen: bool = static()

    def __init__(
        self, task: Task, model: object, *, trainable: object = None, update_frozen: bool = False
    ) -> None:
        from cl_theory.models._flax import adapt  # It loads Flax.

        check_wrappable(task, "Network")
        if isinstance(task, Wrapper) or not is_linear(task):
            raise ValueError(
                f"A {type(task).__name__} already has a model. Give Network the plain task, and put any "
                "Adversarial outside: Adversarial(Network(task, model), budget)."
            )
        if not has_plain_loss(task):
            raise ValueError(
                f"This {type(task).__name__}'s training_loss is written for its own linear model, so a "
                "network cannot use it. Give the task a predict(params, x) that runs the network, or "
                "express the loss with cl.losses."
            )
        adapted, variables, frozen = adapt(model, trainable, bool(update_frozen))
        # A copy, because the user's own training loop may donate the module's buffers.
        start = None if variables is None else jax.tree.map(copied_once, Variables(*variables))
        assign(self, task=task, start=start, frozen=frozen, model=adapted, update_frozen=bool(update_frozen))
        self._check_fit()

    def __repr__(self) -> str:
        return f"Network({self.task!r}, {count(params_like(self).trainable):,} trainable parameters)"

    def init(self, key: Array) -> Variables:
        """The model's first variables: those it was built with, or else random ones."""
        return Variables(*self.model.init(key, self.sample(key, 1)[0])) if self.start is None else self.start

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """The wrapped task's examples, with inputs in their original shape."""
        x, y = self.task.sample(key, n)
        return self._shaped(x), y

    def predict(self, params: Variables, x: Array) -> Array:
        """The model's output for a batch, in evaluation mode."""
        return self._apply(params, x, None)[0]

    def module(self, params: Variables) -> Any:
        """An NNX module, or a bound linen one, that holds these weights and is in evaluation mode.

        A mode that is an argument of the call, such as `train`, is still yours to pass.
        """
        return self.model.module(*params, self.frozen)

    def training_loss(
        self, params: Variables, x: Array, y: Array, key: Array | None
    ) -> tuple[Array, Variables]:
        """One loss a row, and the variables with their new state. A key of None is evaluation mode."""
        loss, (p, state) = get_loss(self.loss), self._apply(params, x, key)
        state = jax.tree.map(lambda old, new: new.astype(old.dtype), params.state, state)
        return loss.value(p, loss.encode(y, p)), params._replace(state=state)

    def evaluate(self, params: Variables) -> Score:
        """The error and the mean loss on the held-out examples, in evaluation mode."""
        return self.score_rows(params).mean()

    def score_rows(self, params: Variables) -> RowScores:
        """The error and the loss of each held-out example."""
        examples = self._held_out()
        p = in_batches(lambda _, x: self.predict(params, x), examples.x)
        return score_predictions(get_loss(self.loss), p, examples)

    def _held_out(self) -> HeldOut:
        examples = held_out(self.task)
        return examples._replace(x=self._shaped(examples.x))

    def _shaped(self, x: Array) -> Array:
        return x.reshape(len(x), *getattr(self.task, "shape", x.shape[1:]))

    def _apply(self, params: Variables, x: Array, key: Array | None) -> tuple[Array, Params]:
        x = jnp.asarray(x, float_type(params)) if jnp.issubdtype(x.dtype, jnp.floating) else x
        p, state = self.model.apply(*params, self.frozen, x, key)
        wanted, found = (len(x), *params_like(self.task).shape[1:]), getattr(p, "shape", None)
        if found != wanted and not (len(wanted) == 1 and found == (*wanted, 1)):
            outputs = (
                f"one output for each of the {wanted[1]} classes or columns" if wanted[1:] else "one output"
            )
            raise ValueError(
                f"For {len(x)} inputs the model returns {f'shape {found}' if found else 'no array'}, but the "
                f"labels and the {self.loss} loss need {wanted}. Give its last layer {outputs}, "
                "or change the loss."
            )
        return p.reshape(wanted).astype(float_type(params)), state

    def _check_fit(self) -> None:
        """Trace the model in both modes, so that a mismatch shows now and not deep inside a run."""

        def trace(task: Network) -> None:
            key = jax.random.key(0)
            params, (x, y) = task.init(key), task.sample(key, 2)
            if not jax.tree.leaves(params.trainable):
                raise ValueError("The model has nothing to train. Give it parameters, or widen trainable=.")
            task.predict(params, x)
            task.training_loss(params, x, y, key)

        if not is_array(params_like(self.task)):
            raise ValueError("The task's own parameters must be one array, whose shape tells the outputs.")
        try:
            jax.eval_shape(trace, self)
        except TypeError as error:
            shape = jax.eval_shape(lambda task: task.sample(jax.random.key(0), 2)[0], self).shape
            raise ValueError(
                f"The model fails on a batch of shape {shape}: {error} Match its first layer to the inputs."
            ) from error
