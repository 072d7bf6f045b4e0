"""Steepest ascent with a fixed step."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks, loops
from cl_theory.attacks._region import Bounds, Region, make_region
from cl_theory.attacks._victim import Attempt, Logits, Objective, Victim, log_odds, make_victim


def fgsm(
    logits: Logits,
    x: ArrayLike,
    y: ArrayLike,
    budget: ArrayLike,
    norm: str = "linf",
    bounds: Bounds = (0.0, 1.0),
) -> Array:
    """The fast gradient sign method: one full step up the cross-entropy's gradient g.

    For ℓ∞ that is x + budget · sign(g), clipped to the bounds. For ℓ2 it is the allowed point that lies
    farthest along g.

    See [Goodfellow, Shlens and Szegedy (2015)](https://arxiv.org/abs/1412.6572).

    Args:
        logits: Maps a batch of inputs to class scores, or for two classes to one score each.
        x: The inputs.
        y: Their classes.
        budget: The radius of the ball around each input.
        norm: "linf" or "l2".
        bounds: The range of an input's entries, or None for no limits.

    Returns:
        Adversarial inputs, shaped like `x`.

    Example:
        >>> logits = jax.tree_util.Partial(jnp.inner, jnp.array([1.0, -1.0]))
        >>> x, y = jnp.array([[0.6, 0.4], [0.9, 0.1]]), jnp.array([1, 1])
        >>> print(jax.device_get(cl.attacks.fgsm(logits, x, y, budget=0.2)).round(2))
        [[0.4 0.6]
         [0.7 0.3]]
    """
    region = make_region(x, budget, norm, bounds)
    victim, _ = make_victim(logits, region.centre, y)
    return victim.run(_fgsm, region)


@jax.jit
def _fgsm(victim: Victim, region: Region) -> Array:
    return region.farthest(victim.attempt_and_gradient(log_odds, region.centre)[1])


def pgd(
    logits: Logits,
    x: ArrayLike,
    y: ArrayLike,
    key: Array,
    budget: ArrayLike,
    norm: str = "linf",
    steps: int = 40,
    bounds: Bounds = (0.0, 1.0),
    *,
    step_size: ArrayLike | None = None,
    restarts: int = 0,
) -> Array:
    """Projected gradient ascent on the cross-entropy, from a random start.

    For ℓ∞ a step is x ← Π(x + step_size · sign(g)), where Π projects onto the ball and the bounds. For ℓ2 the
    gradient g is normalised instead.

    See [Madry et al. (2018)](https://arxiv.org/abs/1706.06083).

    Args:
        logits: Maps a batch of inputs to class scores, or for two classes to one score each.
        x: The inputs.
        y: Their classes.
        key: Decides the starts.
        budget: The radius of the ball around each input.
        norm: "linf" or "l2".
        steps: The number of steps from each start.
        bounds: The range of an input's entries, or None for no limits.
        step_size: None is 2.5·budget/steps for ℓ∞, and twice that for ℓ2, where projecting shortens a step.
        restarts: Further random starts, run one after another.

    Returns:
        Inputs shaped like `x`. Of all the points visited, each example gets one that is misclassified if
        there is any, and otherwise the one of highest loss.

    Example:
        >>> logits = jax.tree_util.Partial(jnp.inner, jnp.array([1.0, -1.0]))
        >>> x, y = jnp.array([[0.6, 0.4], [0.9, 0.1]]), jnp.array([1, 1])
        >>> attacked = cl.attacks.pgd(logits, x, y, jax.random.key(0), budget=0.2)
        >>> print(jax.device_get(logits(attacked)).round(2))
        [-0.2  0.4]
    """
    region = make_region(x, budget, norm, bounds)
    victim, _ = make_victim(logits, region.centre, y)
    steps, starts = checks.whole("steps", steps, 1), checks.whole("restarts", restarts, 0, 100_000) + 1
    length = None if step_size is None else checks.size("step_size", step_size)
    return victim.run(_pgd, region, checks.key(key), length, steps, starts)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _pgd(victim: Victim, region: Region, key: Array, length: Array | None, steps: int, starts: int) -> Array:
    def restart(index: Array, best: Attempt) -> Attempt:
        return best.or_better(ascend(victim, log_odds, region, jax.random.fold_in(key, index), steps, length))

    return loops.fori_loop(0, starts, restart, victim.attempt(log_odds, region.centre)).x


def ascend(
    victim: Victim, objective: Objective, region: Region, key: Array, steps: int, length: Array | None = None
) -> Attempt:
    """The best point on one path."""
    length = _length(region, steps, length)

    def step(_: Array, carry: tuple[Array, Attempt]) -> tuple[Array, Attempt]:
        x, best = carry
        attempt, gradient = victim.attempt_and_gradient(objective, x)
        return region.step(x, gradient, length), best.or_better(attempt)

    start = region.random_point(key)
    nothing = Attempt(start, jnp.full(len(start), -jnp.inf, start.dtype), jnp.zeros(len(start), bool))
    # The last pass only scores the last point. It costs less than compiling the model once more.
    return loops.fori_loop(0, steps + 1, step, (start, nothing))[1]


def last_iterate(
    values: Callable[[Array], Array], region: Region, key: Array, steps: int, length: Array | None = None
) -> Array:
    """The last point on one path, for any function with one value an example. This is what training uses."""
    gradient, length = jax.grad(lambda x: jnp.sum(values(x))), _length(region, steps, length)
    return loops.fori_loop(
        0, steps, lambda _, x: region.step(x, gradient(x), length), region.random_point(key)
    )


def _length(region: Region, steps: int, length: Array | None) -> Array:
    if length is None:
        return (2.5 if region.norm == "linf" else 5.0) * region.budget / steps
    return jnp.asarray(length, region.centre.dtype)
