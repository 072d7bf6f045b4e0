"""One stage of `run` with `Descent`, driven from the host so that it can be stopped and resumed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex import Fit
from cl_theory._core.parameters import Params, float_type
from cl_theory._curriculum.prepare import Sharing, prepare
from cl_theory._curriculum.stage import Stage
from cl_theory._curriculum.step import Step, solver_key
from cl_theory._runtime.checkpoints import Checkpoints
from cl_theory._solvers import descent_steps
from cl_theory._solvers.descent_steps import Progress

_STEPS_A_CALL = 20  # Short enough for a progress bar and for Ctrl-C.


def train_stage(
    stage: Stage,
    anchor: Params,
    key: Array,
    position: int,
    advance: Callable[[int], None],
    checkpoint: tuple[Checkpoints, str, int] | None = None,
) -> Fit:
    """What `run` gives for this stage, which names its own `Descent`, at this position.

    `advance` hears of all steps taken. `checkpoint` is a store, a name in it, and the steps between saves.
    """
    (step,) = prepare([stage], None, Sharing(1.0, 0.0))
    steps = step.solver.steps  # type: ignore[union-attr]
    sample, done, progress = _draw(step, key, position), 0, _begin(step, anchor)
    store, name, every = checkpoint or (None, "", steps)
    if store is not None:
        done, progress = store.latest(name, progress)
    while done < steps:
        until = min(done + _STEPS_A_CALL, (done // every + 1) * every, steps)
        progress = _advance(step, sample, anchor, progress, solver_key(key, position), done, until)
        jax.block_until_ready(progress)
        if store is not None and (until == steps or until % every == 0):
            store.save(name, until, progress)
        advance(until - done)
        done = until
    return _judge(step, sample, anchor, descent_steps.solution(progress))


_draw = jax.jit(Step.draw)


def _objective(step: Any, sample: Any, anchor: Params) -> Any:
    mu = jnp.asarray(step.mu, float_type(anchor))
    return descent_steps.objective_of(step.solver, step.task, step.batch(sample, anchor), anchor, mu)


@jax.jit
def _begin(step: Any, anchor: Params) -> Progress:
    return descent_steps.begin(step.solver, anchor)


@jax.jit
def _advance(
    step: Any, sample: Any, anchor: Params, progress: Progress, key: Array, first: int, last: int
) -> Progress:
    return descent_steps.advance(step.solver, _objective(step, sample, anchor), progress, key, first, last)


@jax.jit
def _judge(step: Any, sample: Any, anchor: Params, params: Params) -> Fit:
    objective = _objective(step, sample, anchor)  # The caller tells a collapse apart by itself.
    return objective.finish(params, jnp.nan, objective.stable(params), step.solver.steps)
