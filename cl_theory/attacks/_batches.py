"""Attacking from the host: a batch at a time on each core, and only the examples that are still unbroken."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from cl_theory._runtime import sharding
from cl_theory._runtime.executor import Executor
from cl_theory.attacks._region import Region
from cl_theory.attacks._victim import Attempt, Victim

_ROUNDS = 10  # Square stops this often to drop the examples that it has broken.

# From a batch, the point that the attack last reached on it, and a key.
Attack = Callable[[Victim, Region, Array, Array], Attempt]


def untouched(region: Region) -> Attempt:
    """In NumPy's arrays, for `attack_each` to fill."""
    count = len(region.centre)
    return Attempt(np.array(region.centre), np.zeros(count), np.zeros(count, bool))  # type: ignore[arg-type]


def rounds(queries: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(np.unique(np.linspace(0, queries, _ROUNDS + 1).astype(int)).tolist()))


def attack_each(
    attack: Attack,
    victim: Victim,
    region: Region,
    key: Array,
    size: int,
    unbroken: np.ndarray,
    found: Attempt,
) -> None:
    """Attack these examples, a batch at a time on each core, and update what has been `found`."""
    clean, labels = jax.device_get((region.centre, victim.y))

    def work(positions: range, length: int) -> None:
        real = unbroken[positions.start : positions.stop]
        rows = np.resize(real, length)
        batch = dataclasses.replace(victim, y=labels[rows]), dataclasses.replace(region, centre=clean[rows])
        attempt = attack(*batch, found.x[rows], jax.random.fold_in(key, positions.start))
        for whole, part in zip(found, jax.device_get(attempt), strict=True):
            whole[real] = part[: len(real)]

    Executor(len(unbroken), size, sharding.local_devices()[:1]).run(work)
