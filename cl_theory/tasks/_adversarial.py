"""A task whose inputs an adversary may move."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._convex.robust_loss import dual_norm, worst_predictions
from cl_theory._core import checks
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import without_derivative
from cl_theory._core.parameters import Params, float_type, is_array
from cl_theory._core.pytree import as_leaf, assign, pytree, static
from cl_theory.attacks._pgd import last_iterate
from cl_theory.attacks._region import Bounds, Region, check_bounds, check_norm
from cl_theory.attacks._victim import log_odds
from cl_theory.tasks._base import Score, Task, Wrapper, check_wrappable, innermost, params_like
from cl_theory.tasks._dataset import Dataset
from cl_theory.tasks._gaussian_mixture import GaussianMixture
from cl_theory.tasks._network import Network
from cl_theory.tasks._objective import HasTrainingLoss, is_linear, objective_of
from cl_theory.tasks._robust_mixture import RobustMixture
from cl_theory.tasks._scoring import ATTACK_BYTES, RowScores, held_out, in_batches, score_predictions

_NO_DERIVATIVE = (
    "PGD has no derivative by its budget, bounds or step_size. Sweep that number, or pass it through "
    "jax.lax.stop_gradient."
)


@pytree
class Adversarial(Wrapper, HasTrainingLoss):
    """Another task, with each example's loss replaced by its worst within a ball around the input.

    For a linear model with one output and no bounds, that worst case has a closed form (`exact` is True):
    `cl.Exact` then certifies its solution, and a Gaussian mixture's risks are exact. Otherwise PGD attacks
    each batch inside `cl.Descent`'s step, in evaluation mode. The same PGD then gives the scores, which
    flatter the model: judge it with `cl.attacks.robust_accuracy`.

    With one output and two classes, the closed form is ℓ(y⟨w, x⟩ − budget · ‖w‖), in the dual norm. The
    min–max objective is that of [Madry et al. (2018)](https://arxiv.org/abs/1706.06083).

    Args:
        task: Any task, a `Network` included.
        budget: The ball's radius, in the inputs' own units.
        norm: "linf" or "l2".
        bounds: The least and the greatest value of an input's entries, such as (0.0, 1.0) for images.
        steps: PGD's steps, from one random start.
        step_size: As in `cl.attacks.pgd`.

    Example:
        >>> task = cl.tasks.Adversarial(cl.tasks.GaussianMixture(dim=10, margin=2.0), budget=1.0, norm="l2")
        >>> print(f"{task.evaluate(task.optimum).error:.4f}")
        0.1587
    """

    task: Task
    budget: Any
    bounds: Any
    step_size: Any
    norm: str = static()
    steps: int = static()

    def __init__(
        self,
        task: Task,
        budget: ArrayLike,
        norm: str = "linf",
        *,
        bounds: Bounds = None,
        steps: int = 10,
        step_size: ArrayLike | None = None,
    ) -> None:
        check_wrappable(task, "Adversarial")
        if isinstance(task, Adversarial):
            raise ValueError("This task is already Adversarial. Wrap its own .task, with one budget.")
        if objective_of(task).loss is None:
            raise ValueError(
                "An attack needs inputs and labels. Attack inside your loss, with cl.attacks.pgd."
            )
        if isinstance(task, Wrapper) and not isinstance(task, Network):
            raise ValueError(
                f"An attack needs true labels, which a {type(task).__name__} lacks. Wrap its .task."
            )
        limits = check_bounds(bounds, *(() if bounds is None else _some_inputs(innermost(task))))
        assign(
            self,
            task=task,
            budget=as_leaf(checks.size("budget", budget)),
            bounds=None if bounds is None else tuple(map(as_leaf, limits)),
            step_size=None if step_size is None else as_leaf(checks.size("step_size", step_size)),
            norm=check_norm(norm),
            steps=checks.whole("steps", steps, 1),
        )

    @property
    def exact(self) -> bool:
        """Whether the worst case has a closed form, so that no attack is run."""
        like = params_like(self.task)
        plain = self.bounds is None and isinstance(self.loss, str) and is_linear(self.task)
        return plain and is_array(like) and like.ndim == 1

    @property
    def predict(self) -> Any:
        """The wrapped model's `predict`. A linear one has none."""
        return self.task.predict  # type: ignore[attr-defined]

    @property
    def lipschitz(self) -> Array:
        """ρ of a linear model: the wrapped task's, with ‖x‖ raised by the most that an attack can add."""
        shift = self.budget * (params_like(self.task).shape[0] ** 0.5 if self.norm == "linf" else 1)
        own, constant = self.task.lipschitz, get_loss(self.loss).lipschitz  # type: ignore[attr-defined]
        return own if constant == jnp.inf else own + constant * shift

    @property
    def optimum(self) -> Array:
        """The parameters of minimum risk, for a Gaussian mixture."""
        return self._mixture().optimum

    @property
    def optimal_loss(self) -> Array:
        """L*, the minimum risk, for a Gaussian mixture."""
        return self._mixture().optimal_loss

    def init(self, key: Array) -> Params:
        """The wrapped task's first anchor."""
        return self.task.init(key)

    def sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """The wrapped task's examples, before any attack."""
        return self.task.sample(key, n)

    def training_loss(self, params: Params, x: Array, y: Array, key: Array | None) -> tuple[Array, Params]:
        """Each row's loss at its worst input, and the parameters with their new state."""
        attack_key, model_key = (jax.random.key(0), None) if key is None else jax.random.split(key)
        if self.exact:
            loss = get_loss(self.loss)
            return loss.value(self._worst(params, x, y, attack_key), loss.encode(y, params)), params
        rows = self._attack(params, x, y, attack_key), y
        losses, params = objective_of(self.task).losses(params, rows, model_key)
        return losses.sums, params

    def evaluate(self, params: Params) -> Score:
        """The error and the risk under attack."""
        return self._mixture().evaluate(params) if self._has_exact_scores else self.score_rows(params).mean()

    def score_rows(self, params: Params) -> RowScores:
        """The error and the loss of each held-out example under attack."""
        examples = held_out(self.task)

        def worst(batch: Array, x: Array, y: Array) -> Array:
            return self._worst(params, x, y, jax.random.fold_in(jax.random.key(0), batch))

        p = in_batches(worst, examples.x, examples.y, max_bytes=ATTACK_BYTES)
        return score_predictions(get_loss(self.loss), p, examples)

    @property
    def _has_exact_scores(self) -> bool:
        return self.exact and isinstance(self.task, GaussianMixture)

    def _mixture(self) -> RobustMixture:
        if not self._has_exact_scores:
            raise AttributeError("Only a Gaussian mixture without bounds knows its best robust risk.")
        return RobustMixture(self.task, self.budget, self.norm)  # type: ignore[arg-type]

    def _worst(self, params: Params, x: Array, y: Array, key: Array) -> Array:
        """The predictions at the worst inputs."""
        if not self.exact:
            return objective_of(self.task).predict(params, self._attack(params, x, y, key))
        loss, p = get_loss(self.loss), objective_of(self.task).predict(params, x)
        return worst_predictions(loss, p, loss.encode(y, p), self.budget * dual_norm(params, self.norm))

    def _attack(self, params: Params, x: Array, y: Array, key: Array) -> Array:
        numbers = (self.budget, *(self.bounds or (-jnp.inf, jnp.inf)))
        numbers, length = without_derivative((numbers, self.step_size), _NO_DERIVATIVE)
        task, params, x = lax.stop_gradient((self.task, params, x))
        loss, x = get_loss(self.loss), x.astype(float_type(params))
        budget, low, high = (jnp.asarray(number, x.dtype) for number in numbers)

        def surrogate(x: Array) -> Array:
            """Rises with the loss, but has a gradient where the loss is flat."""
            p = objective_of(task).predict(params, x)
            target = loss.encode(y, p)
            if loss.labels == "classes":
                return log_odds(p, target > 0)
            return -target * p if loss.labels == "binary" else (p - target) ** 2

        found = last_iterate(surrogate, Region(x, budget, low, high, self.norm), key, self.steps, length)
        return lax.stop_gradient(jnp.where(budget >= 0, found, jnp.nan))


def _some_inputs(task: Task) -> tuple[Array, ...]:
    """All of a table's inputs, or a draw of any other task's."""
    return (task.x, task.x_test) if isinstance(task, Dataset) else task.sample(jax.random.key(0), 256)[:1]
