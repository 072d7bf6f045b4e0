"""The programs of a sweep. Each takes what all runs have in common, and then what differs by seed.

They are apart so that each is compiled once, whichever of the others it is used with.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core import parameters
from cl_theory._core.parameters import Params
from cl_theory._curriculum import step as steps
from cl_theory._curriculum.draws import Draws, first_anchor, part_key, threefry
from cl_theory._curriculum.step import Inputs, StageState, each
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


def draw(common: tuple[Draws, int], runs: tuple[Array, list[Array | None]]) -> Any:
    source, position = common
    return jax.vmap(lambda key, draws: source.sample(key, position, draws))(*runs)


@functools.cache
def over_seeds(method: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A method of `Step`, or `Step.train` itself."""

    def stage(common: tuple[Any, ...], runs: tuple[Any, ...]) -> Any:
        step, position, *shared = common

        def one(run: tuple[Any, ...]) -> Any:
            sample, (previous, memory), key, *own = run
            return method(step, Inputs(sample, previous, memory, key, position), *own, *shared, **options)

        return each(step.task, one, runs)

    return stage


def solutions(common: None, stage_state: StageState) -> Params:
    return jax.vmap(jax.vmap(lambda state: state.solution))(stage_state.state)


def score(common: tuple[Task, int], runs: tuple[Params, Params]) -> Array:
    """(seeds, values of μ, scores). Only the first `count` values of μ are scored."""
    (task, count), (params, previous) = common, runs

    def column(index: Array, scores: Array) -> Array:
        pairs = jax.tree.map(lambda leaf: leaf[:, index], params), previous
        return scores.at[:, index].set(jnp.stack(each(task, lambda pair: steps.score(task, *pair), pairs), 1))

    shape = jax.tree.leaves(params)[0].shape[:2]
    return lax.fori_loop(0, count, column, jnp.zeros((*shape, 4), parameters.float_type(previous)))
