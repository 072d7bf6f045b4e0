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
from cl_theory.tasks import Score, Task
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

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> matrix = cl.transfer.stage_matrix(curriculum, cl.run(curriculum, jax.random.key(0)))
        >>> print(matrix.untrained, matrix.forward_transfer[1] > 0)
        [0.5 0.5] True
    """

    error: Array
    risk: Array
    untrained: Array
    forgetting: Array
    forward_transfer: Array


class Movement(NamedTuple):
    """What `movement` gives, with one entry a stage.

    Attributes:
        distance: How far the stage moved from its anchor.
        radius: `estimate_radius` at that anchor. The first stage has no task before it, and gets NaN.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> result = cl.run(curriculum, key := jax.random.key(0))
        >>> distance, radius = cl.transfer.movement(curriculum, result, key)
        >>> print(distance > 0, jnp.isnan(radius))
        [ True  True] [ True False]
    """

    distance: Array
    radius: Array


def stage_matrix(curriculum: Curriculum, result: Result) -> StageMatrix:
    """Score the models that `cl.run` gave on all of its curriculum's tasks. This is a pure function.

    Forward transfer is from [Lopez-Paz and Ranzato (2017)](https://arxiv.org/abs/1706.08840), and forgetting
    from [Chaudhry et al. (2018)](https://arxiv.org/abs/1801.10112).

    Args:
        curriculum: The stages.
        result: What one `cl.run` of them returned.

    Returns:
        A `StageMatrix`: the errors and risks, and each task's forgetting and forward transfer.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> cl.transfer.stage_matrix(curriculum, cl.run(curriculum, jax.random.key(0))).error.shape
        (2, 2)
    """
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

    That condition is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        curriculum: The stages.
        result: What one `cl.run` of them returned.
        key: Decides the starts of `estimate_radius`.
        alpha: Zero or more.
        starts: As in `estimate_radius`.
        steps: As in `estimate_radius`.
        learning_rate: As in `estimate_radius`.

    Returns:
        A `Movement`: each stage's distance and radius.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> result = cl.run(curriculum, key := jax.random.key(0))
        >>> cl.transfer.movement(curriculum, result, key).radius.shape
        (2,)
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
def _evaluate(task: Task, models: Params) -> Score:
    return lax.map(task.evaluate, models)
