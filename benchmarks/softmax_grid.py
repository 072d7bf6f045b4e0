"""Softmax on 50 principal components of MNIST, at 8 values of μ, each to a gap of 1e-5, against scikit-learn.

The data sets are random samples of the training images. An accelerator gets more of them at once.
"""

import functools
import sys
import warnings

import numpy as np
from _common import MUS, ON_CPU, TOL, loosest, many, race, record_means
from _report import QUICK, begin, needs, skip
from scipy.special import softmax

import cl_theory as cl

with needs():
    import sklearn
    from sklearn.linear_model import LogisticRegression

COMPONENTS, CLASSES, ROUNDS = 50, 10, 2 if QUICK else 5
COUNTS = {1_000: 16, 10_000: 4}  # Data sets, by their rows.
ACCELERATOR_ROWS = 1_000_000


def features() -> tuple[np.ndarray, np.ndarray]:
    images = cl.data.load("mnist", download=False)
    pixels = images.x_train.reshape(len(images.x_train), -1)
    pixels = pixels - pixels.mean(axis=0)
    basis = np.linalg.eigh(pixels.T @ pixels)[1][:, -COMPONENTS:]
    return np.column_stack([pixels @ basis, np.ones(len(pixels))]), images.y_train


def gaps(x: np.ndarray, y: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """For solutions of shape (data sets, values of μ, features × classes)."""
    found = []
    for rows, labels, path in zip(x, y, flat, strict=False):
        w = path.reshape(len(MUS), -1, CLASSES)
        slopes = softmax(rows @ w, axis=-1) - np.eye(CLASSES)[labels]
        gradient = rows.T @ slopes / len(rows) + MUS[:, None, None] * w
        found.append(np.sum(gradient**2, axis=(1, 2)) / (2 * MUS))
    return np.array(found)


def sklearn_path(x: np.ndarray, y: np.ndarray, solver: str, tols: np.ndarray) -> list[np.ndarray]:
    model = LogisticRegression(solver=solver, fit_intercept=False, warm_start=True, max_iter=1000)
    solutions = []
    for mu, tol in zip(MUS[::-1], tols[::-1], strict=True):
        model.C, model.tol = 1 / (mu * len(x)), tol
        solutions.append(model.fit(x, y).coef_.T.flatten())
    return solutions[::-1]


def measure(table: np.ndarray, labels: np.ndarray, n: int) -> dict[str, float]:
    few = COUNTS[n]
    rng, count = np.random.default_rng(n), few if ON_CPU else ACCELERATOR_ROWS // n
    chosen = np.array([rng.choice(len(table), n, replace=False) for _ in range(count)])
    x, y = table[chosen], labels[chosen]
    error, tols = functools.partial(gaps, x, y), np.sqrt(2 * MUS * TOL)
    peers = [
        loosest(
            f"scikit-learn {solver}, warm, {dtype}",
            functools.partial(sklearn_path, solver=solver),
            x[:few].astype(dtype),
            y[:few],
            error,
            tols,
        )
        for solver in ("lbfgs", "newton-cg")
        for dtype in ("float64", "float32")
    ]
    return race(f"n = {n:,}", [many("softmax", x, y), *peers], error, ROUNDS)


if __name__ == "__main__":
    begin(__doc__)
    try:
        table, labels = features()
    except cl.data.DataError as error:
        skip("everything", f"{error} `cl.data.load()` downloads MNIST.")
        sys.exit()
    warnings.filterwarnings("ignore", module="sklearn|scipy")  # `race` judges the peers' accuracy.
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        record_means([measure(table, labels, n) for n in COUNTS])
