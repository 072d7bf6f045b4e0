"""Where learning curves are scored. Steps count updates across the stages."""

from collections.abc import Sequence

import numpy as np

from cl_theory._core import checks
from cl_theory._curriculum.step import Step

MAX_MARKS = 1_000_000


def ends_of(steps: Sequence[Step]) -> np.ndarray:
    return np.cumsum([step.updates for step in steps])


def marks_for(totals: np.ndarray, every: int | None) -> np.ndarray:
    """Every so many updates, and the last of each run."""
    if every is None:
        return np.zeros(0, int)
    if (count := totals.max() // checks.whole("every", every, 1)) > MAX_MARKS:
        raise ValueError(f"A curve would have {count:,} points, and the limit is {MAX_MARKS:,}. Raise every.")
    return np.union1d(np.arange(every, totals.max(), every), totals[totals > 0])


def within(marks: np.ndarray, start: int, updates: int) -> range:
    """The indices of the marks that a stage reaches."""
    return range(*np.searchsorted(marks, [start, start + updates], side="right"))


def stage_starts(ends: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """For each mark, the step at which the stage then under way began."""
    return np.r_[0, ends][np.searchsorted(ends, np.minimum(marks, ends[-1]))]
