"""The experiment's settings. The slides give only the budgets and T = 3: all the rest are ours."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from cl_theory._core import checks

STAGES = 3
ARMS = DIRECT, RAMP, ANCHORED = "direct", "ramp", "anchored"


@dataclasses.dataclass(frozen=True)
class Preset:
    """Counts of images are upper limits, and take the first ones."""

    channels: Sequence[int]
    steps: int  # In each of the three stages. The direct arm takes three times as many in its one.
    batch_size: int
    mus: Sequence[float]
    seeds: int
    short_runs: int
    short_steps: int
    validation_images: int  # To choose μ, and to judge the short runs.
    test_images: int  # For the natural and PGD-40 accuracy.
    worst_case_images: int
    queries: int
    checkpoint_every: int
    budgets: Sequence[float] = (0.1, 0.3, 0.4)
    learning_rate: float = 4e-3
    attack_steps: int = 10
    train_images: int = 55_000

    def fixed(self) -> dict[str, object]:
        """The settings that stored work depends on. A folder can be extended in the others."""
        free = ("seeds", "short_runs", "budgets", "checkpoint_every")
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in free}


PRESETS = {
    "smoke": Preset(
        channels=(8, 16),
        steps=20,
        batch_size=32,
        mus=(1e-3, 1e-1),
        seeds=1,
        short_runs=2,
        short_steps=4,
        validation_images=32,
        test_images=128,
        worst_case_images=32,
        queries=100,
        checkpoint_every=20,
        train_images=4000,
    ),
    "cpu": Preset(
        channels=(16, 32),
        steps=1800,
        batch_size=64,
        mus=(1e-4, 1e-3),
        seeds=1,
        short_runs=8,
        short_steps=60,
        validation_images=1000,
        test_images=10_000,
        worst_case_images=256,
        queries=3000,
        checkpoint_every=600,
    ),
    "full": Preset(
        channels=(32, 64),
        steps=5000,
        batch_size=128,
        mus=(1e-4, 1e-3, 1e-2),
        seeds=5,
        short_runs=40,
        short_steps=200,
        validation_images=5000,
        test_images=10_000,
        worst_case_images=2000,
        queries=5000,
        checkpoint_every=5000,
        learning_rate=2e-3,
    ),
}


def read_preset(name: str, changes: dict[str, Any]) -> Preset:
    if name not in PRESETS:
        raise ValueError(f"Unknown preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
    values = dataclasses.asdict(PRESETS[name])
    for field, value in changes.items():
        if field not in values:
            raise ValueError(f"A preset has no setting {field!r}. Choose from: {', '.join(values)}.")
        if field in ("budgets", "mus"):
            label = "A budget" if field == "budgets" else "A value of mu"
            value = tuple(dict.fromkeys(float(checks.size(label, each)) for each in np.ravel(value)))
            if not value:
                raise ValueError(f"{field} is empty. Give at least one value.")
        elif field == "channels":
            value = tuple(checks.whole("Each of channels", each, 1) for each in np.ravel(value))
        elif field == "learning_rate":
            value = float(checks.size(field, value))
        else:
            limit = 10_000 if field in ("seeds", "short_runs") else 100_000_000
            value = checks.whole(field, value, 0 if field in ("short_runs", "queries") else 1, limit)
        values[field] = value
    if max(values["budgets"]) > 1:
        raise ValueError(
            f"A budget of {max(values['budgets']):g} is too large. Pixels run from 0 to 1, so use 1 or less."
        )
    return Preset(**values)
