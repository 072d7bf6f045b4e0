"""A whole sweep, draws and scores included, against NumPy and SciPy; then its memory at 100,000 seeds."""

from typing import Any

import numpy as np
from _common import DIM, ON_CPU, TOL, threadpool_limits
from _report import CORES, QUICK, begin, record, timed
from _scipy_peer import scipy_path
from scipy.special import ndtr

import cl_theory as cl

N, MARGINS, MUS = 100, [0.5, 1.0], np.array([0.1, 1.0, 10.0])
POINTS = len(MARGINS) * len(MUS)
SEEDS, LARGE = (1000, 10_000) if QUICK and ON_CPU else (10_000, 100_000)
PEER_SEEDS = 1000 if QUICK else 10_000


def build(margin: float, mu: float) -> cl.Curriculum:
    easy, hard = cl.tasks.GaussianMixture(DIM, 3.0, 0.5), cl.tasks.GaussianMixture(DIM, margin, 1.0)
    return cl.Curriculum([cl.Stage(easy, N, 0.1), cl.Stage(hard, N, mu)])


def ours(seeds: int, **options: Any) -> np.ndarray:
    results = cl.sweep(build, {"margin": MARGINS, "mu": MUS}, seeds, progress=False, **options)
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


def report(name: str, seeds: int, seconds: float, **more: Any) -> None:
    record(
        f"{POINTS} points",
        f"{name}, {seeds:,} seeds",
        seeds * POINTS / seconds,
        "runs/s",
        seconds=seconds,
        **more,
    )


if __name__ == "__main__":
    begin(__doc__)
    cold, _ = timed(ours, SEEDS)
    warm, our_errors = timed(ours, SEEDS)
    with threadpool_limits(1):
        one_core, peer_errors = timed(peer, PEER_SEEDS)

    def agreement(errors: np.ndarray) -> tuple[str, float]:
        """The two sides draw different data, so this includes the noise of sampling."""
        return "points from the peer's mean errors", 100 * np.abs(errors - peer_errors).max()

    report("cl.sweep", SEEDS, warm, compile_seconds=cold - warm, accuracy=agreement(our_errors))
    report("cl.sweep with compiling", SEEDS, cold)
    report("NumPy and SciPy", PEER_SEEDS, one_core / CORES, peer=True)
    seconds, our_errors = timed(ours, LARGE)
    report("cl.sweep", LARGE, seconds, accuracy=agreement(our_errors))
