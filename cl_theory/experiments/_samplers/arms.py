"""The data, and the ways to train on it. Every arm but the untuned one has three candidates."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

import cl_theory as cl
from cl_theory.samplers import Mixer, Paced, Reducible, SelfPaced, SmallLoss, SuperLoss
from cl_theory.tasks._dataset import pad_rows

ROWS, VALIDATION, BATCH, RATE = 5000, 1000, 64, 1e-3
WRONG, RARE = 0.4, 0.05  # The share of noisy labels, and how common each of five rare classes is.
LABELS = ("clean", "noisy", "imbalanced")
UNIFORM, STOPPED = "uniform", "early stopping"
MODEL = functools.partial(cl.models.MLP, [784, 100, 10])


class Condition(NamedTuple):
    """One set of training rows, scored on the test rows, and on validation rows with the same noise."""

    task: cl.tasks.Network
    for_tuning: cl.tasks.Network
    y: np.ndarray
    wrong: np.ndarray
    losses: np.ndarray  # Each row's, held out.


class Arm(NamedTuple):
    setting: str
    candidates: tuple[float, ...]
    sampler: Callable[[Condition, float], cl.samplers.Sampler] | None = None
    validation: float | None = None

    def curriculum(self, data: Condition, value: float, steps: int, tuning: bool = False) -> cl.Curriculum:
        solver = descent(steps, RATE if self.sampler else value, self.validation)
        sampler = None if self.sampler is None else self.sampler(data, value)
        return cl.Curriculum(
            [cl.Stage(data.for_tuning if tuning else data.task, len(data.y), 0.0, solver, sampler=sampler)]
        )


_RATES, _KEEPS, _STARTS = (1e-4, 3e-4, RATE), (0.55, 0.75, 0.95), (0.2, 0.5, 0.8)
ARMS = {
    UNIFORM: Arm("rate", (RATE,) * 3),
    "uniform, tuned": Arm("rate", _RATES),
    STOPPED: Arm("rate", _RATES, validation=0.1),
    "self-paced": Arm("start", _STARTS, lambda data, start: SelfPaced(start)),
    "self-paced, soft": Arm("start", _STARTS, lambda data, start: SelfPaced(start, soft=True)),
    "small loss": Arm("keep", _KEEPS, lambda data, keep: SmallLoss(keep)),
    "small loss, by class": Arm("keep", _KEEPS, lambda data, keep: SmallLoss(keep, classes=data.y)),
    "SuperLoss": Arm("λ", (0.1, 1.0, 10.0), lambda data, strength: SuperLoss(strength)),
    "easy first": Arm("start", _STARTS, lambda data, start: Paced(data.losses, start=start)),
    "hard first": Arm(
        "start", _STARTS, lambda data, start: Paced(data.losses, start=start, order="hard_first")
    ),
    "random order": Arm(
        "start", _STARTS, lambda data, start: Paced(data.losses, start=start, order="random")
    ),
    "reducible": Arm("scale", (0.5, 1.0, 2.0), lambda data, scale: Reducible(scale * data.losses)),
    "mixer, progress": Arm("rate", (0.5, 1.5, 5.0), lambda data, rate: Mixer(data.y, rate=rate)),
    "mixer, excess": Arm("rate", (0.01, 0.1, 1.0), lambda data, rate: Mixer(data.y, data.losses, rate=rate)),
}


def descent(steps: int, rate: float = RATE, validation: float | None = None) -> cl.Descent:
    return cl.Descent(optax.adam, steps, batch_size=BATCH, validation=validation, learning_rate=rate)


def network(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray, room: int = 0
) -> cl.tasks.Network:
    """`room` for test rows lets tuning share the final runs' compiled programs."""
    data = cl.tasks.Dataset(x, y, x_test, y_test, loss="softmax", classes=10)
    return cl.tasks.Network(pad_rows(data, len(x), max(room, len(x_test))), MODEL)


def condition(images: "cl.data.Images", labels: str, steps: int) -> Condition:
    rng, true = np.random.default_rng(0), images.y_train
    held, rest = np.split(rng.permutation(len(true)), [VALIDATION])
    chances = np.where((true[rest] >= 5) & (labels == "imbalanced"), RARE, 1.0)
    rows = rng.choice(rest, ROWS, replace=False, p=chances / chances.sum())
    wrong = rng.random(len(true)) < WRONG * (labels == "noisy")
    y = (true + wrong * rng.integers(1, 10, len(true))) % 10
    task = network(images.x_train[rows], y[rows], images.x_test, images.y_test)
    for_tuning = network(images.x_train[rows], y[rows], images.x_train[held], y[held], len(images.y_test))
    losses = cl.design.held_out_losses(task, jax.random.key(0), descent(steps // 3, validation=0.1), mu=0.0)
    return Condition(task, for_tuning, y[rows], wrong[rows], np.asarray(losses))
