"""The paper's r, which must hold at every w."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core import checks, linalg
from cl_theory._core.numerics import norm
from cl_theory._core.programs import program
from cl_theory.tasks import Task
from cl_theory.tasks._shapes import common_params
from cl_theory.transfer._landscapes import Cone, Landscape, Quadratic, check_convex, landscape
from cl_theory.transfer._search import distance_to_level, level_at

_DIRECTIONS, _ASCENT_STEPS = 4, 8
_SCALES = (0.0, 0.3, 1.0, 3.0, 10.0, 100.0, 1e3, 1e4)
_FAR = 1e4


class GlobalRadius(NamedTuple):
    """A bracket on the supremum of r. Both ends are infinite if the supremum is.

    Attributes:
        lower: At most the supremum.
        upper: At least the supremum. If it alone is infinite, no upper bound is known.
        params: The parameters with the largest r that was found.

    Example:
        >>> source = cl.tasks.SphereRegression(jnp.array([0.0, 0.0]), scale=2.0)
        >>> target = cl.tasks.SphereRegression(jnp.array([3.0, 0.0]), scale=1.0)
        >>> lower, upper, params = cl.transfer.global_radius(source, target, jax.random.key(0), alpha=0.1)
        >>> print(lower, upper)
        inf inf
    """

    lower: Array
    upper: Array
    params: Array


class Counterexample(NamedTuple):
    """What `counterexample` gives.

    Attributes:
        found: Whether the claim was broken.
        params: The parameters that broke it, or that came closest.
        radius: A lower bound on r at those parameters.

    Example:
        >>> source = cl.tasks.SphereRegression(jnp.array([0.0, 0.0]), scale=2.0)
        >>> target = cl.tasks.SphereRegression(jnp.array([3.0, 0.0]), scale=1.0)
        >>> found, params, radius = cl.transfer.counterexample(source, target, 2.0, jax.random.key(0))
        >>> print(found, 2 < radius < 3.01)
        True True
    """

    found: Array
    params: Array
    radius: Array


def global_radius(source: Task, target: Task, key: Array, alpha: ArrayLike = 0.5) -> GlobalRadius:
    """The supremum of r(w; α) over all w, for convex tasks.

    It is infinite if, along some direction, the target's excess risk grows faster than α times the
    source's. For two squared losses, or two `SphereRegression` tasks with the same loss, that test and the
    finite value are exact up to rounding. For other pairs, they are searched for from random starts.

    This is the r of [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        source: The earlier task.
        target: The next task.
        key: Decides the starts of the search.
        alpha: Zero or more.

    Returns:
        A `GlobalRadius`: a bracket on the supremum, and the parameters with the largest r that was found.

    Example:
        >>> source = cl.tasks.SphereRegression(jnp.array([0.0, 0.0]), scale=2.0)
        >>> target = cl.tasks.SphereRegression(jnp.array([3.0, 0.0]), scale=1.0)
        >>> print(f"{cl.transfer.global_radius(source, target, jax.random.key(0), alpha=0.5).upper:.2f}")
        3.00
    """
    return _global_radius(*_prepare(source, target, key, alpha))


def counterexample(
    source: Task, target: Task, radius: ArrayLike, key: Array, alpha: ArrayLike = 0.5
) -> Counterexample:
    """Search for parameters at which convex tasks break a claimed (r, α) condition.

    A find is certified by the lower end of r's bracket. Finding none proves nothing.

    The (r, α) condition is from [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        source: The earlier task.
        target: The next task.
        radius: The r that is claimed to hold at every w.
        key: Decides the starts of the search.
        alpha: The α of the claim.

    Returns:
        A `Counterexample`. Of the parameters that break the claim, it has those nearest the source's optimum.

    Example:
        >>> source = cl.tasks.SphereRegression(jnp.array([0.0, 0.0]), scale=2.0)
        >>> target = cl.tasks.SphereRegression(jnp.array([3.0, 0.0]), scale=1.0)
        >>> for claim in (2.0, 4.0):
        ...     print(cl.transfer.counterexample(source, target, claim, jax.random.key(0)).found)
        True
        False
    """
    claim = checks.size("radius", radius)
    return _counterexample(*_prepare(source, target, key, alpha), claim)


def _prepare(
    source: Task, target: Task, key: Array, alpha: ArrayLike
) -> tuple[Landscape, Landscape, Array, Array, Array]:
    check_convex(source, target)
    like = common_params([source, target])
    alpha = jnp.asarray(checks.size("alpha", alpha), like.dtype)
    return landscape(source), landscape(target), jnp.zeros(like.shape, like.dtype), alpha, checks.key(key)


@program
def _global_radius(
    source: Landscape, target: Landscape, zero: Array, alpha: Array, key: Array
) -> GlobalRadius:
    points, lowers, infinite, upper = _explore(source, target, zero, alpha, key, 0.0)
    best = jnp.nanargmax(lowers)
    lower = jnp.where(infinite, jnp.inf, jnp.minimum(lowers[best], upper))
    return GlobalRadius(lower, jnp.where(infinite, jnp.inf, upper), points[best])


@program
def _counterexample(
    source: Landscape, target: Landscape, zero: Array, alpha: Array, key: Array, claim: Array
) -> Counterexample:
    points, lowers, _, _ = _explore(source, target, zero, alpha, key, claim)
    broken = lowers > claim * (1 + 1e-5)  # A claim that is exact up to its own rounding stands.
    # The nearest one says the most about parameters that training might reach.
    nearest = jnp.argmin(jnp.where(broken, jax.vmap(norm)(points - source.minimiser(zero)), jnp.inf))
    best = jnp.where(broken.any(), nearest, jnp.nanargmax(lowers))
    return Counterexample(broken.any(), points[best], lowers[best])


def _explore(
    source: Landscape, target: Landscape, zero: Array, alpha: Array, key: Array, claim: ArrayLike
) -> tuple[Array, Array, Array, Array]:
    """Points, lower bounds on their r, whether the supremum is infinite, and else its upper bound."""
    source, target, alpha = lax.stop_gradient((source, target, alpha))
    centre = source.minimiser(zero)
    shift = norm(target.minimiser(centre) - centre)
    unit = jnp.where(shift + claim > 0, shift + claim, 1)
    randoms = jax.random.normal(key, (4 * _DIRECTIONS, *zero.shape), zero.dtype)

    # Where the condition holds far away in every direction, shifting w by `shift` meets it everywhere.
    if isinstance(source, Quadratic) and isinstance(target, Quadratic):
        infinite, steepest, upper = *_quadratic_growth(source, target, alpha, randoms[0]), shift
    elif isinstance(source, Cone) and isinstance(target, Cone):
        infinite, steepest, upper = target.slope > alpha * source.slope * (1 + 1e-5), randoms[0], shift
    else:
        far = _FAR * (unit + norm(centre))
        infinite, steepest, upper = *_searched_growth(source, target, alpha, randoms, far), jnp.inf * unit

    directions = jax.vmap(_unit)(jnp.concatenate([steepest[None], randoms[: _DIRECTIONS - 1]]))
    starts = centre + unit * jnp.concatenate([scale * directions for scale in _SCALES])

    def lower(w: Array) -> Array:
        return distance_to_level(target, w, level_at(source, w, alpha)).lower

    def ascend(w: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(lower)(w)
        return w + (unit + norm(w - centre)) / 4 * _unit(gradient), (w, value)

    points, lowers = jax.vmap(lambda w: lax.scan(ascend, w, length=_ASCENT_STEPS)[1])(starts)
    return points.reshape(-1, *zero.shape), lowers.ravel(), infinite, upper


def _quadratic_growth(source: Quadratic, target: Quadratic, alpha: Array, like: Array) -> tuple[Array, Array]:
    ours, theirs = (
        jnp.diag(side.hessian) if side.axes is None else side.hessian for side in (target, source)
    )
    # With a unit diagonal, the margin for rounding does not hide a feature of small scale.
    sizes = jnp.diag(ours + alpha * theirs)
    scale = jnp.where(sizes > 0, sizes, 1) ** -0.5
    values, vectors = linalg.eigh(scale[:, None] * (ours - alpha * theirs) * scale)
    steepest = jnp.broadcast_to(scale * vectors[:, -1], like.T.shape).T
    return values[-1] > 100 * jnp.finfo(values.dtype).eps, steepest


def _searched_growth(
    source: Landscape, target: Landscape, alpha: Array, starts: Array, far: Array
) -> tuple[Array, Array]:
    def relative_gap(w: Array) -> Array:
        """The share by which the target's excess risk exceeds α times the source's, from −1 to 1."""
        ours, theirs = target.excess(w)[0], level_at(source, w, alpha).value + alpha * source.uncertainty
        return (ours - theirs) / (ours + theirs + 1)

    def rotate(direction: Array, length: Array) -> tuple[Array, None]:
        return _unit(
            direction + length * _unit(jax.grad(lambda d: relative_gap(far * _unit(d)))(direction))
        ), None

    lengths = jnp.geomspace(0.5, 0.005, 100, dtype=starts.dtype)
    directions = jax.vmap(lambda start: lax.scan(rotate, _unit(start), lengths)[0])(starts)
    best = directions[jnp.nanargmax(jax.vmap(relative_gap)(far * directions))]
    # A step of fixed length removes an ever smaller share of the risk, so a lasting gap means r = ∞.
    return (relative_gap(far * best) > 0.005) & (relative_gap(100 * far * best) > 0.005), best


def _unit(vector: Array) -> Array:
    length = norm(vector)
    return vector / jnp.where(length > 0, length, 1)
