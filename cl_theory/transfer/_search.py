"""Bracket the distance from w to the set where a convex excess risk is at most some level.

Let v(λ) minimise excess(v) + λ/2·‖v − w‖². Any v within the level bounds the distance from above, and by
duality every λ bounds its square from below by ‖v − w‖² + 2(excess(v) − level)/λ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core.bracket import Bracket, End, run_trials
from cl_theory._core.numerics import change_in, norm, select
from cl_theory._core.programs import program
from cl_theory.transfer._landscapes import Landscape

_WIDTH = 1e-3  # The search ends once the bracket is this narrow, relative to its upper end.
_MAX_TRIALS = 40


class Radius(NamedTuple):
    """A certified bracket on r.

    Attributes:
        lower: At most r, by duality.
        upper: At least r. It is infinite if no witness was certified.
        witness: Parameters at the distance `upper` that meet the condition.

    Example:
        >>> source, target = (cl.tasks.LinearRegression(jnp.array([x, 0.0])) for x in (0.0, 3.0))
        >>> lower, upper, witness = cl.transfer.radius(source, target, jnp.array([-1.0, 0.0]), alpha=0.25)
        >>> print(lower <= upper, f"{witness[0]:.1f}")
        True 2.5
    """

    lower: Array
    upper: Array
    witness: Array


class _State(NamedTuple):
    bracket: Bracket
    position: Array
    latest: Array
    found: Radius
    active: Array


class Level(NamedTuple):
    """α times an excess risk on the source, with bounds on its true value."""

    value: Array
    lower: Array
    upper: Array


def level_at(source: Landscape, w: Array, alpha: Array) -> Level:
    value, error = source.excess(w)
    lower, upper = jnp.maximum(value - error, 0), jnp.maximum(value + error + source.uncertainty, 0)
    return Level(alpha * value, alpha * lower, alpha * upper)


@program
def distance_to_level(target: Landscape, w: Array, level: Level) -> Radius:
    found, v, strength = _search(*lax.stop_gradient((target, w, level)))
    # By the envelope theorem, r² has the derivative of the lower bound's formula with v and λ held still.
    # At a level of zero there is no such λ, and r is the distance to the minimiser.
    moves, crossed = jnp.isfinite(found.upper) & (found.upper > 0), strength > 0
    v = jnp.where(crossed, v, target.minimiser(w))
    squared = jnp.sum((v - w) ** 2) + jnp.where(crossed, 2 / strength, 0) * (
        target.excess(v)[0] - level.value
    )
    change = change_in(squared) * jnp.where(moves, 0.5 / found.upper, 0)
    return Radius(found.lower + change, found.upper + change, found.witness)


def _search(target: Landscape, w: Array, level: Level) -> tuple[Radius, Array, Array]:
    """The bracket, and the v and λ at which the path of solutions crosses the level."""
    # A witness must be within `sure`. No point above `possible` can be one.
    sure, possible = level.lower - target.uncertainty, level.upper
    (at_w, error_at_w), gradient = jax.value_and_grad(target.excess, has_aux=True)(w)
    top, zero = at_w + error_at_w, jnp.zeros_like(at_w)
    aim = jnp.where(sure >= 0, sure, possible)

    def logit(value: Array) -> Array:
        """A scale for the excess on which it is nearly linear in log λ."""
        return jnp.log(jnp.maximum(value, 0)) - jnp.log(jnp.maximum(top - value, 0))

    def witnessed(found: Radius, bracket: Bracket) -> Radius:
        """By convexity, the point between the ends at which their chord meets the level is a witness."""
        below, above = bracket
        share = jnp.nan_to_num(jnp.clip((sure - below.value) / (above.value - below.value), 0, 1))
        v = below.params + share * (above.params - below.params)
        better = (below.value <= sure) & (norm(v - w) < found.upper)
        return select(better, Radius(found.lower, norm(v - w), v), found)

    def attempt(state: _State, passes: Array) -> _State:
        mu = jnp.exp(state.position)
        tol = _WIDTH / 8 * mu * jnp.clip(guess, state.found.lower, state.found.upper) ** 2
        v, gap = target.proximal(w, mu, state.latest, tol, state.active)
        value, error = target.excess(v)
        squared = jnp.sum((v - w) ** 2) * (1 - 8 * jnp.finfo(w.dtype).eps)
        lower = jnp.sqrt(jnp.maximum(squared + 2 * (value - error - gap - possible) / mu, 0))
        found = state.found._replace(lower=jnp.fmax(state.found.lower, lower))

        residual = jnp.abs(jnp.nan_to_num(logit(value + error) - logit(aim), posinf=jnp.inf, neginf=-jnp.inf))
        residual = jnp.where(value + error <= aim, -residual, jnp.maximum(residual, 1e-30))
        bracket = state.bracket.add(End(state.position, residual, v, value + error))
        found = witnessed(found, bracket)
        # Once the excess is lost in its rounding, a smaller λ adds nothing.
        exhausted = ~jnp.isfinite(bracket.below.position) & (value <= error + gap / 4) & (passes > 2)
        # The derivative needs trials near the crossing, even if the bracket on r is already narrow.
        far = (aim > 0) & (jnp.minimum(-bracket.below.residual, bracket.above.residual) > 0.2)
        active = ((found.lower < (1 - _WIDTH) * found.upper) | far) & (bracket.width > _WIDTH) & ~exhausted
        return select(state.active, _State(bracket, bracket.next_position(passes), v, found, active), state)

    # Begin with the distance and the λ that would be exact for an isotropic quadratic.
    remaining = jnp.clip(jnp.sqrt(aim / top), 1e-3, 1 - 1e-6)
    guess = 2 * top * (1 - remaining) / norm(gradient)
    position = jnp.log(norm(gradient) * remaining / guess)
    bracket = Bracket.between((target.minimiser(w), zero), (w, top))
    found = witnessed(Radius(zero, zero + jnp.inf, w * jnp.nan), bracket)
    found = select(top <= sure, Radius(zero, zero, w), found)
    start = _State(bracket, position, w, found, (found.upper > 0) & jnp.isfinite(position))
    end = run_trials(attempt, start, _MAX_TRIALS)
    found = end.found._replace(lower=jnp.minimum(end.found.lower, end.found.upper))
    valid = jnp.isfinite(top + possible) & (possible >= 0)
    below, above = end.bracket
    rise = end.bracket.width * below.residual / (below.residual - above.residual)
    share = jnp.expm1(rise) / jnp.expm1(end.bracket.width)  # v is nearer to linear in λ than in log λ.
    between = End(below.position + rise, zero, below.params + share * (above.params - below.params), aim)
    nearest = select(-below.residual < above.residual, below, above)
    crossing = select(jnp.isfinite(between.position), between, nearest)
    strength = jnp.where((aim > 0) & (jnp.abs(crossing.residual) < 1), jnp.exp(crossing.position), 0)
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan), found), crossing.params, strength
