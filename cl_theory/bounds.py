"""The guarantees of Arora, Wang and Zhang (NeurIPS 2025), their inverses, and settings that achieve them.

The bounds are the paper's. The values of μ and the non-convex constants come from our own derivation.

Arguments broadcast, and the functions work under `jit`, `vmap` and `grad`. Concrete arguments are
computed in float64 on the host, and invalid traced ones give NaN. They share these names:

- `radius`, `alpha`: the r and α of the (r, α) condition.
- `previous`: the excess risk after the stage before.
- `lipschitz`, `smoothness`, `optimal_loss`: ρ, H and L*. Pass `task=` to use a task's own.
- `accuracy`: in an inverse, the excess risk to reach.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cl_theory._assumptions import arguments, array_module
from cl_theory.tasks import Task

__all__ = [
    "lipschitz",
    "lipschitz_mu",
    "lipschitz_samples",
    "lipschitz_step",
    "nonconvex",
    "nonconvex_samples",
    "smooth",
    "smooth_mu",
    "smooth_samples",
    "smooth_step",
    "unroll",
]

Number = ArrayLike
Constant = ArrayLike | None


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
    return _ratio(2 * rho, r * n**0.5)


def lipschitz_step(*, radius: Number, n: Number, lipschitz: Constant = None, task: Task | None = None) -> Any:
    """The step size at which `cl.SGD` achieves `lipschitz`: r/(ρ√n)."""
    r, rho, n = arguments(task, radius=radius, lipschitz=lipschitz, n=n)
    return _ratio(r, rho * n**0.5)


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
    return _count(_ratio(2 * r * rho, _room(accuracy, alpha * previous)) ** 2)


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
        4 * h / ((1 - alpha) * n), _ratio(2 * _root(h * best / n), r)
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
    return _ratio(1.0, mu * arguments(None, n=n)[0])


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
    room = _room(accuracy, carried)
    return _count(_ratio(slow + _root(slow**2 + 4 * fast * room), 2 * room) ** 2)


def nonconvex_samples(
    *, radius: Number, lipschitz: Number, loss_range: Number, dim: Number, accuracy: Number, failure: Number
) -> Any:
    """The n at which the best model in the ball has an excess risk of at most 2·accuracy + α·previous.

    That holds with probability 1 − failure, for a loss that is Lipschitz for every example and stays in
    an interval of length `loss_range`. It is about the global minimum, which descent only approximates.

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
    return _count(_complexity(accuracy, *terms) / accuracy**2)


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
) -> Any:
    """2ϵ + α·previous, for the accuracy ϵ that n examples give in `nonconvex_samples`."""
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

    def refine(_: int, accuracy: Any) -> Any:
        return _root(_complexity(accuracy, *terms) / n)

    # Each pass at least halves the error in log ϵ.
    accuracy = refine(0, 1.0)
    if array_module(accuracy) is jnp:
        accuracy = jax.lax.fori_loop(0, 60, refine, accuracy)
    else:
        for _ in range(60):
            accuracy = refine(0, accuracy)
    return 2 * accuracy + alpha * previous


def unroll(bound: Callable[..., Any], *, initial: Number, **settings: Any) -> Any:
    """A bound after each stage of a curriculum, each stage's `previous` being the bound before it.

    For `nonconvex`, the chances of failure add up over the stages.

    Args:
        bound: `lipschitz`, `smooth` or `nonconvex`.
        initial: The excess risk before the first stage.
        **settings: The bound's other arguments, each one value for all stages or a list with one a stage.

    Example:
        >>> shared = {"lipschitz": 1, "n": 100, "alpha": 0.5}
        >>> print(cl.bounds.unroll(cl.bounds.lipschitz, initial=1, radius=[2, 1], **shared))
        [0.9  0.65]
    """
    varying = {
        name: value for name, value in settings.items() if isinstance(value, list | tuple) or np.ndim(value)
    }
    lengths = {name: len(value) for name, value in varying.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise ValueError(
            f"The lists have the lengths {lengths}. Give at least one, each with one entry a stage."
        )
    values = [initial]
    for stage in zip(*varying.values(), strict=True):
        values.append(bound(**settings | dict(zip(varying, stage, strict=True)), previous=values[-1]))
    return array_module(*values).stack(values[1:])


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
    slow = array_module(r, h, best).where(best > 0, r, 0) * _root(32 * best * h)
    return slow, 9 * h * r**2 / (1 - alpha), (1 + alpha) / 2 * previous, other


def _complexity(accuracy: Any, r: Any, rho: Any, loss_range: Any, dim: Any, failure: Any) -> Any:
    """nϵ², from Hoeffding's inequality on a net of the ball."""
    xp = array_module(accuracy, r, rho, loss_range, dim, failure)
    return 2 * loss_range**2 * (dim * xp.log1p(8 * r * rho / accuracy) + xp.log(2 / failure))


def _room(accuracy: Any, carried: Any) -> Any:
    """What is left of the accuracy for this stage. Under a trace, none left gives an infinite n."""
    xp = array_module(accuracy, carried)
    if xp is np and np.any(accuracy <= carried):
        raise ValueError(
            f"No n reaches an excess risk of {accuracy}, since {carried} is carried over from the stage "
            "before. Ask for a larger one, or train that stage further."
        )
    return xp.maximum(accuracy - carried, 0)


def _count(n: Any) -> Any:
    """Round up, to an int where possible. Rounding in the last place must not add a whole example."""
    xp = array_module(n)
    n = xp.maximum(xp.ceil(n * (1 - 4 * xp.finfo(xp.result_type(n)).eps)), 1)
    if xp is jnp or not np.all(n < 2**63):
        return n
    return n.astype(int) if n.ndim else int(n)


def _ratio(top: Any, bottom: Any) -> Any:
    """Infinite where the denominator is zero."""
    xp = array_module(top, bottom)
    return xp.where(bottom == 0, np.inf, top / xp.where(bottom == 0, 1, bottom))[()]


def _root(value: Any) -> Any:
    """A square root whose derivative at zero does not turn the other derivatives into NaN."""
    xp = array_module(value)
    return xp.where(value == 0, 0, xp.sqrt(xp.where(value == 0, 1, value)))[()]
