"""What training a table's arm gives, and the rows that it weighs and scores."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from cl_theory._compare.data.draws import Draw
from cl_theory._compare.data.features import Scaling, float_type
from cl_theory._compare.tables.arms import Arm
from cl_theory._core.parameters import Params
from cl_theory._curriculum.anchors import recency
from cl_theory._solvers.tuning import Rows


class Fitted(NamedTuple):
    """A stage's fit, with its validation loss as `score`. Each may be stacked over candidates.

    `curvature` is what a curved stage passes on, and `by_fold` holds the fit without each fold's groups.
    """

    params: Params
    score: np.ndarray
    mu: np.ndarray
    converged: np.ndarray
    curvature: np.ndarray | None = None
    by_fold: list[np.ndarray] | None = None

    @classmethod
    def given(cls, params: Params, mu: float = np.nan, converged: bool = True) -> "Fitted":
        return cls(params, np.asarray(np.nan), np.asarray(mu), np.asarray(converged))


def linear_outputs(params: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x @ params[: x.shape[1]]


class Trained(NamedTuple):
    """An arm's result on one draw, with what tuning chose, and the fits of its stages.

    `scaling` is the arm's own, if it does not use the draw's. `outputs` takes its parameters and some rows.
    """

    fit: Fitted
    chosen: dict[str, float]
    stages: tuple[Fitted, ...] = ()
    scaling: Scaling | None = None
    outputs: Callable[[Params, np.ndarray], np.ndarray] = linear_outputs


class Learner(Protocol):
    """A kind of model, with some draws to train on. Each draw is tuned on its own training rows alone.

    Without a model to go on from, an arm starts from the best constant for its first rows. A start at zero
    would let any source help, merely by knowing the labels' offset or their base rate.
    """

    def train(self, arm: Arm) -> list[Trained]:
        """One result for each draw."""


def weighted(draw: Draw, factors: ArrayLike) -> Rows:
    """All the rows, each times its stage's factor, and scored on the target's alone."""
    weights = (draw.pooled.weights * np.asarray(factors)[::-1][draw.ages]).astype(float_type())
    fold = np.where((draw.ages > 0) & (draw.pooled.fold >= 0), _unscored(draw.pooled.fold), draw.pooled.fold)
    return draw.pooled._replace(weights=weights, fold=fold)


def aged(draw: Draw, decay: float) -> Rows:
    return weighted(draw, recency(decay, np.arange(len(draw.stages))[::-1]))


def in_fold(fold: np.ndarray, number: int) -> np.ndarray:
    """Whether each row is in that fold, be it scored or not."""
    return (fold == number) | (fold == _unscored(np.asarray(number)))


def _unscored(fold: np.ndarray) -> np.ndarray:
    """No row with a negative fold is scored. Padding has −1, so these count down from −2."""
    return -2 - fold
