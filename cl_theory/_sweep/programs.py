"""The programs of a sweep. Each takes what all runs have in common, and then what differs by seed.

They are apart so that each is compiled once, whichever of the others it is used with.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core import parameters
from cl_theory._core.numerics import each
from cl_theory._core.parameters import Params
from cl_theory._curriculum.draws import Draws, Group, first_anchor, part_key, threefry
from cl_theory._curriculum.scores import Scores, score_with_half
from cl_theory._curriculum.step import Inputs
from cl_theory.tasks import Task
from cl_theory.tasks._base import normal_rows


def start(common: tuple[Task, Params | None], seeds: Array) -> tuple[Array, Params]:
    keys = jax.vmap(lambda seed: threefry(jax.random.key(seed)))(seeds)
    return keys, jax.vmap(first_anchor, (None, None, 0))(*common, keys)


@functools.cache
def normals(rows: int, width: int) -> Callable[[int, Array], Array]:
    def draw_normals(position: int, keys: Array) -> Array:
        return jax.vmap(lambda key: normal_rows(part_key(key, position), rows, width))(keys)

    return draw_normals


def draw(draws: Draws, runs: tuple[Array, list[Array | None]]) -> tuple[Group, ...]:
    return jax.vmap(draws.sample)(*runs)


@functools.cache
def over_seeds(method: Callable[..., object]) -> Callable[..., object]:
    """A method of `Step`."""

    def stage(common: tuple, runs: tuple[Inputs, ...]) -> object:
        step, *shared = common
        return each(lambda run: method(step, *run, *shared), runs, parameters.is_array(runs[0].previous))

    return stage


def score(common: tuple[Task, int], runs: tuple[Params, Params, Array]) -> Array:
    """(seeds, values of μ, `score_with_half`). Only the first `count` values of μ are scored."""
    (task, count), (params, previous, seeds) = common, runs

    def column(index: Array, scores: Array) -> Array:
        own = jax.tree.map(lambda leaf: leaf[:, index], params), previous, seeds
        found = each(lambda run: score_with_half(task, *run), own, parameters.is_array(previous))
        return scores.at[:, index].set(found)

    shape = (*jax.tree.leaves(params)[0].shape[:2], len(Scores._fields) + 2)
    return lax.fori_loop(0, count, column, jnp.zeros(shape, parameters.float_type(previous)))
