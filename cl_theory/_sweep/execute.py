"""Carry out a plan, a chunk of seeds at a time."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cl_theory._convex.staging import finished, with_fallback
from cl_theory._core import parameters
from cl_theory._core.parameters import Params
from cl_theory._curriculum import step as steps
from cl_theory._curriculum.step import (
    Outcome,
    Part,
    Step,
    Trained,
    each,
    first_anchor,
    is_looped,
    part_key,
    threefry,
)
from cl_theory._runtime import sharding
from cl_theory._runtime.executor import Executor, capped
from cl_theory._store.layout import Arrays, Layout
from cl_theory._sweep.chunks import default_chunk_size
from cl_theory._sweep.plan import Draw, Job, Plan
from cl_theory.tasks import Task
from cl_theory.tasks._base import FromNormals, is_built_in, is_linear, normal_rows

# The programs of a sweep. Each takes what all runs have in common, and then what differs by seed. They are
# apart so that each is compiled once, whichever of the others it is used with.


def start(common: tuple[Task, Params | None], seeds: Array) -> tuple[Array, Params]:
    keys = jax.vmap(lambda seed: threefry(jax.random.key(seed)))(seeds)
    return keys, jax.vmap(first_anchor, (None, None, 0))(*common, keys)


@functools.cache
def normals(rows: int, width: int) -> Callable[[int, Array], Array]:
    def draw_normals(position: int, keys: Array) -> Array:
        return jax.vmap(lambda key: normal_rows(part_key(key, position), rows, width))(keys)

    return draw_normals


def draw(common: tuple[Step, int], runs: tuple[Array, list[Array | None]]) -> Any:
    source, position = common
    return jax.vmap(lambda key, draws: source.draw(key, position, draws))(*runs)


def train(
    common: tuple[Step, int], runs: tuple[Any, Any, Array], first_order: bool = False
) -> tuple[Trained, Any]:
    step, position = common

    def one(run: Any) -> tuple[Trained, Array | None]:
        sample, (previous, curvature), key = run
        return step.train(sample, previous, curvature, key, position, first_order)

    return each(step.task, one, runs)


def train_first_order(common: tuple[Step, int], runs: tuple[Any, Any, Array]) -> tuple[Trained, Any]:
    return train(common, runs, first_order=True)


def score(common: tuple[Task, int], runs: tuple[Params, Params]) -> Array:
    """(seeds, values of μ, scores). Only the first `count` values of μ are scored."""
    (task, count), (params, previous) = common, runs

    def column(index: Array, scores: Array) -> Array:
        pairs = jax.tree.map(lambda leaf: leaf[:, index], params), previous
        return scores.at[:, index].set(jnp.stack(each(task, lambda pair: steps.score(task, *pair), pairs), 1))

    shape = jax.tree.leaves(params)[0].shape[:2]
    return lax.fori_loop(0, count, column, jnp.zeros((*shape, 4), parameters.float_type(previous)))


def execute(
    plan: Plan,
    layout: Layout,
    seeds: np.ndarray,
    chunk_size: int | None,
    deliver: Callable[[range, Arrays], None],
    advance: Callable[[float], None],
) -> None:
    """Hand each chunk's positions and results to `deliver`, and tell `advance` of the seeds done."""
    devices, jobs = sharding.local_devices(), plan.jobs()
    if chunk_size is None:
        chunk_size = default_chunk_size(plan, layout, len(seeds), devices)
    else:
        chunk_size = capped(chunk_size, len(seeds), devices)
    executor = Executor(len(seeds), chunk_size, devices, _spare_threads(jobs))
    replicate, linear = sharding.replicator(devices), all(map(is_linear, plan.roots))
    code = object() if plan.programs is None else plan.programs

    def run(function: Any, common: Any, runs: Any, drawing: bool = False) -> Any:
        compiled = sharding.sharded(_of_code(function, code) if code else function, devices, drawing)
        return compiled(replicate(common), runs, tuned=linear or drawing)

    def work(positions: range, length: int) -> None:
        results, count, done = layout.empty(len(positions)), len(positions), 0
        filled = np.resize(seeds[positions.start : positions.stop], length).astype(np.uint32)
        try:
            for job, position, outcome in _outcomes(plan, filled, run):
                for name, array in results.items():
                    values = _joined(getattr(outcome, name))[:count, job.columns]
                    array[job.points, :, position] = values.swapaxes(0, 1)
                done += 1
                advance(count / len(jobs))
                if executor.stopping.is_set() and done < len(jobs):
                    return
        except Exception:
            advance(-done * count / len(jobs))  # The chunk may be dealt again.
            raise
        _repeat_last_stages(plan, results)
        deliver(positions, results)

    executor.run(work)


