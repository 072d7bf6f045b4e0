"""One of a study's runs, with its curve and what it drew."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from cl_theory._core.parameters import Params
from cl_theory._curriculum import curves
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.draws import threefry
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._curriculum.scores import Guided, Scores
from cl_theory._runtime.pool import moved
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._train.jobs import Record
from cl_theory._train.stage_run import StageRun, started
from cl_theory._train.walk import walk
from cl_theory.tasks import RowScores, Task
from cl_theory.tasks._scoring import is_scored_by_row


class Wanted(NamedTuple):
    """`make` gives the curriculum and the task that scores it. With `stop`, that mark has the result.

    `followed` has a task for each stage whose forgetting is wanted.
    """

    seed: int
    make: Callable[[], tuple[Curriculum, Task]]
    stop: int | None = None
    followed: tuple[Task | None, ...] = ()


class Runner(NamedTuple):
    """`marks` are the updates at which every run is scored. With none, it is scored at its end."""

    solver: AnySolver
    init: Params | None
    marks: np.ndarray
    code: Hashable = ""

    def run(self, job: Wanted, device: jax.Device | None) -> Record:
        curriculum, task = job.make()
        steps, key = (
            prepare([curriculum.stages], self.solver, FOR_SHORT_RUNS)[0],
            threefry(jax.random.key(job.seed)),
        )
        steps, task, followed, key, init = moved((steps, task, job.followed, key, self.init), device)
        params = started(steps[0].scored_task, key, self.code) if init is None else init
        ends, width = curves.ends_of(steps), max(step.width for step in steps)
        marks = self.marks if len(self.marks) else ends[-1:]
        scores, found = list[Guided](), dict[str, list](mu=[], drawn=[], at_its_end=[])
        failed_at = np.inf

        def errors(run: StageRun, params: Params, tasks: Sequence[Task | None]) -> list[float]:
            return [np.nan if each is None else float(run.guided(each, params).error) for each in tasks]

        def visit(mark: int, run: StageRun, params: Params) -> None:
            scores.append(run.guided(task, params))
            if mark == job.stop:
                found["at_stop"] = errors(run, params, followed)
                if is_scored_by_row(task):
                    found["rows"] = np.asarray(_score_rows(task, params).error, float).tolist()

        for index, (run, trained) in enumerate(walk(steps, params, key, marks, visit, self.code)):
            facts = jax.device_get(trained._replace(params=None))
            failed_at = min(failed_at, ends[index]) if facts.diverged else failed_at
            found["mu"].append(float(facts.stage_mu))
            found["drawn"].append(run.step.outcome(facts, Scores(*np.zeros(4)), width).drawn.tolist())
            found["at_its_end"] += errors(run, trained.params, followed[index : index + 1])
        curve = np.array([list(map(float, each)) for each in scores])
        curve[marks >= failed_at] = np.nan
        return found | dict(zip(Guided._fields, curve.T.tolist(), strict=True))


@jax.jit
def _score_rows(task: Task, params: Params) -> RowScores:
    return task.score_rows(params)  # type: ignore[attr-defined]
