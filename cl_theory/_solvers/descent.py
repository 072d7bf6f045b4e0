"""Training a stage with an optax optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from cl_theory import _checks
from cl_theory._pytree import as_leaf, assign, pytree, static
from cl_theory._solve import Fit
from cl_theory._solve.api import check_radius, check_tol
from cl_theory._solvers.base import Batch
from cl_theory._solvers.objective import StageObjective
from cl_theory._weights import Params, trainable, with_trainable
from cl_theory.optim import project_to_anchor
from cl_theory.tasks._base import Task, has_plain_loss

_PROBE_ROWS = 256  # Enough to tell a diverged network, at the cost of a step or two.


class Progress(NamedTuple):
    """Where a descent has got to."""

    params: Params
    optimizer_state: optax.OptState


@pytree
class Descent:
    """Train each stage for a fixed number of steps, from its anchor, with a fresh optimiser state.

    The optimiser sees the gradient of the whole objective, so give it no anchor of its own. It also gets
    `value`, `grad` and `value_fn`, which line searches need. μ may be zero. The gap is NaN
    for a non-linear model, for a robust loss, and for μ = 0 without a radius.

    Args:
        optimizer: An optax optimiser, or a function such as `optax.adam` that makes one from `settings`.
        steps: The number of updates in each stage.
        batch_size: Examples an update, drawn with replacement. None uses all of them.
        tol: The gap that counts as converged. None asks only that the stage does not diverge, that is,
            end with an objective that is not finite or is more than double the anchor's (and, for a
            non-linear model, double that of predicting zero).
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

    def fit(self, task: Task, batch: Batch, anchor: Params, mu: Array, key: Array) -> Fit:
        objective = self.objective(task, batch, anchor, mu)

        def descend(start: Params) -> Params:
            return self.advance(objective, self.begin(start), key, 0, self.steps).params

        if not self.restarts:
            return self.judge(objective, descend(anchor))
        centre, unravel = ravel_pytree(trainable(anchor))
        offsets = jax.random.ball(
            jax.random.split(key)[1], centre.size, shape=(self.restarts,), dtype=centre.dtype
        )
        starts = centre + self.radius * jnp.pad(offsets, [(1, 0), (0, 0)])
        ends = jax.vmap(lambda start: descend(with_trainable(anchor, unravel(start))))(starts)
        best = jnp.nanargmin(jax.vmap(objective.value)(ends))
        return self.judge(objective, jax.tree.map(lambda leaf: leaf[best], ends))

    # `fit` in pieces, for a driver that stops between them to write checkpoints.

    def objective(self, task: Task, batch: Batch, anchor: Params, mu: Array) -> StageObjective:
        cheap = self.batch_size is None or has_plain_loss(task)
        return StageObjective(
            task, batch, anchor, mu, None if cheap else max(self.batch_size or 0, _PROBE_ROWS)
        )

    def begin(self, params: Params) -> Progress:
        return Progress(params, self._made(params).init(trainable(params)))

    def advance(
        self, objective: StageObjective, progress: Progress, key: Array, first: ArrayLike, last: ArrayLike
    ) -> Progress:
        """Take the steps from `first` up to `last`. Each one's draws depend only on its number."""
        optimizer = self._made(objective.anchor)
        batch_key, _, model_key = jax.random.split(key, 3)

        def update(step: Array, progress: Progress) -> Progress:
            (params, state), rows = progress, None
            if self.batch_size is not None:
                draw = jax.random.fold_in(batch_key, step)
                rows = jax.random.randint(draw, (self.batch_size,), 0, objective.examples)

            def forward(w: Any) -> tuple[Array, Params]:
                return objective.penalised(
                    with_trainable(params, w), rows, jax.random.fold_in(model_key, step)
                )

            w = trainable(params)
            (value, params), grad = jax.value_and_grad(forward, has_aux=True)(w)
            updates, state = optimizer.update(
                grad, state, w, value=value, grad=grad, value_fn=lambda w: forward(w)[0]
            )
            return Progress(with_trainable(params, optax.apply_updates(w, updates)), state)

        return lax.fori_loop(first, last, update, progress)

    def judge(self, objective: StageObjective, params: Params) -> Fit:
        gap = objective.gap(params, self.radius)
        converged = objective.stable(params) if self.tol is None else gap <= self.tol
        return objective.finish(params, gap, converged, jnp.int32(self.steps))

    def check(self, stage: Any) -> None:
        if self.tol is not None and not has_plain_loss(stage.task):
            raise ValueError(
                "Descent has no gap for a network or a robust loss, so it cannot meet tol. Leave it out."
            )

    def _made(self, anchor: Params) -> optax.GradientTransformationExtraArgs:
        made = self.optimizer
        made = made(**self.settings, **dict(self.options)) if callable(made) else made
        made = made.gradient_transformation() if isinstance(made, optax.MultiSteps) else made
        if self.radius is not None:
            made = optax.chain(made, project_to_anchor(self.radius, trainable(anchor)))
        return optax.with_extra_args_support(made)
