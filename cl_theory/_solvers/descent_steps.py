"""`Descent.fit` in pieces, so that a driver can stop between them to write checkpoints."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from cl_theory._convex import Fit
from cl_theory._core import loops
from cl_theory._core.parameters import Params, trainable, with_trainable
from cl_theory._solvers import optimizers
from cl_theory._solvers.base import Batch
from cl_theory._solvers.objective import StageObjective
from cl_theory.optim import project_to_anchor
from cl_theory.tasks._base import Task, has_plain_loss

_PROBE_ROWS = 256  # Enough to tell a diverged network, at the cost of a step or two.


class Progress(NamedTuple):
    """Where a descent has got to."""

    params: Params
    optimizer_state: optax.OptState


def objective_of(solver: Any, task: Task, batch: Batch, anchor: Params, mu: Array) -> StageObjective:
    cheap = solver.batch_size is None or has_plain_loss(task)
    return StageObjective(
        task, batch, anchor, mu, None if cheap else max(solver.batch_size or 0, _PROBE_ROWS)
    )


def begin(solver: Any, params: Params) -> Progress:
    state = _made(solver, params).init(trainable(params))
    optimizers.check(state, in_ball=solver.radius is not None)
    return Progress(params, state)


def solution(progress: Progress) -> Params:
    params, state = progress
    return with_trainable(params, optimizers.answer(state, trainable(params)))


def advance(
    solver: Any, objective: StageObjective, progress: Progress, key: Array, first: ArrayLike, last: ArrayLike
) -> Progress:
    """Take the steps from `first` up to `last`. Each one's draws depend only on its number."""
    optimizer = _made(solver, objective.anchor)
    batch_key, _, model_key = jax.random.split(key, 3)

    def update(step: Array, progress: Progress) -> Progress:
        (params, state), rows = progress, None
        if solver.batch_size is not None:
            draw = jax.random.fold_in(batch_key, step)
            rows = jax.random.randint(draw, (solver.batch_size,), 0, objective.examples)

        def forward(w: Any) -> tuple[Array, Params]:
            return objective.penalised(with_trainable(params, w), rows, jax.random.fold_in(model_key, step))

        w = trainable(params)
        (value, params), grad = jax.value_and_grad(forward, has_aux=True)(w)
        extra = optimizers.extra_arguments(state, value, grad, lambda w: forward(w)[0])
        updates, state = optimizer.update(*optimizers.differentiable(grad, state), w, **extra)
        return Progress(with_trainable(params, optax.apply_updates(w, updates)), state)

    return loops.fori_loop(first, last, update, progress)


def judge(solver: Any, objective: StageObjective, params: Params) -> Fit:
    gap = objective.gap(params, solver.radius)
    sound = objective.stable(params) & ~objective.collapsed(params)
    converged = sound if solver.tol is None else gap <= solver.tol
    return objective.finish(params, gap, converged, jnp.int32(solver.steps))


def _made(solver: Any, anchor: Params) -> optax.GradientTransformationExtraArgs:
    made = solver.optimizer
    made = made(**solver.settings, **dict(solver._options)) if callable(made) else made
    if isinstance(getattr(made.update, "__self__", None), optax.MultiSteps):
        made = optax.GradientTransformationExtraArgs(made.init, made.update)  # Its own class drops them.
    if solver.radius is not None:
        made = optax.chain(made, project_to_anchor(solver.radius, trainable(anchor)))
    return optax.with_extra_args_support(made)
