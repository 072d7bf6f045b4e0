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
from cl_theory._gauss_newton import curvature_diagonal

__all__ = [
    "AnchorState",
    "add_anchor_penalty",
    "add_curvature_penalty",
    "curvature_diagonal",
    "project_to_anchor",
    "proximal_adam",
    "proximal_sgd",
    "reanchor",
]

Mask = Any | Callable[[optax.Params], Any] | None
# Stands in for an infinite strength, so that a learning rate of zero gives no NaN.
_HUGE = 1e30


class AnchorState(NamedTuple):
    """The step count, the anchor (`optax.MaskedNode` where masked out), any moments, and any curvature."""

    step: Array
    anchor: optax.Params
    moments: Any = ()
    curvature: Any = None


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


def add_curvature_penalty(
    strength: optax.ScalarOrSchedule = 0.0, anchor: optax.Params | None = None, *, mask: Mask = None
) -> optax.GradientTransformation:
    """Add (strength + B) · (w − anchor) to the gradient: the curvature anchor in diagonal form.

    B has one entry a parameter. It starts at zero, and `reanchor` adds each finished stage's curvature to
    it. Put this first in a chain, as with `add_anchor_penalty`.

    Example:
        >>> optimizer, w = cl.optim.add_curvature_penalty(0.5), jnp.zeros(2)
        >>> state = cl.optim.reanchor(optimizer.init(w), w, curvature=jnp.array([0.0, 4.0]), decay=0.5)
        >>> print(optimizer.update(jnp.zeros(2), state, jnp.ones(2))[0])
        [0.5 2.5]
    """
    if not callable(strength):
        _checks.finite("strength", strength)

    def update(grads: Any, state: AnchorState, params: Any, mu: Array) -> tuple[Any, Any]:
        offsets = _offsets(params, state.anchor)
        return jax.tree.map(lambda g, offset, b: g + (mu + b) * offset, grads, offsets, state.curvature), ()

    plain = _transformation(update, anchor, mask, strength=strength)

    def init(params: optax.Params) -> AnchorState:
        state: AnchorState = plain.init(params)
        return state._replace(curvature=jax.tree.map(lambda w: jnp.zeros_like(_wide(w)), params))

    return optax.GradientTransformation(init, plain.update)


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


def reanchor(
    state: optax.OptState, params: optax.Params, *, curvature: Any = None, decay: float = 1.0
) -> optax.OptState:
    """Move every anchor in an optimiser's state to a copy of `params`, to begin the next stage.

    It looks inside chains, wrappers and an `nnx.Optimizer`'s `opt_state`, and works under `jit`.
    Step counts and moments carry on. The B of `add_curvature_penalty` becomes decay · (B + curvature),
    where `curvature` is shaped like `params`, as from `curvature_diagonal`. If the next stage has another
    number of examples, multiply `decay` by the old number over the new.

    Example:
        >>> optimizer = optax.chain(optax.clip(1.0), cl.optim.proximal_adam(1e-3, strength=0.1))
        >>> state = cl.optim.reanchor(optimizer.init(jnp.zeros(2)), jnp.ones(2))
        >>> print(state[1].anchor)
        [1. 1.]
    """

    def is_anchored(node: Any) -> bool:
        return isinstance(node, AnchorState)

    def move(node: Any) -> Any:
        if not is_anchored(node):
            return node
        held = node.curvature
        if held is not None and curvature is not None:
            held = jax.tree.map(jnp.add, held, _laid_out_like(held, curvature, "curvature"))
        held = jax.tree.map(lambda b: (decay * b).astype(b.dtype), held)
        return node._replace(anchor=_laid_out_like(node.anchor, params, "params"), curvature=held)

    _checks.size("decay", decay)
    anchors = list(filter(is_anchored, jax.tree.leaves(state, is_leaf=is_anchored)))
    if not anchors:
        raise ValueError("This state holds no anchor. Build the optimiser with a cl.optim transformation.")
    if curvature is not None and all(node.curvature is None for node in anchors):
        raise ValueError("This state keeps no curvature. Build it with cl.optim.add_curvature_penalty.")
    return jax.tree.map(move, state, is_leaf=is_anchored)


def _laid_out_like(old: Any, new: Any, name: str) -> Any:
    """A copy of `new`, matched by path: an nnx.Optimizer keeps its state in other classes than a model."""
    by_path = dict(jax.tree.leaves_with_path(new))

    def copied(path: Any, leaf: Array) -> Array:
        if path not in by_path:
            raise ValueError(
                f"The anchor has a leaf at {name}{jax.tree_util.keystr(path)}, but {name} has none. "
                "Pass it laid out as the optimiser got the parameters."
            )
        return _copy(by_path[path], leaf)

    return jax.tree.map_with_path(copied, old)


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
        state = state._replace(
            step=optax.safe_increment(state.step), moments=_cast(new_moments, state.moments)
        )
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
