"""Sparse parity: is it the order that helps, or only having easy examples?"""

import functools

import numpy as np
import optax
from _options import options

import cl_theory as cl

BITS, USED, ROWS, STEPS = 50, 6, 64_000, 1000
CHANCES = (0.05, 0.15, 0.3, 0.5)  # That a bit is −1. The last is the target.
model, rng = functools.partial(cl.models.MLP, [BITS, 128, 1]), np.random.default_rng(0)


def stage(chance: float) -> cl.Stage:
    x = np.where(rng.random((ROWS + 2000, BITS)) < chance, -1.0, 1.0)
    y = x[:, :USED].prod(axis=1)
    return cl.Stage(cl.tasks.Network(cl.tasks.Dataset(x[:ROWS], y[:ROWS], x[ROWS:], y[ROWS:]), model))


given, curriculum = options(__doc__, "parity", seeds=8), cl.Curriculum(map(stage, CHANCES))
solver = cl.Descent(optax.adam(3e-3), STEPS, batch_size=64, carry_state=True, replace=False)
study = cl.compare(curriculum, solver=solver, seeds=given.seeds, store=given.out / "runs")
print(study)
study.save_report(given.out / "report.html")
