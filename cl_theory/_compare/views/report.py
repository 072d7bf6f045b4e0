"""A study as one page of HTML. `base.html` is the layout, and tables and runs each add their sections."""

import math
from collections.abc import Callable
from typing import NamedTuple

from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.measure import Design
from cl_theory._compare.judging.outcome import PARTS, Outcome
from cl_theory._compare.judging.radii import MAX_ROWS, measure_radii
from cl_theory._compare.judging.wording import PART_NAMES, Units, reasons, verdict_of
from cl_theory._compare.runs import Runs
from cl_theory._compare.views import charts
from cl_theory._core.arms import MEANINGS
from cl_theory.design._search.found import Found
from cl_theory.design._search.rows import Row, notable_rows

_ALPHA = 0.5


class _ArmsAxis(NamedTuple):
    """The axis of the arms' table. Only one that starts at zero has bars."""

    title: str
    place: Callable[[float], str]
    bars: bool


def render(study: Outcome) -> str:
    import jinja2  # Only a report waits for it.

    # Escaping every value keeps a column's name from becoming markup.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.tests["finite"] = math.isfinite
    basis, (curriculum, baseline) = study._basis, study._pair
    page, own = (
        ("runs.html", _of_runs(study, basis))
        if isinstance(basis, Runs)
        else ("table.html", _of_table(study, basis))
    )
    return environment.get_template(page).render(
        study=study,
        settings=study.settings,
        units=Units(study),
        curriculum=curriculum,
        baseline=baseline,
        tuned=any(study.chosen.values()),
        verdict_of=verdict_of,
        stored=study.to_dict(),
        signed=_axis(
            [study.effect, *study.why.values(), *study.sources.values(), *study.forgetting.values()]
        ),
        **own,
    )


def _of_table(study: Outcome, design: Design) -> dict[str, object]:
    largest = max(arm.mean for arm in study.arms.values())
    top = min(max(arm.high for arm in study.arms.values()), 2 * largest) or 1
    return {
        "meanings": MEANINGS,
        "axis": _ArmsAxis(
            "from zero; lower is better", lambda value: f"{100 * min(value / top, 1):.2f}%", True
        ),
        "radii": ["", *(_bracket(*ends) for ends in measure_radii(design, _ALPHA))],
        "alpha": _ALPHA,
        "radius_rows": MAX_ROWS,
        "reasons": reasons(study),
        "parts": {name: (PART_NAMES[name], " less ".join(arms)) for name, arms in PARTS.items()},
        "curve": _curve(study),
        "data": design.data,
    }


def _of_runs(study: Outcome, runs: Runs) -> dict[str, object]:
    place, factor = _axis(list(study.arms.values()), zero=False), Units(study).factor
    title = f"{'higher' if runs.negated else 'lower'} is better"
    return {
        "meanings": {name: arm.meaning for name, arm in runs.arms.items()},
        "axis": _ArmsAxis(title, lambda value: f"{place(value)}%", False),
        "parts": {
            name: (meaning, f"{arm} less {other}")
            for name, (meaning, arm, other) in runs.parts.items()
            if arm != other
        },
        "runs": runs,
        "learning": charts.learning(study, runs, factor),
        "tuning": charts.tuning(runs, factor),
        "shares": charts.shares(runs),
        "search": runs.search and _of_search(runs.search),
    }


def _of_search(found: Found) -> tuple[Found, charts.Chart, list[Row]]:
    solver = found._sound_solver
    return found, charts.progress(found), [] if solver is None else notable_rows(found, solver)


def _axis(estimates: list[Estimate], zero: bool = True) -> Callable[[float], float]:
    """From a value to its place in percent, on an axis that holds these intervals."""
    values = [0.0] * zero + [value for each in estimates for value in each if math.isfinite(value)]
    low, high = min(values, default=0), max(values, default=0)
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
