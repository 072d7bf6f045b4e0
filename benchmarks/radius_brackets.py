"""1,000 values of r, each to 0.1%, against loops of SciPy and of CVXPY.

Ours also certifies each value from both sides, and its time includes finding both tasks' least risks.
The peers are given those, and give one number. An accelerator gets 16,000 values at once.
"""

import functools
import time
from collections.abc import Callable

import jax
import numpy as np
from _common import ON_CPU, threadpool_limits
from _report import CORES, QUICK, begin, in_turns, needs, record
from scipy import optimize, special

import cl_theory as cl

ROWS, ALPHA = 500, 0.5
COUNT, BATCH = (250 if QUICK else 1000, 250) if ON_CPU else (16_000, 16_000)
# The peers solve only the first cases.
SCIPY_COUNT, CONIC_COUNT, PEER_ROUNDS, ROUNDS = (50, 3, 1, 5) if QUICK else (250, 10, 3, 15)


def logistic(z: np.ndarray) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    def risk(v: np.ndarray) -> tuple[float, np.ndarray]:
        margins = z @ v
        return np.log1p(np.exp(-margins)).mean(), -special.expit(-margins) @ z / len(z)

    return risk


def slsqp(z: np.ndarray, tol: float) -> Callable[[np.ndarray, float], float]:
    def solve(w: np.ndarray, level: float) -> float:
        risk = functools.lru_cache(1)(lambda key: logistic(z)(np.frombuffer(key)))
        inside = {
            "type": "ineq",
            "fun": lambda v: level - risk(v.tobytes())[0],
            "jac": lambda v: -risk(v.tobytes())[1],
        }
        found = optimize.minimize(
            lambda v: ((v - w) @ (v - w) / 2, v - w), w, jac=True, constraints=inside, tol=tol
        )
        return np.sqrt(2 * found.fun)

    return solve


def nested(z: np.ndarray, tol: float) -> Callable[[np.ndarray, float], float]:
    """The secant method on log λ, around warm-started L-BFGS-B."""
    risk = logistic(z)

    def solve(w: np.ndarray, level: float) -> float:
        v = w

        def penalised(v: np.ndarray, mu: float) -> tuple[float, np.ndarray]:
            value, gradient = risk(v)
            return value + mu / 2 * (v - w) @ (v - w), gradient + mu * (v - w)

        trials, log_mu = [], -2.5
        for _ in range(30):
            mu = np.exp(log_mu)
            v, value, _ = optimize.fmin_l_bfgs_b(penalised, v, args=(mu,), pgtol=tol * mu)
            excess = value - mu / 2 * (v - w) @ (v - w) - level
            if abs(excess) < 0.02 * mu * (v - w) @ (v - w):
                break
            slope = (excess - trials[-1][1]) / (log_mu - trials[-1][0]) if trials else 0
            trials.append((log_mu, excess))
            log_mu -= np.clip(excess / slope, -2, 2) if slope > 0 else np.sign(excess) / 2
        return np.sqrt(max(2 * (value - level) / mu, 0))  # The dual value, whose error is second order.

    return solve


def conic(z: np.ndarray) -> Callable[[np.ndarray, float], float]:
    import cvxpy as cp

    v, centre, bound = cp.Variable(z.shape[1]), cp.Parameter(z.shape[1]), cp.Parameter()
    problem = cp.Problem(cp.Minimize(cp.norm(v - centre)), [cp.sum(cp.logistic(-z @ v)) / len(z) <= bound])

    def solve(w: np.ndarray, level: float) -> float:
        centre.value, bound.value = w, level
        return problem.solve(cp.CLARABEL, tol_gap_rel=1e-4, tol_feas=1e-5, max_step_fraction=0.9)

    return solve


def measure(dim: int) -> float:
    mixtures = [cl.tasks.GaussianMixture(dim, 1.0, 1.0, angle) for angle in (0, 60)]
    tables = [task.sample(jax.random.key(i), ROWS) for i, task in enumerate(mixtures)]
    tasks = [cl.tasks.Dataset(*table, *table) for table in tables]
    first = cl.Curriculum([cl.Stage(tasks[0], 100, 0.1)])
    anchors = cl.sweep(first, seeds=COUNT, keep_params=True)["params"].values[:, 0]

    def brackets(tasks: list, anchors: jax.Array) -> cl.transfer.Radius:
        return jax.lax.map(lambda w: cl.transfer.radius(*tasks, w, ALPHA), anchors, batch_size=BATCH)

    start = time.perf_counter()
    program = jax.jit(brackets).lower(tasks, anchors).compile()
    compiling, found = time.perf_counter() - start, jax.device_get(program(tasks, anchors))
    (ours,) = in_turns([lambda: jax.block_until_ready(program(tasks, anchors))], ROUNDS)
    case, widest = f"d = {dim}", ("widest bracket (%)", 100 * np.max(1 - found.lower / found.upper))
    record(
        case,
        f"cl.transfer.radius, {BATCH:,} at a time",
        COUNT / ours,
        "values/s",
        compile_seconds=compiling,
        accuracy=widest,
        accurate=widest[1] <= 0.101,
        values=COUNT,
    )

    source, target = (np.float64(x) * np.float64(y)[:, None] for x, y in tables)
    least = [optimize.minimize(logistic(z), np.zeros(dim), jac=True, tol=1e-10).fun for z in (source, target)]
    centres = np.float64(anchors[:SCIPY_COUNT])
    cases = [(w, least[1] + ALPHA * (logistic(source)(w)[0] - least[0])) for w in centres]

    def misses(solve: Callable[..., float], count: int) -> float:
        middle = (found.lower + found.upper)[:count] / 2
        return np.max(np.abs([solve(*case) for case in cases[:count]] / middle - 1))

    def loosest(make: Callable[..., Callable[..., float]]) -> Callable[..., float]:
        solvers = (make(target, tol) for tol in 0.1 / 2 ** np.arange(16))
        return next(solve for solve in solvers if misses(solve, SCIPY_COUNT) < 1e-3)

    peers = [("SciPy SLSQP", loosest(slsqp), SCIPY_COUNT), ("SciPy L-BFGS-B", loosest(nested), SCIPY_COUNT)]
    with needs(f"CVXPY at {case}"):
        peers.append(("CVXPY", conic(target), CONIC_COUNT))
    rates = []
    for name, solve, count in peers:
        miss = "furthest from our value (%)", 100 * misses(solve, count)
        rates.append(CORES * count / in_turns([functools.partial(misses, solve, count)], PEER_ROUNDS)[0])
        record(case, name, rates[-1], "values/s", peer=True, accuracy=miss, values=count)
    return COUNT / ours / max(rates)


if __name__ == "__main__":
    begin(__doc__)
    with threadpool_limits(1):
        ratios = [measure(dim) for dim in (20, 100)]
    print(f"Ratio to the fastest peer, geometric mean: {np.exp(np.mean(np.log(ratios))):.1f}")
