"""A task whose training labels are taken away."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core.numerics import Count, without_derivative
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import assign, pytree, static
from cl_theory.samplers._base import kept, ranked, share
from cl_theory.tasks._adversarial import Adversarial
from cl_theory.tasks._base import Score, Task, Wrapper, check_wrappable, innermost
from cl_theory.tasks._dataset import Dataset
from cl_theory.tasks._gaussian_mixture import GaussianMixture
from cl_theory.tasks._objective import HasObjective, Objective, objective_of
from cl_theory.tasks._scoring import RowScores, in_batches


@pytree
class SelfLabelled(Wrapper, HasObjective):
    """Self-training: the previous stage's model labels the rows, and the most confident share is kept.

    A series of these that drift is the gradual self-training of
    [Kumar, Ma and Liang (2020)](https://arxiv.org/abs/2002.11361). True labels only score.

    An anchor holds such a stage back, because the model already fits its own labels. Give a network μ = 0. A
    linear model's penalty is centred on zero, unless its loss is the squared one or the stage has
    `anchor=cl.Rescaled(1.0)`.

    Attributes:
        task: A classification, linear or a `Network`.
        keep: The share of the stage's n rows to train on.
        balanced: Whether to keep that share of each predicted class, so that a weak class is not dropped.

    Example:
        >>> clouds = [cl.tasks.GaussianMixture(2, margin=3.0, angle=angle) for angle in range(0, 181, 20)]
        >>> stages = [cl.Stage(cl.tasks.SelfLabelled(each), n=200) for each in clouds[1:]]
        >>> result = cl.run(cl.Curriculum([cl.Stage(clouds[0], 200), *stages]), jax.random.key(0), cl.SGD())
        >>> print(result.error[-1] < 0.05)
        True
    """

    task: Task
    keep: Any = 0.9
    balanced: bool = static(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_wrappable(self.task, "SelfLabelled")
        loss, data = objective_of(self.task).loss, innermost(self.task)
        if loss is None or isinstance(self.task, Adversarial | SelfLabelled):
            raise ValueError(
                f"A {type(self.task).__name__} cannot label itself. Pass a Dataset or a Network."
            )
        classes = isinstance(data, GaussianMixture) or (isinstance(data, Dataset) and data.classes)
        if loss.labels == "real" and not classes:
            raise ValueError(
                "A regression cannot label itself: it would only fit its own predictions. Use a loss for "
                "classes, or give the Dataset classes=."
            )
        assign(self, keep=share("keep", self.keep))

    def init(self, key: Array) -> Params:
        """The wrapped task's first anchor."""
        return self.task.init(key)

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """The wrapped task's examples, whose labels a stage replaces with its own."""
        return self.task.sample(key, n)

    def evaluate(self, params: Params) -> Score:
        """The wrapped task's scores, on the true labels."""
        return self.task.evaluate(params)

    @property
    def score_rows(self) -> Callable[[Params], RowScores]:
        """The wrapped task's `score_rows`, if it has one."""
        return self.task.score_rows  # type: ignore[attr-defined]

    def _objective(self) -> Objective:
        return objective_of(self.task)

    def _kept(self, examples: Any) -> Array:
        keep = without_derivative(self.keep, "keep counts rows, so it has no derivative. Sweep it.")
        return kept(keep, examples)

    def _has_collapsed(self, params: Params, x: Array, examples: Count) -> Array:
        """Whether it gives the first so many rows all one class."""
        task, params, x = lax.stop_gradient((self.task, params, x))
        p = in_batches(lambda _, x: objective_of(task).predict(params, x), x)
        predicted = p > 0 if p.ndim == 1 else jnp.argmax(p, axis=1)
        return jnp.all((predicted == predicted[0]) | (jnp.arange(len(x)) >= examples)) & (examples > 1)

    def _labels(self, teacher: Params, x: Array, like: Array, examples: Count) -> tuple[Array, Array]:
        """The rows' positions, those that are kept first, and their labels, shaped `like` the true ones."""
        task, teacher, x = lax.stop_gradient((self.task, teacher, x))
        p = in_batches(lambda _, x: objective_of(task).predict(teacher, x), x)
        if p.ndim == 1:
            predicted, confidence, y = (p > 0).astype(int), jnp.abs(p), jnp.where(p > 0, 1, -1)
        else:
            predicted = jnp.argmax(p, axis=1)
            chosen = predicted[:, None] == jnp.arange(p.shape[1])
            # The log odds keep their digits where the probability would round to 1.
            confidence = jnp.max(p, axis=1) - jax.nn.logsumexp(p, axis=1, where=~chosen)
            y = chosen if like.ndim == 2 else predicted
        real, uncertainty = jnp.arange(len(x)) < examples, -confidence
        if self.balanced:
            ranks = ranked(uncertainty, jnp.where(real, predicted, -1))
            uncertainty = (ranks.rank + 0.5) / ranks.size
        order = jnp.lexsort((uncertainty, ~real))
        # Those that are kept go back to the order of the draw, so that the last are fair for validation.
        order = order[jnp.argsort(jnp.where(jnp.arange(len(x)) < self._kept(examples), order, len(x)))]
        return order, y[order].astype(like.dtype)
