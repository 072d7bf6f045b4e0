"""A study's runs: one at a time on each core or device, shared among processes, and kept in a store."""

import functools
import json
import queue
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax import Array

from cl_theory._core.parameters import Params
from cl_theory._curriculum import curves
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.draws import threefry
from cl_theory._curriculum.host import drive
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._curriculum.scores import Scores
from cl_theory._curriculum.step import Memory
from cl_theory._runtime import hosts, sharding
from cl_theory._runtime.threads import cores, with_this_threads_settings
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._train.stage_run import StageRun, started
from cl_theory.tasks import RowScores, Task
from cl_theory.tasks._scoring import is_scored_by_row

if TYPE_CHECKING:
    from cl_theory._runtime.checkpoints import Checkpoints

Record = dict[str, list]  # What a run leaves, as JSON holds it. Its keys are part of the stored format.
_SIDE_BY_SIDE_BYTES = 64 << 20  # A larger model fills the cores by itself, and runs alone on its device.


class Job(NamedTuple):
    """`make` gives the curriculum and the task that scores it. With `stop`, that mark has the result.

    `followed` has a task for each stage whose forgetting is wanted.
    """

    name: str
    seed: int
    make: Callable[[], tuple[Curriculum, Task]]
    stop: int | None = None
    followed: tuple[Task | None, ...] = ()


class Runner(NamedTuple):
    """`marks` are the updates at which every run is scored. With none, it is scored at its end."""

    solver: AnySolver
    init: Params | None
    marks: np.ndarray
    weight_bytes: int
    sharded: bool
    code: Hashable = ""
    store: "Checkpoints | None" = None

    def all(self, jobs: Sequence[Job], done: Callable[[Job, Record], None]) -> list[Record]:
        """`done` hears of this process's own runs, in this thread."""
        own = [jobs[index] for index in hosts.own_share(np.arange(len(jobs)))]
        records = hosts.together(lambda: self._local(own, done))
        return [
            record for part in hosts.gather_bytes(json.dumps(records).encode()) for record in json.loads(part)
        ]

    def _local(self, jobs: Sequence[Job], done: Callable[[Job, Record], None]) -> list[Record]:
        devices, free = sharding.local_devices(), queue.SimpleQueue[jax.Device]()
        each = max(cores() // len(devices), 1) if sharding.on_cpu(devices) else 2
        for device in devices * (each if self.weight_bytes < _SIDE_BY_SIDE_BYTES else 1):
            free.put(device)

        @with_this_threads_settings
        def work(job: Job) -> Record:
            device = free.get()
            try:
                return self._remembered(job, device if len(devices) > 1 else None)
            finally:
                free.put(device)

        def kept(job: Job, record: Record) -> Record:
            done(job, record)
            return record

        if self.sharded:  # Such weights use all the devices at once, and the caller's mesh.
            return [kept(job, self._remembered(job, None)) for job in jobs]
        pool = ThreadPoolExecutor(free.qsize())
        try:
            return list(map(kept, jobs, pool.map(work, jobs)))
        finally:
            pool.shutdown(cancel_futures=True)

    def _remembered(self, job: Job, device: jax.Device | None) -> Record:
        compute = functools.partial(self._run, job, device)
        return compute() if self.store is None else self.store.remember(job.name, compute)

    def _run(self, job: Job, device: jax.Device | None) -> Record:
        curriculum, task = job.make()
        steps, key = (
            prepare([curriculum.stages], self.solver, FOR_SHORT_RUNS)[0],
            threefry(jax.random.key(job.seed)),
        )
        steps, task, followed, key, init = _on(device, (steps, task, job.followed, key, self.init))
        params = started(steps[0].scored_task, key, self.code) if init is None else init
        ends, memory, width = curves.ends_of(steps), Memory(), max(step.width for step in steps)
        marks = self.marks if len(self.marks) else ends[-1:]
        curve, found = np.full((len(marks), 2), np.nan), dict[str, list](mu=[], drawn=[], at_its_end=[])
        failed_at = np.inf

        def errors(run: StageRun, params: Params, tasks: Sequence[Task | None]) -> list[float]:
            return [np.nan if each is None else float(run.evaluate(each, params).error) for each in tasks]

        for index, (step, end) in enumerate(zip(steps, ends, strict=True)):
            run, start = StageRun(step, params, memory, key, self.code), end - step.updates

            def visit(done: int, params: Params, _: object, run: StageRun = run, start: int = start) -> bool:
                mark = int(np.searchsorted(marks, start + done))
                curve[mark] = jax.device_get(run.evaluate(task, params)[:2])
                if mark == job.stop:
                    found["at_stop"] = errors(run, params, followed)
                    if is_scored_by_row(task):
                        found["rows"] = np.asarray(_score_rows(task, params).error, float).tolist()
                return False

            span = curves.within(marks, start, step.updates)
            trained, memory = drive(step, run, marks[span.start : span.stop] - start, visit)
            params, facts = trained.params, jax.device_get(trained._replace(params=None))
            failed_at = min(failed_at, end) if facts.diverged else failed_at
            found["mu"].append(float(facts.stage_mu))
            found["drawn"].append(step.outcome(facts, Scores(*np.zeros(4)), width).drawn.tolist())
            found["at_its_end"] += errors(run, params, followed[index : index + 1])
        curve[marks >= failed_at] = np.nan
        return found | {"error": curve[:, 0].tolist(), "risk": curve[:, 1].tolist()}


@jax.jit
def _score_rows(task: Task, params: Params) -> RowScores:
    return task.score_rows(params)  # type: ignore[attr-defined]


def _on(device: jax.Device | None, tree: tuple) -> tuple:
    """Each array once, however often the tree holds it."""
    if device is None:
        return tree
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)}
    placed = jax.device_put(arrays, device)
    return jax.tree.map(lambda leaf: placed.get(id(leaf), leaf), tree)
