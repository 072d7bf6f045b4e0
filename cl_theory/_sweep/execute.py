"""Carry out a plan, a chunk of seeds at a time."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from cl_theory._convex.staging import finished, with_fallback
from cl_theory._core import parameters
from cl_theory._core.numerics import at_index, is_looped
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import identity
from cl_theory._curriculum.curves import within
from cl_theory._curriculum.draws import Group, Part
from cl_theory._curriculum.host import drive
from cl_theory._curriculum.scores import Scores
from cl_theory._curriculum.step import Inputs, Memory, StageState, Step, Trained, blank_memory
from cl_theory._runtime import sharding
from cl_theory._runtime.behaviour import retraced
from cl_theory._runtime.executor import Executor, capped
from cl_theory._store.layout import BY_SEED, CURVES, Arrays, Layout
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

    def run(function: Callable[..., object], common: object, runs: object, drawing: bool = False) -> Any:
        compiled = sharding.sharded(retraced(function, code), devices, drawing)
        return compiled(replicate(common), runs, tuned=linear or drawing)

    def work(positions: range, length: int) -> None:
        results, count, done = layout.empty(len(positions)), len(positions), 0
        by_stage = {name: array for name, array in results.items() if name not in (*CURVES, *BY_SEED)}
        filled = np.resize(seeds[positions.start : positions.stop], length).astype(np.uint32)
        try:
            for job, position, found in _outcomes(plan, filled, run, results):
                for name, array in by_stage.items():
                    values = _joined(found[name])[:count, job.columns]
                    array[job.points, :, position] = values.swapaxes(0, 1)
                if "diverged" in results:
                    results["diverged"][job.points] |= found["diverged"][:count, job.columns].T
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
    plan: Plan, seeds: np.ndarray, run: Callable[..., Any], results: Arrays
) -> Iterator[tuple[Job, int, dict[str, Any]]]:
    """Each job's variables, over seeds and μ. Any curves in `results` are filled in along the way."""
    starts = [run(programs.start, (task, plan.init), seeds, drawing=True) for task in plan.roots]
    keys, width = starts[0][0], plan.width
    anchors = {
        i: (_perturbed(jax.device_get(params), plan.perturbation), Memory())
        for i, (_, params) in enumerate(starts)
    }

    def fit(job: Job, sample: tuple[Group, ...]) -> tuple[Trained, Memory, np.ndarray]:
        previous, memory = anchors[job.anchor]
        inputs = Inputs(sample, previous, _filled(memory, job.step, len(seeds)), keys)
        span = within(plan.marks, job.start, job.step.updates)
        tasks = _tasks_of(plan, job) if span else []

        def score(task: Task, params: Params) -> Array:
            return run(programs.score, (task, job.count), (params, previous, seeds))

        def record(done: int, params: Params, loss: object) -> bool:
            mark = np.searchsorted(plan.marks, job.start + done)
            for task, points, columns, places in tasks:
                scores = np.asarray(score(task, params))[: results["curve"].shape[1], columns]
                for name, errors in zip(CURVES, (scores[..., 0], scores[..., -2]), strict=True):
                    if name in results:
                        results[name][points, :, mark, places] = errors.T
            return False

        def attempt(quick: bool) -> tuple[Trained, Memory, Array]:
            step = job.attempts[quick] or job.step

            def call(method: Callable[..., Any], state: StageState | None = None, *shared: int) -> Any:
                own = () if state is None else (state,)
                return run(programs.over_seeds(method), (step, *shared), (inputs, *own))

            trained, memory = drive(step, call, plan.marks[span.start : span.stop] - job.start, record)
            return trained, memory, score(job.step.scored_task, trained.params)

        if job.attempts[True] is None:
            return jax.device_get(attempt(False))
        found = with_fallback(attempt, lambda found: finished(found[0]))
        if span:  # Its lanes may come from different attempts.
            record(1, found[0].params, None)
        return found  # type: ignore[return-value]

    for position, level in enumerate(plan.levels):
        solutions: dict[int, tuple[Params, Memory]] = {}
        for sample, jobs in _samples(level, keys, run):
            for job in jobs:
                trained, memory, scores = fit(job, sample)
                for column in range(job.count):
                    solutions[job.first + column] = at_index((trained.params, memory), np.s_[:, column])
                *whole, error_half, risk_half = np.moveaxis(scores, -1, 0)
                outcome = job.step.outcome(trained, Scores(*whole), width)
                yield job, position, outcome._asdict() | {"error_half": error_half, "risk_half": risk_half}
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
            found.setdefault(identity(step.scored_task), (step.scored_task, []))[1].append(
                (point, column, place)
            )
    return [(task, *np.transpose(uses)) for task, uses in found.values()]


def _perturbed(params: Params, share: float) -> Params:
    if not share:
        return params
    rng = np.random.default_rng(0)

    def move(w: np.ndarray) -> np.ndarray:
        return (w + share * (np.abs(w) + 0.1) * rng.normal(size=w.shape)).astype(w.dtype)

    return parameters.with_trainable(params, jax.tree.map(move, parameters.trainable(params)))


def _samples(
    level: list[Draw], keys: Array, run: Callable[..., Any]
) -> Iterator[tuple[tuple[Group, ...], list[Job]]]:
    """Each draw's examples. Tasks that are made from the same normal draws make those once."""

    def stream(part: Part) -> tuple[int, int] | None:
        if isinstance(part.task, FromNormals) and is_built_in(part.task):
            return int(part.position), part.task._normals
        return None

    longest: dict[tuple[int, int], int] = {}
    for part in (part for source, _ in level if source for part in source.parts):
        if (name := stream(part)) is not None:
            longest[name] = max(longest.get(name, 0), part.capacity)
    made: dict[Hashable, Array] = {
        name: run(programs.normals(rows, name[1]), name[0], keys, drawing=True)
        for name, rows in longest.items()
    }
    for source, jobs in level:
        draws = [made.get(stream(part)) for part in source.parts] if source else []
        yield run(programs.draw, source, (keys, draws)) if source else (), jobs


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
    if not all(job.step.is_built_in for job in jobs):
        return (
            -1
        )  # A user's own code may call LAPACK in batches, which needs a core to spare: see _core.linalg.
    # A linear model's programs are so short that a core would often wait for Python.
    return int(not any(is_looped(parameters.is_array(params_like(job.step.task))) for job in jobs))
