"""The grid of logistic_grid.py with the hinge loss and 32 data sets, against liblinear.

liblinear gives no certificate, so both sides are judged by their true error.
"""

import functools

import jax
import numpy as np
import sklearn
from _common import MUS, SIZES, TOL, compiled, describe_machine, mixture, on_one_core, race
from sklearn.svm import LinearSVC

import cl_theory as cl


def objectives(x: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    return np.maximum(1 - y[:, None] * (w @ x.mT), 0).mean(axis=-1) + MUS / 2 * np.sum(w**2, axis=-1)


def liblinear(x: np.ndarray, y: np.ndarray, tols: np.ndarray) -> list[np.ndarray]:
    options = {"loss": "hinge", "fit_intercept": False, "max_iter": 10**6, "random_state": 0}
    models = (LinearSVC(C=1 / (mu * len(x)), tol=tol, **options) for mu, tol in zip(MUS, tols, strict=True))
    return [model.fit(x, y).coef_[0] for model in models]


def measure(n: int) -> float:
    x, y = mixture(32, n)
    with jax.enable_x64(True):
        best = jax.lax.map(lambda pair: cl.solve_path(*pair, "hinge", MUS, tol=1e-10), (x, y))
        least = objectives(x, y, np.asarray(best.params)) - np.asarray(best.gap)

    def error(w: np.ndarray) -> np.ndarray:
        return objectives(x, y, w) - least

    # Each μ gets the loosest tolerance that is enough for it.
    tols = np.full(len(MUS), 0.5)
    while True:
        peer = on_one_core("liblinear", functools.partial(liblinear, tols=tols), x, y)
        rough = error(peer.call()).max(axis=0) > TOL
        if not rough.any():
            break
        tols = np.where(rough, tols / 2, tols)

    def path(x: jax.Array, y: jax.Array) -> jax.Array:
        return cl.solve_path(x, y, "hinge", MUS).params

    entries = [*(compiled("cl.solve_path", path, x, y, batch) for batch in (4, 16)), peer]
    return race(f"Hinge grid, n = {n}", entries, error, rounds=3)


if __name__ == "__main__":
    describe_machine()
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        ratios = [measure(n) for n in SIZES]
    print(f"Ratio to liblinear, geometric mean: {np.exp(np.mean(np.log(ratios))):.2f}")
