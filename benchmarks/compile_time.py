"""The time of a first `cl.run`, at 3 stages and at 50, each stage with its own task, n and μ."""

import jax
from _common import DIM
from _report import QUICK, begin, record, timed

import cl_theory as cl


def first_run(stages: int) -> tuple[float, float]:
    """The seconds, and the worst gap."""
    tasks = (cl.tasks.GaussianMixture(DIM, margin=3 - 2 * t / stages) for t in range(stages))
    curriculum = cl.Curriculum(cl.Stage(task, 50 + 3 * t, 1 + t) for t, task in enumerate(tasks))
    jax.clear_caches()
    seconds, result = timed(lambda: jax.block_until_ready(cl.run(curriculum, jax.random.key(0))))
    return seconds, float(result.gap.max())


if __name__ == "__main__":
    begin(__doc__)
    first_run(1)  # Starts the backend.
    best = {stages: min(first_run(stages) for _ in range(1 if QUICK else 3)) for stages in (3, 50)}
    for stages, (seconds, gap) in best.items():
        record(
            f"{stages} stages",
            "a first cl.run",
            compile_seconds=seconds,
            accuracy=("worst gap", gap),
            ratio_to_3_stages=seconds / best[3][0],
        )
