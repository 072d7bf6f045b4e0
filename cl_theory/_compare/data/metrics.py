"""How predictions are scored. Lower is better."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from cl_theory._core.text import did_you_mean

OwnMetric = Callable[[np.ndarray, np.ndarray], ArrayLike]
MetricChoice = str | OwnMetric | None


class Metric(NamedTuple):
    """`errors` takes predictions, (rows, arms, outputs or classes), and raw labels, and gives (rows, arms).

    Their mean is the metric, or its square if `root`. Where the metric is no mean over rows, they are its
    value plus each row's influence on it, so that their spread still gives its variance.

    Attributes:
        task: The one that it suits. None is both.
        by_class: Whether every class counts alike, however rare.
        share: Whether it lies between 0 and 1.
        steers: Whether tuning goes by it. Otherwise the loss stands for it, which is less noisy.
    """

    name: str
    title: str
    errors: Callable[[np.ndarray, np.ndarray], np.ndarray]
    task: str | None
    root: bool = False
    by_class: bool = False
    share: bool = False
    steers: bool = True


def ranks(values: np.ndarray) -> np.ndarray:
    """Within each column, and averaged over ties. SciPy's own would add half a second of imports."""
    found = np.empty(values.shape)
    for index, column in enumerate(values.T):
        _, places, counts = np.unique(column, return_inverse=True, return_counts=True)
        found[:, index] = (np.cumsum(counts) - (counts - 1) / 2)[places]
    return found


def _squared(predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.mean((predictions - y[:, None]) ** 2, axis=-1)


def _absolute(predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.mean(np.abs(predictions - y[:, None]), axis=-1)


def _mistakes(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (scores.argmax(axis=-1) != y[:, None]).astype(float)


def _log_loss(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return -special.log_softmax(scores.astype(float), axis=-1)[np.arange(len(y)), :, y]


def _balanced_error(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _over_classes(_mistakes(scores, y), y)


def _one_less_auc(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each class against the rest, averaged. The variance is DeLong's."""
    scores, present = scores.astype(float), np.unique(y)
    if len(present) < 2:
        return np.full(scores.shape[:2], np.nan)
    if scores.shape[-1] == 2:
        return _misranked(scores[..., 1] - scores[..., 0], y == 1)
    logs = special.log_softmax(scores, axis=-1)
    return np.mean([_misranked(logs[..., each], y == each) for each in present], axis=0)


def _misranked(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    below = ranks(scores)  # It becomes the share of the other class that a row outranks.
    for own in (positive, ~positive):
        below[own] = (below[own] - ranks(scores[own])) / np.sum(~own)
    wrong = np.where(positive[:, None], 1 - below, below)
    # Either class's mean is the whole metric, so a row has twice the influence that it has on their average.
    return 2 * _over_classes(wrong, positive) - wrong[positive].mean(axis=0)


def _over_classes(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The mean of the classes' means, plus each row's influence on it."""
    _, classes, counts = np.unique(y, return_inverse=True, return_counts=True)
    means = np.stack([values[classes == each].mean(axis=0) for each in range(len(counts))])
    weights = len(y) / len(counts) / np.sqrt(counts * np.maximum(counts - 1, 1))
    return means.mean(axis=0) + (values - means[classes]) * weights[classes, None]


METRICS = {
    metric.name: metric
    for metric in (
        Metric("rmse", "RMSE", _squared, "regression", root=True, steers=False),
        Metric("mae", "MAE", _absolute, "regression"),
        Metric("error", "error", _mistakes, "classification", share=True, steers=False),
        Metric(
            "balanced_error", "balanced error", _balanced_error, "classification", by_class=True, share=True
        ),
        Metric("auc", "1 − AUC", _one_less_auc, "classification", by_class=True, share=True),
        Metric("log_loss", "log loss", _log_loss, "classification", steers=False),
    )
}


def named_metric(name: object) -> Metric:
    if (found := METRICS.get(str(name).lower().replace("-", "_"))) is None:
        raise ValueError(
            f"Unknown metric {name!r}.{did_you_mean(name, METRICS)} Choose one of: {', '.join(METRICS)}."
        )
    return found


def own_metric(function: OwnMetric, classes: bool, logits: bool) -> Metric:
    """A user's function from one arm's predictions and the labels to one error a row."""
    name = getattr(function, "__name__", "").strip("<>") or "metric"
    return Metric(name, name, functools.partial(_each_arm, function, classes, logits), None)


def _each_arm(
    function: OwnMetric, classes: bool, logits: bool, scores: np.ndarray, y: np.ndarray
) -> np.ndarray:
    if logits:
        scores = special.softmax(scores.astype(float), axis=-1)
    elif not classes and y.shape[1] == 1:
        scores, y = scores[..., 0], y[:, 0]
    errors = np.array([function(each, y) for each in scores.swapaxes(0, 1)], float).T
    if errors.shape != scores.shape[:2] or not np.isfinite(errors).all():
        raise ValueError(
            f"For {len(y)} rows the metric gives shape {errors.shape[:-1]}, or a value that is not finite. "
            "Return one finite error for each row; the study takes their mean."
        )
    return errors
