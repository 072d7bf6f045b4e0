"""Carry out a plan, a chunk of seeds at a time."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from cl_theory._convex.staging import finished, with_fallback
from cl_theory._core import parameters
from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import identity
from cl_theory._curriculum.curves import within
from cl_theory._curriculum.draws import Part
from cl_theory._curriculum.step import (
    Memory,
    Outcome,
    StageState,
    Step,
    Trained,
    blank_memory,
    is_looped,
    outcome,
    run_stage,
)
from cl_theory._runtime import sharding
from cl_theory._runtime.behaviour import retraced
from cl_theory._runtime.executor import Executor, capped
from cl_theory._solvers.descent import is_stepwise
from cl_theory._store.layout import Arrays, Layout
from cl_theory._sweep import programs
from cl_theory._sweep.chunks import default_chunk_size
from cl_theory._sweep.plan import Draw, Job, Plan
from cl_theory.tasks import Task
from cl_theory.tasks._base import FromNormals, is_built_in, params_like
from cl_theory.tasks._objective import is_linear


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
    costs = {id(job): max(int(job.step.updates), 1) for job in jobs}  # For the progress bar.
    total = sum(costs.values())
    code = object() if plan.programs is None else plan.programs

    def run(function: Any, common: Any, runs: Any, drawing: bool = False) -> Any:
        compiled = sharding.sharded(retraced(function, code), devices, drawing)
        return compiled(replicate(common), runs, tuned=linear or drawing)

    def work(positions: range, length: int) -> None:
        results, count, done = layout.empty(len(positions)), len(positions), 0
        by_stage = {name: array for name, array in results.items() if name != "curve"}
        filled = np.resize(seeds[positions.start : positions.stop], length).astype(np.uint32)
        try:
            for job, position, found in _outcomes(plan, filled, run, results.get("curve")):
                for name, array in by_stage.items():
                    values = _joined(getattr(found, name))[:count, job.columns]
                    array[job.points, :, position] = values.swapaxes(0, 1)
                done += costs[id(job)]
                advance(count * costs[id(job)] / total)
                if executor.stopping.is_set() and done < total:
                    return
        except Exception:
            advance(-done * count / total)  # The chunk may be dealt again.
            raise
        _repeat_last_stages(plan, by_stage)
        deliver(positions, results)

    executor.run(work)


def _outcomes(
    plan: Plan, seeds: np.ndarray, run: Callable[..., Any], curve: np.ndarray | None = None
) -> Iterator[tuple[Job, int, Outcome]]:
    """`curve`, of shape (points, seeds, marks, tasks), is filled in along the way."""
    starts = [run(programs.start, (task, plan.init), seeds, drawing=True) for task in plan.roots]
    keys = starts[0][0]
    anchors = {
        i: (_perturbed(jax.device_get(params), plan.perturbation), Memory())
        for i, (_, params) in enumerate(starts)
    }

    def fit(job: Job, position: int, sample: Any) -> tuple[Trained, Memory, Any]:
        step, (previous, memory) = job.step, anchors[job.anchor]
        runs, span = (
            (sample, (previous, _filled(memory, step, len(seeds))), keys),
            within(plan.marks, job.start, step.updates),
        )

        def call(method: Any, *own: Any, shared: Any = (), **options: Any) -> Any:
            return run(programs.over_seeds(method, **options), (step, position, *shared), (*runs, *own))

        def record(mark: int, params: Params) -> None:
            assert curve is not None
            for task, points, columns, places in tasks:
                errors = np.asarray(run(programs.score, (task, job.count), (params, previous)))[
                    : curve.shape[1], :, 0
                ]
                curve[points, :, mark, places] = errors[:, columns].T

        def descend(begin: Callable[[], StageState]) -> StageState:
            stage_state, done = begin(), 0
            for mark in span:
                stage_state = call(
                    Step.advance, stage_state, shared=(done, done := int(plan.marks[mark]) - job.start)
                )
                record(mark, run(programs.solutions, None, stage_state))
            return call(Step.advance, stage_state, shared=(done, step.updates))

        def attempt(first_order: bool) -> tuple[Trained, Memory, Any]:
            pausing = len(plan.marks) and is_stepwise(step.solver)
            trained, memory = (
                run_stage(step, call, descend) if pausing else call(Step.train, first_order=first_order)
            )
            return trained, memory, run(programs.score, (step.task, job.count), (trained.params, previous))

        tasks = _tasks_of(plan, job) if span else []
        found = (
            with_fallback(attempt, lambda found: finished(found[0]))
            if step.has_fallback
            else jax.device_get(attempt(False))
        )
        if span and not is_stepwise(step.solver):
            record(span[0], found[0].params)
        return found

    for position, level in enumerate(plan.levels):
        solutions: dict[int, Any] = {}
        for sample, jobs in _samples(level, position, keys, run):
            for job in jobs:
                trained, memory, scores = fit(job, position, sample)
                for column in range(job.count):
                    solutions[job.first + column] = at_index((trained.params, memory), np.s_[:, column])
                yield job, position, outcome(trained, np.moveaxis(scores, -1, 0))
        anchors = solutions


def _filled(memory: Memory, step: Step, seeds: int) -> Memory:
    """Zeros stand in for what no earlier stage has passed on, so that all stages share a program."""
    blank = jax.tree.map(
        lambda a: np.zeros((seeds, *a.shape), a.dtype), blank_memory([step], params_like(step.task))
    )
    return Memory(*(zeros if own is None else own for own, zeros in zip(memory, blank, strict=True)))


def _tasks_of(plan: Plan, job: Job) -> list[tuple[Any, ...]]:
    """Each distinct task of a job's points, with the points, columns and positions at which it stands."""
    found: dict[Hashable, tuple[Task, list[tuple[int, int, int]]]] = {}
    for point, column in zip(job.points, job.columns, strict=True):
        for place, step in enumerate(plan.steps[point]):
            found.setdefault(identity(step.task), (step.task, []))[1].append((point, column, place))
    return [(task, *np.transpose(uses)) for task, uses in found.values()]


def _perturbed(params: Params, share: float) -> Params:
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
    for part in (part for source, _ in level if source for part in source.parts):
        if (name := stream(part)) is not None:
            longest[name] = max(longest.get(name, 0), part.capacity)
    made: dict[Any, Array] = {
        name: run(programs.normals(rows, name[1]), name[0], keys, drawing=True)
        for name, rows in longest.items()
    }
    for source, jobs in level:
        draws = [made.get(stream(part)) for part in source.parts] if source else []
        yield source and run(programs.draw, (source, position), (keys, draws)), jobs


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
