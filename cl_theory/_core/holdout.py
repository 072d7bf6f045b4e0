"""Which rows are held out: one share of a shuffle, or folds that are dealt from it."""

from typing import TypeVar

import numpy as np
from jax import Array

from cl_theory._core import checks

FOLDS, VALIDATION = 5, 0.3
Numbers = TypeVar("Numbers", Array, np.ndarray)


def deal(order: Numbers, classes: Numbers | None = None, folds: int = FOLDS) -> Numbers:
    """Each row's fold, if dealt out in this order. Sorting by class gives each fold its share of each."""
    return (order if classes is None else order[classes[order].argsort(stable=True)]).argsort() % folds


def split_rows(
    rows: int, held_out: float, seed: int | None, turn: int = 0, most: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and at most `most` to hold out.

    Each `turn` holds out the next rows of the same shuffle, so a few turns together see every row once.
    With no `seed` the rows keep their order, and so neighbours stay together.
    """
    count = round(float(checks.size("held_out", held_out)) * rows)
    if not 0 < count < rows:
        raise ValueError(
            f"held_out={held_out} of {rows} rows leaves one part empty. "
            "Pass more rows, a share between 0 and 1, or x_test and y_test."
        )
    count = min(count, most or count)
    order = np.arange(rows)
    if seed is not None:
        order = np.random.default_rng(seed).permutation(rows)
    order = np.roll(order, -(turn * count % rows))
    return order[count:], order[:count]
