"""r for non-convex tasks, where only witnesses can be found."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.numerics import norm, select
from cl_theory._core.parameters import Params, float_type, is_array, trainable, with_trainable
from cl_theory._core.pytree import T
from cl_theory.tasks import Score, Task
from cl_theory.tasks._shapes import check_params


class RadiusEstimate(NamedTuple):
    """What `estimate_radius` gives. There is no lower bound.

    Attributes:
        upper_estimate: The distance to the nearest witness found, or infinity if none was.
        witness: Parameters at that distance which meet the condition.

    Example:
        >>> source, target = (cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (0.0, 3.0))
        >>> w, key = jnp.array([-1.0, 0.0]), jax.random.key(0)
        >>> distance, witness = cl.transfer.estimate_radius(source, target, w, key, alpha=0.25)
        >>> print(f"{distance:.1f} {witness[0]:.1f}")
        3.5 2.5
    """

    upper_estimate: Array
    witness: Params


def estimate_radius(
    source: Task,
    target: Task,
    params: Params,
    key: Array,
    alpha: ArrayLike = 0.5,
    *,
    starts: int | None = None,
    steps: int | None = None,
    learning_rate: ArrayLike | None = None,
) -> RadiusEstimate:
    """An upper estimate of r(params; α) for any tasks whose `evaluate` can be differentiated.

    Adam runs from many starts v around `params`, on the target's risk plus λ/2 · ‖v − params‖². λ rises while
    a run meets the condition, and falls while it does not. Where a task does not know its excess risk, its
    minimum risk is estimated by descents too, and the result is then not even a true bound.

    The (r, α) condition is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        source: The earlier task.
        target: The next task.
        params: Usually the solution of the stage on `source`.
        key: Decides the starts.
        alpha: Zero or more.
        starts: None is 16, or 1 for a network, whose every step reads all its held-out rows.
        steps: From each start. None is 1,000, or 200 for a network.
        learning_rate: Adam's first. None is 0.05, or 0.003 for a network.

    Returns:
        A `RadiusEstimate`: the distance to the nearest witness found, and that witness.

    Example:
        >>> source, target = (cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (0.0, 3.0))
        >>> w, key = jnp.array([-1.0, 0.0]), jax.random.key(0)
        >>> print(f"{cl.transfer.estimate_radius(source, target, w, key, alpha=0.25).upper_estimate:.1f}")
        3.5
    """
    w = check_params("params", params, [source, target])
    usual = (16, 1000, 0.05) if is_array(w) else (1, 200, 0.003)
    starts = usual[0] if starts is None else starts
    steps = usual[1] if steps is None else steps
    learning_rate = usual[2] if learning_rate is None else learning_rate
    numbers = checks.size("alpha", alpha), checks.size("learning_rate", learning_rate)
    sizes = checks.whole("starts", starts, 1, 100_000), checks.whole("steps", steps, 1)
    return _estimate(
        *sizes, source, target, w, checks.key(key), *(jnp.asarray(x, float_type(w)) for x in numbers)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _estimate(
    starts: int, steps: int, source: Task, target: Task, params: Params, key: Array, alpha: Array, rate: Array
) -> RadiusEstimate:
    source, target, params, alpha = lax.stop_gradient((source, target, params, alpha))
    w, unravel = ravel_pytree(trainable(params))

    def evaluate(task: Task, v: Array) -> Score:
        return task.evaluate(with_trainable(params, unravel(v)))

    optimizer = optax.chain(optax.adam(optax.cosine_decay_schedule(1.0, steps)), optax.scale(rate))
    spread = jnp.linspace(0, 1, starts, dtype=w.dtype) ** 2 * jnp.maximum(norm(w), 1) / w.size**0.5
    origins = jax.vmap(lambda size, noise: w + size * noise)(
        spread, jax.random.normal(key, (starts, *w.shape), w.dtype)
    )

    def descend(origin: Array, rule: Callable[..., tuple[Array, T]], record: T) -> T:
        """Run Adam on the gradients that `rule` gives, and return the record that it keeps."""

        def step(
            carry: tuple[Array, optax.OptState, T], _: None
        ) -> tuple[tuple[Array, optax.OptState, T], None]:
            v, state, record = carry
            gradient, record = rule(v, record)
            updates, state = optimizer.update(gradient, state)
            return (v + updates, state, record), None

        return lax.scan(step, (origin, optimizer.init(origin), record), length=steps)[0][2]

    def minimum_risk(task: Task) -> Array:
        def rule(v: Array, minimum: Array) -> tuple[Array, Array]:
            risk, gradient = jax.value_and_grad(lambda v: evaluate(task, v).risk)(v)
            return gradient, jnp.fmin(minimum, risk)

        score = evaluate(task, w)
        return lax.cond(
            jnp.isnan(score.excess_risk),
            lambda: jnp.min(jax.vmap(lambda origin: descend(origin, rule, score.risk))(origins)),
            lambda: score.risk - score.excess_risk,
        )

    level = minimum_risk(target) + alpha * (evaluate(source, w).risk - minimum_risk(source))
    risk_and_gradient = jax.value_and_grad(lambda v: evaluate(target, v).risk)

    def rule(v: Array, record: tuple[Array, RadiusEstimate]) -> tuple[Array, tuple[Array, RadiusEstimate]]:
        strength, best = record
        risk, gradient = risk_and_gradient(v)
        best = select(
            (risk <= level) & (norm(v - w) < best.upper_estimate), RadiusEstimate(norm(v - w), v), best
        )
        return gradient + strength * (v - w), (
            strength * jnp.exp(jnp.where(risk <= level, 30, -30) / steps),
            best,
        )

    risk, gradient = risk_and_gradient(w)
    strength = jnp.sum(gradient**2) / jnp.maximum(risk - level, 1e-12) / 4
    nothing = RadiusEstimate(jnp.full_like(strength, jnp.inf), w * jnp.nan)
    found = jax.vmap(lambda origin: descend(origin, rule, (strength, nothing))[1])(origins)
    distance, witness = (leaf[jnp.argmin(found.upper_estimate)] for leaf in found)
    return RadiusEstimate(distance, with_trainable(params, unravel(witness)))
