"""Training a stage with an optax optimiser."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory import _checks
from cl_theory._pytree import as_leaf, assign, pytree, static
from cl_theory._solve import Fit
from cl_theory._solve.api import check_radius, check_tol
from cl_theory._solvers.base import Batch
from cl_theory._solvers.objective import StageObjective
from cl_theory.optim import project_to_anchor
from cl_theory.tasks import Task


@pytree
class Descent:
    """Train each stage for a fixed number of steps, from its anchor, with a fresh optimiser state.

    The optimiser sees the gradient of the whole objective, so give it no anchor of its own. It also gets
    `value`, `grad` and `value_fn`, which line searches need. μ may be zero. The gap is NaN
    for a non-linear model, and for μ = 0 without a radius.

    Args:
        optimizer: An optax optimiser, or a function such as `optax.adam` that makes one from `settings`.
        steps: The number of updates in each stage.
        batch_size: Examples an update, drawn with replacement. None uses all of them.
        tol: The gap that counts as converged. None asks only that the stage does not diverge, that is,
            end with an objective that is not finite or is more than double the anchor's.
        radius: Projects each update onto the ball of this radius around the anchor.
        restarts: Extra descents, vectorised, from random points of the ball. The one that ends with the
            least objective is kept. For a non-convex model this only approximates the best in the ball.
        **settings: Arguments for `optimizer`. Floats are leaves, so a sweep over them compiles once.

    Example:
        >>> solver = cl.Descent(optax.adam, steps=200, learning_rate=0.05)
    """

    optimizer: Any = static()
    steps: int = static()
    batch_size: int | None = static()
    restarts: int = static()
    tol: Any
    radius: Any
    settings: dict[str, Any]
    options: tuple[tuple[str, Any], ...] = static()

    def __init__(
        self,
        optimizer: optax.GradientTransformation | Callable[..., optax.GradientTransformation],
        steps: int = 1000,
        *,
        batch_size: int | None = None,
        tol: float | None = None,
        radius: ArrayLike | None = None,
        restarts: int = 0,
        **settings: Any,
    ) -> None:
        radius = as_leaf(check_radius(radius))
        if restarts and (radius is None or (not _checks.is_traced(radius) and radius == jnp.inf)):
            raise ValueError("Restarts begin at random points of a ball. Give a finite radius too.")
        if settings and not callable(optimizer):
            raise ValueError(
                f"This optimiser is already made, so it cannot take {', '.join(settings)}. "
                "Pass the function that makes it, as in Descent(optax.adam, learning_rate=0.01)."
            )
        leaves = [name for name, value in settings.items() if isinstance(value, float | np.floating | Array)]
        assign(
            self,
            optimizer=optimizer,
            steps=_checks.whole("steps", steps, 1),
            batch_size=None if batch_size is None else _checks.whole("batch_size", batch_size, 1),
            restarts=_checks.whole("restarts", restarts, 0, 100_000),
            tol=as_leaf(check_tol(tol)),
            radius=radius,
            settings={name: as_leaf(_checks.scalar(name, settings[name])) for name in leaves},
            options=tuple((name, value) for name, value in settings.items() if name not in leaves),
        )
        made = self.optimizer(**settings) if callable(optimizer) else optimizer
        if not (hasattr(made, "init") and hasattr(made, "update")):
            raise ValueError(f"{optimizer!r} is not an optax optimiser. Pass one such as optax.adam(0.01).")

    def _made(self) -> optax.GradientTransformation:
        made = (
            self.optimizer(**self.settings, **dict(self.options))
            if callable(self.optimizer)
            else self.optimizer
        )
        return made.gradient_transformation() if isinstance(made, optax.MultiSteps) else made

    def fit(self, task: Task, batch: Batch, anchor: Array, mu: Array, key: Array) -> Fit:
        objective = StageObjective(task, batch, anchor, mu)
        optimizer = self._made()
        if self.radius is not None:
            optimizer = optax.chain(optimizer, project_to_anchor(self.radius, anchor))
        optimizer = optax.with_extra_args_support(optimizer)
        batch_key, start_key = jax.random.split(key)

        def update(carry: tuple[Array, Any], step: Array) -> tuple[tuple[Array, Any], None]:
            (w, state), rows = carry, None
            if self.batch_size is not None:
                examples = jnp.sum(batch.weights > 0)
                rows = jax.random.randint(
                    jax.random.fold_in(batch_key, step), (self.batch_size,), 0, examples
                )
            value_fn = functools.partial(objective.value, rows=rows)
            value, grad = jax.value_and_grad(value_fn)(w)
            updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=value_fn)
            return (optax.apply_updates(w, updates), state), None

        def descend(start: Array) -> Array:
            return lax.scan(update, (start, optimizer.init(start)), jnp.arange(self.steps))[0][0]

        if self.restarts:
            offsets = jax.random.ball(start_key, anchor.size, shape=(self.restarts,), dtype=anchor.dtype)
            starts = anchor + self.radius * jnp.pad(offsets, [(1, 0), (0, 0)]).reshape(-1, *anchor.shape)
            ends = jax.vmap(descend)(starts)
            w = ends[jnp.nanargmin(jax.vmap(objective.value)(ends))]
        else:
            w = descend(anchor)

        gap = objective.gap(w, self.radius)
        converged = objective.stable(w) if self.tol is None else gap <= self.tol
        return objective.finish(w, gap, converged, jnp.int32(self.steps))
