"""256 data sets times 8 values of μ, each solved to a gap of 1e-5, against SciPy, scikit-learn and optax.

An accelerator gets thousands of data sets at once, and the peers on its CPU solve only the first of them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _common import DIM, MUS, ON_CPU, SIZES, TOL, Entry, compiled, mixture, on_device, on_one_core, race
from _report import QUICK, begin, needs
from _scipy_peer import scipy_path
from scipy.special import expit

import cl_theory as cl

with needs():
    import sklearn
    from sklearn.linear_model import LogisticRegression

# The data sets of a CPU, and the first of them, which are all that the slow peers solve.
COUNT, FEW, ROUNDS = (64, 16, 3) if QUICK else (256, 64, 7)
ACCELERATOR_ROWS = 2_048_000 if QUICK else 4_096_000  # Over all data sets: 0.8 or 1.6 GB.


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
    x, y = mixture(COUNT if ON_CPU else ACCELERATOR_ROWS // n, n)
    scipy = functools.partial(scipy_path, mus=MUS, anchor=np.zeros(DIM), tol=TOL)

    def path(x: jax.Array, y: jax.Array) -> jax.Array:
        return cl.solve_path(x, y, mus=MUS).params

    def over_mu(x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.vmap(lambda mu: cl.solve(x, y, mu=mu).params)(MUS)

    def lbfgs(x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.vmap(optax_solve, (None, None, 0))(x, y, MUS)

    def precise_lbfgs(x: jax.Array, y: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return lbfgs(x, y)

    arrays, optax_name = on_device(x, y), "optax.lbfgs, vmapped over μ"
    if ON_CPU:
        batches, optaxes = (4, 8, 16), [compiled(optax_name, lbfgs, on_device(x[:FEW], y[:FEW]), 8, False)]
    else:
        # optax fills the device as we do. Its default products are faster, but may miss the tolerance.
        ways = {optax_name: lbfgs, f"{optax_name}, full precision": precise_lbfgs}
        batches, optaxes = (len(x),), [compiled(*way, arrays, len(x), False) for way in ways.items()]
    first = x[:COUNT], y[:COUNT]
    entries = [
        *(compiled("cl.solve_path", path, arrays, batch) for batch in batches),
        compiled("cl.solve, vmapped over μ", over_mu, arrays, batches[-1]),
        on_one_core("SciPy L-BFGS-B, warm, float64", scipy, *first),
        on_one_core("SciPy L-BFGS-B, warm, float32", scipy, *(part.astype(np.float32) for part in first)),
        loosest_sklearn(x[:FEW], y[:FEW]),
        *optaxes,
    ]
    return race(f"n = {n:,}", entries, functools.partial(gaps, x, y), ROUNDS)


if __name__ == "__main__":
    begin(__doc__)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        ratios = [measure(n) for n in SIZES]
    print(f"Ratio to the fastest peer, geometric mean: {np.exp(np.mean(np.log(ratios))):.2f}")
