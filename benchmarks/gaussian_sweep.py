"""A whole sweep, draws and scores included, against NumPy and SciPy; then its memory at 100,000 seeds."""

import resource
import sys
import time
from collections.abc import Callable

import numpy as np
from _common import CORES, DIM, TOL, describe_machine
from _scipy_peer import scipy_path
from scipy.special import ndtr
from threadpoolctl import threadpool_limits

import cl_theory as cl

N, MARGINS, MUS = 100, [0.5, 1.0], np.array([0.1, 1.0, 10.0])


def build(margin: float, mu: float) -> cl.Curriculum:
    easy, hard = cl.tasks.GaussianMixture(DIM, 3.0, 0.5), cl.tasks.GaussianMixture(DIM, margin, 1.0)
    return cl.Curriculum([cl.Stage(easy, N, 0.1), cl.Stage(hard, N, mu)])


def ours(seeds: int) -> np.ndarray:
    results = cl.sweep(build, {"margin": MARGINS, "mu": MUS}, seeds, progress=False)
    return results["error"].isel(stage=-1).mean("seed").values


def peer(seeds: int) -> np.ndarray:
    """It shares what we share: the easy stage, the draws, and warm starts along μ."""
    total, u = np.zeros((len(MARGINS), len(MUS))), np.eye(DIM, dtype=np.float32)[0]
    ones = np.ones(N, np.float32)  # By symmetry, every label may be +1.
    for seed in range(seeds):
        first, second = np.random.default_rng(seed).standard_normal((2, N, DIM), dtype=np.float32)
        anchor = scipy_path(3 * u + first / 2, ones, np.array([0.1]), np.zeros(DIM), TOL)[0]
        for row, margin in enumerate(MARGINS):
            w = scipy_path(margin * u + second, ones, MUS, anchor, TOL)
            total[row] += ndtr(-margin * w[:, 0] / np.linalg.norm(w, axis=1))
    return total / seeds


def timed(sweep: Callable[[int], np.ndarray], seeds: int) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    errors = sweep(seeds)
    return time.perf_counter() - start, errors


if __name__ == "__main__":
    describe_machine()
    cold, _ = timed(ours, 10_000)
    warm, our_errors = timed(ours, 10_000)
    with threadpool_limits(1):
        one_core, peer_errors = timed(peer, 10_000)
    theirs = one_core / CORES
    print(f"10,000 seeds × 6 points: {warm:.1f} s, and {cold - warm:.1f} s more the first time, to compile")
    print(f"NumPy and SciPy, one core's time over {CORES}: {theirs:.1f} s")
    print(f"Ratio: {theirs / warm:.2f}, or {theirs / cold:.2f} with compiling")
    print(f"The mean errors differ by at most {100 * np.abs(our_errors - peer_errors).max():.3f} points")

    seconds, _ = timed(ours, 100_000)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"100,000 seeds: {seconds:.1f} s, and the process peaked at {peak / 2**30:.2f} GiB")
