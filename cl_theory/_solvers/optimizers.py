"""What particular optax optimisers need from a training loop. Each is known by the class of its state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

from cl_theory._core.numerics import flat_at_zero
from cl_theory.optim._state import is_masked, states_in

_REFUSED = {
    optax.LookaheadState: "optax.lookahead, which needs two sets of parameters. Pass its inner optimiser",
    contrib.DifferentiallyPrivateAggregateState: (
        "dpsgd, which needs each example's gradient. Write your own loop, with cl.optim.add_anchor_penalty "
        "after differentially_private_aggregate"
    ),
}
_LEAST_MOMENT = 1e-30  # Its root is lost in any usual eps.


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
    state: optax.OptState, value: Array, grad: Any, value_fn: Callable[[Any], Array]
) -> dict[str, Any]:
    if states_in(state, contrib.SAMState):  # It accepts no others.
        return {"grad_fn": lambda w, _: jax.grad(value_fn)(w)}
    for_hessian = {"obj_fn": value_fn} if states_in(state, contrib.HutchinsonState) else {}
    return {"value": value, "grad": grad, "value_fn": value_fn} | for_hessian


def differentiable(grad: Any, state: optax.OptState) -> tuple[Any, optax.OptState]:
    """For Adam and its kin, whose derivative at a gradient of zero is 1/eps, and that of √ν infinite."""
    second = jax.tree_util.GetAttrKey("nu")
    if not any(second in path for path, _ in jax.tree.leaves_with_path(state)):
        return grad, state
    return jax.tree.map(flat_at_zero, grad), jax.tree.map_with_path(
        lambda path, leaf: leaf + _LEAST_MOMENT if second in path else leaf, state
    )


def answer(state: optax.OptState, w: Any) -> Any:
    """Some optimisers take their gradients at other points than the one that they have found."""

    def replaced(own: Any, change: Callable[[Array, Array], Array]) -> Any:
        # Under optax.partition, an optimiser holds only some of the leaves.
        return jax.tree.map(
            lambda kept, y: y if is_masked(kept) else change(kept, y).astype(y.dtype),
            own,
            w,
            is_leaf=is_masked,
        )

    for sam in states_in(state, contrib.SAMState):
        if sam.cache is not None:
            w = replaced(sam.cache, lambda kept, y, sam=sam: jnp.where(sam.steps_since_sync > 0, kept, y))  # type: ignore[misc]
    for free in states_in(state, contrib.ScheduleFreeState):
        w = replaced(free.z, lambda z, y, b1=free.b1: (y - (1 - b1) * z) / b1)  # type: ignore[misc]
    return w
