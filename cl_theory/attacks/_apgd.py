"""Auto-PGD: ascent with momentum, and a step that halves when progress stalls."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.numerics import per_row, select_rows
from cl_theory.attacks._region import Bounds, Region, make_region
from cl_theory.attacks._victim import Attempt, Logits, Objective, Victim, log_odds, logit_ratio, make_victim

_LOSSES = {"cross_entropy": log_odds, "dlr": logit_ratio}
_GRADIENT_WEIGHT = 0.75  # The share of a move that is not momentum.
_MIN_INCREASES = 0.75  # The share of steps between two checkpoints that must raise the objective.


class _State(NamedTuple):
    """The last two points, and all else one entry an example."""

    x: Array
    before: Array
    value: Array
    length: Array
    increases: Array
    halved: Array
    checkpoint_value: Array  # The best value at the last checkpoint.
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
    """Auto-PGD: ascent with momentum, whose step starts at 2·budget and halves when progress stalls.

    See [Croce and Hein (2020)](https://arxiv.org/abs/2003.01690).

    Args:
        logits: Maps a batch of inputs to class scores, or for two classes to one score each.
        x: The inputs.
        y: Their classes.
        key: Decides the start.
        budget: The radius of the ball around each input.
        norm: "linf" or "l2".
        steps: The number of steps, from one random start.
        bounds: The range of an input's entries, or None for no limits.
        loss: "cross_entropy", or "dlr", which ignores the scale of the scores and needs three classes.

    Returns:
        The best inputs found, as by `pgd`, shaped like `x`.

    Example:
        >>> logits = jax.tree_util.Partial(jnp.inner, jnp.array([1.0, -1.0]))
        >>> x, y = jnp.array([[0.6, 0.4], [0.9, 0.1]]), jnp.array([1, 1])
        >>> attacked = cl.attacks.apgd(logits, x, y, jax.random.key(0), budget=0.2)
        >>> print(jax.device_get(logits(attacked)).round(2))
        [-0.2  0.4]
    """
    if loss not in _LOSSES:
        raise ValueError(f"Unknown loss {loss!r}. Use 'cross_entropy' or 'dlr'.")
    region = make_region(x, budget, norm, bounds)
    victim, classes = make_victim(logits, region.centre, y)
    if loss == "dlr" and classes < 3:
        raise ValueError("The DLR loss needs three classes, and the model has two. Use loss='cross_entropy'.")
    return victim.run(_apgd, region, checks.key(key), checks.whole("steps", steps, 1), _LOSSES[loss])


@functools.partial(jax.jit, static_argnums=(3, 4))
def _apgd(victim: Victim, region: Region, key: Array, steps: int, objective: Objective) -> Array:
    return (
        victim.attempt(objective, region.centre)
        .or_better(auto_ascend(victim, objective, region, key, steps))
        .x
    )


def auto_ascend(victim: Victim, objective: Objective, region: Region, key: Array, steps: int) -> Attempt:
    """The best point on one path."""

    def step(path: _State, plan: tuple[Array, Array]) -> tuple[_State, None]:
        since_checkpoint, share = plan
        now, gradient = victim.attempt_and_gradient(objective, path.x)
        best, increases = path.best.or_better(now), path.increases + (now.value > path.value)
        best_gradient = select_rows(best.value != path.best.value, gradient, path.best_gradient)

        at_checkpoint = since_checkpoint > 0
        stalled = (increases < _MIN_INCREASES * since_checkpoint) | (
            ~path.halved & (best.value <= path.checkpoint_value)
        )
        halve = at_checkpoint & stalled
        x, gradient = select_rows(halve, best.x, path.x), select_rows(halve, best_gradient, gradient)
        length = jnp.where(halve, path.length / 2, path.length)

        proposal = region.step(x, gradient, per_row(length, x))
        moved = region.project(x + share * (proposal - x) + (1 - share) * (x - path.before))
        halved, checkpoint_value = (
            jnp.where(at_checkpoint, halve, path.halved),
            jnp.where(at_checkpoint, best.value, path.checkpoint_value),
        )
        increases = jnp.where(at_checkpoint, 0, increases)
        return _State(
            moved, x, now.value, length, increases, halved, checkpoint_value, best, best_gradient
        ), None

    x = region.random_point(key)
    zero, no = jnp.zeros(len(x), x.dtype), jnp.zeros(len(x), bool)
    nothing = Attempt(x, zero - jnp.inf, no)
    start = _State(
        x, x, zero + jnp.inf, zero + 2 * region.budget, zero, ~no, zero, nothing, jnp.zeros_like(x)
    )
    shares = jnp.full(steps + 1, _GRADIENT_WEIGHT, x.dtype).at[0].set(1)
    return lax.scan(step, start, (jnp.asarray(_checkpoints(steps)), shares))[0].best


def _checkpoints(steps: int) -> np.ndarray:
    """At each checkpoint of the step size, the steps since the last one. Elsewhere zero."""
    since, at, percent = np.zeros(steps + 1, np.int32), 0, 22
    while (gap := max(percent * steps // 100, 1)) + at <= steps:
        at, percent = at + gap, max(percent - 3, 6)
        since[at] = gap
    return since
