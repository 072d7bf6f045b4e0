"""A study's runs: one at a time on each core or device, shared among processes, and kept in a store."""

import functools
import json
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from cl_theory._core.parameters import Params
from cl_theory._curriculum import curves
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.draws import threefry
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._curriculum.scores import Guided, Scores
from cl_theory._runtime import hosts
from cl_theory._runtime.pool import Workers, moved
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._train.stage_run import StageRun, started
from cl_theory._train.walk import walk
from cl_theory.tasks import RowScores, Task
from cl_theory.tasks._scoring import is_scored_by_row

if TYPE_CHECKING:
    from cl_theory._runtime.checkpoints import Checkpoints

Record = dict[str, list]  # What a run leaves, as JSON holds it. Its keys are part of the stored format.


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
    workers: Workers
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
        records = []
        for job, record in zip(jobs, self.workers.map(self._remembered, jobs), strict=True):
            done(job, record)
            records.append(record)
        return records

    def _remembered(self, job: Job, device: jax.Device | None) -> Record:
        compute = functools.partial(self._run, job, device)
        return compute() if self.store is None else self.store.remember(job.name, compute)

    def _run(self, job: Job, device: jax.Device | None) -> Record:
        curriculum, task = job.make()
        steps, key = (
            prepare([curriculum.stages], self.solver, FOR_SHORT_RUNS)[0],
            threefry(jax.random.key(job.seed)),
        )
        steps, task, followed, key, init = moved((steps, task, job.followed, key, self.init), device)
        params = started(steps[0].scored_task, key, self.code) if init is None else init
        ends, width = curves.ends_of(steps), max(step.width for step in steps)
        marks = self.marks if len(self.marks) else ends[-1:]
        curve, found = np.full((len(marks), 3), np.nan), dict[str, list](mu=[], drawn=[], at_its_end=[])
        failed_at = np.inf

        def errors(run: StageRun, params: Params, tasks: Sequence[Task | None]) -> list[float]:
            return [np.nan if each is None else float(run.guided(each, params).error) for each in tasks]

        def visit(mark: int, run: StageRun, params: Params) -> bool:
            curve[mark] = jax.device_get(run.guided(task, params))
            if mark == job.stop:
                found["at_stop"] = errors(run, params, followed)
                if is_scored_by_row(task):
                    found["rows"] = np.asarray(_score_rows(task, params).error, float).tolist()
            return False

        for index, (run, trained) in enumerate(walk(steps, params, key, marks, visit, self.code)):
            facts = jax.device_get(trained._replace(params=None))
            failed_at = min(failed_at, ends[index]) if facts.diverged else failed_at
            found["mu"].append(float(facts.stage_mu))
            found["drawn"].append(run.step.outcome(facts, Scores(*np.zeros(4)), width).drawn.tolist())
            found["at_its_end"] += errors(run, trained.params, followed[index : index + 1])
        curve[marks >= failed_at] = np.nan
        return found | dict(zip(Guided._fields, curve.T.tolist(), strict=True))


@jax.jit
def _score_rows(task: Task, params: Params) -> RowScores:
    return task.score_rows(params)  # type: ignore[attr-defined]
