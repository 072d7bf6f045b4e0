"""The grid of logistic_grid.py with the hinge loss and 32 data sets, against liblinear.

liblinear gives no certificate, so both sides are judged by their true error.
An accelerator gets 1,024 data sets at once, and liblinear solves only the first of them.
"""

import functools

import jax
import numpy as np
from _common import MUS, ON_CPU, SIZES, TOL, compiled, mixture, on_device, on_one_core, race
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


def measure(n: int) -> float:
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

    # Each μ gets the loosest tolerance that is enough for it.
    tols = np.full(len(MUS), 0.5)
    while True:
        peer = on_one_core("liblinear", functools.partial(liblinear, tols=tols), x[:COUNT], y[:COUNT])
        rough = error(peer.call()).max(axis=0) > TOL
        if not rough.any():
            break
        tols = np.where(rough, tols / 2, tols)

    def path(x: jax.Array, y: jax.Array) -> jax.Array:
        return cl.solve_path(x, y, "hinge", MUS).params

    arrays, batches = on_device(x, y), (4, 16) if ON_CPU else (len(x),)
    entries = [*(compiled("cl.solve_path", path, arrays, batch) for batch in batches), peer]
    return race(f"n = {n:,}", entries, error, ROUNDS)


if __name__ == "__main__":
    begin(__doc__)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        ratios = [measure(n) for n in SIZES]
    print(f"Ratio to liblinear, geometric mean: {np.exp(np.mean(np.log(ratios))):.2f}")
