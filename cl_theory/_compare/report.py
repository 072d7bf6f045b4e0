"""A study as one page of HTML."""

import math
from importlib import resources
from typing import TYPE_CHECKING

import jinja2

from cl_theory._compare.arms import ARMS
from cl_theory._compare.radii import MAX_ROWS
from cl_theory._compare.wording import Units, verdict_of

if TYPE_CHECKING:
    from cl_theory._compare.study import Study

_ALPHA = 0.5


def render(study: "Study") -> str:
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    # Escaping every value keeps a column's name from becoming markup.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    largest = max(arm.mean for arm in study.arms.values())
    top = min(max(arm.high for arm in study.arms.values()), 2 * largest) or 1

    return environment.from_string(source).render(
        study=study,
        settings=study.settings,
        units=Units(study.metric, study.arms),
        meanings=ARMS,
        verdict_of=verdict_of,
        place=lambda value: f"{100 * min(value / top, 1):.2f}%",
        radii=["", *(_bracket(*ends) for ends in study.radii(_ALPHA))],
        alpha=_ALPHA,
        radius_rows=MAX_ROWS,
        stored=study.to_dict(),
    )


def _bracket(lower: float, upper: float) -> str:
    if math.isnan(lower):
        return "unknown"
    if not math.isfinite(upper):
        return f"at least {lower:.3g}"
    return f"{upper:.3g}" if upper - lower <= 0.01 * upper else f"{lower:.3g} to {upper:.3g}"
