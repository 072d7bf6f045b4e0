"""A study as one page of HTML."""

import math
from collections.abc import Callable
from importlib import resources

from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.outcome import PARTS, Outcome
from cl_theory._compare.judging.radii import MAX_ROWS, measure_radii
from cl_theory._compare.judging.wording import PART_NAMES, Units, reasons, verdict_of
from cl_theory._compare.training.arms import ARMS

_ALPHA = 0.5


def render(study: Outcome) -> str:
    import jinja2  # Only a report waits for it.

    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    # Escaping every value keeps a column's name from becoming markup.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    largest = max(arm.mean for arm in study.arms.values())
    top = min(max(arm.high for arm in study.arms.values()), 2 * largest) or 1

    return environment.from_string(source).render(
        study=study,
        settings=study.settings,
        units=Units(study),
        meanings=ARMS,
        verdict_of=verdict_of,
        place=lambda value: f"{100 * min(value / top, 1):.2f}%",
        radii=["", *(_bracket(*ends) for ends in measure_radii(study._design, _ALPHA))],
        alpha=_ALPHA,
        radius_rows=MAX_ROWS,
        stored=study.to_dict(),
        reasons=reasons(study),
        parts={name: (PART_NAMES[name], " less ".join(arms)) for name, arms in PARTS.items()},
        signed=_axis([study.effect, *study.why.values(), *study.sources.values()]),
        curve=_curve(study),
        data=study._design.data,
    )


def _axis(estimates: list[Estimate]) -> Callable[[float], float]:
    """From a value to its place in percent, on an axis that holds zero and these intervals."""
    low, high = min(0, *(each.low for each in estimates)), max(0, *(each.high for each in estimates))
    return lambda value: round(2 + 96 * (value - low) / (high - low or 1), 2)


def _curve(study: Outcome) -> list[dict[str, object]]:
    """The learning curve's points, with their places in percent."""
    sizes, height = list(study._curve), _axis(list(study._curve.values()))
    span = math.log(sizes[-1] / sizes[0]) or 1
    return [
        {"size": size, "gap": gap, "x": round(6 + 88 * math.log(size / sizes[0]) / span, 2)}
        | {name: 100 - height(value) for name, value in (gap._asdict() | {"zero": 0}).items()}
        for size, gap in study._curve.items()
    ]


def _bracket(lower: float, upper: float) -> str:
    if math.isnan(lower):
        return "unknown"
    if not math.isfinite(upper):
        return f"at least {lower:.3g}"
    return f"{upper:.3g}" if upper - lower <= 0.01 * upper else f"{lower:.3g} to {upper:.3g}"
