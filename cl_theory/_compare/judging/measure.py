"""Train and score every arm on every seed's split."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cl_theory._compare.data.draws import Draw, draw_split, padded_rows
from cl_theory._compare.data.features import float_type
from cl_theory._compare.data.splits import Data, Sizes, split, tested_rows
from cl_theory._compare.judging.evidence import Evidence
from cl_theory._compare.tables.choose import arms_of, trainer
from cl_theory._compare.tables.fits import Fitted, Trained
from cl_theory._compare.tables.linear import DECAYS, RIDGES, curvature_size, keeps_rows
from cl_theory._compare.tables.neural import Neural
from cl_theory._curriculum.anchors import SCALES

CURVE_SEEDS = 32
_BATCH_BYTES, _MAX_BATCH = 256 << 20, 32


class Design(NamedTuple):
    """All that fixes a study. `leave_out` adds an arm without each source."""

    data: Data
    sizes: Sizes
    seeds: list[int]
    level: float
    neural: Neural | None = None
    trees: bool = False
    leave_out: bool = False

    @property
    def arms(self) -> list[str | int]:
        """A number stands for the curriculum without that source."""
        sources = range(len(self.sizes.stages) - 1) if self.leave_out else ()
        return [*arms_of(self.data, self.neural, self.sizes.whole_budget, self.trees), *sources]

    def evidence(self) -> Evidence:
        return Evidence.of(self.data, tested_rows(self.data), self.level)

    def batches(self, seeds: Sequence[int]) -> Iterator[Sequence[int]]:
        """As many seeds at a time as fit in memory."""
        labels, width, rows = self.data.labels, self.data.features.width, sum(self.sizes.stages)
        side = curvature_size(labels, width) or 0
        curvature = rows * labels.outputs if keeps_rows(labels, side, padded_rows(rows)) else side**2
        copies = 3 if self.neural is None else 8
        entries = copies * rows * width + 2 * len(RIDGES) * len(DECAYS) * curvature
        # A large job of the squared loss uses one core, and a seed's stages must wait for each other.
        fewest = 2 if labels.loss == "squared" and self.neural is None else 1
        size = min(max(_BATCH_BYTES // (4 * entries), fewest), _MAX_BATCH)
        return (seeds[start : start + size] for start in range(0, len(seeds), size))


class Measured(NamedTuple):
    """The evidence, and for each seed what its arms chose and how many rows it trained and tested on.

    `unseen` holds the curriculum's errors on the rows that the first seeds' learning curves are scored on.
    """

    evidence: Evidence
    arms: dict[str | int, list[Trained]]
    rows: list[list[int]]
    unseen: list[np.ndarray]


def measure(design: Design, advance: Callable[[float], None]) -> Measured:
    data, sizes = design.data, design.sizes
    found = Measured(design.evidence(), {arm: [] for arm in design.arms}, [], [])
    costs = {arm: _cost(arm, design) for arm in design.arms}
    a_seed, told, goal = sum(costs.values()), 0.0, 0.0

    def tell(seeds: float) -> None:
        nonlocal told
        amount, told = seeds - told, seeds
        advance(amount)

    def trained(rows: float) -> None:
        tell(min(told + rows / a_seed, goal))

    def add(seeds: Sequence[int]) -> None:
        """Its rows are let go before the next seeds' are drawn."""
        nonlocal goal
        splits = [split(data, sizes, seed) for seed in seeds]
        draws, results = [draw_split(data, sizes, each) for each in splits], dict[str | int, list[Trained]]()
        train = trainer(data, design.neural, draws, advance=trained)
        for arm, cost in costs.items():
            goal += len(seeds) * cost / a_seed
            results[arm] = train(arm)
            tell(goal)
        for rows, draw, arms in zip(splits, draws, zip(*results.values(), strict=True), strict=True):
            scores = outputs(data, draw, rows.test, arms)
            found.evidence.add(draw.labels.errors(scores, data.y[rows.test]), rows.test)
            found.rows.append([*map(len, rows.stages), len(rows.test)])
            if len(found.unseen) < CURVE_SEEDS:
                own = scores[np.searchsorted(rows.test, rows.unseen), :1]
                found.unseen.append(draw.labels.errors(own, data.y[rows.unseen]))
            for done, each in zip(found.arms.values(), arms, strict=True):
                done.append(_without_weights(each))

    for seeds in design.batches(design.seeds):
        add(seeds)
    return found


def outputs(data: Data, draw: Draw, rows: np.ndarray, arms: Sequence[Trained]) -> np.ndarray:
    """(rows, arms, outputs). Arms that share a scaling share the encoding of the rows."""
    scalings, done = [arm.scaling or draw.scaling for arm in arms], 0
    scores = np.empty((len(rows), len(arms), draw.labels.outputs), float_type())
    for block in data.features.blocks(rows):
        for scaling in {id(each): each for each in scalings}.values():
            x = scaling.encode(data.features, block)
            for place in np.flatnonzero([each is scaling for each in scalings]).tolist():
                scores[done : done + len(block), place] = arms[place].outputs(arms[place].fit.params, x)
        done += len(block)
    if not np.isfinite(scores).all():
        raise ValueError("Training overflowed. Look for labels or features of wildly different sizes.")
    return scores


def _without_weights(trained: Trained) -> Trained:
    def bare(fit: Fitted) -> Fitted:
        return fit._replace(params=None, curvature=None, by_fold=None)

    return Trained(bare(trained.fit), trained.chosen, tuple(map(bare, trained.stages)))


def _cost(arm: str | int, design: Design) -> int:
    """About how many rows an arm trains on for one seed, counted once for each fit."""
    *sources, target = design.sizes.stages
    whole, decays = sum(sources) + target, len(DECAYS) if design.neural is None else 1
    reordered = whole * bool(sources[1:])
    costs = {
        "rescaled": len(SCALES) * target,
        "target_only": target if design.neural is None else whole,
        "recency_pooled": decays * whole,
        "reversed": reordered,
        "shuffled": reordered,
        "sources_only": 0,
        "constant": 0,
    }
    return costs.get(str(arm), whole)
