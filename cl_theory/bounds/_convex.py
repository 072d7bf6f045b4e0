"""The bounds for convex tasks, Lipschitz or smooth."""

from cl_theory._core.numerics import root
from cl_theory.bounds._arithmetic import (
    Constant,
    Number,
    Numbers,
    Value,
    ratio,
    remaining_accuracy,
    whole_count,
)
from cl_theory.bounds._assumptions import arguments, array_module
from cl_theory.tasks import Task


def lipschitz(
    *,
    radius: Number,
    n: Number,
    alpha: Number,
    previous: Number,
    lipschitz: Constant = None,
    task: Task | None = None,
) -> Value:
    """The expected excess risk on a convex, Lipschitz task: 2rρ/√n + α·previous. α may be 1 or more.

    See [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        radius: r, of the (r, α) condition.
        n: The stage's number of examples.
        alpha: α, of the same condition.
        previous: The excess risk after the stage before.
        lipschitz: ρ, the Lipschitz constant of the loss in the parameters.
        task: Gives ρ, in place of `lipschitz`.

    Returns:
        The bound, which holds at `lipschitz_mu`.

    Example:
        >>> print(cl.bounds.lipschitz(radius=1.0, lipschitz=2.0, n=100, alpha=0.5, previous=0.2))
        0.5
    """
    r, rho, n, alpha, previous = arguments(
        task, radius=radius, lipschitz=lipschitz, n=n, alpha=alpha, previous=previous
    )
    return 2 * r * rho / n**0.5 + alpha * previous


def lipschitz_mu(*, radius: Number, n: Number, lipschitz: Constant = None, task: Task | None = None) -> Value:
    """The μ that achieves `lipschitz`: 2ρ/(r√n), which is infinite at r = 0.

    The bound is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b). This μ is
    our own derivation.

    Args:
        radius: r, of the (r, α) condition.
        n: The stage's number of examples.
        lipschitz: ρ, the Lipschitz constant of the loss in the parameters.
        task: Gives ρ, in place of `lipschitz`.

    Returns:
        μ, for a `cl.Stage`.

    Example:
        >>> print(cl.bounds.lipschitz_mu(radius=1.0, lipschitz=2.0, n=100))
        0.4
    """
    r, rho, n = arguments(task, radius=radius, lipschitz=lipschitz, n=n)
    return ratio(2 * rho, r * n**0.5)


def lipschitz_step(
    *, radius: Number, n: Number, lipschitz: Constant = None, task: Task | None = None
) -> Value:
    """The step size at which `cl.SGD` achieves `lipschitz`: r/(ρ√n).

    The bound is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        radius: r, of the (r, α) condition.
        n: The stage's number of examples.
        lipschitz: ρ, the Lipschitz constant of the loss in the parameters.
        task: Gives ρ, in place of `lipschitz`.

    Returns:
        η, the `step_size` of `cl.SGD`.

    Example:
        >>> print(cl.bounds.lipschitz_step(radius=1.0, lipschitz=2.0, n=100))
        0.05
    """
    r, rho, n = arguments(task, radius=radius, lipschitz=lipschitz, n=n)
    return ratio(r, rho * n**0.5)


def lipschitz_samples(
    *,
    radius: Number,
    accuracy: Number,
    alpha: Number,
    previous: Number,
    lipschitz: Constant = None,
    task: Task | None = None,
) -> Value:
    """The smallest n at which `lipschitz` is at most `accuracy`: ⌈(2rρ/(accuracy − α·previous))²⌉.

    The bound is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        radius: r, of the (r, α) condition.
        accuracy: The excess risk to reach.
        alpha: α, of the same condition.
        previous: The excess risk after the stage before.
        lipschitz: ρ, the Lipschitz constant of the loss in the parameters.
        task: Gives ρ, in place of `lipschitz`.

    Returns:
        The number of examples. If none is enough it raises `ValueError`, or under a trace gives infinity.

    Example:
        >>> cl.bounds.lipschitz_samples(radius=1.0, lipschitz=2.0, accuracy=0.5, alpha=0.5, previous=0.2)
        100
    """
    r, rho, accuracy, alpha, previous = arguments(
        task, radius=radius, lipschitz=lipschitz, accuracy=accuracy, alpha=alpha, previous=previous
    )
    return whole_count(ratio(2 * r * rho, remaining_accuracy(accuracy, alpha * previous)) ** 2)


def smooth(
    *,
    radius: Number,
    n: Number,
    alpha: Number,
    previous: Number,
    smoothness: Constant = None,
    optimal_loss: Constant = None,
    task: Task | None = None,
) -> Value:
    """The expected excess risk on a convex, smooth, non-negative task, for α < 1.

    It is √(32·L*·H·r²/n) + 9Hr²/((1 − α)n) + (1 + α)/2 · previous.

    See [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        radius: r, of the (r, α) condition.
        n: The stage's number of examples.
        alpha: α, of the same condition.
        previous: The excess risk after the stage before.
        smoothness: H, the Lipschitz constant of the loss's gradient in the parameters.
        optimal_loss: L*, the minimum risk.
        task: Gives H and L*, in place of those two.

    Returns:
        The bound, which holds at `smooth_mu`.

    Example:
        >>> print(cl.bounds.smooth(radius=1, n=72, alpha=0.5, previous=1, smoothness=1, optimal_loss=0))
        1.0
    """
    slow, fast, carried, n = _smooth_terms(task, radius, smoothness, optimal_loss, alpha, previous, n=n)
    return slow / n**0.5 + fast / n + carried


