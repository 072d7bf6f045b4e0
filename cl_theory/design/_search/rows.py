"""The training rows that did the most good and the most harm under a schedule that was found."""

from typing import NamedTuple

import jax
import numpy as np

from cl_theory._core.pytree import as_array, unchecked
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._train.tuning import most_held
from cl_theory.design._influence import effects_on
from cl_theory.design._pilot import FIRST_SEED, for_validation, validation_task
from cl_theory.design._search.found import Found
from cl_theory.tasks import Text
from cl_theory.tasks._mixture import members
from cl_theory.tasks._tables import table_of

_SHOWN = 5
_MAX_ROWS, _MAX_WORK = 1 << 24, 1 << 33  # Each update adds to a derivative for every row.


class Row(NamedTuple):
    """`effect` is the derivative of the validation risk by its weight in all the stages."""

    source: str
    number: int
    effect: float
    text: str


def notable_rows(found: Found, solver: AnySolver) -> list[Row]:
    """From the most helpful to the most harmful. None if the rows are simulated, or too many."""
    stages, schedule = found.curriculum.stages, found.schedule
    tasks, spans = members(stages[0].task), stages[0]._spans()
    if None in map(table_of, tasks) or (rows := spans[-1].stop) > min(
        _MAX_ROWS, _MAX_WORK // schedule.updates
    ):
        return []
    # Weights follow their rows when some are held out, so these tell which ones are left.
    numbered = Curriculum([unchecked(stages[0], weights=as_array(np.arange(rows)))])
    reduced = for_validation(numbered, 0, most_held(schedule.updates * schedule.batch_size))
    (kept,), key = reduced.stages, jax.random.key(FIRST_SEED)
    own = [
        unchecked(kept, task=unchecked(kept.task, shares=stage.task.shares), mu=stage.mu, weights=None)  # type: ignore[attr-defined]
        for stage in stages
    ]
    curriculum = unchecked(reduced, stages=tuple(own))
    effects = np.nan_to_num(
        np.sum(effects_on(validation_task(reduced), curriculum, key, solver, found.init), axis=0)
    )
    order, numbers = np.argsort(effects), np.asarray(kept.weights, int)

    def row(place: int) -> Row:
        source = next(index for index, span in enumerate(spans) if numbers[place] < span.stop)
        task, number = tasks[source], int(numbers[place] - spans[source].start)
        text = task.text(number) if isinstance(task, Text) else ""
        return Row(list(schedule.sources)[source], number, float(effects[place]), text)

    helpful, harmful = order[effects[order] < 0][:_SHOWN], order[effects[order] > 0][-_SHOWN:]
    return list(map(row, [*helpful, *harmful]))
