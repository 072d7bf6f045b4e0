"""One run through its stages, with marks at which its parameters are looked at."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import jax
import numpy as np
from jax import Array

from cl_theory._core.padding import round_up
from cl_theory._core.parameters import Params
from cl_theory._curriculum import curves
from cl_theory._curriculum.host import drive
from cl_theory._curriculum.step import Memory, Step, Trained
from cl_theory._runtime.pool import Workers
from cl_theory._train.stage_run import StageRun
from cl_theory.tasks._base import frozen_in

Visit = Callable[[int, StageRun, Params], object]  # Hears of a mark's index.
_STOPS = 24  # Padded to a multiple of this, so that studies share their programs.


def walk(
    steps: Sequence[Step], params: Params, key: Array, marks: np.ndarray, visit: Visit, code: Hashable = ""
) -> Iterator[tuple[StageRun, Trained]]:
    """Each stage's result. `marks` count updates across the stages, and the run ends at the last."""
    memory, is_small = Memory(), Workers.of((params, frozen_in(steps[0]))).is_small
    for step, end in zip(steps, curves.ends_of(steps), strict=True):
        if (start := end - step.updates) >= marks[-1] and step.updates:
            return
        run, span = StageRun(step, params, memory, key, code), curves.within(marks, start, step.updates)
        stops = np.append(marks[span.start : span.stop], min(end, marks[-1])) - start
        if is_small and step.updates > 1:
            # Returning to Python at each mark would take longer than the updates between them.
            stops = np.pad(stops, (0, round_up(len(marks) + 1, 0, _STOPS) - len(stops)), "edge")
            trained, memory, passed = run.through(stops.astype(np.int32))
            leaves, structure = jax.tree.flatten(passed)
            for mark, *own in zip(span, *map(np.asarray, leaves), strict=False):
                visit(mark, run, jax.tree.unflatten(structure, own))
        else:

            def paused(done: int, params: Params, _: object, run: StageRun = run, start: int = start) -> bool:
                visit(int(np.searchsorted(marks, start + done)), run, jax.block_until_ready(params))
                return bool(start + done == marks[-1])

            trained, memory = drive(step, run, stops[:-1], paused)
        params = trained.params
        yield run, trained