@functools.lru_cache(maxsize=256)
def _of_code(function: Callable[..., Any], code: Hashable) -> Callable[..., Any]:
    """A twin that JAX traces anew, since it would not notice that a global has changed."""
    return functools.wraps(function)(lambda *arguments: function(*arguments))


def _outcomes(plan: Plan, seeds: np.ndarray, run: Callable[..., Any]) -> Iterator[tuple[Job, int, Outcome]]:
    starts = [run(start, (task, plan.init), seeds, drawing=True) for task in plan.roots]
    keys = starts[0][0]
    anchors = {i: (_nudged(jax.device_get(params), plan.nudge), None) for i, (_, params) in enumerate(starts)}

    def fit(job: Job, position: int, sample: Any) -> tuple[Trained, Any, Any]:
        def attempt(first_order: bool) -> tuple[Trained, Any, Any]:
            program, anchor = train_first_order if first_order else train, anchors[job.anchor]
            trained, curvature = run(program, (job.step, position), (sample, anchor, keys))
            return trained, curvature, run(score, (job.step.task, job.count), (trained.params, anchor[0]))

        if job.step.has_fallback:
            return with_fallback(attempt, lambda found: finished(found[0]))
        return jax.device_get(attempt(False))

    for position, level in enumerate(plan.levels):
        solutions: dict[int, Any] = {}
        for sample, jobs in _samples(level, position, keys, run):
            for job in jobs:
                trained, curvature, scores = fit(job, position, sample)
                for column in range(job.count):
                    pick = operator.itemgetter(np.s_[:, column])
                    solutions[job.first + column] = jax.tree.map(pick, (trained.params, curvature))
                yield job, position, steps.outcome(trained, np.moveaxis(scores, -1, 0))
        anchors = solutions


def _nudged(params: Params, share: float) -> Params:
    if not share:
        return params
    rng = np.random.default_rng(0)

    def move(w: np.ndarray) -> np.ndarray:
        return (w + share * (np.abs(w) + 0.1) * rng.normal(size=w.shape)).astype(w.dtype)

    return parameters.with_trainable(params, jax.tree.map(move, parameters.trainable(params)))


def _samples(
    level: list[Draw], position: int, keys: Array, run: Callable[..., Any]
) -> Iterator[tuple[Any, list[Job]]]:
    """Each draw's examples. Tasks that are made from the same normal draws make those once."""

    def stream(part: Part) -> tuple[int, int] | None:
        if isinstance(part.task, FromNormals) and is_built_in(part.task):
            return position if part.position is None else part.position, part.task._normals
        return None

    longest: dict[tuple[int, int], int] = {}
    for part in (part for source, _ in level for part in source.parts):
        if (name := stream(part)) is not None:
            longest[name] = max(longest.get(name, 0), part.capacity)
    made: dict[Any, Array] = {
        name: run(normals(rows, name[1]), name[0], keys, drawing=True) for name, rows in longest.items()
    }
    for source, jobs in level:
        draws = [made.get(stream(part)) for part in source.parts]
        yield run(draw, (source, position), (keys, draws)) if source.parts else None, jobs


def _joined(field: Any) -> np.ndarray:
    """An outcome's field as one array over seeds and μ."""
    if isinstance(field, np.ndarray):
        return field
    return np.concatenate([leaf.reshape(*leaf.shape[:2], -1) for leaf in jax.tree.leaves(field)], axis=2)


def _repeat_last_stages(plan: Plan, results: Arrays) -> None:
    for position in range(plan.lengths.min(), len(plan.levels)):
        ended = plan.lengths <= position
        for array in results.values():
            array[ended, :, position] = array[ended, :, position - 1]


def _spare_threads(jobs: list[Job]) -> int:
    if not all(
        is_built_in(part) for job in jobs for part in (job.step.task, job.step.solver) if part is not None
    ):
        return (
            -1
        )  # A user's own code may call LAPACK in batches, which needs a core to spare: see _core.linalg.
    # A linear model's programs are so short that a core would often wait for Python.
    return int(not any(is_looped(job.step.task) for job in jobs))
