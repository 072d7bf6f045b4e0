"""How many more labels the target alone would need, read from its own learning curve."""

import itertools
from collections.abc import Callable

import numpy as np

from cl_theory._compare.data.draws import capacities, draw
from cl_theory._compare.data.splits import split
from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.measure import Design, Measured, outputs
from cl_theory._compare.tables.choose import trainer

MAX_POINTS = 7
_SMALLEST_STEP = 1.2


def curve_sizes(design: Design) -> list[int]:
    """Rising by equal factors, up to twice the curriculum's rows if the target has so many to spare."""
    first, last = design.sizes.stages[-1], min(design.sizes.room, 2 * sum(design.sizes.stages))
    points = min(int(np.log(max(last, first) / first) / np.log(_SMALLEST_STEP)), MAX_POINTS)
    return np.unique(np.geomspace(first, max(last, first), points + 1).round().astype(int))[1:].tolist()


def learning_curve(
    design: Design, measured: Measured, effect: Estimate, advance: Callable[[float], None]
) -> dict[int, Estimate]:
    """By its labels, the target alone less the curriculum. It ends once the target is clearly ahead."""
    data, sizes = design.data, design.sizes
    curve = {sizes.stages[-1]: Estimate(-effect.mean, -effect.high, -effect.low)}
    # A length that the study has used needs no compiling.
    lengths = sorted({*capacities(sizes.stages)[-2:], max(curve_sizes(design), default=0)})
    for size in curve_sizes(design) if effect.mean < 0 else ():
        evidence, errors = design.evidence(), iter(measured.unseen)
        most = [next(length for length in lengths if length >= size)]
        for seeds in design.batches(design.seeds[: len(measured.unseen)]):
            splits = [split(data, sizes, seed) for seed in seeds]
            draws = [draw(data, [rows.pool[:size]], rows.rng, most=most) for rows in splits]
            arms = trainer(data, design.neural, draws, stages=len(sizes.stages))("target_only")
            for rows, drawn, arm in zip(splits, draws, arms, strict=True):
                alone = drawn.labels.errors(outputs(data, drawn, rows.unseen, [arm]), data.y[rows.unseen])
                evidence.add(np.hstack([alone, next(errors)]), rows.unseen)
        curve[size] = evidence.difference(0, 1)
        advance(1)
        if curve[size].high < 0:
            break
    return curve


def labels_saved(curve: dict[int, Estimate]) -> Estimate | None:
    """Where the curve and the ends of its interval first reach zero, or for the upper end, where it stops."""
    first, *_, last = [*curve, max(curve)]
    mean, low, high = (_crossing(list(curve), values) for values in zip(*curve.values(), strict=True))
    if mean is None or low is None or mean == first:
        return None
    return Estimate(mean - first, low - first, (high or last) - first)


def _crossing(sizes: list[int], values: tuple[float, ...]) -> float | None:
    """Errors fall about as a power of the size, so this interpolates in its logarithm."""
    if values[0] <= 0:
        return float(sizes[0])
    for (small, above), (large, below) in itertools.pairwise(zip(sizes, values, strict=True)):
        if below <= 0:
            return float(small * (large / small) ** (above / (above - below)))
    return None
