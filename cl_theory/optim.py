"""The anchor as optax transformations, for any pytree of parameters.

All of them need `params` in `update`, and take the same two options:

- `anchor`: a pytree like the parameters. None means a copy of the parameters given to `init`.
- `mask`: a prefix of the parameters' tree holding booleans, or a function of the parameters that returns
  one. Only leaves marked True are anchored. An optimiser still trains the others.

A strength, learning rate or radius may be a schedule of the step count.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from cl_theory import _checks

__all__ = [
    "AnchorState",
    "add_anchor_penalty",
    "project_to_anchor",
    "proximal_adam",
    "proximal_sgd",
    "reanchor",
]

Mask = Any | Callable[[optax.Params], Any] | None
# Stands in for an infinite strength, so that a learning rate of zero gives no NaN.
_HUGE = 1e30


class AnchorState(NamedTuple):
    """The step count, the anchor (`optax.MaskedNode` where masked out) and an optimiser's moments."""

    step: Array
    anchor: optax.Params
    moments: Any = ()


def add_anchor_penalty(
    strength: optax.ScalarOrSchedule, anchor: optax.Params | None = None, *, mask: Mask = None
) -> optax.GradientTransformation:
    """Add strength · (w − anchor) to the gradient.

    Put it first in a chain: any optimiser after it then minimises loss + strength/2 · ‖w − anchor‖².
    Plain SGD is stable only while learning rate · strength < 2; the proximal forms have no such limit.

    Example:
        >>> optimizer = optax.chain(cl.optim.add_anchor_penalty(0.5), optax.sgd(1.0))
        >>> state = optimizer.init(jnp.zeros(1))
        >>> print(optimizer.update(jnp.zeros(1), state, jnp.ones(1))[0])
        [-0.5]
    """
    if not callable(strength):
        _checks.finite("strength", strength)

    def update(grads: Any, state: AnchorState, params: Any, mu: Array) -> tuple[Any, Any]:
        offsets = _offsets(params, state.anchor)
        return jax.tree.map(lambda g, offset: g + mu * offset, grads, offsets), ()

    return _transformation(update, anchor, mask, strength=strength)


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
    """
    decay = 0.0 if momentum is None else _check_decay("momentum", momentum)

    def update(grads: Any, state: AnchorState, params: Any, rate: Array, mu: Array) -> tuple[Any, Any]:
        moments = ()
        if momentum is not None:
            grads = jax.tree.map(lambda g, m: g + _wide(decay) * m, grads, state.moments[0])
            moments = (grads,)  # type: ignore[assignment]
        steps = jax.tree.map(lambda m: -rate * m, grads)
        reach = jax.tree.map(lambda _: rate / (1 - _wide(decay)), grads)
        return _proximal(steps, reach, mu, params, state.anchor), moments

    moments = 0 if momentum is None else 1
    return _transformation(update, anchor, mask, moments, learning_rate=learning_rate, strength=strength)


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
    """
    decays = _check_decay("b1", b1), _check_decay("b2", b2)

    def update(grads: Any, state: AnchorState, params: Any, rate: Array, mu: Array) -> tuple[Any, Any]:
        first, second = (_corrected_share(_wide(decay), state.step + 1) for decay in decays)
        means = jax.tree.map(lambda g, m: m + first * (g - m), grads, state.moments[0])
        squares = jax.tree.map(lambda g, v: v + second * (g * g - v), grads, state.moments[1])
        reach = jax.tree.map(lambda v: rate / (jnp.sqrt(v) + eps), squares)
        steps = jax.tree.map(lambda m, r: -r * m, means, reach)
        return _proximal(steps, reach, mu, params, state.anchor), (means, squares)

    return _transformation(update, anchor, mask, 2, learning_rate=learning_rate, strength=strength)


def project_to_anchor(
    radius: optax.ScalarOrSchedule, anchor: optax.Params | None = None, *, mask: Mask = None
) -> optax.GradientTransformation:
    """Change each update so that the parameters land within `radius` of the anchor.

    Put it last in a chain. The distance is the ℓ2 norm over all anchored leaves together, and the radius
    may be zero or infinite. After SGD this finds the minimum in the ball. After an optimiser that rescales
    coordinates, such as Adam, it stays in the ball but may stop at another point.
    """

    def update(updates: Any, state: AnchorState, params: Any, radius: Array) -> tuple[Any, Any]:
        landing = jax.tree.map(lambda w, u: w + u, params, updates)
        offsets = _offsets(landing, state.anchor)
        squared = sum(jnp.sum(offset**2) for offset in jax.tree.leaves(offsets))
        outside = squared > radius**2
        kept = jnp.where(outside, radius, 1) / jnp.sqrt(jnp.where(outside, squared, 1))

        def land(u: Array, offset: Array, w: Array, a: Any) -> Array:
            return u if _is_masked(a) else jnp.where(outside, a - w + kept * offset, u)

        return jax.tree.map(land, updates, offsets, params, state.anchor), ()

    return _transformation(update, anchor, mask, radius=radius)


