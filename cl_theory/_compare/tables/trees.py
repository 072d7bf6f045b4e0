"""scikit-learn's gradient-boosted trees, as a yardstick for the other arms."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from cl_theory._compare.data.draws import Draw
from cl_theory._compare.data.labels import Labels
from cl_theory._compare.tables.fits import Fitted, Trained, aged, in_fold
from cl_theory._solvers.tuning import Rows

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

MAX_ROUNDS = 200


def check_trees() -> None:
    try:
        import sklearn  # noqa: F401
    except ImportError:
        raise ValueError("Trees need scikit-learn. Install cl-theory with its sklearn extra.") from None


def train_trees(arm: str, draw: Draw, width: int) -> Trained:
    """Fold 0 of the target chooses the number of rounds, and then all the rows are trained on."""
    rows, scaling = (draw.target if arm == "trees_target_only" else (aged(draw, 1.0), None))[:2]
    rows = Rows(*(array[rows.weights > 0] for array in rows._replace(x=rows.x[:, 1:width])))
    columns = rows.y.T if draw.labels.classes is None else [draw.labels.unencode(rows.y)]
    models = [_boosted(draw, rows, y) for y in columns]
    rounds = {"rounds": float(np.median([model.n_iter_ for model in models]))}
    return Trained(Fitted.given(models), rounds, (), scaling, functools.partial(_outputs, draw.labels))


def _boosted(draw: Draw, rows: Rows, y: np.ndarray) -> "BaseEstimator":
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    real, kept, held = draw.labels.classes is None, ~in_fold(rows.fold, 0), rows.fold == 0

    def fit(some: slice | np.ndarray, rounds: int) -> "BaseEstimator":
        kind = HistGradientBoostingRegressor if real else HistGradientBoostingClassifier
        leaf = int(np.clip(len(y) // 20, 2, 20))  # The usual 20 would leave a small stage without a split.
        model = kind(max_iter=rounds, min_samples_leaf=leaf, early_stopping=False, random_state=draw.seed)
        with threadpool_limits(1 if rows.x.size < 10**6 else None, "openmp"):  # Small fits lose by threads.
            return model.fit(rows.x[some], y[some], rows.weights[some])

    if not held.any() or not kept.any():
        return fit(slice(None), MAX_ROUNDS // 4)
    trial = fit(kept, MAX_ROUNDS)
    if real:
        losses = [(each - y[held]) ** 2 for each in trial.staged_predict(rows.x[held])]
    else:
        own = y[held, None] == trial.classes_
        staged = trial.staged_predict_proba(rows.x[held])
        losses = [-np.log(np.sum(each[:, : own.shape[1]] * own, axis=1) + 1e-12) for each in staged]
    return fit(slice(None), int(np.argmin(np.array(losses) @ rows.weights[held])) + 1)


def _outputs(labels: Labels, models: list["BaseEstimator"], x: np.ndarray) -> np.ndarray:
    """As a linear model's: real values, the log odds, or each class's log probability."""
    if labels.classes is None:
        return np.column_stack([model.predict(x[:, 1:]) for model in models])
    (model,), chances = models, np.zeros((len(x), len(labels.classes)))
    chances[:, model.classes_] = model.predict_proba(x[:, 1:])[:, : len(model.classes_)]
    logs = np.log(chances + 1e-12)
    return np.diff(logs) if labels.outputs == 1 else logs
