"""Training a stage with an optax optimiser."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from cl_theory._convex import Fit
from cl_theory._convex.api import check_radius, check_tol
from cl_theory._core import checks, loops
from cl_theory._core.numerics import at_index, select
from cl_theory._core.parameters import Params, is_finite, is_float, trainable, with_trainable
from cl_theory._core.pytree import as_leaf, assign, pytree, static, unchecked
from cl_theory._solvers import base, optimizers
from cl_theory._solvers.judging import Ending, judge, objective_value
from cl_theory._solvers.problem import Pass, Problem, Update
from cl_theory._solvers.table import Batch, Table
from cl_theory._solvers.validation import problem_for
from cl_theory.tasks._base import Task
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import has_plain_loss

if TYPE_CHECKING:
    from cl_theory._curriculum.stage import Stage

_CHECKS = 100


class Best(NamedTuple):
    """The best parameters so far, their validation loss, and the rows on which it was not finite."""

    params: Params
    loss: Array
    failures: Array


class State(NamedTuple):
    """`params` is the point at which the next gradient is taken. With restarts, all is stacked over them."""

    params: Params
    optimizer_state: optax.OptState
    best: Best | None

    @property
    def iterate(self) -> Params:
        """The point that the optimiser has found, which for some is not where it takes its gradients."""
        return with_trainable(self.params, optimizers.answer(self.optimizer_state, trainable(self.params)))

    @property
    def solution(self) -> Params:
        return self.iterate if self.best is None else self.best.params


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
            lowest loss on them. It is checked at the start and after every hundredth of the steps. No earlier
            stage trains on those rows.
        carry_state: Whether the optimiser's state, and so its schedule, goes on from the stage before.
            Otherwise each stage has a fresh one.
        replace: Whether batches are drawn with replacement. False goes through shuffled epochs.
        rate_factor: Multiplies every update, which tunes the learning rate of any optimiser under any
            schedule.
        checkpoint_levels: A gradient through training keeps about levels · steps^(1/levels) states, and
            replays training that many times. More levels take less memory and more time. No result depends on
            it.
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
    tol: ArrayLike | None
    radius: ArrayLike | None
    settings: dict[str, ArrayLike]
    rate_factor: ArrayLike | None
    validation: float | None = static()
    carry_state: bool = static()
    replace: bool = static()
    checkpoint_levels: int = static()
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
        rate_factor: ArrayLike | None = None,
        checkpoint_levels: int = base.CHECKPOINT_LEVELS,
        **settings: object,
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
            carry_state=bool(carry_state),
            replace=bool(replace),
            rate_factor=None if rate_factor is None else as_leaf(checks.size("rate_factor", rate_factor)),
            checkpoint_levels=checks.whole("checkpoint_levels", checkpoint_levels, 1, 8),
            _options=tuple((name, value) for name, value in settings.items() if name not in leaves),
        )
        made = self.optimizer(**settings) if callable(optimizer) else optimizer
        if not all(callable(getattr(made, name, None)) for name in ("init", "update")):
            raise ValueError(f"{optimizer!r} is not an optax optimiser. Pass one such as optax.adam(0.01).")

    def init(self, problem: Problem) -> State:
        """As a `Trainer`: the first state."""
        if not self.restarts:
            return self._init(problem, problem.start)
        centre, unravel = ravel_pytree(trainable(problem.anchor))
        key, shape = jax.random.split(problem.key)[1], (self.restarts,)
        others = centre + self.radius * jax.random.ball(key, centre.size, shape=shape, dtype=centre.dtype)
        starts = jnp.concatenate([ravel_pytree(trainable(problem.start))[0][None], others])
        return jax.vmap(lambda start: self._init(problem, with_trainable(problem.start, unravel(start))))(
            starts
        )

    def advance(self, problem: Problem, state: State, update: Update) -> tuple[State, Pass]:
        """As a `Trainer`: the state after one step of the optimiser."""
        if not self.restarts:
            return self._advance(problem, update, state)
        state, seen = jax.vmap(functools.partial(self._advance, problem, update))(state)
        return state, at_index(seen, 0)

    def solution(self, problem: Problem, state: State) -> Params:
        """As a `Trainer`: the latest parameters, or with `validation` the best."""
        return self._chosen(problem, state).solution

    def fit(self, task: Task, batch: Batch, anchor: Params, mu: Array, key: Array) -> Fit:
        """As a `Solver`: take all the steps on these examples."""
        problem = problem_for(self, Table.of(task, batch), anchor, mu, key)
        return Fit(*base.finish(self, problem, base.train(self, problem))[:3], jnp.int32(self.steps))

    def check(self, stage: "Stage") -> None:
        """Raise `ValueError` if the stage has no gap to meet `tol`, or no rows for validation."""
        plain = (
            all(map(has_plain_loss, members(stage.task))) and len({t.loss for t in members(stage.task)}) == 1
        )
        if self.tol is not None and (not plain or stage.strengths is not None or stage.source is not None):
            raise ValueError(
                "Descent has no gap for a network, a robust loss, several losses, strengths or a source, so "
                "it cannot meet tol. Leave it out."
            )
        if self.validation and (n := next(n for n in stage.sizes[::-1] if n)) < 2:
            raise ValueError(f"A stage with n = {n} has no rows to spare for validation. Raise n.")
        if self.restarts and (stage.sampler is not None or stage.source is not None):
            raise ValueError("Restarts cannot share one sampler or source. Leave out one or the other.")

    def _any_length(self) -> "Descent":
        """Its updates go by the problem's number of steps, so its own can stay out of a program."""
        return unchecked(self, steps=0)

    def _faster(self, factor: ArrayLike) -> "Descent":
        """By its own setting if it has one, since an optimiser may also use that for more than its step."""
        if "learning_rate" in self.settings:
            return unchecked(
                self, settings=self.settings | {"learning_rate": factor * self.settings["learning_rate"]}
            )
        return unchecked(self, rate_factor=factor * (1.0 if self.rate_factor is None else self.rate_factor))

    def _carry_like(self, params: Params) -> optax.OptState:
        return optimizers.state_like(self, params)

    def _can_go_on_from(self, other: object, params: Params) -> bool:
        return (
            isinstance(other, Descent) and not other.restarts and optimizers.share_state(other, self, params)
        )

    def _init(self, problem: Problem, start: Params) -> State:
        w, carried = trainable(start), problem._carried
        state = optimizers.made(self, problem.anchor).init(w)
        optimizers.check(state, in_ball=self.radius is not None)
        if carried is not None:
            # A ball's own state holds its centre, which has moved.
            carried = carried if self.radius is None else (carried[0], state[1])
            w, state = select(problem._fresh, (w, state), (optimizers.resumed(carried, w), carried))
        best = None if problem._validation is None else Best(start, *problem._validation.loss(start))
        return State(with_trainable(start, w), state, best)

    def _advance(self, problem: Problem, update: Update, state: State) -> tuple[State, Pass]:
        def objective(w: Params, seen: Pass | None = None) -> tuple[Array, Pass]:
            return update.objective(with_trainable(state.params, w), seen)

        w, before = trainable(state.params), state.optimizer_state
        (value, seen), grad = jax.value_and_grad(objective, has_aux=True)(w)
        extra = optimizers.extra_arguments(before, value, grad, lambda w: objective(w, seen)[0])
        optimizer = optimizers.made(self, problem.anchor)
        updates, after = optimizer.update(*optimizers.differentiable(grad, before), w, **extra)
        state = State(with_trainable(seen.params, optax.apply_updates(w, updates)), after, state.best)
        if (validation := problem._validation) is None or state.best is None:
            return state, seen

        def check(best: Best) -> Best:
            params = state.iterate
            now = Best(params, *validation.loss(params))
            # With no row to go by, there is no reason to stop early.
            lower = (now.loss < best.loss) | (best.loss == jnp.inf)
            better = (now.failures < best.failures) | ((now.failures == best.failures) & lower)
            return select(better & is_finite(params), now, best)

        made = update.number + 1
        due = (made % jnp.maximum(problem.steps // _CHECKS, 1) == 0) | (made % problem.steps == 0)
        return state._replace(best=loops.cond(due, check, lambda best: best, state.best)), seen

    def _chosen(self, problem: Problem, state: State) -> State:
        if not self.restarts:
            return state
        values = jax.vmap(lambda each: objective_value(problem, each.solution))(state)
        return at_index(state, jnp.nanargmin(values))

    def _finish(self, problem: Problem, state: State) -> Ending:
        state = self._chosen(problem, state)
        ending = judge(problem, state.solution, state.iterate, self.radius, self.tol)
        if state.best is None:
            return ending._replace(carry=state.optimizer_state)
        # The restored weights are sound, but moments that blew up would stop or wreck the next stage.
        fresh = optimizers.made(self, problem.anchor).init(trainable(ending.params))
        revived = jax.tree.map(
            lambda new, old: jnp.where(ending.diverged, new, old) if is_float(old) else old,
            fresh,
            state.optimizer_state,
        )
        return ending._replace(carry=revived)
