"""r at given parameters: once, over runs, over pairs of tasks, and over resamples."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.numerics import norm
from cl_theory._core.programs import program
from cl_theory._core.pytree import T
from cl_theory.tasks import Dataset, Task
from cl_theory.tasks._shapes import check_params
from cl_theory.transfer._landscapes import Landscape, check_convex, landscape
from cl_theory.transfer._search import Radius, distance_to_level, level_at

_RUNS_AT_A_TIME = 64


class Interval(NamedTuple):
    """The two ends of a bracket or of a confidence interval.

    Attributes:
        lower: The lower end.
        upper: The upper end, which may be infinite.

    Example:
        >>> source, target = (cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (0.0, 3.0))
        >>> lower, upper = cl.transfer.rms_radius(source, target, jnp.tile(jnp.array([-1.0, 0.0]), (8, 1)))
        >>> print(lower <= upper <= 1.001 * lower)
        True
    """

    lower: Array
    upper: Array


def radius(source: Task, target: Task, params: ArrayLike, alpha: ArrayLike = 0.5) -> Radius:
    """Bracket r(params; α) between two convex tasks, to a width of 0.1% where the precision allows.

    With ε the excess risks, r(w; α) is the minimum of ‖v − w‖ subject to ε_target(v) ≤ α · ε_source(w). The
    bracket is wider if a `Dataset`'s minimum risk is itself uncertain.

    The (r, α) condition is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        source: The earlier task. For a `Dataset`, the training rows stand for the distribution.
        target: The next task.
        params: Usually the solution of the stage on `source`.
        alpha: Zero or more. A vector of values gives r as a curve against α.

    Returns:
        A `Radius`. Both ends can be differentiated, and `upper` is infinite if no witness can be certified.

    Example:
        >>> source, target = (cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (0.0, 3.0))
        >>> r = cl.transfer.radius(source, target, jnp.array([-1.0, 0.0]), alpha=0.25)
        >>> print(f"{r.lower:.2f} {r.upper:.2f}")
        3.50 3.50
    """
    w, alpha = _check([source, target], params, alpha)
    return _curve(landscape(source), landscape(target), w, alpha)


def rms_radius(source: Task, target: Task, params: ArrayLike, alpha: ArrayLike = 0.5) -> Interval:
    """Bracket √(mean r(w; α)²) over runs, which is the r that the convex bounds need.

    The (r, α) condition is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        source: The earlier task.
        target: The next task.
        params: The parameters of many runs, stacked, such as `results["params"].sel(stage=0)` from a sweep
            with `keep_params=True`.
        alpha: Zero or more, or a vector of such values.

    Returns:
        An `Interval` that holds the root mean square.

    Example:
        >>> source, target = (cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (0.0, 3.0))
        >>> runs = jnp.tile(jnp.array([-1.0, 0.0]), (8, 1))
        >>> print(f"{cl.transfer.rms_radius(source, target, runs, alpha=0.25).upper:.2f}")
        3.50
    """
    ws, alpha = _check([source, target], params, alpha, stacked=True)
    return root_mean_square(landscape(source), landscape(target), ws, alpha)


def radius_matrix(tasks: Sequence[Task], params: ArrayLike, alpha: ArrayLike = 0.5) -> Radius:
    """`radius` for all pairs of tasks.

    The (r, α) condition is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        tasks: Convex tasks, with parameters of one shape.
        params: Parameters for each task, stacked.
        alpha: Zero or more.

    Returns:
        A `Radius` whose entry [i, j] goes from task i, at `params[i]`, to task j.

    Example:
        >>> tasks = [cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (0.0, 3.0)]
        >>> radii = cl.transfer.radius_matrix(tasks, [[-1.0, 0.0], [4.0, 0.0]], alpha=0.25)
        >>> print(jax.device_get(radii.upper).round(1))
        [[0.5 3.5]
         [3.5 0.5]]
    """
    ws, alpha = _check(tasks, params, checks.scalar("alpha", alpha), stacked=True)
    if len(ws) != len(tasks):
        raise ValueError(f"There are {len(tasks)} tasks but {len(ws)} sets of parameters. Give one a task.")
    landscapes = [landscape(task) for task in tasks]
    levels = _stack([level_at(source, w, alpha) for source, w in zip(landscapes, ws, strict=True)], axis=0)
    return _stack(
        [jax.vmap(distance_to_level, (None, 0, 0))(target, ws, levels) for target in landscapes], axis=1
    )


def bootstrap_radius(
    source: Task,
    target: Task,
    params: ArrayLike,
    key: Array,
    alpha: ArrayLike = 0.5,
    *,
    resamples: int = 200,
    level: float = 0.95,
) -> Interval:
    """A percentile interval for r, from resampling the training rows of each `Dataset` among the two tasks.

    It shows how much r depends on the sample. It does not remove the bias of a small one, whose minimum risk
    is too low: that needs many more rows than features.

    The (r, α) condition is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        source: The earlier task.
        target: The next task. At least one of the two must be a `Dataset`.
        params: Usually the solution of the stage on `source`. They are not fitted again.
        key: Decides the resamples.
        alpha: Zero or more, or a vector of such values.
        resamples: Their number.
        level: The interval's coverage.

    Returns:
        An `Interval`, from a quantile of the brackets' lower ends to one of their upper ends.

    Example:
        >>> x, y = [[1.0]] * 4, [2.0, 3.0, 3.0, 4.0]
        >>> source, target = cl.tasks.LinearRegression([0.0]), cl.tasks.Dataset(x, y, x, y, loss="squared")
        >>> lower, upper = cl.transfer.bootstrap_radius(source, target, [-1.0], jax.random.key(0), alpha=0.25)
        >>> print(lower < 3.5 < upper)
        True
    """
    w, alpha = _check([source, target], params, alpha)
    if not any(isinstance(task, Dataset) for task in (source, target)):
        raise ValueError(
            "Neither task is a Dataset, so there is nothing to resample. Use cl.transfer.radius."
        )
    checks.coverage(level)
    keys = jax.random.split(checks.key(key), (checks.whole("resamples", resamples, 2, 1_000_000), 2))
    lower, upper = _resample(source, target, w, alpha, keys)
    tail = (1 - level) / 2
    return Interval(
        jnp.quantile(lower, tail, 0, method="lower"), jnp.quantile(upper, 1 - tail, 0, method="higher")
    )


@program
def _resample(source: Task, target: Task, w: Array, alpha: Array, keys: Array) -> tuple[Array, Array]:
    def resampled(task: Task, key: Array) -> Landscape:
        if not isinstance(task, Dataset):
            return landscape(task)
        rows = len(task.x)
        return landscape(task, jnp.bincount(jax.random.randint(key, (rows,), 0, rows), length=rows))

    return lax.map(
        lambda pair: _curve(resampled(source, pair[0]), resampled(target, pair[1]), w, alpha)[:2], keys
    )


@program
def _curve(source: Landscape, target: Landscape, w: Array, alpha: Array) -> Radius:
    if alpha.ndim:
        return jax.vmap(_curve, (None, None, None, 0))(source, target, w, alpha)
    return distance_to_level(target, w, level_at(source, w, alpha))


@program
def root_mean_square(source: Landscape, target: Landscape, ws: Array, alpha: Array) -> Interval:
    ends = map_runs(lambda w: _curve(source, target, w, alpha)[:2], ws)
    return Interval(*(jnp.apply_along_axis(norm, 0, end) / len(ws) ** 0.5 for end in ends))


@program
def excess_risks(target: Landscape, ws: Array) -> Array:
    return map_runs(lambda w: target.excess(w)[0], ws)


def map_runs(function: Callable[[Array], T], ws: Array) -> T:
    """Map in whole batches. A shorter last batch would be compiled a second time."""
    size = min(len(ws), _RUNS_AT_A_TIME)
    filled = ws[jnp.arange(len(ws) + -len(ws) % size) % len(ws)]
    return jax.tree.map(lambda leaf: leaf[: len(ws)], lax.map(function, filled, batch_size=size))


def _stack(trees: Sequence[T], axis: int) -> T:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *trees)


def _check(
    tasks: Sequence[Task], params: ArrayLike, alpha: ArrayLike, stacked: bool = False
) -> tuple[Array, Array]:
    check_convex(*tasks)
    params = check_params("params", params, tasks, stacked)
    return params, jnp.asarray(checks.non_negative("alpha", checks.finite("alpha", alpha)), params.dtype)
