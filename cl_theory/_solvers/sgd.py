"""The theory's stochastic gradient descent."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory._convex import Fit
from cl_theory._core import checks, loops
from cl_theory._core.losses import KinkedLoss, get_loss
from cl_theory._core.parameters import is_array
from cl_theory._core.pytree import as_leaf, assign, pytree
from cl_theory._solvers.one_piece import OnePiece
from cl_theory._solvers.table import Batch
from cl_theory.tasks import Adversarial, Task
from cl_theory.tasks._base import params_like
from cl_theory.tasks._objective import objective_of

if TYPE_CHECKING:
    from cl_theory._curriculum.stage import Stage


@pytree
class SGD(OnePiece):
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

    step_size: ArrayLike | None = None

    def __post_init__(self) -> None:
        if self.step_size is not None:
            assign(self, step_size=as_leaf(checks.size("step_size", self.step_size)))

    def check(self, stage: "Stage") -> None:
        """Raise `ValueError` for a network, or for an infinite step."""
        if not is_array(params_like(stage.task)):
            raise ValueError(
                "SGD averages one array of parameters. For a network, use cl.Descent(optax.sgd(0.1))."
            )
        if self.step_size is None and isinstance(stage.mu, float) and stage.mu == 0:
            raise ValueError("mu = 0 gives SGD an infinite step. Use a positive mu, or set step_size.")

    def fit(self, task: Task, batch: Batch, anchor: Array, mu: Array, key: Array) -> Fit:
        """The mean of the iterates of one pass over the batch."""
        objective, loss, n = objective_of(task), get_loss(task.loss), jnp.sum(batch.weights)
        pinned = mu == jnp.inf
        factor = 2 if isinstance(loss, KinkedLoss) or isinstance(task, Adversarial) else 1
        step_size = factor / (jnp.where(pinned, 1, mu) * n) if self.step_size is None else self.step_size

        def mean_loss(w: Array, rows: Array | None = None, key: Array = key) -> Array:
            if rows is None:
                return jnp.average(objective.losses(w, batch[:2], key)[0].sums, weights=batch.weights)
            return objective.losses(w, (batch.x[rows], batch.y[rows]), key)[0].mean()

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
        before = mean_loss(anchor)
        limit = jnp.inf if loss.lipschitz < jnp.inf else 10 * before + 1e-5
        outputs = jax.eval_shape(objective.predict, anchor, batch.x[:1]).shape[-1]
        valid = (mu >= 0) & jnp.isfinite(before) & loss.accepts(batch.y, batch.weights > 0, outputs)
        gap = jnp.where(valid & pinned, 0, jnp.full_like(mu, jnp.nan))
        converged = valid & (pinned | (mean_loss(w) < limit))
        return Fit(jnp.where(pinned, anchor, w), gap, converged, n.astype(jnp.int32))