def smooth_mu(
    *,
    radius: Number,
    n: Number,
    alpha: Number,
    smoothness: Constant = None,
    optimal_loss: Constant = None,
    task: Task | None = None,
) -> Value:
    """The μ that achieves `smooth`: the larger of 4H/((1 − α)n) and 2√(H·L*/n)/r. Infinite at r = 0.

    The bound is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b). This μ is
    our own derivation.

    Args:
        radius: r, of the (r, α) condition.
        n: The stage's number of examples.
        alpha: α, of the same condition, below 1.
        smoothness: H, the Lipschitz constant of the loss's gradient in the parameters.
        optimal_loss: L*, the minimum risk.
        task: Gives H and L*, in place of those two.

    Returns:
        μ, for a `cl.Stage`.

    Example:
        >>> print(cl.bounds.smooth_mu(radius=1, n=64, alpha=0.5, smoothness=1, optimal_loss=0))
        0.125
    """
    r, h, best, alpha, n = arguments(
        task, True, radius=radius, smoothness=smoothness, optimal_loss=optimal_loss, alpha=alpha, n=n
    )
    return array_module(r, h, best, alpha, n).maximum(
        4 * h / ((1 - alpha) * n), ratio(2 * root(h * best / n), r)
    )


def smooth_step(
    *,
    radius: Number,
    n: Number,
    alpha: Number,
    smoothness: Constant = None,
    optimal_loss: Constant = None,
    task: Task | None = None,
) -> Value:
    """The step size at which `cl.SGD` achieves `smooth`: 1/(μn), with `smooth_mu`.

    The bound is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        radius: r, of the (r, α) condition.
        n: The stage's number of examples.
        alpha: α, of the same condition, below 1.
        smoothness: H, the Lipschitz constant of the loss's gradient in the parameters.
        optimal_loss: L*, the minimum risk.
        task: Gives H and L*, in place of those two.

    Returns:
        η, the `step_size` of `cl.SGD`.

    Example:
        >>> print(cl.bounds.smooth_step(radius=1, n=64, alpha=0.5, smoothness=1, optimal_loss=0))
        0.125
    """
    mu = smooth_mu(
        radius=radius, n=n, alpha=alpha, smoothness=smoothness, optimal_loss=optimal_loss, task=task
    )
    return ratio(1.0, mu * arguments(None, n=n)[0])


def smooth_samples(
    *,
    radius: Number,
    accuracy: Number,
    alpha: Number,
    previous: Number,
    smoothness: Constant = None,
    optimal_loss: Constant = None,
    task: Task | None = None,
) -> Value:
    """The smallest n at which `smooth` is at most `accuracy`, from a quadratic equation in √n.

    The bound is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        radius: r, of the (r, α) condition.
        accuracy: The excess risk to reach.
        alpha: α, of the same condition.
        previous: The excess risk after the stage before.
        smoothness: H, the Lipschitz constant of the loss's gradient in the parameters.
        optimal_loss: L*, the minimum risk.
        task: Gives H and L*, in place of those two.

    Returns:
        The number of examples. If none is enough it raises `ValueError`, or under a trace gives infinity.

    Example:
        >>> constants = {"smoothness": 1, "optimal_loss": 0}
        >>> cl.bounds.smooth_samples(radius=1, accuracy=1, alpha=0.5, previous=1, **constants)
        72
    """
    slow, fast, carried, accuracy = _smooth_terms(
        task, radius, smoothness, optimal_loss, alpha, previous, accuracy=accuracy
    )
    remaining = remaining_accuracy(accuracy, carried)
    return whole_count(ratio(slow + root(slow**2 + 4 * fast * remaining), 2 * remaining) ** 2)


def _smooth_terms(
    task: Task | None,
    radius: Number,
    smoothness: Constant,
    optimal_loss: Constant,
    alpha: Number,
    previous: Number,
    **last: Number,
) -> tuple[Numbers, ...]:
    """The smooth bound's coefficients of 1/√n and 1/n, its constant, and one more checked argument."""
    r, h, best, alpha, previous, other = arguments(
        task,
        True,
        radius=radius,
        smoothness=smoothness,
        optimal_loss=optimal_loss,
        alpha=alpha,
        previous=previous,
        **last,
    )
    slow = array_module(r, h, best).where(best > 0, r, 0) * root(32 * best * h)
    return slow, 9 * h * r**2 / (1 - alpha), (1 + alpha) / 2 * previous, other
