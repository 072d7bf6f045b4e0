"""What each sampler adds to a step of the 784-100-10 network at batch 128, against uniform draws."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from _report import QUICK, begin
from network_steps import KEY, SIZES, SOLVER, one_stage, race, rows

import cl_theory as cl

STEPS, ROUNDS = (200, 2) if QUICK else (300, 9)


@jax.jit
def steps(training: cl.Training, state: object) -> object:
    return jax.lax.fori_loop(0, STEPS, lambda _, state: training.step(state), state)


def measure(count: int) -> None:
    x, y = rows(count, SIZES[0])
    (stage,), scores = one_stage(x, y, SIZES), np.random.default_rng(0).random(count)
    del x
    samplers = {
        "SelfPaced": cl.samplers.SelfPaced(soft=True),
        "SmallLoss": cl.samplers.SmallLoss(),
        "SmallLoss, by class": cl.samplers.SmallLoss(classes=y),
        "SuperLoss": cl.samplers.SuperLoss(),
        "Paced": cl.samplers.Paced(scores),
        "Mixer": cl.samplers.Mixer(y),
        "Reducible": cl.samplers.Reducible(scores),
    }

    def training(sampler: object) -> Callable[[], object]:
        made = cl.Training(cl.Curriculum([dataclasses.replace(stage, sampler=sampler)]), 0, KEY, SOLVER)
        return functools.partial(steps, made, jax.jit(cl.Training.init)(made))

    uniform = training(None)
    for name, sampler in samplers.items():  # In pairs, since each holds its own draw of the rows.
        race(f"{count:,} rows, {name}", {"cl.samplers": training(sampler), "uniform": uniform}, STEPS, ROUNDS)


if __name__ == "__main__":
    begin(__doc__)
    for count in (60_000,) if QUICK else (60_000, 1_000_000):
        measure(count)
