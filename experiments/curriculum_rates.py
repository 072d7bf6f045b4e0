"""How often `cl.compare` says that a network's curriculum helps, and a sweep's interval misses the truth."""

import argparse
import collections
import functools

import numpy as np
import optax

import cl_theory as cl

GOOD_RATE, MODEL = 0.03, functools.partial(cl.models.MLP, [4, 16, 2])
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--problems", type=int, default=100, help="the network problems of each kind")
parser.add_argument("--tables", type=int, default=200, help="the tables of coin tosses")
parser.add_argument("--first", type=int, default=100, help="the number of the first network problem")
given = parser.parse_args()


def task(rng: np.random.Generator, law: np.ndarray, rows: int) -> cl.tasks.Network:
    """The label is the sign of a noisy product of two projections."""
    x = rng.normal(size=(rows + 500, 4))
    y = ((x @ law).prod(axis=1) + 0.3 * rng.normal(size=len(x)) > 0).astype(int)
    return cl.tasks.Network(cl.tasks.Dataset(x[:rows], y[:rows], x[rows:], y[rows:], loss="softmax"), MODEL)


def verdict(problem: int, real: bool, crossed: bool = False) -> str:
    """The user's rate is from 30 times too low to 10 times too high."""
    rng = np.random.default_rng([problem, real])
    law, rate = rng.normal(size=(4, 2)), GOOD_RATE * np.exp(rng.uniform(np.log(1 / 30), np.log(10)))
    # A random law may be weak, or give nearly all rows one class. This one is as strong in every problem.
    law = 2 * np.linalg.qr(law)[0] if crossed else law
    target = task(rng, law, 32)
    curriculum = cl.Curriculum(map(cl.Stage, [task(rng, law, 500) if real else target, target]))
    solver = cl.Descent(optax.adam, 100, batch_size=32, learning_rate=rate)
    return cl.compare(curriculum, solver=solver, progress=False).verdict


def misses_zero(table: int) -> bool:
    """The labels are coin tosses, so every arm's true error is one half."""
    rng = np.random.default_rng(table)
    source, target = (
        cl.tasks.Dataset(rng.normal(size=(300, 10)), rng.integers(2, size=300)) for _ in range(2)
    )
    curriculum = cl.Curriculum([cl.Stage(source, 100, 0.1), cl.Stage(target, 50, 1.0)])
    arms = {"curriculum": curriculum, "alone": curriculum.target_only()}
    error = cl.sweep(lambda arm: arms[arm], {"arm": list(arms)}, progress=False)["error"].isel(stage=-1)
    gain = cl.paired_difference(error, {"arm": "alone"}).sel(arm="curriculum")
    return not gain["low"] <= 0 <= gain["high"]


missed = sum(map(misses_zero, range(given.tables)))
print(f"Coin tosses: {missed} of {given.tables} intervals miss zero.", flush=True)
kinds = {"Identical stages": [False], "A real source": [True], "The same, at right angles": [True, True]}
for name, kind in kinds.items():
    counts = collections.Counter(
        verdict(problem, *kind) for problem in range(given.first, given.first + given.problems)
    )
    print(f"{name}: {dict(counts)}", flush=True)