def reanchor(state: optax.OptState, params: optax.Params) -> optax.OptState:
    """Move every anchor in an optimiser's state to a copy of `params`, to begin the next stage.

    It looks inside chains, wrappers and an `nnx.Optimizer`'s `opt_state`, and works under `jit`.
    Step counts and moments carry on.

    Example:
        >>> optimizer = optax.chain(optax.clip(1.0), cl.optim.proximal_adam(1e-3, strength=0.1))
        >>> state = cl.optim.reanchor(optimizer.init(jnp.zeros(2)), jnp.ones(2))
        >>> print(state[1].anchor)
        [1. 1.]
    """

    def is_anchored(node: Any) -> bool:
        return isinstance(node, AnchorState)

    # Leaves are matched by path, because an nnx.Optimizer keeps its state in other classes than the model's.
    by_path = dict(jax.tree.leaves_with_path(params))

    def copied(path: Any, old: Array) -> Array:
        if path not in by_path:
            raise ValueError(
                f"The anchor has a leaf at params{jax.tree_util.keystr(path)}, but params has none. "
                "Pass the parameters laid out as the optimiser got them."
            )
        return _copy(by_path[path], old)

    def move(node: Any) -> Any:
        return (
            node._replace(anchor=jax.tree.map_with_path(copied, node.anchor)) if is_anchored(node) else node
        )

    if not any(map(is_anchored, jax.tree.leaves(state, is_leaf=is_anchored))):
        raise ValueError("This state holds no anchor. Build the optimiser with a cl.optim transformation.")
    return jax.tree.map(move, state, is_leaf=is_anchored)


def _transformation(
    rule: Callable[..., tuple[Any, Any]], anchor: Any, mask: Mask, moments: int = 0, **settings: Any
) -> optax.GradientTransformation:
    """Wrap a rule with what all share: the anchor, the mask, schedules, and arithmetic in float32 or more."""
    for name, value in settings.items():
        if not callable(value):
            _checks.non_negative(name, _checks.scalar(name, value))

    def init(params: optax.Params) -> AnchorState:
        def pick(anchored: bool, like: Any, source: Any) -> Any:
            # An outer optax.masked hands over masked parameters, while the anchor is still whole.
            def leaf(w: Any, a: Any) -> Any:
                return _copy(a, w) if anchored and not _is_masked(w) else optax.MaskedNode()

            return jax.tree.map(leaf, like, source, is_leaf=_is_masked)

        marks = True if mask is None else mask(params) if _is_function(mask) else mask
        try:
            centre = jax.tree.map(pick, marks, params, params if anchor is None else anchor)
        except ValueError as error:
            raise ValueError(f"The anchor and mask must match the parameters. {error}") from None
        zeros = (jax.tree.map(lambda w: jnp.zeros_like(_wide(w)), params) for _ in range(moments))
        return AnchorState(jnp.zeros((), jnp.int32), centre, tuple(zeros))

    def update(updates: Any, state: AnchorState, params: Any = None) -> tuple[Any, AnchorState]:
        if params is None:
            raise ValueError("An anchor needs the parameters. Call update(grads, state, params).")
        now = [_wide(value(state.step) if callable(value) else value) for value in settings.values()]
        new, new_moments = rule(jax.tree.map(_wide, updates), state, jax.tree.map(_wide, params), *now)
        state = AnchorState(optax.safe_increment(state.step), state.anchor, _cast(new_moments, state.moments))
        return _cast(new, updates), state

    return optax.GradientTransformation(init, update)


def _proximal(steps: Any, reach: Any, mu: Array, params: Any, anchor: Any) -> Any:
    """Blend each step with the way to the anchor. `reach` is the step that a unit gradient causes."""

    def blend(step: Array, reach: Array, w: Array, a: Any) -> Array:
        if _is_masked(a):
            return step
        kappa = jnp.minimum(reach * jnp.minimum(mu, _HUGE), _HUGE)
        return step / (1 + kappa) + kappa / (1 + kappa) * (a - w)

    return jax.tree.map(blend, steps, reach, params, anchor)


def _corrected_share(decay: Array, count: Array) -> Array:
    """The newest term's share in a bias-corrected moving average. bfloat16 rounds a decay of 0.999 to 1."""
    return jnp.where(decay < 1, (1 - decay) / jnp.where(decay < 1, 1 - decay**count, 1), 1 / count)


def _check_decay(name: str, value: Any) -> Any:
    number = _checks.size(name, value)
    # inject_hyperparams passes JAX arrays, which bfloat16 may have rounded up to 1.
    if not isinstance(number, jax.Array) and number >= 1:
        raise ValueError(f"{name} is {value}, so old gradients would never fade. Use a value below 1.")
    return value


def _offsets(params: Any, anchor: Any) -> Any:
    return jax.tree.map(lambda w, a: jnp.zeros_like(w) if _is_masked(a) else w - a, params, anchor)


def _copy(source: chex.Numeric, like: chex.Numeric) -> Array:
    # An anchor that shares the parameters' buffer would be lost when that buffer is donated.
    if jnp.shape(source) != jnp.shape(like):
        raise ValueError(f"An anchor of shape {jnp.shape(source)} meets parameters of {jnp.shape(like)}.")
    return jnp.array(source, dtype=jnp.result_type(like), copy=True)


def _wide(value: Any) -> Array:
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))


def _cast(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda new, old: new.astype(jnp.result_type(old)), tree, like)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _is_function(mask: Mask) -> bool:
    # A model's own class can be both callable and a tree of booleans.
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))
