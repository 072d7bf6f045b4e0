"""The state that every anchored transformation carries, and moving its anchor."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeGuard, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cl_theory._core import checks

MATCHING = "matching"
Mask: TypeAlias = chex.ArrayTree | bool | str | Callable[[optax.Params], chex.ArrayTree] | None
Moments = tuple[optax.Updates, ...]
T = TypeVar("T")


class AnchorState(NamedTuple):
    """The state of every transformation here.

    Attributes:
        step: The number of updates so far.
        anchor: A pytree like the parameters, with `optax.MaskedNode` where they are not anchored.
        moments: The momentum of `proximal_sgd`, or the two moments of `proximal_adam`.
        curvature: The B of `add_curvature_penalty`, and otherwise None.

    Example:
        >>> state = cl.optim.add_anchor_penalty(0.5).init(jnp.ones(2))
        >>> print(state.step, state.anchor)
        0 [1. 1.]
    """

    step: Array
    anchor: optax.Params
    moments: Moments = ()
    curvature: optax.Params | None = None


def reanchor(
    state: optax.OptState, params: optax.Params, *, curvature: optax.Params | None = None, decay: float = 1.0
) -> optax.OptState:
    """Move every anchor in an optimiser's state to a copy of `params`, to begin the next stage.

    It looks inside chains, wrappers and an `nnx.Optimizer`'s `opt_state`, and works under `jit`. The B of
    `add_curvature_penalty` becomes decay · (B + curvature).

    Args:
        state: That of an optimiser which holds a transformation of `cl.optim`.
        params: The new anchor.
        curvature: Shaped like `params`, as from `curvature_diagonal`. None adds nothing.
        decay: The factor on B. If the next stage has another number of examples, multiply it by the old
            number over the new.

    Returns:
        The new state. Step counts and moments carry on.

    Example:
        >>> optimizer = optax.chain(optax.clip(1.0), cl.optim.proximal_adam(1e-3, strength=0.1))
        >>> state = cl.optim.reanchor(optimizer.init(jnp.zeros(2)), jnp.ones(2))
        >>> print(state[1].anchor)
        [1. 1.]
    """

    def is_anchored(node: object) -> bool:
        return isinstance(node, AnchorState)

    def move(node: optax.OptState) -> optax.OptState:
        if not is_anchored(node):
            return node
        held = node.curvature
        if held is not None and curvature is not None:
            held = jax.tree.map(jnp.add, held, _laid_out_like(held, curvature, "curvature"))
        held = jax.tree.map(lambda b: (decay * b).astype(b.dtype), held)
        return node._replace(anchor=_laid_out_like(node.anchor, params, "params"), curvature=held)

    checks.size("decay", decay)
    anchors = states_in(state, AnchorState)
    if not anchors:
        raise ValueError("This state holds no anchor. Build the optimiser with a cl.optim transformation.")
    if curvature is not None and all(node.curvature is None for node in anchors):
        raise ValueError("This state keeps no curvature. Build it with cl.optim.add_curvature_penalty.")
    return jax.tree.map(move, state, is_leaf=is_anchored)


def _laid_out_like(old: optax.Params, new: optax.Params, name: str) -> optax.Params:
    """A copy of `new`, matched by path: an nnx.Optimizer keeps its state in other classes than a model."""
    if getattr(old, "ndim", None) == 1:  # Perhaps from optax.flatten, which joins all the leaves.
        joined = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(new)])
        new = joined if joined.shape == old.shape else new
    by_path = dict(jax.tree.leaves_with_path(new))

    def copied(path: jax.tree_util.KeyPath, leaf: Array) -> Array:
        if path not in by_path:
            raise ValueError(
                f"The anchor has a leaf at {name}{jax.tree_util.keystr(path)}, but {name} has none. "
                "Pass it laid out as the optimiser got the parameters."
            )
        return _copy(by_path[path], leaf)

    return jax.tree.map_with_path(copied, old)


def anchored_transformation(
    rule: Callable[..., tuple[optax.Updates, Moments]],
    anchor: optax.Params | None,
    mask: Mask,
    moments: int = 0,
    **settings: optax.ScalarOrSchedule,
) -> optax.GradientTransformation:
    """Wrap a rule with what all share: the anchor, the mask, schedules, and arithmetic in float32 or more."""
    for name, value in settings.items():
        if not callable(value):
            checks.non_negative(name, checks.scalar(name, value))
    # NNX variables and NumPy arrays may change in place before `init` is called.
    anchor = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, anchor)

    def init(params: optax.Params) -> AnchorState:
        centre = _centre(params, params if anchor is None else anchor, mask)
        zeros = (jax.tree.map(lambda w: jnp.zeros_like(widened(w)), params) for _ in range(moments))
        return AnchorState(jnp.zeros((), jnp.int32), centre, tuple(zeros))

    def update(
        updates: optax.Updates, state: AnchorState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, AnchorState]:
        if params is None:
            raise ValueError("An anchor needs the parameters. Call update(grads, state, params).")
        if "strength" in settings:
            _refuse_the_loss(extra)
        now = [widened(value(state.step) if callable(value) else value) for value in settings.values()]
        new, new_moments = rule(jax.tree.map(widened, updates), state, jax.tree.map(widened, params), *now)
        state = state._replace(
            step=optax.safe_increment(state.step), moments=_cast(new_moments, state.moments)
        )
        return _cast(new, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _centre(params: optax.Params, anchor: optax.Params, mask: Mask) -> optax.Params:
    """A copy of the anchor, laid out like the parameters, with `optax.MaskedNode` where it does not apply."""
    given, misfits, matching = dict(jax.tree.leaves_with_path(anchor)), [], isinstance(mask, str)
    if matching and mask != MATCHING:
        raise ValueError(f"mask is {mask!r}. Pass a tree of booleans, a function, or {MATCHING!r}.")

    def pick(path: jax.tree_util.KeyPath, anchored: bool, w: Array) -> Array | optax.MaskedNode:
        # An outer optax.masked hands over masked parameters, while the anchor is still whole.
        if not anchored or is_masked(w):
            return optax.MaskedNode()
        if path in given and jnp.shape(given[path]) == jnp.shape(w):
            return _copy(given[path], w)
        has = f"shape {jnp.shape(given[path])}" if path in given else "nothing"
        misfits.append(f"params{jax.tree_util.keystr(path)} has shape {jnp.shape(w)} and the anchor {has}")
        return optax.MaskedNode()

    marks = True if mask is None or matching else mask(params) if _is_function(mask) else mask
    try:
        marks = jax.tree.map(
            lambda mark, part: jax.tree.map(lambda _: mark, part, is_leaf=is_masked), marks, params
        )
    except ValueError as error:
        raise ValueError(f"The mask must match the parameters. {error}") from None
    centre = jax.tree.map_with_path(pick, marks, params, is_leaf=is_masked)
    if not matching:
        own = {path for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_masked)}
        extra = (path for path in given if own.isdisjoint(path[:end] for end in range(len(path) + 1)))
        misfits += [f"params has nothing at the anchor's {jax.tree_util.keystr(path)}" for path in extra]
    if misfits and not (matching and jax.tree.leaves(centre)):
        remedy = (
            "No leaf does: pass weights of this model"
            if matching
            else f"Pass mask={MATCHING!r} to anchor the rest"
        )
        raise ValueError(f"The anchor must match the parameters, but {'; '.join(misfits[:5])}. {remedy}.")
    return centre


def states_in(state: optax.OptState, kinds: type[T] | tuple[type[T], ...]) -> list[T]:
    """The parts of an optimiser's state that are of these classes."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kinds))
    return [part for part in parts if isinstance(part, kinds)]


