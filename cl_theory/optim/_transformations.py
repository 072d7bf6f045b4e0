"""The update rules."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cl_theory._core import checks
from cl_theory._core.numerics import flat_at_zero, root
from cl_theory.optim._state import (
    AnchorState,
    Mask,
    Moments,
    anchored_transformation,
    is_masked,
    offsets_from,
    widened,
)

# Stands in for an infinite strength, so that a learning rate of zero gives no NaN.
_HUGE = 1e30


def add_anchor_penalty(
    strength: optax.ScalarOrSchedule, anchor: optax.Params | None = None, *, mask: Mask = None
) -> optax.GradientTransformation:
    """Add strength · (w − anchor) to the gradient.

    Put it first in a chain: any optimiser after it then minimises loss + strength/2 · ‖w − anchor‖².
    Plain SGD is stable only while learning rate · strength < 2; the proximal forms have no such limit.
    One that evaluates the loss itself, as the line search of `optax.lbfgs` does, is refused.

    The penalty is that of [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        strength: μ, a number or a schedule.
        anchor: A pytree like the parameters. None copies those given to `init`.
        mask: Which leaves are anchored: a prefix of booleans, a function that gives one, or "matching".

    Returns:
        An optax transformation, whose `update` needs the parameters.

    Example:
        >>> optimizer = optax.chain(cl.optim.add_anchor_penalty(0.5), optax.sgd(1.0))
        >>> state = optimizer.init(jnp.zeros(1))
        >>> print(optimizer.update(jnp.zeros(1), state, jnp.ones(1))[0])
        [-0.5]
    """
    if not callable(strength):
        checks.finite("strength", strength)

    def update(
        grads: optax.Updates, state: AnchorState, params: optax.Params, mu: Array
    ) -> tuple[optax.Updates, Moments]:
        offsets = offsets_from(params, state.anchor)
        return jax.tree.map(lambda g, offset: g + mu * offset, grads, offsets), ()

    return anchored_transformation(update, anchor, mask, strength=strength)


def add_curvature_penalty(
    strength: optax.ScalarOrSchedule = 0.0, anchor: optax.Params | None = None, *, mask: Mask = None
) -> optax.GradientTransformation:
    """Add (strength + B) · (w − anchor) to the gradient: the curvature anchor in diagonal form.

    B has one entry a parameter. It starts at zero, and `reanchor` adds each finished stage's curvature to
    it. Put this first in a chain, as with `add_anchor_penalty`.

    This is elastic weight consolidation, [Kirkpatrick et al. (2017)](https://arxiv.org/abs/1612.00796), with
    one running anchor.

    Args:
        strength: μ, a number or a schedule.
        anchor: A pytree like the parameters. None copies those given to `init`.
        mask: Which leaves are anchored: a prefix of booleans, a function that gives one, or "matching".

    Returns:
        An optax transformation, whose `update` needs the parameters.

    Example:
        >>> optimizer, w = cl.optim.add_curvature_penalty(0.5), jnp.zeros(2)
        >>> state = cl.optim.reanchor(optimizer.init(w), w, curvature=jnp.array([0.0, 4.0]), decay=0.5)
        >>> print(optimizer.update(jnp.zeros(2), state, jnp.ones(2))[0])
        [0.5 2.5]
    """
    if not callable(strength):
        checks.finite("strength", strength)

    def update(
        grads: optax.Updates, state: AnchorState, params: optax.Params, mu: Array
    ) -> tuple[optax.Updates, Moments]:
        offsets = offsets_from(params, state.anchor)
        return jax.tree.map(lambda g, offset, b: g + (mu + b) * offset, grads, offsets, state.curvature), ()

    plain = anchored_transformation(update, anchor, mask, strength=strength)

    def init(params: optax.Params) -> AnchorState:
        state: AnchorState = plain.init(params)
        return state._replace(curvature=jax.tree.map(lambda w: jnp.zeros_like(widened(w)), params))

    return optax.GradientTransformationExtraArgs(init, plain.update)


def proximal_sgd(
    learning_rate: optax.ScalarOrSchedule,
    strength: optax.ScalarOrSchedule,
    anchor: optax.Params | None = None,
    momentum: float | None = None,
    *,
    mask: Mask = None,
) -> optax.GradientTransformation:
    """SGD with an implicit step on the anchor, stable for any strength up to infinity.

    With the trace m ← g + βm and κ = ημ/(1 − β), a step is w ← (w − ηm + κa)/(1 + κ). Without the
    factor 1 − β it would converge to another point. At strength zero this is `optax.sgd`.

    Args:
        learning_rate: η, a number or a schedule.
        strength: μ, a number or a schedule.
        anchor: a, a pytree like the parameters. None copies those given to `init`.
        momentum: β. None keeps no trace.
        mask: Which leaves are anchored: a prefix of booleans, a function that gives one, or "matching".

    Returns:
        An optax optimiser, whose `update` needs the parameters.

    Example:
        >>> optimizer, w = cl.optim.proximal_sgd(1.0, strength=3.0, anchor=jnp.zeros(2)), jnp.ones(2)
        >>> print(w + optimizer.update(jnp.zeros(2), optimizer.init(w), w)[0])
        [0.25 0.25]
    """
    decay = 0.0 if momentum is None else _check_decay("momentum", momentum)

    def update(
        grads: optax.Updates, state: AnchorState, params: optax.Params, rate: Array, mu: Array
    ) -> tuple[optax.Updates, Moments]:
        moments: Moments = ()
        if momentum is not None:
            grads = jax.tree.map(lambda g, m: g + widened(decay) * m, grads, state.moments[0])
            moments = (grads,)
        steps = jax.tree.map(lambda m: -rate * m, grads)
        step_size = jax.tree.map(lambda _: rate / (1 - widened(decay)), grads)
        return _proximal(steps, step_size, mu, params, state.anchor), moments

    moments = 0 if momentum is None else 1
    return anchored_transformation(
        update, anchor, mask, moments, learning_rate=learning_rate, strength=strength
    )


def proximal_adam(
    learning_rate: optax.ScalarOrSchedule,
    strength: optax.ScalarOrSchedule,
    anchor: optax.Params | None = None,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    mask: Mask = None,
) -> optax.GradientTransformation:
    """Adam with an implicit step on the anchor in Adam's own metric, stable for any strength.

    With Adam's corrected moments m and v, P = √v + eps and κ = ημ/P, a step is
    w ← (w − ηm/P + κa)/(1 + κ). At strength zero this is `optax.adam`.

    Adam is from [Kingma and Ba (2015)](https://arxiv.org/abs/1412.6980).

    Args:
        learning_rate: η, a number or a schedule.
        strength: μ, a number or a schedule.
        anchor: a, a pytree like the parameters. None copies those given to `init`.
        b1: The decay of m.
        b2: The decay of v.
        eps: Keeps P above zero.
        mask: Which leaves are anchored: a prefix of booleans, a function that gives one, or "matching".

    Returns:
        An optax optimiser, whose `update` needs the parameters.

    Example:
        >>> optimizer, w = cl.optim.proximal_adam(1.0, strength=3.0), jnp.zeros(2)
        >>> print(optimizer.update(jnp.ones(2), optimizer.init(w), w)[0].round(2))
        [-0.25 -0.25]
    """
    decays = _check_decay("b1", b1), _check_decay("b2", b2)

    def update(
        grads: optax.Updates, state: AnchorState, params: optax.Params, rate: Array, mu: Array
    ) -> tuple[optax.Updates, Moments]:
        first, second = (_corrected_share(widened(decay), state.step + 1) for decay in decays)
        grads = jax.tree.map(flat_at_zero, grads)  # Its slope of 1/eps there would overflow in a few steps.
        means = jax.tree.map(lambda g, m: m + first * (g - m), grads, state.moments[0])
        squares = jax.tree.map(lambda g, v: v + second * (g * g - v), grads, state.moments[1])
        step_size = jax.tree.map(lambda v: rate / (root(v) + eps), squares)
        steps = jax.tree.map(lambda m, r: -r * m, means, step_size)
        return _proximal(steps, step_size, mu, params, state.anchor), (means, squares)

    return anchored_transformation(update, anchor, mask, 2, learning_rate=learning_rate, strength=strength)


def project_to_anchor(
    radius: optax.ScalarOrSchedule, anchor: optax.Params | None = None, *, mask: Mask = None
) -> optax.GradientTransformation:
    """Change each update so that the parameters land within `radius` of the anchor.

    Put it last in a chain. The distance is the ℓ2 norm over all anchored leaves together, and the radius
    may be zero or infinite. After SGD this finds the minimum in the ball. After an optimiser that rescales
    coordinates, such as Adam, it stays in the ball but may stop at another point.

    It is the constraint of the non-convex result of
    [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        radius: A number or a schedule.
        anchor: A pytree like the parameters. None copies those given to `init`.
        mask: Which leaves are anchored: a prefix of booleans, a function that gives one, or "matching".

    Returns:
        An optax transformation, whose `update` needs the parameters.

    Example:
        >>> projection, w = cl.optim.project_to_anchor(1.0), jnp.zeros(2)
        >>> updates, _ = projection.update(jnp.array([3.0, 4.0]), projection.init(w), w)
        >>> print(jax.device_get(updates).round(2))
        [0.6 0.8]
    """

    def update(
        updates: optax.Updates, state: AnchorState, params: optax.Params, radius: Array
    ) -> tuple[optax.Updates, Moments]:
        updated = jax.tree.map(lambda w, u: w + u, params, updates)
        offsets = offsets_from(updated, state.anchor)
        squared = sum(jnp.sum(offset**2) for offset in jax.tree.leaves(offsets))
        outside = squared > radius**2
        kept = jnp.where(outside, radius, 1) / jnp.sqrt(jnp.where(outside, squared, 1))

        def project(u: Array, offset: Array, w: Array, a: Array | optax.MaskedNode) -> Array:
            return u if is_masked(a) else jnp.where(outside, a - w + kept * offset, u)

        return jax.tree.map(project, updates, offsets, params, state.anchor), ()

    return anchored_transformation(update, anchor, mask, radius=radius)


def _proximal(
    steps: optax.Updates, step_size: optax.Updates, mu: Array, params: optax.Params, anchor: optax.Params
) -> optax.Updates:
    """Blend each step with the way to the anchor. `step_size` is the step that a unit gradient causes."""

    def blend(step: Array, step_size: Array, w: Array, a: Array | optax.MaskedNode) -> Array:
        if is_masked(a):
            return step
        kappa = jnp.minimum(step_size * jnp.minimum(mu, _HUGE), _HUGE)
        return step / (1 + kappa) + kappa / (1 + kappa) * (a - w)

    return jax.tree.map(blend, steps, step_size, params, anchor)


def _corrected_share(decay: Array, count: Array) -> Array:
    """The newest term's share in a bias-corrected moving average. bfloat16 rounds a decay of 0.999 to 1."""
    return jnp.where(decay < 1, (1 - decay) / jnp.where(decay < 1, 1 - decay**count, 1), 1 / count)


def _check_decay(name: str, value: float) -> float:
    number = checks.size(name, value)
    # inject_hyperparams passes JAX arrays, which bfloat16 may have rounded up to 1.
    if not isinstance(number, jax.Array) and number >= 1:
        raise ValueError(f"{name} is {value}, so old gradients would never fade. Use a value below 1.")
    return value
