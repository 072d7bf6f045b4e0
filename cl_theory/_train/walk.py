"""One run through all its stages, with pauses at which its parameters are looked at."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from jax import Array

from cl_theory._core.parameters import Params
from cl_theory._curriculum import curves
from cl_theory._curriculum.host import drive
from cl_theory._curriculum.step import Memory, Step, Trained
from cl_theory._train.stage_run import StageRun

Visit = Callable[[int, StageRun, Params], bool]  # Hears of a mark's index, and may end the run there.


def walk(
    steps: Sequence[Step], params: Params, key: Array, marks: np.ndarray, visit: Visit, code: Hashable = ""
) -> Iterator[tuple[StageRun, Trained]]:
    """Each stage's result. `marks` count updates across the stages."""
    memory, stopped = Memory(), False
    for step, end in zip(steps, curves.ends_of(steps), strict=True):
        run, start = StageRun(step, params, memory, key, code), end - step.updates

        def paused(done: int, params: Params, _: object, run: StageRun = run, start: int = start) -> bool:
            nonlocal stopped
            return (stopped := visit(int(np.searchsorted(marks, start + done)), run, params))

        span = curves.within(marks, start, step.updates)
        trained, memory = drive(step, run, marks[span.start : span.stop] - start, paused)
        params = trained.params
        yield run, trained
        if stopped:
            return
