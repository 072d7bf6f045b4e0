"""256 data sets times 8 values of μ, each solved to a gap of 1e-5, against adelie, SciPy and others.

An accelerator gets thousands of data sets at once, and the peers on its CPU solve only the first of them.
"""

import contextlib
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _common import (
    DIM,
    MUS,
    ON_CPU,
    SIZES,
    TOL,
    Entry,
    compiled,
    loosest,
    many,
    mixture,
    on_device,
    on_one_core,
    race,
    record_means,
)
from _report import CORES, HERE, QUICK, begin, needs, skip, timed
from _scipy_peer import scipy_path
from scipy.special import expit

import cl_theory as cl

with needs():
    import sklearn
    from sklearn.linear_model import LogisticRegression

# The data sets of a CPU, and the first of them, which are all that the slow peers solve.
COUNT, FEW, ROUNDS = (64, 16, 3) if QUICK else (256, 64, 7)
ADELIE = Path(os.environ.get("ADELIE_PYTHON", HERE.parent / "build/adelie/bin/python"))
ACCELERATOR_ROWS = 2_048_000 if QUICK else 4_096_000  # Over all data sets: 0.8 or 1.6 GB.


def gaps(x: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    x, y = x[: len(w)], y[: len(w), None]
    gradient = MUS[:, None] * w - (y * expit(-y * (w @ x.mT))) @ x / x.shape[1]
    return np.sum(gradient**2, axis=-1) / (2 * MUS)


def sklearn_path(x: np.ndarray, y: np.ndarray, tols: np.ndarray) -> list[np.ndarray]:
    model, solutions = LogisticRegression(fit_intercept=False, warm_start=True, max_iter=1000), []
    for mu, tol in zip(MUS[::-1], tols[::-1], strict=True):
        model.C, model.tol = 1 / (mu * len(x)), tol
        solutions.append(model.fit(x, y).coef_[0].copy())
    return solutions[::-1]


@contextlib.contextmanager
def adelie(x: np.ndarray, y: np.ndarray) -> Iterator[list[Entry]]:
    """At the fastest of its tolerances that reach our gap, in a process that has the data already."""
    if not ADELIE.exists():
        skip("adelie", f"{ADELIE} is missing; `make bench` installs it.")
        yield []
        return
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "problems.npz"), x=x, y=y, mus=MUS)
        command, pipe = [ADELIE, HERE / "_adelie_peer.py", folder], subprocess.PIPE
        one_core = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=one_core) as process:

            def solve(tol: float, irls_tol: float) -> np.ndarray:
                print(tol, irls_tol, file=process.stdin, flush=True)
                return np.load(process.stdout.readline().strip())

            def enough(tol: float) -> Iterator[functools.partial]:
                calls = (functools.partial(solve, tol, 10.0**-digits) for digits in range(1, 9))
                return (call for call in calls if gaps(x, y, call()).max() <= TOL)

            calls = filter(None, (next(enough(tol), None) for tol in (1e-2, 1e-3, 1e-5)))
            fastest = min(calls, key=lambda call: min(timed(call)[0] for _ in range(3)))
            yield [Entry("adelie grpnet, float32", fastest, credit=CORES)]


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


def measure(n: int) -> dict[str, float]:
    x, y = mixture(COUNT if ON_CPU else ACCELERATOR_ROWS // n, n)
    scipy = functools.partial(scipy_path, mus=MUS, anchor=np.zeros(DIM), tol=TOL)

    def path(x: jax.Array, y: jax.Array) -> jax.Array:
        return cl.solve_path(x, y, mus=MUS).params

    def lbfgs(x: jax.Array, y: jax.Array) -> jax.Array:
        return jax.vmap(optax_solve, (None, None, 0))(x, y, MUS)

    def precise_lbfgs(x: jax.Array, y: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return lbfgs(x, y)

    arrays, optax_name = on_device(x, y), "optax.lbfgs, vmapped over μ"
    if ON_CPU:
        batch, optaxes = 8, [compiled(optax_name, lbfgs, on_device(x[:FEW], y[:FEW]), 8, False)]
    else:
        # optax fills the device as we do. Its default products are faster, but may miss the tolerance.
        ways = {optax_name: lbfgs, f"{optax_name}, full precision": precise_lbfgs}
        batch, optaxes = len(x), [compiled(*way, arrays, len(x), False) for way in ways.items()]
    first, few, error = (x[:COUNT], y[:COUNT]), (x[:FEW], y[:FEW]), functools.partial(gaps, x, y)
    entries = [
        many("logistic", x, y),
        compiled("cl.solve_path under jit", path, arrays, batch),
        on_one_core("SciPy L-BFGS-B, warm, float64", scipy, *first),
        on_one_core("SciPy L-BFGS-B, warm, float32", scipy, *(part.astype(np.float32) for part in first)),
        loosest("scikit-learn lbfgs, warm", sklearn_path, *few, error, np.sqrt(2 * MUS * TOL)),
        *optaxes,
    ]
    with adelie(*few) as peer:
        return race(f"n = {n:,}", entries + peer, error, ROUNDS)


if __name__ == "__main__":
    begin(__doc__)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        record_means([measure(n) for n in SIZES])
