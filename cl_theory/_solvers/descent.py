"""Training a stage with an optax optimiser."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from cl_theory import _checks
from cl_theory._losses import get_loss
from cl_theory._numerics import matmul
from cl_theory._pytree import as_leaf, assign, pytree, static
from cl_theory._solve import Fit
from cl_theory._solve.api import check_tol
from cl_theory._solve.certificate import gap_at
from cl_theory._solve.problem import make_problem
from cl_theory._solvers.base import Batch
from cl_theory.tasks import Task


@pytree
class Descent:
    """Train each stage for a fixed number of steps, from its anchor, with a fresh optimiser state.

    The optimiser sees the gradient of the whole objective, so give it no anchor of its own. It also gets
    `value`, `grad` and `value_fn`, which line searches need. μ may be zero; the gap is then NaN.

    Args:
        optimizer: An optax optimiser, or a function such as `optax.adam` that makes one from `settings`.
        steps: The number of updates in each stage.
        batch_size: Examples an update, drawn with replacement. None uses all of them.
        tol: The gap that counts as converged. None asks only that the stage does not diverge, that is,
            end with an objective that is not finite or is more than double the anchor's.
        **settings: Numbers for `optimizer`. They are leaves, so a sweep over them compiles once.

    Example:
        >>> solver = cl.Descent(optax.adam, steps=200, learning_rate=0.05)
    """

    optimizer: Any = static()
    steps: int = static()
    batch_size: int | None = static()
    tol: Any
    settings: dict[str, Any]

    def __init__(
        self,
        optimizer: optax.GradientTransformation | Callable[..., optax.GradientTransformation],
        steps: int = 1000,
        *,
        batch_size: int | None = None,
        tol: float | None = None,
        **settings: Any,
    ) -> None:
        if settings and not callable(optimizer):
            raise ValueError(
                f"This optimiser is already made, so it cannot take {', '.join(settings)}. "
                "Pass the function that makes it, as in Descent(optax.adam, learning_rate=0.01)."
            )
        assign(
            self,
            optimizer=optimizer,
            steps=_checks.whole("steps", steps, 1),
            batch_size=None if batch_size is None else _checks.whole("batch_size", batch_size, 1),
            tol=None if tol is None else as_leaf(check_tol(tol)),
            settings={name: as_leaf(_checks.scalar(name, value)) for name, value in settings.items()},
        )
        if not isinstance(self._made(), optax.GradientTransformation):
            raise ValueError(f"{optimizer!r} is not an optax optimiser. Pass one such as optax.adam(0.01).")

    def _made(self) -> optax.GradientTransformation:
        return self.optimizer(**self.settings) if callable(self.optimizer) else self.optimizer

    def fit(self, task: Task, batch: Batch, anchor: Array, mu: Array, key: Array) -> Fit:
        problem, valid = make_problem(get_loss(task.loss), *batch, anchor, None)
        optimizer = optax.with_extra_args_support(self._made())
        pinned = mu == jnp.inf
        mu = jnp.where(pinned, 1, mu)

        def whole_objective(w: Array) -> Array:
            return problem.objective(w, problem.predict(w), mu)

        def objective_at(step: Array) -> Callable[[Array], Array]:
            if self.batch_size is None:
                return whole_objective
            examples = jnp.sum(batch.weights > 0)
            rows = jax.random.randint(jax.random.fold_in(key, step), (self.batch_size,), 0, examples)
            x, y = problem.x[rows], problem.y[rows]
            return lambda w: jnp.mean(problem.loss.value(matmul(x, w), y)) + problem.penalty(w, mu)

        def update(carry: tuple[Array, Any], step: Array) -> tuple[tuple[Array, Any], None]:
            w, state = carry
            objective = objective_at(step)
            value, grad = jax.value_and_grad(objective)(w)
            updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=objective)
            return (optax.apply_updates(w, updates), state), None

        (w, _), _ = lax.scan(update, (anchor, optimizer.init(anchor)), jnp.arange(self.steps))
        w = jnp.where(pinned, anchor, w)
        gap = jnp.where(pinned, 0, jnp.where(valid & (mu > 0), gap_at(problem, w, mu), jnp.nan))
        if self.tol is None:
            converged = whole_objective(w) <= 2 * whole_objective(anchor) + problem.tolerance(0.0)
        else:
            converged = gap <= self.tol
        return Fit(w, gap, valid & (mu >= 0) & converged, jnp.int32(self.steps))
