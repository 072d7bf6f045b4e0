"""256 data sets times 8 values of μ, each solved to a gap of 1e-5, against SciPy, scikit-learn and optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sklearn
from _common import DIM, MUS, SIZES, TOL, Entry, compiled, describe_machine, mixture, on_one_core, race
from _scipy_peer import scipy_path
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import cl_theory as cl


def gaps(x: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    x, y = x[: len(w)], y[: len(w), None]
    gradient = MUS[:, None] * w - (y * expit(-y * (w @ x.mT))) @ x / x.shape[1]
    return np.sum(gradient**2, axis=-1) / (2 * MUS)


def sklearn_path(x: np.ndarray, y: np.ndarray, slack: float) -> list[np.ndarray]:
    model, solutions = LogisticRegression(fit_intercept=False, warm_start=True, max_iter=1000), []
    for mu in MUS[::-1]:
        model.C, model.tol = 1 / (mu * len(x)), slack * np.sqrt(2 * mu * TOL)
        solutions.append(model.fit(x, y).coef_[0].copy())
    return solutions[::-1]


def loosest_sklearn(x: np.ndarray, y: np.ndarray) -> Entry:
    for slack in 0.8 ** np.arange(20):
        entry = on_one_core("scikit-learn lbfgs, warm", functools.partial(sklearn_path, slack=slack), x, y)
        if gaps(x, y, entry.call()).max() <= TOL:
            break
    return entry


def optax_solve(x: jax.Array, y: jax.Array, mu: jax.Array) -> jax.Array:
    def objective(w: jax.Array) -> jax.Array:
        return jnp.mean(jax.nn.softplus(-y * (x @ w))) + mu / 2 * jnp.sum(w**2)

    def step(carry: tuple) -> tuple:
        w, state = carry
        value, grad = optax.value_and_grad_from_state(objective)(w, state=state)
        updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=objective)
        return w + updates, state

    def unfinished(carry: tuple) -> jax.Array:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((jnp.sum(grad**2) > 2 * mu * TOL) & (count < 200))

    optimizer = optax.lbfgs()
    return jax.lax.while_loop(unfinished, step, (jnp.zeros(DIM), optimizer.init(jnp.zeros(DIM))))[0]


def measure(n: int) -> float:
    x, y = mixture(256, n)
    scipy = functools.partial(scipy_path, mus=MUS, anchor=np.zeros(DIM), tol=TOL)

    def path(x: jax.Array, y: jax.Array) -> jax.Array:
        return cl.solve_path(x, y, mus=MUS).params

    def over_mu(x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.vmap(lambda mu: cl.solve(x, y, mu=mu).params)(MUS)

    def lbfgs(x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.vmap(optax_solve, (None, None, 0))(x, y, MUS)

    entries = [
        *(compiled("cl.solve_path", path, x, y, batch) for batch in (4, 8, 16)),
        compiled("cl.solve, vmapped over μ", over_mu, x, y, 16),
        on_one_core("SciPy L-BFGS-B, warm, float64", scipy, x, y),
        on_one_core("SciPy L-BFGS-B, warm, float32", scipy, x.astype(np.float32), y.astype(np.float32)),
        # The slow peers solve the first 64 data sets only.
        loosest_sklearn(x[:64], y[:64]),
        compiled("optax.lbfgs, vmapped over μ", lbfgs, x[:64], y[:64], 8, ours=False),
    ]
    return race(f"Logistic grid, n = {n}", entries, functools.partial(gaps, x, y))


if __name__ == "__main__":
    describe_machine()
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        ratios = [measure(n) for n in SIZES]
    print(f"Ratio to the fastest peer, geometric mean: {np.exp(np.mean(np.log(ratios))):.2f}")
