"""The command for runs from any trainer."""

from pathlib import Path
from typing import Annotated

import typer

import cl_theory as cl
from cl_theory._cli.messages import plain_errors
from cl_theory._cli.options import (
    REPORT_MARK,
    AsJson,
    Decimal,
    Delimiter,
    Encoding,
    Force,
    Header,
    Report,
    Sheet,
    check_outputs,
    given,
    option,
)
from cl_theory._cli.studies import print_study, write_report

_STUDY, _RUNS = "The study", "Telling the runs apart"


def judge(
    logs: Annotated[
        list[Path],
        typer.Argument(
            help="A table of runs, a table for each run, or folders with transformers' trainer_state.json.",
            show_default=False,
        ),
    ],
    metric: Annotated[str, option(_STUDY, "The score to judge by, such as eval_loss.")],
    curriculum: Annotated[str, option(_STUDY, "The arm to judge.", True)] = "curriculum",
    baseline: Annotated[str, option(_STUDY, "The arm to judge it against.", True)] = "target_only",
    higher_is_better: Annotated[
        bool | None,
        typer.Option(
            "--higher-is-better/--lower-is-better",
            help="The metric's direction.",
            show_default="by its name",
            rich_help_panel=_STUDY,
        ),
    ] = None,
    at: Annotated[float | None, option(_STUDY, "The step to judge every run at.", "the last")] = None,
    level: Annotated[float, option(_STUDY, "The intervals' coverage.", True)] = 0.95,
    arm: Annotated[
        str, option(_RUNS, "The column of arms. Without one, the runs' names tell.", True)
    ] = "arm",
    seed: Annotated[str, option(_RUNS, "The column of seeds. '' pairs no runs.", True)] = "seed",
    step: Annotated[str, option(_RUNS, "The column of steps. '' uses none.", True)] = "step",
    pattern: Annotated[
        str | None, option(_RUNS, r"How runs are named, such as '(?P<arm>\w+)-(?P<seed>\d+)'.")
    ] = None,
    where: Annotated[
        list[str] | None, option(_RUNS, "Keep only rows with COLUMN=VALUE, or !=, <, <=, >, >=. Repeatable.")
    ] = None,
    as_json: AsJson = False,
    report: Report = None,
    force: Force = False,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    sheet: Sheet = None,
) -> None:
    """Did the curriculum's runs beat the baseline's? Judge the logs of any trainer."""

    with plain_errors():
        check_outputs(logs, force, (report, REPORT_MARK))
        study = cl.compare_runs(
            logs,
            metric=metric,
            arm=arm,
            seed=seed,
            step=step,
            curriculum=curriculum,
            baseline=baseline,
            higher_is_better=higher_is_better,
            level=level,
            at=at,
            pattern=pattern,
            where=where,
            read_options=given(
                delimiter=delimiter, decimal=decimal, encoding=encoding, header=header, sheet=sheet
            ),
        )
        print_study(study, as_json)
        write_report(study, report)
