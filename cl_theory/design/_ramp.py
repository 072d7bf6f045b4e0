"""A curriculum that moves one number of a task in even steps."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.choices import Mu
from cl_theory.tasks import Task
from cl_theory.tasks._base import Wrapper, check_task, rewrapped

MAX_STAGES = 10_000


def ramp(
    task: Task,
    parameter: str,
    stages: int,
    n: int,
    mu: Mu | Sequence[Mu] | None = None,
    *,
    start: ArrayLike = 0.0,
    first_mu: Mu | None = None,
) -> Curriculum:
    """Reach `task` by moving one of its parameters: stage t of T has start + (final − start)·t/T.

    With `parameter="budget"` this is the adversarial curriculum of
    [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        task: The last stage's task. The parameter may also belong to a task that it wraps.
        parameter: The name of a field that holds numbers, such as "budget", "noise" or "angle". One that
            is declared as `int` is rounded at each stage.
        stages: T.
        n: Each stage's examples.
        mu: Each stage's μ. None is `cl.Stage`'s default.
        start: The value one step before the first stage.
        first_mu: The first stage's μ, if it differs. Zero frees a network from its random weights.

    Returns:
        A `Curriculum` of T stages.

    Example:
        >>> task = cl.tasks.Adversarial(cl.tasks.GaussianMixture(dim=10), budget=0.3)
        >>> print([round(stage.task.budget, 2) for stage in cl.design.ramp(task, "budget", 3, n=100)])
        [0.1, 0.2, 0.3]
    """
    check_task(task)
    stages, start = checks.whole("stages", stages, 1, MAX_STAGES), checks.finite("start", start)
    shares = [t / stages for t in range(1, stages + 1)]
    tasks = [_moved(task, parameter, start, share, []) for share in shares]
    return Curriculum(
        Stage(task, n, each) for task, each in zip(tasks, strengths(mu, first_mu, stages), strict=True)
    )


def strengths(mu: Any, first_mu: Any, stages: int) -> list[Any]:
    return [mu if first_mu is None else first_mu] + [mu] * (stages - 1)


def _moved(task: Any, parameter: str, start: Any, share: float, seen: list[str]) -> Task:
    fields = dataclasses.fields(task) if dataclasses.is_dataclass(task) else ()
    accepted = inspect.signature(type(task)).parameters
    values = {field.name: getattr(task, field.name) for field in fields if field.name in accepted}
    fixed = [field.name for field in fields if field.metadata.get("static")]
    numeric = [
        n for n, v in values.items() if n not in fixed and (isinstance(v, int | float) or hasattr(v, "dtype"))
    ]
    if parameter in numeric:
        value = values[parameter] if share == 1 else start + (values[parameter] - start) * share
        # The value cannot tell, since people write noise=1 for a real number.
        if any(field.name == parameter and field.type in (int, "int") for field in fields):
            value = jnp.round(value).astype(int) if checks.is_traced(value) else round(float(value))
        # Going through the constructor checks the new value.
        return type(task)(**values | {parameter: value})
    if isinstance(task, Wrapper):
        return rewrapped(task, _moved(task.task, parameter, start, share, seen + numeric))
    raise ValueError(
        f"The task has no number called {parameter!r} to ramp. Choose one of: {', '.join(seen + numeric)}."
    )
