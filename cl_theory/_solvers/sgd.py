"""The theory's stochastic gradient descent."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex import Fit
from cl_theory._core import checks, loops
from cl_theory._core.losses import KinkedLoss, get_loss
from cl_theory._core.parameters import is_array
from cl_theory._core.pytree import as_leaf, assign, pytree
from cl_theory._solvers.base import Batch
from cl_theory._solvers.objective import StageObjective
from cl_theory.tasks import Adversarial, Task
from cl_theory.tasks._base import params_like


@pytree
class SGD:
    """One pass from the anchor, a fresh example a step, returning the mean of the iterates before each step.

    There is no penalty: short steps keep the iterates near the anchor. It minimises no objective of the
    sample, so its gap is NaN, and it counts as converged unless it diverges.

    A step is w ← w − η∇ℓ(zᵢ; w), as in
    [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Attributes:
        step_size: η. None takes the theory's from the stage's μ: 2/(μn) for hinge, absolute and robust
            losses, which is r/(ρ√n) at `bounds.lipschitz_mu`, and 1/(μn) for smooth ones. Each meets its
            bound.

    Example:
        >>> task = cl.tasks.LinearRegression(jnp.array([1.0, 0.0]))
        >>> result = cl.run(cl.Curriculum([cl.Stage(task, n=30)]), jax.random.key(0), cl.SGD(step_size=0.2))
        >>> print(result.excess_risk < 0.1, result.gap)
        [ True] [nan]
    """

    step_size: Any = None

    def __post_init__(self) -> None:
        if self.step_size is not None:
            assign(self, step_size=as_leaf(checks.size("step_size", self.step_size)))

    def check(self, stage: Any) -> None:
        """Raise `ValueError` for a network, or for an infinite step."""
        if not is_array(params_like(stage.task)):
            raise ValueError(
                "SGD averages one array of parameters. For a network, use cl.Descent(optax.sgd(0.1))."
            )
        if self.step_size is None and isinstance(stage.mu, float) and stage.mu == 0:
            raise ValueError("mu = 0 gives SGD an infinite step. Use a positive mu, or set step_size.")

    def fit(self, task: Task, batch: Batch, anchor: Array, mu: Array, key: Array) -> Fit:
        """The mean of the iterates of one pass over the batch."""
        objective, n = StageObjective(task, batch, anchor, mu), jnp.sum(batch.weights)
        loss = get_loss(task.loss)
        factor = 2 if isinstance(loss, KinkedLoss) or isinstance(task, Adversarial) else 1
        step_size = factor / (objective.mu * n) if self.step_size is None else self.step_size

        def mean_loss(w: Array, rows: Array | None = None, key: Array = key) -> Array:
            return objective.mean_loss(w, rows, key)[0]

        # Sums of offsets from the anchor keep their digits when the anchor is large.
        def step(carry: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
            (offset, total), weight = carry, batch.weights[row]
            gradient = jax.grad(mean_loss)(anchor + offset, row[None], jax.random.fold_in(key, row))
            return (
                offset - (weight * step_size * gradient).astype(anchor.dtype),
                total + weight * offset,
            ), None

        zero = jnp.zeros_like(anchor)
        w = anchor + loops.scan(step, (zero, zero), jnp.arange(len(batch.x)))[0][1] / n
        # A Lipschitz loss has bounded steps, so it cannot diverge.
        limit = jnp.inf if loss.lipschitz < jnp.inf else 10 * mean_loss(anchor) + 1e-5
        return objective.finish(w, jnp.full_like(mu, jnp.nan), mean_loss(w) < limit, n.astype(jnp.int32))
