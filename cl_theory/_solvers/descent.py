"""Training a stage with an optax optimiser."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from cl_theory._convex import Fit
from cl_theory._convex.api import check_radius, check_tol
from cl_theory._core import checks
from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params, trainable, with_trainable
from cl_theory._core.pytree import as_leaf, assign, pytree, static
from cl_theory._solvers.base import Batch
from cl_theory._solvers.batches import Source
from cl_theory._solvers.descent_steps import Descending, State, hold_out
from cl_theory.tasks._base import Task
from cl_theory.tasks._objective import has_plain_loss

_CHECKS = 100


@pytree
class Descent:
    """Train each stage for a fixed number of steps, from its anchor.

    The optimiser sees the gradient of the whole objective, so give it no anchor of its own. It also gets
    what line searches, SAM and Sophia need, and a schedule-free one ends at its averaged iterate. μ may be
    zero. The gap is NaN for a non-linear model, for a robust loss, and for μ = 0 without a radius.

    Args:
        optimizer: An optax optimiser, or a function such as `optax.adam` that makes one from `settings`.
        steps: The number of updates in each stage.
        batch_size: Examples an update. None uses all of them.
        tol: The gap that counts as converged. None asks only that the stage does not diverge, that is,
            end with an objective that is not finite or is more than double the anchor's (and, for a
            non-linear model, double that of predicting zero). Nor may a network collapse: give every
            training row one class, firmly or whatever its input, though the labels differ. Nor may a
            sampler keep no row in most updates.
        radius: Projects each update onto the ball of this radius around the anchor.
        restarts: Extra descents, vectorised, from random points of the ball. The one that ends with the
            lowest objective is kept. For a non-convex model this only approximates the best in the ball.
        validation: Early stopping: hold out this share of the stage's rows, and keep the parameters with the
            lowest loss on them. It is checked at the start and after every hundredth of the steps.
        carry_state: Whether the optimiser's state, and so its schedule, goes on from the stage before.
            Otherwise each stage has a fresh one.
        replace: Whether batches are drawn with replacement. False goes through shuffled epochs.
        **settings: Arguments for `optimizer`. Floats are leaves, so a sweep over them compiles once.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> solver = cl.Descent(optax.adam, steps=10, batch_size=8, learning_rate=0.1)
        >>> print(cl.run(curriculum, jax.random.key(0), solver).converged)
        [ True  True]
    """

    optimizer: Any = static()
    steps: int = static()
    batch_size: int | None = static()
    restarts: int = static()
    tol: Any
    radius: Any
    settings: dict[str, Any]
    # These three are None at their defaults, which keeps them out of a store's digests.
    validation: float | None = static()
    carry_state: bool | None = static()
    replace: bool | None = static()
    _interval: Any
    _options: tuple[tuple[str, Any], ...] = static()

    def __init__(
        self,
        optimizer: optax.GradientTransformation | Callable[..., optax.GradientTransformation],
        steps: int = 1000,
        *,
        batch_size: int | None = None,
        tol: float | None = None,
        radius: ArrayLike | None = None,
        restarts: int = 0,
        validation: float | None = None,
        carry_state: bool = False,
        replace: bool = True,
        **settings: Any,
    ) -> None:
        radius, steps = as_leaf(check_radius(radius)), checks.whole("steps", steps, 1)
        if restarts and (radius is None or (not checks.is_traced(radius) and radius == jnp.inf)):
            raise ValueError("Restarts begin at random points of a ball. Give a finite radius too.")
        if restarts and carry_state:
            raise ValueError("Restarts leave no one state to carry. Leave out restarts or carry_state.")
        if validation is not None and not 0 <= checks.size("validation", validation) < 1:
            raise ValueError(f"validation is {validation}. Pass a share of the rows below 1, such as 0.1.")
        if settings and not callable(optimizer):
            raise ValueError(
                f"This optimiser is already made, so it cannot take {', '.join(settings)}. "
                "Pass the function that makes it, as in Descent(optax.adam, learning_rate=0.01)."
            )
        leaves = [name for name, value in settings.items() if isinstance(value, float | np.floating | Array)]
        assign(
            self,
            optimizer=optimizer,
            steps=steps,
            batch_size=None if batch_size is None else checks.whole("batch_size", batch_size, 1),
            restarts=checks.whole("restarts", restarts, 0, 100_000),
            tol=as_leaf(check_tol(tol)),
            radius=radius,
            settings={name: as_leaf(checks.scalar(name, settings[name])) for name in leaves},
            validation=float(validation) if validation else None,
            carry_state=True if carry_state else None,
            replace=None if replace else False,
            _interval=max(steps // _CHECKS, 1) if validation else None,
            _options=tuple((name, value) for name, value in settings.items() if name not in leaves),
        )
        made = self.optimizer(**settings) if callable(optimizer) else optimizer
        if not all(callable(getattr(made, name, None)) for name in ("init", "update")):
            raise ValueError(f"{optimizer!r} is not an optax optimiser. Pass one such as optax.adam(0.01).")

    def fit(self, task: Task, batch: Batch, anchor: Params, mu: Array, key: Array) -> Fit:
        """Take all the steps from the anchor, and from any restarts."""
        source, held = Source(task, batch, jnp.sum(batch.weights > 0), self.batch_size), None
        if self.validation:
            source, held = hold_out(source, self.validation, source.examples, len(batch.x))
        descending = Descending(self, (source,), key, held_out=held)

        def descend(start: Params) -> State:
            return descending.advance(descending.begin(start, anchor, mu), 0, self.steps)

        if not self.restarts:
            return descending.finish(descend(anchor))
        centre, unravel = ravel_pytree(trainable(anchor))
        offsets = jax.random.ball(
            jax.random.split(key)[1], centre.size, shape=(self.restarts,), dtype=centre.dtype
        )
        starts = centre + self.radius * jnp.pad(offsets, [(1, 0), (0, 0)])
        ends = jax.vmap(lambda start: descend(with_trainable(anchor, unravel(start))))(starts)
        best = jnp.nanargmin(jax.vmap(lambda end: descending.objective(end).value(end.solution))(ends))
        return descending.finish(at_index(ends, best))

    def check(self, stage: Any) -> None:
        """Raise `ValueError` if the stage has no gap to meet `tol`, or no rows for validation."""
        if self.tol is not None and (not has_plain_loss(stage.task) or stage.strengths is not None):
            raise ValueError(
                "Descent has no gap for a network, a robust loss or strengths, so it cannot meet tol. Leave "
                "it out."
            )
        if self.validation and stage.n < 2:
            raise ValueError(f"A stage with n = {stage.n} has no rows to spare for validation. Raise n.")


@pytree
class _AnyLength(Descent):
    steps: Any  # No longer static.


def any_length(solver: Any) -> Any:
    """A `Descent` whose program serves any number of steps, but has no reverse derivative. Others stay."""
    if type(solver) is not Descent:
        return solver
    result = object.__new__(_AnyLength)
    assign(result, **vars(solver))
    return result


def with_steps(solver: Descent, steps: int) -> Descent:
    """It validates as often as before."""
    longer = copy.copy(solver)
    assign(longer, steps=checks.whole("The number of updates", steps, 1))
    return longer


def is_stepwise(solver: Any) -> bool:
    """Whether a driver can take its steps one by one. Any other solver trains a stage in one piece."""
    return isinstance(solver, Descent) and type(solver).fit is Descent.fit and not solver.restarts
