"""The anchored objective in NumPy and CVXPY, and real tables for it. Shares no code with the package."""

import cvxpy as cp
import numpy as np
from scipy import special
from sklearn import datasets

LOSSES = ["logistic", "hinge", "squared_hinge", "softmax", "squared", "absolute", "huber"]


def losses(loss, p, y):
    if loss == "softmax":
        return special.logsumexp(p, axis=1) - p[np.arange(len(p)), y.astype(int)]
    if loss == "squared":
        return ((p - y) ** 2).reshape(len(p), -1).sum(axis=1) / 2
    margin = np.where(y > 0, p, -p)
    return {
        "logistic": np.logaddexp(0, -margin),
        "hinge": np.maximum(0, 1 - margin),
        "squared_hinge": np.maximum(0, 1 - margin) ** 2,
        "absolute": np.abs(p - y),
        "huber": special.huber(1.0, p - y),
    }[loss]


def objective(w, x, y, loss, mu, anchor=0.0, weights=None):
    w, x, y = (np.asarray(array, np.float64) for array in (w, x, y))
    return np.average(losses(loss, x @ w, y), weights=weights) + mu / 2 * np.sum((w - anchor) ** 2)


def cvxpy_losses(loss, p, y):
    if loss == "softmax":
        return cp.log_sum_exp(p, axis=1) - cp.sum(cp.multiply(np.eye(p.shape[1])[y.astype(int)], p), axis=1)
    margin = cp.multiply(np.where(y > 0, 1.0, -1.0), p)
    return {
        "logistic": cp.logistic(-margin),
        "hinge": cp.pos(1 - margin),
        "squared_hinge": cp.square(cp.pos(1 - margin)),
        "squared": cp.square(p - y) / 2,
        "absolute": cp.abs(p - y),
        "huber": cp.huber(p - y, 1) / 2,
    }[loss]


def cvxpy_solve(goal, constraints=()):
    problem = cp.Problem(cp.Minimize(goal), list(constraints))
    return problem.solve(
        cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11, max_step_fraction=0.9
    )


def cvxpy_solution(x, y, loss, mu, anchor, weights, radius=None):
    offset = cp.Variable(anchor.shape)
    risk = (weights / weights.sum()) @ cvxpy_losses(loss, x @ offset + x @ anchor, y)
    cvxpy_solve(
        risk + mu / 2 * cp.sum_squares(offset), [] if radius is None else [cp.norm(offset, "fro") <= radius]
    )
    return anchor + offset.value


def real_problem(loss, rows, seed=0):
    """Standardised, correlated columns with a random anchor and weights, all exact in float32."""
    rng = np.random.default_rng(seed)
    if loss == "softmax":
        x, y = datasets.load_wine(return_X_y=True)
    elif loss in ("squared", "absolute", "huber"):
        x, y = datasets.load_diabetes(return_X_y=True)
        y = (y - y.mean()) / 30
    else:
        x, y = datasets.load_breast_cancer(return_X_y=True)
    chosen = rng.permutation(len(x))[:rows]
    x = np.column_stack([(x - x.mean(0)) / x.std(0), np.ones(len(x))])[chosen]
    anchor = rng.normal(size=(x.shape[1], 3) if loss == "softmax" else x.shape[1])
    weights = rng.exponential(size=rows) * (np.arange(rows) % 7 != 3)
    return tuple(array.astype(np.float32).astype(np.float64) for array in (x, y[chosen], anchor, weights))


def newton_minimum(w, x, y, loss, mu):
    """The least objective of a smooth loss, by damped Newton steps from w on columns of one size."""
    scale, sign = np.sqrt(np.mean(x**2, axis=0) + mu), np.where(y > 0, 1, -1)
    z, least = x / scale, objective(w, x, y, loss, mu)
    for _ in range(200):
        p = x @ w
        if loss == "softmax":
            chances, eye = special.softmax(p, axis=1), np.eye(p.shape[1])
            slope, curvature = chances - eye[y.astype(int)], chances[:, :, None] * (eye - chances[:, None])
        else:
            slope, curvature = {
                "logistic": (-sign * special.expit(-sign * p), special.expit(p) * special.expit(-p)),
                "squared_hinge": (-2 * sign * np.maximum(0, 1 - sign * p), 2.0 * (sign * p < 1)),
                "squared": (p - y, np.ones(len(p))),
                "huber": (np.clip(p - y, -1, 1), 1.0 * (np.abs(p - y) < 1)),
            }[loss]
            slope, curvature = slope[:, None], curvature[:, None, None]
        units = np.repeat(scale, slope.shape[1])
        hessian = np.einsum("ni,nab,nj->iajb", z, curvature, z / len(x), optimize=True).reshape(w.size, -1)
        gradient = (z.T @ slope).ravel() / len(x) + mu * w.ravel() / units
        step = (np.linalg.solve(hessian + np.diag(mu / units**2 + 1e-14), gradient) / units).reshape(w.shape)
        trials = (w - step / 2**halvings for halvings in range(60))
        w = next((trial for trial in trials if objective(trial, x, y, loss, mu) < least - 1e-14), None)
        if w is None:
            break
        least = objective(w, x, y, loss, mu)
    return least
