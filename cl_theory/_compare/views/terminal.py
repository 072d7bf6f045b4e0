"""A study as a table of text."""

import io

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cl_theory._compare.judging.outcome import Outcome
from cl_theory._compare.judging.wording import Units, reasons
from cl_theory._compare.runs import Runs
from cl_theory._core.text import printable


def show(study: Outcome, console: Console) -> None:
    units, settings, baseline = Units(study), study.settings, study._pair[1]
    interval = f"{100 * settings['level']:g}% interval"
    table = Table(Column("arm", overflow="fold"), box=box.SIMPLE_HEAD, pad_edge=False)
    against = "vs target" if baseline == "target_only" else f"vs {baseline}"
    for title in (units.name + " (%)" * units.percent, interval, against, interval):
        table.add_column(Text(printable(title)), justify="right", overflow="fold")
    for name, arm in study.arms.items():
        difference = study.differences[name]
        paired = [units.number(difference.mean, "+"), units.interval(difference, "+")] * (name != baseline)
        cells = [units.number(arm.mean), units.interval(arm), *paired]
        table.add_row(Text(printable(name)), *cells, style="bold" * (name == study.best))

    console.print(f"Verdict: {study.verdict}", style="bold")
    if isinstance(study._basis, Runs):
        console.print(printable("\n".join(study.findings)), table)
        return
    *sources, target = study.stages
    console.print(printable(" ".join(study.findings)), end="\n\n")
    console.print(printable(" ".join(reasons(study))), table)
    if study.sources:
        console.print(_sources(study, units, interval))
    names = [stage.name for stage in sources]
    console.print(
        printable(
            f"Sources: {', '.join(names if len(names) < 9 else [*names[:4], '…', *names[-3:]])}. Target: "
            f"{target.name}. Each of {len(settings['seeds']):,} seeds trained on "
            f"{sum(s.n for s in sources):,} source rows and {target.n:,} target rows with the "
            f"{settings['loss']} loss, and tested on {settings['test_rows']:,}."
        )
    )


def _sources(study: Outcome, units: Units, interval: str) -> Table:
    table = Table("source", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("with it, less without", interval):
        table.add_column(title, justify="right")
    for name, effect in study.sources.items():
        table.add_row(Text(printable(name)), units.number(effect.mean, "+"), units.interval(effect, "+"))
    return table


def as_text(study: Outcome) -> str:
    text = io.StringIO()
    show(
        study,
        Console(
            file=text,
            width=100,
            markup=False,
            highlight=False,
            emoji=False,
            force_jupyter=False,
            color_system=None,
        ),
    )
    remarks = [*(f"Note: {note}" for note in study.notes), *(f"Warning: {each}" for each in study.warnings)]
    return "\n".join([*(line.rstrip() for line in text.getvalue().splitlines()), *map(printable, remarks)])
