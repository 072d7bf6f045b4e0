"""Curricula as scikit-learn estimators. They need the `sklearn` extra."""

from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "cl_theory.estimators needs scikit-learn 1.6 or later. Install cl-theory with its sklearn extra."
    ) from error

from cl_theory._compare.data.arrays import check_features, check_labels
from cl_theory._compare.data.columns import crossed
from cl_theory._compare.data.features import Features
from cl_theory._compare.data.labels import read_labels
from cl_theory._compare.data.order import natural_order
from cl_theory._compare.data.splits import Data
from cl_theory._compare.saved.model import Model, check_arm, fit_model
from cl_theory._tables import Table

__all__ = ["CurriculumClassifier", "CurriculumRegressor"]


def _sorted(stages: pd.Series) -> list[Hashable]:
    """As a table's stages are ordered: "2" before "10", May before June, and easy before hard."""
    table, rows = Table.from_frame(stages.to_frame("stages")), np.arange(len(stages))
    codes, levels = crossed(table, ["stages"], rows)
    try:
        order = natural_order(table, ["stages"], rows, codes, levels, [])
    except ValueError:
        raise ValueError(
            f"The stages' names do not tell their order: {stages.unique().tolist()[:12]}. Pass order=, with "
            "the target last."
        ) from None
    return [name for level in order for name in stages[codes == levels.index(level)].drop_duplicates()]


class _Curriculum(BaseEstimator):
    _task: str

    def __init__(
        self,
        arm: str = "curriculum",
        *,
        loss: str | None = None,
        order: Sequence[Hashable] | None = None,
        standardize: bool = True,
    ) -> None:
        self.arm, self.loss, self.order, self.standardize = arm, loss, order, standardize

    def fit(self, X: ArrayLike, y: ArrayLike, stages: ArrayLike | None = None) -> Self:
        """`stages` names each row's stage. Without it all rows are one stage, and the arms are all alike."""
        check_arm(self.arm, self.loss)
        real = self._task == "regression"
        x, y = validate_data(self, X, y, ensure_all_finite="allow-nan", y_numeric=real, ensure_min_samples=2)
        if not real:
            check_classification_targets(y)
        labels, raw = read_labels(check_labels(y, len(x)), self.loss, self._task)
        features = Features.of_numbers(check_features(x))
        self.model_: Model = fit_model(
            Data(features, raw, labels, self._rows(stages, len(x)), self.standardize), self.arm
        )
        self.coef_, self.intercept_ = self.model_.coefficients.T, self.model_.intercept
        if real:
            self.coef_, self.intercept_ = self.coef_[0], self.intercept_[0]
        else:
            self.classes_ = np.unique(y)
            if len(self.coef_) == 2:  # As in scikit-learn, two classes have one score.
                self.coef_, self.intercept_ = np.diff(self.coef_, axis=0), np.diff(self.intercept_)
        return self

    def _rows(self, stages: ArrayLike | None, count: int) -> dict[str, np.ndarray]:
        if stages is None:
            return {"0": np.arange(count)}
        column = pd.Series(stages) if np.ndim(stages) == 1 else None
        if column is None or len(column) != count or column.isna().any():
            raise ValueError(
                f"stages must name a stage for each of the {count} rows. Pass a flat list with no NaN."
            )
        order = _sorted(column) if self.order is None else self.order
        rows = {str(name): np.flatnonzero(column == name) for name in order}
        if sum(map(len, rows.values())) != count:
            raise ValueError(
                f"Some rows have a stage that order={self.order!r} lacks. Add it, or drop those rows."
            )
        rows = {name: each for name, each in rows.items() if len(each)}  # A fold may lack a stage.
        if lone := [name for name, each in rows.items() if len(each) < 2]:
            raise ValueError(f"Stage {lone[0]!r} has one row, too few to tune on. Merge it with another.")
        return rows

    def _scores(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self.model_._scores(validate_data(self, X, ensure_all_finite="allow-nan", reset=False))[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class CurriculumRegressor(RegressorMixin, _Curriculum):
    """One arm of `cl.compare` as a linear regressor, which tunes itself on the rows that it is given.

    Args:
        arm: "curriculum", "rescaled", "curvature", "recency_pooled", or another arm of a study.
        loss: "squared" (None), "huber" or "absolute".
        order: The stages, the target last. None takes their own order, and refuses names that have none.
        standardize: As in `cl.compare`.

    Attributes:
        model_: The `cl.Model`, which can be saved without pickle, and trained further.
        coef_: The weights, in the raw features' units, with `intercept_`.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (120, 12))
        >>> regressor = cl.estimators.CurriculumRegressor().fit(x, 3 * x[:, 0], stages=[0] * 90 + [1] * 30)
        >>> print(regressor.coef_[0].round(1))
        3.0
    """

    _task = "regression"

    def predict(self, X: ArrayLike) -> np.ndarray:
        """A number for each row."""
        scores = self._scores(X)
        return self.model_._predictions(scores)


class CurriculumClassifier(ClassifierMixin, _Curriculum):
    """One arm of `cl.compare` as a linear classifier, which tunes itself on the rows that it is given.

    Args:
        arm: "curriculum", "rescaled", "curvature", "recency_pooled", or another arm of a study.
        loss: None is logistic for two classes, and softmax for more.
        order: The stages, the target last. None takes their own order, and refuses names that have none.
        standardize: As in `cl.compare`.

    Attributes:
        model_: The `cl.Model`.
        coef_: With `intercept_`, gives `decision_function`. It has one row for two classes, and otherwise
            a row for each class.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (120, 12))
        >>> classifier = cl.estimators.CurriculumClassifier(loss="squared")
        >>> classifier.fit(x, x[:, 0] > 0, stages=[0] * 90 + [1] * 30).score(x, x[:, 0] > 0) > 0.8
        True
    """

    _task = "classification"

    def predict(self, X: ArrayLike) -> np.ndarray:
        """A class for each row."""
        scores = self._scores(X)
        return self.classes_[self.model_._labels.decode(scores)]

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """(rows,) for two classes, positive for the second, and otherwise (rows, classes)."""
        scores = self._scores(X)
        if len(self.classes_) > 2:
            return scores
        return scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0]

    @available_if(lambda self: self.loss in (None, "logistic", "softmax"))
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """(rows, classes), in the order of `classes_`."""
        scores = self._scores(X)
        return self.model_._labels.probabilities(scores)
