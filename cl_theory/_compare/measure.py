"""Train and score every arm on every seed's split."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cl_theory._compare.arms import (
    ARMS,
    DECAYS,
    RIDGES,
    Trained,
    Trainer,
    curvature_size,
    keeps_rows,
    rows_trained,
)
from cl_theory._compare.draws import Data, Draw, Sizes, padded_rows, split
from cl_theory._compare.evidence import Evidence

_GROUP_BYTES, _MAX_GROUP = 256 << 20, 32


class Measured(NamedTuple):
    """The evidence, and each arm's result for each seed, in the order of `arms`."""

    evidence: Evidence
    arms: dict[str, list[Trained]]


def arms_of(data: Data, sizes: Sizes) -> list[str]:
    possible = {
        "curvature": curvature_size(data.labels, data.features.width),
        "all_on_target": sizes.whole_budget,
    }
    return [name for name in ARMS if possible.get(name, True)]


def measure(
    data: Data, sizes: Sizes, seeds: Sequence[int], level: float, advance: Callable[[float], None]
) -> Measured:
    evidence = Evidence(data.labels.metric, len(data.target), level)
    results: dict[str, list[Trained]] = {name: [] for name in arms_of(data, sizes)}

    a_seed, told, goal = sum(rows_trained(name, sizes.stages) for name in results), 0.0, 0.0

    def tell(seeds: float) -> None:
        nonlocal told
        amount, told = seeds - told, seeds
        advance(amount)

    def run(seeds: Sequence[int]) -> None:
        nonlocal goal
        draws, tests = zip(*(split(data, sizes, seed) for seed in seeds), strict=True)
        trainer = Trainer(draws, advance=lambda rows: tell(min(told + rows / a_seed, goal)))
        for name, done in results.items():
            goal += len(seeds) * rows_trained(name, sizes.stages) / a_seed
            done += [
                each._replace(fit=each.fit._replace(curvature=None)) for each in getattr(trainer, name)()
            ]
            tell(goal)
        for back, (draw, test) in enumerate(zip(draws, tests, strict=True), start=-len(draws)):
            errors = _errors(data, draw, test, [done[back] for done in results.values()])
            if not all(np.isfinite(done[back].fit.params).all() for done in results.values()):
                raise ValueError(
                    "Training overflowed. Look for labels or features of wildly different sizes."
                )
            evidence.add(errors)

    side = curvature_size(data.labels, data.features.width) or 0
    rows = sum(sizes.stages)
    curvature = rows * data.labels.outputs if keeps_rows(data.labels, side, padded_rows(rows)) else side**2
    entries = 3 * rows * data.features.width + 2 * len(RIDGES) * len(DECAYS) * curvature
    group = min(max(_GROUP_BYTES // (4 * entries), 1), _MAX_GROUP)
    for start in range(0, len(seeds), group):
        run(seeds[start : start + group])
    return Measured(evidence, results)


def _errors(data: Data, draw: Draw, test: np.ndarray, arms: list[Trained]) -> np.ndarray:
    """(test rows, arms). Arms that share a scaling share the encoding of the rows."""
    scalings = [arm.scaling or draw.scaling for arm in arms]
    params = np.stack([arm.fit.params[: data.features.width] for arm in arms], axis=1)
    errors = np.empty((len(test), len(arms)))
    for scaling in {id(each): each for each in scalings}.values():
        group = np.flatnonzero([each is scaling for each in scalings])
        blocks = scaling.apply(data.features, test, params[:, group].reshape(len(params), -1))
        errors[:, group] = np.concatenate(
            [
                draw.labels.errors(scores.reshape(len(rows), len(group), -1), data.y[rows])
                for rows, scores in zip(data.features.blocks(test), blocks, strict=True)
            ]
        )
    return errors
