"""Softmax on 50 principal components of MNIST, at 8 values of μ, each to a gap of 1e-5, against scikit-learn.

The data sets are random samples of the training images. An accelerator gets more of them at once.
"""

import functools
import sys
import warnings

import jax
import numpy as np
from _common import MUS, ON_CPU, TOL, Entry, compiled, on_device, on_one_core, race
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


def loosest_sklearn(x: np.ndarray, y: np.ndarray, solver: str, dtype: type) -> Entry:
    """Each μ gets the loosest tolerance that is enough for it."""
    tols, name = np.sqrt(2 * MUS * TOL), f"scikit-learn {solver}, warm, {dtype.__name__}"
    for _ in range(25):
        entry = on_one_core(
            name, functools.partial(sklearn_path, solver=solver, tols=tols), x.astype(dtype), y
        )
        rough = gaps(x, y, entry.call()).max(axis=0) > TOL
        if not rough.any():
            break
        tols = np.where(rough, 0.7 * tols, tols)
    return entry


def measure(table: np.ndarray, labels: np.ndarray, n: int) -> float:
    few = COUNTS[n]
    rng, count = np.random.default_rng(n), few if ON_CPU else ACCELERATOR_ROWS // n
    chosen = np.array([rng.choice(len(table), n, replace=False) for _ in range(count)])
    x, y = table[chosen], labels[chosen]

    def path(x: jax.Array, y: jax.Array) -> jax.Array:
        return cl.solve_path(x, y, "softmax", MUS, classes=CLASSES).params.reshape(len(MUS), -1)

    entries = [
        *(
            compiled("cl.solve_path", path, on_device(x, y), batch)
            for batch in ((2, 4) if ON_CPU else [count])
        ),
        *(
            loosest_sklearn(x[:few], y[:few], solver, dtype)
            for solver in ("lbfgs", "newton-cg")
            for dtype in (np.float64, np.float32)
        ),
    ]
    return race(f"n = {n:,}", entries, functools.partial(gaps, x, y), ROUNDS)


if __name__ == "__main__":
    begin(__doc__)
    try:
        table, labels = features()
    except cl.data.DataError as error:
        skip("everything", f"{error} `cl.data.load()` downloads MNIST.")
        sys.exit()
    warnings.filterwarnings("ignore", module="sklearn|scipy")  # `race` judges the peers' accuracy.
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        ratios = [measure(table, labels, n) for n in COUNTS]
    print(f"Ratio to scikit-learn, geometric mean: {np.exp(np.mean(np.log(ratios))):.2f}")
