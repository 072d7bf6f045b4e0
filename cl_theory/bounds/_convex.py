"""The bounds for convex tasks, Lipschitz or smooth."""

from typing import Any

from cl_theory._core.numerics import root
from cl_theory.bounds._arithmetic import Constant, Number, ratio, remaining_accuracy, whole_count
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
) -> Any:
    """The expected excess risk on a convex, Lipschitz task: 2rρ/√n + α·previous. α may be 1 or more.

    Example:
        >>> print(cl.bounds.lipschitz(radius=1.0, lipschitz=2.0, n=100, alpha=0.5, previous=0.2))
        0.5
    """
    r, rho, n, alpha, previous = arguments(
        task, radius=radius, lipschitz=lipschitz, n=n, alpha=alpha, previous=previous
    )
    return 2 * r * rho / n**0.5 + alpha * previous


def lipschitz_mu(*, radius: Number, n: Number, lipschitz: Constant = None, task: Task | None = None) -> Any:
    """The μ that achieves `lipschitz`: 2ρ/(r√n), which is infinite at r = 0."""
    r, rho, n = arguments(task, radius=radius, lipschitz=lipschitz, n=n)
    return ratio(2 * rho, r * n**0.5)


def lipschitz_step(*, radius: Number, n: Number, lipschitz: Constant = None, task: Task | None = None) -> Any:
    """The step size at which `cl.SGD` achieves `lipschitz`: r/(ρ√n)."""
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
) -> Any:
    """The least n at which `lipschitz` is at most `accuracy`."""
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
) -> Any:
    """The expected excess risk on a convex, smooth, non-negative task, for α < 1.

    It is √(32·L*·H·r²/n) + 9Hr²/((1 − α)n) + (1 + α)/2 · previous.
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
) -> Any:
    """The μ that achieves `smooth`: the larger of 4H/((1 − α)n) and 2√(H·L*/n)/r. Infinite at r = 0."""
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
) -> Any:
    """The step size at which `cl.SGD` achieves `smooth`: 1/(μn), with `smooth_mu`."""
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
) -> Any:
    """The least n at which `smooth` is at most `accuracy`."""
    slow, fast, carried, accuracy = _smooth_terms(
        task, radius, smoothness, optimal_loss, alpha, previous, accuracy=accuracy
    )
    remaining = remaining_accuracy(accuracy, carried)
    return whole_count(ratio(slow + root(slow**2 + 4 * fast * remaining), 2 * remaining) ** 2)


def _smooth_terms(
    task: Any, radius: Any, smoothness: Any, optimal_loss: Any, alpha: Any, previous: Any, **last: Any
) -> tuple[Any, ...]:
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
