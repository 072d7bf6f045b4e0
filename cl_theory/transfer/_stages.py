"""What one run's stages did to each other: transfer, forgetting, and how far each had to move."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.result import Result
from cl_theory.tasks import Task
from cl_theory.transfer._estimate import estimate_radius


class StageMatrix(NamedTuple):
    """Every stage's model on every stage's task.

    Attributes:
        error: `error[i, j]` is that of the model after stage i on the task of stage j.
        risk: The same for the expected loss.
        untrained: The error of the first anchor on each task.
        forgetting: For each task, the last model's error less the least that a model had from that task's
            own stage until the one before the last. It is NaN for the last task.
        forward_transfer: For each task, the untrained error less that of its anchor: what the earlier stages
            gave it before it saw an example. It is NaN for the first task.
    """

    error: Array
    risk: Array
    untrained: Array
    forgetting: Array
    forward_transfer: Array


class Movement(NamedTuple):
    """For each stage, the distance that it moved from its anchor, and `estimate_radius` at that anchor."""

    distance: Array
    radius: Array


def stage_matrix(curriculum: Curriculum, result: Result) -> StageMatrix:
    """Score the models that `cl.run` gave on all of its curriculum's tasks. This is a pure function."""
    models, count = _models(curriculum, result), len(curriculum)
    scores = [_evaluate(stage.task, models) for stage in curriculum]
    error, risk = (
        jnp.stack([getattr(score, name) for score in scores], axis=1) for name in ("error", "risk")
    )
    untrained, trained = error[0], error[1:]
    stage, task = jnp.arange(count)[:, None], jnp.arange(count)
    best = jnp.min(jnp.where((stage >= task) & (stage < count - 1), trained, jnp.inf), axis=0)
    forgetting = (trained[-1] - best).at[-1].set(jnp.nan)
    forward = (untrained - jnp.diagonal(error[:-1])).at[0].set(jnp.nan)
    return StageMatrix(trained, risk[1:], untrained, forgetting, forward)


def movement(
    curriculum: Curriculum,
    result: Result,
    key: Array,
    alpha: ArrayLike = 0.5,
    *,
    starts: int | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
) -> Movement:
    """How far each stage moved, beside how far the (r, α) condition says that it had to.

    The first stage has no task before it, so its radius is NaN. The keywords are `estimate_radius`'s.
    """
    models, tasks = _models(curriculum, result), [stage.task for stage in curriculum]
    options: dict[str, Any] = {"starts": starts, "steps": steps, "learning_rate": learning_rate}
    radii = [jnp.full_like(result.anchor_distance[0], jnp.nan)]
    for index in range(1, len(tasks)):
        anchor, draw = at_index(models, index), jax.random.fold_in(key, index)
        radii.append(
            estimate_radius(tasks[index - 1], tasks[index], anchor, draw, alpha, **options).upper_estimate
        )
    return Movement(result.anchor_distance, jnp.stack(radii))


def _models(curriculum: Curriculum, result: Result) -> Params:
    """The first anchor and each stage's solution, stacked."""
    if not isinstance(result, Result) or result.error.shape != (len(check_curriculum(curriculum)),):
        raise ValueError("The result does not fit this curriculum. Pass what one cl.run of it returned.")
    return jax.tree.map(
        lambda first, rest: jnp.concatenate([first[None], rest]), result.init, result.stage_params
    )


@jax.jit
def _evaluate(task: Task, models: Params) -> Any:
    return lax.map(task.evaluate, models)
