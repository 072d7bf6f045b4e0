"""The strongest logistic solver that we could make of NumPy and SciPy."""

import numpy as np
from scipy.optimize import fmin_l_bfgs_b


class _Reached(Exception):
    """Carries the first point whose gap is small enough."""


def scipy_path(x: np.ndarray, y: np.ndarray, mus: np.ndarray, anchor: np.ndarray, tol: float) -> np.ndarray:
    """L-BFGS-B from the largest μ down, warm-started, and stopped the moment that our own gap is met."""
    z = x * y[:, None]

    def objective(w: np.ndarray, mu: float) -> tuple[float, np.ndarray]:
        odds = np.exp(-(z @ w.astype(z.dtype)))
        offset = w - anchor
        gradient = mu * offset - (odds / (1 + odds)) @ z / len(z)
        if gradient @ gradient <= 2 * mu * tol:
            raise _Reached(w.copy())
        return np.log1p(odds).sum(dtype=np.float64) / len(z) + mu / 2 * (offset @ offset), gradient

    solutions, w = np.empty((len(mus), len(anchor))), anchor
    for index in np.argsort(-mus):
        try:
            w = fmin_l_bfgs_b(objective, w, args=(mus[index],), factr=0, pgtol=0)[0]
        except _Reached as reached:
            w = reached.args[0]
        solutions[index] = w
    return solutions
