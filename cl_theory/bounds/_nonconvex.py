"""The bound for the best model in a ball, which needs no convexity."""

import jax.numpy as jnp

from cl_theory._core import loops
from cl_theory._core.numerics import root
from cl_theory.bounds._arithmetic import Number, Numbers, Value, whole_count
from cl_theory.bounds._assumptions import arguments, array_module


def nonconvex_samples(
    *, radius: Number, lipschitz: Number, loss_range: Number, dim: Number, accuracy: Number, failure: Number
) -> Value:
    """The n at which the best model in the ball has an excess risk of at most 2ϵ + α·previous.

    It is ⌈2B²/ϵ² · (d ln(1 + 8rρ/ϵ) + ln(2/δ))⌉. The result is about the global minimum, which descent only
    approximates.

    The theorem is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b). The
    constants are our own derivation.

    Args:
        radius: r, the radius of the ball around the anchor.
        lipschitz: ρ, a Lipschitz constant of every example's loss in the parameters.
        loss_range: B, the length of an interval that holds the loss.
        dim: d, the number of parameters.
        accuracy: ϵ.
        failure: δ, the probability that the guarantee fails.

    Returns:
        The number of examples.

    Example:
        >>> sizes = {"radius": 1, "lipschitz": 1, "loss_range": 1, "dim": 10}
        >>> cl.bounds.nonconvex_samples(**sizes, accuracy=0.1, failure=0.05)
        9527
    """
    *terms, accuracy = arguments(
        None,
        radius=radius,
        lipschitz=lipschitz,
        loss_range=loss_range,
        dim=dim,
        failure=failure,
        accuracy=accuracy,
    )
    return whole_count(_complexity(accuracy, *terms) / accuracy**2)


def nonconvex(
    *,
    radius: Number,
    lipschitz: Number,
    loss_range: Number,
    dim: Number,
    n: Number,
    failure: Number,
    alpha: Number,
    previous: Number,
) -> Value:
    """2ϵ + α·previous, for the accuracy ϵ that n examples give in `nonconvex_samples`.

    The theorem is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b). The
    constants are our own derivation.

    Args:
        radius: r, the radius of the ball around the anchor.
        lipschitz: ρ, a Lipschitz constant of every example's loss in the parameters.
        loss_range: B, the length of an interval that holds the loss.
        dim: d, the number of parameters.
        n: The stage's number of examples.
        failure: δ, the probability that the guarantee fails.
        alpha: α, of the (r, α) condition.
        previous: The excess risk after the stage before.

    Returns:
        A bound on the excess risk of the best model in the ball, which holds with probability 1 − δ.

    Example:
        >>> sizes = {"radius": 1, "lipschitz": 1, "loss_range": 1, "dim": 10}
        >>> print(f"{cl.bounds.nonconvex(**sizes, n=9527, failure=0.05, alpha=0.5, previous=0.2):.3f}")
        0.300
    """
    *terms, n, alpha, previous = arguments(
        None,
        radius=radius,
        lipschitz=lipschitz,
        loss_range=loss_range,
        dim=dim,
        failure=failure,
        n=n,
        alpha=alpha,
        previous=previous,
    )

    def refine(accuracy: Value) -> Value:
        # An infinite radius gives an infinite ϵ, and their ratio would be NaN.
        finite = array_module(accuracy).where(accuracy == jnp.inf, 1.0, accuracy)
        return root(_complexity(finite, *terms) / n)

    # Each pass at least halves the error in log ϵ.
    return 2 * loops.repeat(60, refine, refine(1.0)) + alpha * previous


def _complexity(
    accuracy: Value, r: Numbers, rho: Numbers, loss_range: Numbers, dim: Numbers, failure: Numbers
) -> Value:
    """nϵ², from Hoeffding's inequality on a net of the ball."""
    xp = array_module(accuracy, r, rho, loss_range, dim, failure)
    return 2 * loss_range**2 * (dim * xp.log1p(8 * r * rho / accuracy) + xp.log(2 / failure))
