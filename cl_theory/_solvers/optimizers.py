"""What particular optax optimisers need from a training loop. Each is known by the class of its state."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

from cl_theory._core.numerics import flat_at_zero
from cl_theory._core.parameters import Params, trainable
from cl_theory._core.pytree import signature
from cl_theory.optim import AnchorState, project_to_anchor
from cl_theory.optim._state import is_masked, states_in

_REFUSED = {
    optax.LookaheadState: "optax.lookahead, which needs two sets of parameters. Pass its inner optimiser",
    contrib.DifferentiallyPrivateAggregateState: (
        "dpsgd, which needs each example's gradient. Write your own loop, with cl.optim.add_anchor_penalty "
        "after differentially_private_aggregate"
    ),
}
_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_MIN_MOMENT = 1e-30  # Its root is lost in any usual eps.


def made(solver: Any, anchor: Params) -> optax.GradientTransformationExtraArgs:
    """A `Descent`'s optimiser, followed by the projection onto its ball."""
    found = solver.optimizer
    found = found(**solver.settings, **dict(solver._options)) if callable(found) else found
    if isinstance(getattr(found.update, "__self__", None), optax.MultiSteps):
        found = optax.GradientTransformationExtraArgs(found.init, found.update)  # Its own class drops them.
    if solver.rate_factor is not None:
        found = _scaled(optax.with_extra_args_support(found), solver.rate_factor)
    if solver.radius is not None:
        found = optax.chain(found, project_to_anchor(solver.radius, trainable(anchor)))
    return optax.with_extra_args_support(found)


def _scaled(
    inner: optax.GradientTransformationExtraArgs, factor: Array
) -> optax.GradientTransformationExtraArgs:
    """Unlike a chain, this leaves the state as it is, so stages with and without a factor can share one."""

    def update(*given: Params, **extra: object) -> tuple[Params, optax.OptState]:
        updates, state = inner.update(*given, **extra)
        return jax.tree.map(lambda each: (factor * each).astype(each.dtype), updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def state_like(solver: "Descent", params: Params) -> Params:
    return jax.eval_shape(lambda solver, params: made(solver, params).init(trainable(params)), solver, params)


def share_state(one: "Descent", other: "Descent", params: Params) -> bool:
    if signature(one) == signature(other):
        return True
    if callable(one.optimizer) and callable(other.optimizer) and one.optimizer != other.optimizer:
        return False
    return signature(state_like(one, params)) == signature(state_like(other, params))


def check(state: optax.OptState, in_ball: bool) -> None:
    for kind, reason in _REFUSED.items():
        if states_in(state, kind):
            raise ValueError(f"Descent cannot use {reason}.")
    if in_ball and states_in(state, contrib.ScheduleFreeState):
        raise ValueError(
            "A schedule-free optimiser's answer is not the point that a radius holds in the ball. Leave out "
            "the radius, or use another optimiser."
        )


def extra_arguments(
    state: optax.OptState, value: Array, grad: Params, value_fn: Callable[[Params], Array]
) -> dict[str, object]:
    # An anchor of cl.optim refuses the loss, so beside one it goes only to an optimiser that evaluates it.
    if sams := states_in(state, contrib.SAMState):  # It accepts no others, and has no cache in opaque mode.
        opaque = any(sam.cache is None for sam in sams)
        return {"grad_fn": lambda w, _: jax.grad(value_fn)(w)} if opaque else {}
    wanted = states_in(state, _LINE_SEARCHES) or not states_in(state, AnchorState)
    for_search = {"value_fn": value_fn} if wanted else {}
    for_hessian = {"obj_fn": value_fn} if states_in(state, contrib.HutchinsonState) else {}
    return {"value": value, "grad": grad} | for_search | for_hessian


def differentiable(grad: Params, state: optax.OptState) -> tuple[Params, optax.OptState]:
    """For Adam and its kin, whose derivative at a gradient of zero is 1/eps, and that of √ν infinite."""
    second = jax.tree_util.GetAttrKey("nu")
    if not any(second in path for path, _ in jax.tree.leaves_with_path(state)):
        return grad, state
    return jax.tree.map(flat_at_zero, grad), jax.tree.map_with_path(
        lambda path, leaf: leaf + _MIN_MOMENT if second in path else leaf, state
    )


def answer(state: optax.OptState, w: Params) -> Params:
    """Some optimisers take their gradients at other points than the one that they have found."""
    for sam in states_in(state, contrib.SAMState):
        if sam.cache is not None:
            w = _replaced(sam.cache, w, lambda kept, y, sam=sam: jnp.where(sam.steps_since_sync > 0, kept, y))
    for free in states_in(state, contrib.ScheduleFreeState):
        w = _replaced(free.z, w, lambda z, y, b1=free.b1: (y - (1 - b1) * z) / b1)
    return w


def resumed(state: optax.OptState, w: Params) -> Params:
    """The point to go on from, if the `answer` so far is w."""
    for free in states_in(state, contrib.ScheduleFreeState):
        w = _replaced(free.z, w, lambda z, x, b1=free.b1: b1 * x + (1 - b1) * z)
    return w


def _replaced(own: Params, w: Params, change: Callable[..., Array]) -> Params:
    # Under optax.partition, an optimiser holds only some of the leaves.
    return jax.tree.map(
        lambda kept, y: y if is_masked(kept) else change(kept, y).astype(y.dtype), own, w, is_leaf=is_masked
    )


if TYPE_CHECKING:
    from cl_theory._solvers.descent import Descent
