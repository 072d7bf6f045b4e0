"""The time of a first `cl.run`, at 3 stages and at 50, each stage with its own task, n and μ."""

import time

import jax
from _common import DIM, describe_machine

import cl_theory as cl


def first_run(stages: int) -> float:
    tasks = (cl.tasks.GaussianMixture(DIM, margin=3 - 2 * t / stages) for t in range(stages))
    curriculum = cl.Curriculum(cl.Stage(task, 50 + 3 * t, 1 + t) for t, task in enumerate(tasks))
    jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(cl.run(curriculum, jax.random.key(0)))
    return time.perf_counter() - start


if __name__ == "__main__":
    describe_machine()
    first_run(1)  # Starts the backend.
    few, many = (min(first_run(stages) for _ in range(3)) for stages in (3, 50))
    print(f"3 stages: {few:.1f} s; 50 stages: {many:.1f} s; ratio {many / few:.2f}")