def _refuse_the_loss(extra: dict[str, object]) -> None:
    """A chain gives all its members the caller's own loss, so one that evaluates it misses the penalty.

    A member cannot see its neighbours. It can see that the loss was passed, which only they would need.
    """
    for argument, user in (
        ("value_fn", "A line search, as in optax.lbfgs,"),
        ("grad_fn", "SAM in opaque mode"),
    ):
        if extra.get(argument) is not None:
            raise ValueError(
                f"{user} evaluates your loss through {argument}, and would undo an anchor that is chained to "
                "it. Add strength / 2 * optax.tree.norm(optax.tree.sub(params, anchor), squared=True) to the "
                f"loss instead, or use cl.Descent with the optimiser alone. If nothing in your chain uses "
                f"{argument}, leave it out."
            )


def offsets_from(params: optax.Params, anchor: optax.Params) -> optax.Params:
    return jax.tree.map(lambda w, a: jnp.zeros_like(w) if is_masked(a) else w - a, params, anchor)


def _copy(source: chex.Numeric, like: chex.Numeric) -> Array:
    # An anchor that shares the parameters' buffer would be lost when that buffer is donated.
    if jnp.shape(source) != jnp.shape(like):
        raise ValueError(f"An anchor of shape {jnp.shape(source)} meets parameters of {jnp.shape(like)}.")
    return jnp.array(source, dtype=jnp.result_type(like), copy=True)


def widened(value: chex.Numeric) -> Array:
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))


def _cast(tree: optax.Params, like: optax.Params) -> optax.Params:
    return jax.tree.map(lambda new, old: new.astype(jnp.result_type(old)), tree, like)


def is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _is_function(mask: Mask) -> TypeGuard[Callable[[optax.Params], chex.ArrayTree]]:
    # A model's own class can be both callable and a tree of booleans.
    return callable(mask) and all(map(callable, jax.tree.leaves(mask)))
