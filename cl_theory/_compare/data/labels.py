"""What is predicted, and how a prediction is scored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cl_theory._compare.data.features import float_type
from cl_theory._compare.data.metrics import METRICS, Metric, MetricChoice, named_metric, own_metric
from cl_theory._core.losses import get_loss

MAX_CLASSES = 1000
FEW_VALUES = 10  # A label with no more whole numbers than this is taken for classes.


class Labels(NamedTuple):
    """A loss with the classes it tells apart, or with the centre and scale of real labels.

    Raw labels are the classes' positions, (n,), or real numbers, (n, outputs).
    """

    loss: str
    classes: np.ndarray | None
    centre: np.ndarray
    scale: np.ndarray
    metric: Metric

    @property
    def outputs(self) -> int:
        if self.classes is None:
            return len(self.centre)
        return 1 if get_loss(self.loss).labels == "binary" else len(self.classes)

    @property
    def balanced(self) -> bool:
        """Whether the classes weigh alike in training. Otherwise a rare one would never be predicted."""
        return self.metric is METRICS["balanced_error"]

    def weights(self, y: np.ndarray) -> np.ndarray:
        """Of one stage's rows. Their mean is 1."""
        if not self.balanced:
            return np.ones(len(y), float_type())
        counts = np.bincount(y)
        return (len(y) / np.count_nonzero(counts) / counts[y]).astype(float_type())

    def fitted(self, y: np.ndarray) -> "Labels":
        if self.classes is not None:
            return self
        spread = y.std(axis=0)
        return self._replace(centre=y.mean(axis=0), scale=np.where(np.ptp(y, axis=0) > 0, spread, 1))

    def encode(self, y: np.ndarray) -> np.ndarray:
        """As a solver takes them, with two axes."""
        if self.classes is None:
            return ((y - self.centre) / self.scale).astype(float_type())
        one_hot = self.loss == "squared"
        return (y[:, None] == np.arange(self.outputs) if one_hot else y[:, None]).astype(float_type())

    def unencode(self, y: np.ndarray) -> np.ndarray:
        if self.classes is None:
            return self.decode(y)
        return y.argmax(axis=1) if self.loss == "squared" else y[:, 0].astype(int)

    def decode(self, scores: np.ndarray) -> np.ndarray:
        """Raw labels from a linear model's outputs, which lie along the last axis."""
        if self.classes is None:
            return scores * self.scale + self.centre
        return (scores[..., 0] > 0).astype(int) if self.outputs == 1 else scores.argmax(axis=-1)

    def constant(self, y: np.ndarray) -> np.ndarray:
        """The outputs that predict the mean, or the commonest class."""
        if self.classes is None:
            return self.encode(y).mean(axis=0)
        shares = np.log(np.bincount(y, self.weights(y), len(self.classes)) + 0.5)
        return np.diff(shares) if self.outputs == 1 else shares

    def trust_in_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        """How far to follow the best constant for these encoded labels, from 0 to 1.

        The classes' shares in a few rows are mostly noise, so they are shrunk towards equal ones by
        James and Stein's factor.
        """
        if self.classes is None:
            return 1.0
        codes = self.unencode(y)
        count, total = len(self.classes), weights.sum(dtype=float)
        shares, rows = np.bincount(codes, weights, count) / total, total**2 / np.sum(weights**2)
        chi_squared = rows * count * np.sum((shares - 1 / count) ** 2)
        return 1 - (count - 1) / max(chi_squared, count - 1)

    def errors(self, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The metric's errors, (n, arms), for scores of shape (n, arms, outputs)."""
        if self.classes is None:
            return self.metric.errors(self.decode(scores), y)
        return self.metric.errors(np.pad(scores, [(0, 0), (0, 0), (self.outputs == 1, 0)]), y)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        if self.loss not in ("logistic", "softmax"):
            raise ValueError(f"The {self.loss} loss gives no probabilities. Train with logistic or softmax.")
        scores = scores.astype(float)
        return special.softmax(np.pad(scores, [(0, 0), (self.outputs == 1, 0)]), axis=1)

    def raw(self, values: np.ndarray) -> np.ndarray:
        """Further labels, in the form that `read_labels` gave the first ones."""
        if self.classes is None:
            y = _real(values)
            if y.shape[1] != self.outputs:
                raise ValueError(
                    f"The labels have {y.shape[1]} columns. Pass {self.outputs}, as in training."
                )
            return y
        found, codes = np.unique(values.argmax(1) if _is_one_hot(values) else values, return_inverse=True)
        known = {value: position for position, value in enumerate(self.classes.tolist())}
        if new := [value for value in found.tolist() if value not in known]:
            raise ValueError(
                f"The model knows the classes {_some(list(known))}, but not {_some(new)}. Drop those rows, "
                "or run the study again with them."
            )
        return np.array([known[value] for value in found.tolist()])[codes.reshape(-1)]


def read_labels(
    values: np.ndarray, loss: str | None, task: str | None, metric: MetricChoice = None
) -> tuple[Labels, np.ndarray]:
    """Settle the task, the loss and the metric, and give the raw labels."""
    named = None if metric is None or callable(metric) else named_metric(metric)
    labels, y = _read_labels(values, loss, task or (named and named.task))
    classes, logits = labels.classes is not None, labels.loss in ("logistic", "softmax")
    if named is None:
        return labels._replace(metric=own_metric(metric, classes, logits)) if callable(metric) else labels, y
    if named.task != labels.metric.task:
        suited = ", ".join(name for name, each in METRICS.items() if each.task == labels.metric.task)
        raise ValueError(f"The metric {named.name} does not suit a {task}. Choose one of: {suited}.")
    if named.name == "log_loss" and not logits:
        raise ValueError(f"The {labels.loss} loss gives no probabilities. Use logistic or softmax.")
    return labels._replace(metric=named), y


def _read_labels(values: np.ndarray, loss: str | None, task: str | None) -> tuple[Labels, np.ndarray]:
    if task not in (None, "regression", "classification"):
        raise ValueError(f"Unknown task {task!r}. Choose regression or classification.")
    values = values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values
    if values.ndim > 2:
        raise ValueError(f"The labels have shape {values.shape}. Give one label, or one row of them, a row.")
    if not isinstance(loss, str | None):
        raise ValueError(
            "A study saves its model as data, so it takes a built-in loss by name. Use cl.sweep for yours."
        )
    kind = None if loss is None else get_loss(loss).labels
    if task is None:
        task = (
            "classification" if kind in ("binary", "classes") or _are_classes(values, loss) else "regression"
        )

    if task == "regression":
        y = _real(values)
        if kind not in (None, "real") or (y.shape[1] > 1 and loss not in (None, "squared")):
            raise ValueError(f"The {loss} loss does not suit this regression. Use the squared loss.")
        return Labels(loss or "squared", None, np.zeros(y.shape[1]), np.ones(y.shape[1]), METRICS["rmse"]), y

    if values.ndim == 2 and not _is_one_hot(values):
        raise ValueError(f"Class labels of shape {values.shape} must be one-hot rows. Give one class a row.")
    classes, y = np.unique(values.argmax(1) if values.ndim == 2 else values, return_inverse=True)
    if len(classes) > MAX_CLASSES or (len(classes) > FEW_VALUES and len(classes) > 0.9 * len(y)):
        raise ValueError(
            f"The label has {len(classes):,} classes in {len(y):,} rows, too many to learn (the limit is "
            f"{MAX_CLASSES:,}, with several rows each). Choose another label, or regression and its metrics "
            "for a number."
        )
    if len(classes) < 2:
        raise ValueError(f"The label has one class only, {_some(classes.tolist())}. It needs two or more.")
    if (kind == "binary" and len(classes) > 2) or (kind == "real" and loss != "squared"):
        raise ValueError(f"The {loss} loss cannot tell {len(classes)} classes apart. Use softmax or squared.")
    loss = loss or ("logistic" if len(classes) == 2 else "softmax")
    return Labels(loss, classes, np.zeros(0), np.ones(0), METRICS["error"]), y


def _are_classes(values: np.ndarray, loss: str | None) -> bool:
    if values.dtype.kind not in "iuf" and values.ndim == 1:
        return True
    if values.ndim == 2 or loss is not None:
        return _is_one_hot(values)
    found = np.unique(values)
    return len(found) == 2 or (1 < len(found) <= FEW_VALUES and bool((found % 1 == 0).all()))


def _is_one_hot(values: np.ndarray) -> bool:
    if values.ndim != 2 or values.shape[1] < 2 or values.dtype.kind not in "iufb":
        return False
    return bool(((values == 0) | (values == 1)).all() and (values.sum(axis=1) == 1).all())


def _real(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "iufb":
        raise ValueError("Regression needs numbers as labels, but these are text. Choose classification.")
    return values.reshape(len(values), -1).astype(float)


def _some(values: Sequence[object]) -> str:
    return ", ".join(map(repr, values[:8])) + (", …" if len(values) > 8 else "")
