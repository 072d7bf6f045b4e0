"""The Square attack: a random search that reads scores, never gradients."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.numerics import any_lane, select, select_rows
from cl_theory._core.programs import is_eager
from cl_theory.attacks._batches import attack_each, rounds, untouched
from cl_theory.attacks._region import Bounds, Region, make_region, total, unit
from cl_theory.attacks._victim import Attempt, Logits, Victim, make_victim, margin

_FIRST_SHARE = 0.8  # Of the pixels, in a window. It halves at each of these fractions of the queries.
_HALVINGS = np.array([0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8])
_CPU_BATCH = 32
_MIN_BUMP = 9  # Pixels, unless the image is tiny.
_MIN_QUERIES, _MIN_GAIN = 1000, 0.15
_LATER_PACE = {"linf": 0.25, "l2": 2.0}  # As a share of the mean pace so far.


def square(
    logits: Logits,
    x: ArrayLike,
    y: ArrayLike,
    key: Array,
    budget: ArrayLike,
    norm: str = "linf",
    queries: int = 5000,
    bounds: Bounds = (0.0, 1.0),
) -> Array:
    """The Square attack: a random search that needs no gradients.

    It changes one random window at a time, and keeps the change if the margin worsens. Inputs of shape
    (batch, features) count as images one pixel high. It stops early once all examples are misclassified.

    See [Andriushchenko, Croce, Flammarion and Hein (2020)](https://arxiv.org/abs/1912.00049).

    Args:
        logits: Maps a batch of inputs to class scores, or for two classes to one score each.
        x: The inputs.
        y: Their classes.
        key: Decides the windows.
        budget: The radius of the ball around each input.
        norm: "linf" or "l2".
        queries: The most changes to try.
        bounds: The range of an input's entries, or None for no limits.

    Returns:
        The best inputs found, shaped like `x`.

    Example:
        >>> logits = jax.tree_util.Partial(jnp.inner, jnp.array([1.0, -1.0]))
        >>> x, y = jnp.array([[0.6, 0.4], [0.9, 0.1]]), jnp.array([1, 1])
        >>> attacked = cl.attacks.square(logits, x, y, jax.random.key(0), 0.2, queries=100)
        >>> print(jax.device_get(logits(attacked)).round(2))
        [-0.2  0.4]
    """
    region = make_region(x, budget, norm, bounds)
    victim, _ = make_victim(logits, region.centre, y)
    key, queries = checks.key(key), checks.whole("queries", queries, 1)
    if not is_eager() or jax.default_backend() != "cpu" or len(region.centre) <= _CPU_BATCH:
        return victim.run(_square, region, region.centre, key, 0, queries, queries).x
    # XLA keeps a search to one core. All examples get the same windows, so batches change no result.
    found = untouched(region)
    for first, last in rounds(queries):

        def attack(
            victim: Victim, region: Region, x: Array, _: Array, span: tuple[int, int] = (first, last)
        ) -> Attempt:
            return _square(victim, region, x, key, *span, queries)

        attack_each(attack, victim, region, key, _CPU_BATCH, np.flatnonzero(~found.fooled), found)
    return jnp.asarray(found.x)


@jax.jit
def _square(
    victim: Victim, region: Region, x: Array, key: Array, first: int, last: int, queries: int
) -> Attempt:
    natural = victim.attempt(margin, region.centre)
    start = select_rows(natural.fooled, region.centre, initial_point(region, key))
    found = search(victim, region, jnp.where(first == 0, start, x), key, first, last, queries)
    return select(last == queries, natural.or_better(found), found)


def initial_point(region: Region, key: Array) -> Array:
    """Vertical stripes for ℓ∞, and tiles for ℓ2, of random sign. All examples get the same ones."""
    _, height, width, channels = shape = _as_images(region.centre).shape
    signs = jax.random.rademacher(key, (height, width, channels), region.centre.dtype)
    if region.norm == "linf":
        offset = signs[:1]
    else:
        offset = unit(signs[np.arange(height) * 5 // height][:, np.arange(width) * 5 // width][None])
    return region.project(
        region.centre + region.budget * jnp.broadcast_to(offset, shape).reshape(region.centre.shape)
    )


def search(
    victim: Victim,
    region: Region,
    x: Array,
    key: Array,
    first: ArrayLike,
    last: ArrayLike,
    queries: ArrayLike,
) -> Attempt:
    """Go on from `x` with the queries from `first` up to `last`, out of `queries` in all."""
    change = _repaint if region.norm == "linf" else _move_mass

    def query(carry: tuple[Array, Attempt]) -> tuple[Array, Attempt]:
        index, best = carry
        share = _FIRST_SHARE * 0.5 ** jnp.sum(index > _HALVINGS * jnp.asarray(queries))
        offset = change(region, _as_images(best.x - region.centre), share, jax.random.fold_in(key, index))
        proposal = region.project(region.centre + offset.reshape(x.shape))
        kept = jnp.where(best.fooled.reshape(total(x).shape), best.x, proposal)
        return index + 1, best.or_better(victim.attempt(margin, kept))

    def unfinished(carry: tuple[Array, Attempt]) -> Array:
        return any_lane(~carry[1].fooled) & (carry[0] < last)

    return lax.while_loop(unfinished, query, (jnp.asarray(first, jnp.int32), victim.attempt(margin, x)))[1]


def stalled(
    norm: str, first: Array | np.ndarray, latest: Array, done: int, queries: int
) -> Array | np.ndarray:
    """The examples whose `margin` will not reach zero. It rose from `first` to `latest` in `done` queries.

    The search slows down all the way. The limits are ours: on a robust CNN, and on linear models behind
    rounding, no example that it broke later came near them.
    """
    if done < _MIN_QUERIES:
        return np.zeros(len(first), bool)
    allowed = max(_LATER_PACE[norm] * (queries - done) / done, _MIN_GAIN)
    return (latest > first) & (-latest > allowed * (latest - first))


def _as_images(x: Array) -> Array:
    if x.ndim <= 3:
        return x.reshape(len(x), -1, x.shape[-1], 1)
    return x.reshape(len(x), math.prod(x.shape[1:-2]), *x.shape[-2:])


def _window(shape: tuple[int, ...], share: Array, key: Array) -> tuple[Array, Array, Array]:
    """A mask of shape (height, width, 1), and each pixel's row and column from the window's centre."""
    _, height, width, _ = shape
    area = share * height * width
    tall = jnp.clip(jnp.round(jnp.maximum(jnp.sqrt(area), area / width)), 1, height)
    sides = jnp.stack([tall, jnp.clip(jnp.round(jnp.maximum(jnp.sqrt(area), area / height)), 1, width)])
    corner = jnp.floor(jax.random.uniform(key, (2,)) * (jnp.array([height, width]) - sides + 1))
    middle = corner + (sides - 1) / 2
    rows, columns = jnp.arange(height)[:, None, None] - middle[0], jnp.arange(width)[:, None] - middle[1]
    return (jnp.abs(rows) < sides[0] / 2) & (jnp.abs(columns) < sides[1] / 2), rows, columns


def _repaint(region: Region, offset: Array, share: Array, key: Array) -> Array:
    """Set a window to ±budget in each channel."""
    place, colour = jax.random.split(key)
    inside, _, _ = _window(offset.shape, share, place)
    signs = jax.random.rademacher(colour, offset.shape[-1:], offset.dtype)
    # Where the window has that colour already, the query is better spent on the opposite one.
    centre = _as_images(region.centre)
    aim = jnp.clip(centre + signs * region.budget, region.low, region.high) - centre
    same = total(inside & (jnp.abs(aim - offset) > region.budget / 1000)) == 0
    return jnp.where(inside, jnp.where(same, -signs, signs) * region.budget, offset)


def _move_mass(region: Region, offset: Array, share: Array, key: Array) -> Array:
    """Empty one window, and spend what that frees on a bump in another."""
    place, source, colour, turn = jax.random.split(key, 4)
    _, height, width, channels = offset.shape
    share = jnp.maximum(share, min(_MIN_BUMP / (height * width), _FIRST_SHARE / 8))
    inside, rows, columns = _window(offset.shape, share, place)
    rest = jnp.where(inside | _window(offset.shape, share, source)[0], 0, offset)
    freed = jnp.sqrt(jnp.maximum(region.budget**2 - total(rest**2), 0))

    bump = _bump(inside, rows, columns, jax.random.bernoulli(turn)) * jax.random.rademacher(
        colour, (channels,)
    )
    direction, centre = (
        unit(bump[None].astype(offset.dtype)) + unit(inside * offset),
        _as_images(region.centre),
    )
    # Unlike the paper, spend nothing on pixels that a bound holds back. On MNIST that is most of them.
    blocked = jnp.where(direction > 0, centre >= region.high, centre <= region.low)
    return rest + freed * unit(jnp.where(blocked, 0, direction))


def _bump(inside: Array, rows: Array, columns: Array, upright: Array) -> Array:
    """A peak in one half of the window, and a trough in the other."""
    across, along = jnp.where(upright, rows, columns), jnp.where(upright, columns, rows)
    half_width = jnp.max(inside * jnp.maximum(jnp.abs(rows), jnp.abs(columns)))
    away = jnp.floor(jnp.maximum(jnp.abs(jnp.abs(across) - (half_width + 0.5) / 2), jnp.abs(along)))
    return inside * jnp.where(across > 0, -1, 1) * (1 / (1 + away) - 1 / (2 + half_width))
