"""Auto-PGD: ascent with momentum, and a step that halves when progress stalls."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.numerics import per_row
from cl_theory.attacks._region import Bounds, Region, make_region
from cl_theory.attacks._victim import Attempt, Logits, Objective, Victim, log_odds, logit_ratio, make_victim

_LOSSES = {"cross_entropy": log_odds, "dlr": logit_ratio}
_NEW_STEP = 0.75  # The share of a move that is not momentum.
_ENOUGH_RISES = 0.75  # The share of steps between two reviews that must raise the objective.


class _Path(NamedTuple):
    """The last two points, and all else one entry an example."""

    x: Array
    before: Array
    value: Array
    length: Array
    rises: Array
    halved: Array
    reviewed: Array  # The best value at the last review.
    best: Attempt
    best_gradient: Array


def apgd(
    logits: Logits,
    x: ArrayLike,
    y: ArrayLike,
    key: Array,
    budget: ArrayLike,
    norm: str = "linf",
    steps: int = 100,
    bounds: Bounds = (0.0, 1.0),
    *,
    loss: str = "cross_entropy",
) -> Array:
    """Auto-PGD (Croce and Hein, 2020), which needs no step size.

    Args:
        steps: The number of steps, from one random start.
        loss: "cross_entropy", or "dlr", which ignores the scale of the scores and needs three classes.
    """
    if loss not in _LOSSES:
        raise ValueError(f"Unknown loss {loss!r}. Use 'cross_entropy' or 'dlr'.")
    region = make_region(x, budget, norm, bounds)
    victim, classes = make_victim(logits, region.centre, y)
    if loss == "dlr" and classes < 3:
        raise ValueError("The DLR loss needs three classes, and the model has two. Use loss='cross_entropy'.")
    return victim.undergo(_apgd, region, checks.key(key), checks.whole("steps", steps, 1), _LOSSES[loss])


@functools.partial(jax.jit, static_argnums=(3, 4))
def _apgd(victim: Victim, region: Region, key: Array, steps: int, objective: Objective) -> Array:
    return victim.attempt(objective, region.centre).or_better(adapt(victim, objective, region, key, steps)).x


def adapt(victim: Victim, objective: Objective, region: Region, key: Array, steps: int) -> Attempt:
    """The best point on one path."""

    def step(path: _Path, plan: tuple[Array, Array]) -> tuple[_Path, None]:
        since_review, share = plan
        now, gradient = victim.attempt_and_gradient(objective, path.x)
        best, rises = path.best.or_better(now), path.rises + (now.value > path.value)
        best_gradient = _where(best.value != path.best.value, gradient, path.best_gradient)

        review = since_review > 0
        stalled = (rises < _ENOUGH_RISES * since_review) | (~path.halved & (best.value <= path.reviewed))
        halve = review & stalled
        x, gradient = _where(halve, best.x, path.x), _where(halve, best_gradient, gradient)
        length = jnp.where(halve, path.length / 2, path.length)

        aim = region.step(x, gradient, per_row(length, x))
        moved = region.project(x + share * (aim - x) + (1 - share) * (x - path.before))
        halved, reviewed = jnp.where(review, halve, path.halved), jnp.where(review, best.value, path.reviewed)
        rises = jnp.where(review, 0, rises)
        return _Path(moved, x, now.value, length, rises, halved, reviewed, best, best_gradient), None

    x = region.random_point(key)
    zero, no = jnp.zeros(len(x), x.dtype), jnp.zeros(len(x), bool)
    nothing = Attempt(x, zero - jnp.inf, no)
    start = _Path(x, x, zero + jnp.inf, zero + 2 * region.budget, zero, ~no, zero, nothing, jnp.zeros_like(x))
    shares = jnp.full(steps + 1, _NEW_STEP, x.dtype).at[0].set(1)
    return lax.scan(step, start, (jnp.asarray(_reviews(steps)), shares))[0].best


def _reviews(steps: int) -> np.ndarray:
    """At each step that reviews the step size, the steps since the last review. Elsewhere zero."""
    since, at, percent = np.zeros(steps + 1, np.int32), 0, 22
    while (gap := max(percent * steps // 100, 1)) + at <= steps:
        at, percent = at + gap, max(percent - 3, 6)
        since[at] = gap
    return since


def _where(chosen: Array, new: Array, old: Array) -> Array:
    return jnp.where(per_row(chosen, old), new, old)
