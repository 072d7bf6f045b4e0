"""The grid of logistic_grid.py with the hinge loss and 32 data sets, against liblinear and ReHLine.

All sides are judged by their true error, since liblinear gives no certificate.
An accelerator gets 1,024 data sets at once, and the peers solve only the first of them.
"""

import jax
import numpy as np
from _common import MUS, ON_CPU, SIZES, loosest, many, mixture, race, record_means
from _report import QUICK, begin, needs

import cl_theory as cl

with needs():
    import sklearn
    from sklearn.svm import LinearSVC

COUNT, ACCELERATOR_COUNT, ROUNDS = (16, 512, 2) if QUICK else (32, 1024, 3)


def objectives(x: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    return np.maximum(1 - y[:, None] * (w @ x.mT), 0).mean(axis=-1) + MUS / 2 * np.sum(w**2, axis=-1)


def liblinear(x: np.ndarray, y: np.ndarray, tols: np.ndarray) -> list[np.ndarray]:
    options = {"loss": "hinge", "fit_intercept": False, "max_iter": 10**6, "random_state": 0}
    models = (LinearSVC(C=1 / (mu * len(x)), tol=tol, **options) for mu, tol in zip(MUS, tols, strict=True))
    return [model.fit(x, y).coef_[0] for model in models]


def rehline(x: np.ndarray, y: np.ndarray, tols: np.ndarray) -> list[np.ndarray]:
    """Warm-started from the largest μ down."""
    from rehline import ReHLine_solver

    solutions, duals = [], None
    for mu, tol in zip(MUS[::-1], tols[::-1], strict=True):
        cost = np.full((1, len(x)), 1 / (mu * len(x)))
        result = ReHLine_solver(x, -cost * y, cost, Lambda=duals, tol=tol, max_iter=10**6, verbose=0)
        duals = result.Lambda
        solutions.append(result.beta)
    return solutions[::-1]


def measure(n: int) -> dict[str, float]:
    x, y = mixture(COUNT if ON_CPU else ACCELERATOR_COUNT, n)
    with jax.enable_x64(True):
        best = jax.lax.map(
            lambda pair: cl.solve_path(*pair, "hinge", MUS, tol=1e-10),
            (x, y),
            batch_size=None if ON_CPU else 256,
        )
        least = objectives(x, y, np.asarray(best.params)) - np.asarray(best.gap)

    def error(w: np.ndarray) -> np.ndarray:
        return objectives(x[: len(w)], y[: len(w)], w) - least[: len(w)]

    given = x[:COUNT], y[:COUNT], error, np.full(len(MUS), 0.5)
    entries = [many("hinge", x, y), loosest("liblinear", liblinear, *given)]
    with needs("ReHLine"):
        entries.append(loosest("ReHLine, warm", rehline, *given))
    return race(f"n = {n:,}", entries, error, ROUNDS)


if __name__ == "__main__":
    begin(__doc__)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        record_means([measure(n) for n in SIZES])
