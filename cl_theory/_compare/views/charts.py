"""Where things go in the charts of finished runs. Places are in per cent, so a chart fits any width."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.outcome import Outcome
from cl_theory._compare.runs import Runs
from cl_theory.design._search.found import Found

_MAX_POINTS, _COLOURS = 200, 8
_START = 0.1  # So much of training may lie off the chart, or its first scores would flatten all the rest.

Ticks = list[tuple[float, str]]


class Axis(NamedTuple):
    """`start` is the value at the left or at the top."""

    start: float
    end: float

    @classmethod
    def upwards(cls, values: Iterable[float]) -> "Axis":
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        margin = 0.06 * (max(finite) - min(finite)) or 0.01 * abs(finite[0]) or 1
        return cls(max(finite) + margin, min(finite) - margin)

    def __call__(self, value: float) -> float:
        place = 100 * (value - self.start) / (self.end - self.start or 1)
        return round(min(max(place, -1e4), 1e4), 2)

    def ticks(self, factor: float = 1) -> Ticks:
        """Two to six round values, which are written times `factor`."""
        low, high = sorted(self)
        power = 10.0 ** math.floor(math.log10((high - low or 1) / 5))
        gap = next(each * power for each in (1, 2, 5, 10) if (high - low) / (each * power) <= 5)
        values = [gap * each for each in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]
        return [(self(value), _short(factor * value)) for value in values]


class Line(NamedTuple):
    """SVG points for a curve and for the band around it. `kind` is its class in the page."""

    name: str
    kind: str
    points: str
    band: str = ""


class Chart(NamedTuple):
    """`dots` have a place each way and whether they are filled. `rules` are upright lines."""

    title: str
    lines: list[Line]
    across: Ticks
    up: Ticks
    rules: tuple[float, ...] = ()
    dots: tuple[tuple[float, float, bool], ...] = ()


class Block(NamedTuple):
    left: float
    width: float
    top: float
    height: float
    colour: int


def _short(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return _short(value / (1e3 if suffix == "k" else size)) + suffix
    return f"{value:z,.7g}".replace("-", "−")


def learning(study: Outcome, runs: Runs, factor: float) -> list[Chart]:
    """The curriculum beside the baseline, and then beside each other arm. All share their axes."""
    if runs.curriculum not in study.curves:
        return []
    last = max(max(curve) for curve in study.curves.values())
    across = Axis(min(0, *(min(curve) for curve in study.curves.values())), last)
    others = [name for name in dict.fromkeys([runs.baseline, *runs.arms]) if name != runs.curriculum]
    others = [name for name in others if name in study.curves]
    late = {
        name: [point for step, point in curve.items() if step >= min(_START * last, max(curve))]
        for name, curve in study.curves.items()
    }
    # A control that diverges must not flatten the others either, so only its best point has to fit.
    pair = [point.mean for name in study._pair for point in late.get(name, [])]
    bands = [end for name in study._pair for point in late.get(name, [])[-1:] for end in point]
    best = [(max if runs.negated else min)(point.mean for point in points) for points in late.values()]
    up = Axis.upwards([*pair, *bands, *best])
    rules = tuple(across(end) for end in _ends(runs)[:-1])
    ours = _line(runs.curriculum, "ours", study.curves[runs.curriculum], across, up)
    lines = {name: _line(name, "other", study.curves[name], across, up) for name in others}
    return [
        Chart(name, [line, ours], across.ticks(), up.ticks(factor), rules) for name, line in lines.items()
    ]


def _line(name: str, kind: str, curve: dict[float, Estimate], across: Axis, up: Axis) -> Line:
    kept = list(curve.items())[:: -math.ceil(len(curve) / _MAX_POINTS)][::-1]
    bounded = [(step, point) for step, point in kept if math.isfinite(point.low)]
    around = [*((step, point.low) for step, point in bounded), *((s, p.high) for s, p in reversed(bounded))]
    middle = [(step, point.mean) for step, point in kept]
    return Line(name, kind, *(" ".join(f"{across(x)},{up(y)}" for x, y in each) for each in (middle, around)))


def _ends(runs: Runs) -> list[int]:
    """Each stage's last update."""
    return list(itertools.accumulate(stage.updates for stage in runs.stages))


def shares(runs: Runs) -> tuple[dict[str, int], list[Block], Ticks]:
    """Each source's colour, its block in each stage, and the updates. Colours repeat after eight sources."""
    sources = dict.fromkeys(name for stage in runs.stages for name, share in stage.drawn.items() if share > 0)
    colours = {name: place % _COLOURS for place, name in enumerate(sources)}
    # An exact solver makes no updates, so its stages are drawn alike.
    timed = all(stage.updates > 0 for stage in runs.stages)
    ends = _ends(runs) if timed else list(range(1, len(runs.stages) + 1))
    across, blocks = Axis(0, max(ends, default=1)), []
    for stage, (start, end) in zip(runs.stages, itertools.pairwise([0, *ends]), strict=True):
        top = 0.0
        for name in (name for name in colours if stage.drawn.get(name, 0) > 0):
            height = 100 * stage.drawn[name]
            blocks.append(
                Block(across(start), across(end - start), round(top, 2), round(height, 2), colours[name])
            )
            top += height
    return colours, blocks, across.ticks() if timed else []


def progress(found: Found) -> Chart:
    """The search's runs by their cost. The worst quarter may lie off the chart."""
    costs, kinds, risks = (
        each.values for each in (found.history["cost"], found.history["kind"], found.history)
    )
    finite = risks[np.isfinite(risks)]
    top = finite.min() + 2 * (np.quantile(finite, 0.75) - finite.min())
    across, up = Axis(0, 1.02 * costs[-1]), Axis.upwards(finite[finite <= top].tolist())
    dots = tuple(
        (across(cost), max(up(risk), 0) if math.isfinite(risk) else 0, kind == "gradient")
        for cost, kind, risk in zip(costs, kinds, risks, strict=True)
    )
    ends = costs[kinds == "recipe"][-1:] + 0.5, costs[kinds == "choice"][:1] - 0.5
    return Chart("", [], across.ticks(), up.ticks(), tuple(across(end) for end in np.concatenate(ends)), dots)


def tuning(runs: Runs, factor: float) -> list[Chart]:
    """Each arm's validation error by the value tried. One that is off the chart sits on its upper edge."""
    tried = {name: dict(sorted(arm.tuning.items())) for name, arm in runs.arms.items() if arm.tuning}
    values = sorted({value for each in tried.values() for value in each})
    if not values:
        return []
    # Values that were tried lie about evenly on some scale, and may include zero, so they go by their rank.
    across = Axis(-0.5, len(values) - 0.5)
    places = {value: across(rank) for rank, value in enumerate(values)}
    ticks = [(places[value], f"{value:.3g}") for value in values[:: math.ceil(len(values) / 5)]]
    charts = []
    for name, errors in tried.items():
        finite = np.sort([error for error in errors.values() if math.isfinite(error)] or [0.0])
        up = Axis.upwards(finite[finite <= finite[0] + 10 * (finite[len(finite) // 2] - finite[0])].tolist())
        dots = tuple(
            (places[value], max(up(error), 0) if math.isfinite(error) else 0, error == finite[0])
            for value, error in errors.items()
        )
        line = Line(
            name, "ours" if name == runs.curriculum else "other", " ".join(f"{x},{y}" for x, y, _ in dots)
        )
        charts.append(Chart(name, [line], ticks, up.ticks(factor), dots=dots))
    return charts
