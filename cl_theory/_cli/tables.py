"""The commands for a user's own table."""

import csv
import sys
from pathlib import Path
from typing import Annotated

import typer

import cl_theory as cl
from cl_theory._cli.messages import plain_errors, remark, say
from cl_theory._cli.options import (
    OUTPUT,
    REPORT_MARK,
    AsJson,
    Dates,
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
from cl_theory._runtime.files import write_file

_COLUMNS, _ROWS, _STUDY, _MODEL = "Columns", "Rows", "The study", "The model"
TableFile = Annotated[
    Path, typer.Argument(help="A CSV, JSON Lines, Excel or Parquet file.", show_default=False)
]
ModelFile = Annotated[Path, typer.Argument(help="A model that `compare --model` saved.", show_default=False)]
Trust = Annotated[
    list[str] | None,
    option(_COLUMNS, "Columns to take as they are, though they look like a leak or a code."),
]


def compare(
    table: Annotated[
        list[Path],
        typer.Argument(
            help="A CSV, JSON Lines, Excel or Parquet file. Or one for each stage, the target last.",
            show_default=False,
        ),
    ],
    label: Annotated[str, option(_COLUMNS, "The column to predict.")],
    stage: Annotated[
        str | None, option(_COLUMNS, "The column of months, sites or levels. a:b crosses two.")
    ] = None,
    period: Annotated[
        str | None, option(_COLUMNS, "Make stages of its dates: day, week, month, quarter or year.")
    ] = None,
    order: Annotated[
        str | None, option(_COLUMNS, "Stages, with commas, the target last.", "all, in their order")
    ] = None,
    features: Annotated[
        list[str] | None,
        option(_COLUMNS, "Columns, with commas. a:b is a category for each pair.", "the rest"),
    ] = None,
    exclude: Annotated[list[str] | None, option(_COLUMNS, "Columns to leave out of the features.")] = None,
    categorical: Annotated[
        list[str] | None, option(_COLUMNS, "Columns of numbers that are categories.")
    ] = None,
    text: Annotated[list[str] | None, option(_COLUMNS, "Columns of sentences, for --encoder.")] = None,
    missing: Annotated[
        list[str] | None, option(_COLUMNS, "Codes for a missing value, such as -200, or COLUMN=CODE.")
    ] = None,
    trust: Trust = None,
    where: Annotated[
        list[str] | None, option(_ROWS, "Keep only rows with COLUMN=VALUE, or !=, <, <=, >, >=. Repeatable.")
    ] = None,
    group: Annotated[
        str | None, option(_ROWS, "The column of patients or users. None both trains and tests.")
    ] = None,
    time: Annotated[
        str | None, option(_ROWS, "The column of times. The target's latest rows are the test.")
    ] = None,
    split: Annotated[
        str,
        option(_ROWS, "auto finds subjects, dates or neighbours to keep together. random does not.", True),
    ] = "auto",
    metric: Annotated[
        str | None, option(_STUDY, "rmse, mae, error, balanced_error, auc or log_loss.", "rmse or error")
    ] = None,
    n: Annotated[int | None, option(_STUDY, "Rows to train on from each source.", "all")] = None,
    n_target: Annotated[int | None, option(_STUDY, "Rows to train on from the target.", "70%")] = None,
    seeds: Annotated[int | None, option(_STUDY, "Random splits.", "32, fewer if costly")] = None,
    task: Annotated[str | None, option(_STUDY, "regression or classification.", "by the label")] = None,
    loss: Annotated[
        str | None,
        option(_STUDY, "squared, huber, absolute, logistic, hinge, squared_hinge or softmax.", "by the task"),
    ] = None,
    standardize: Annotated[bool, option(_STUDY, "Give all columns one spread.", True)] = True,
    level: Annotated[float, option(_STUDY, "The intervals' coverage.", True)] = 0.95,
    leave_out: Annotated[
        bool, typer.Option("--leave-out", help="Show what each source adds.", rich_help_panel=_STUDY)
    ] = False,
    hidden: Annotated[str | None, option(_MODEL, "An MLP's hidden widths, such as 64,64.", "linear")] = None,
    steps: Annotated[int | None, option(_MODEL, "Its updates in each stage.", "about 30 epochs")] = None,
    learning_rate: Annotated[float | None, option(_MODEL, "Adam's.", "0.005")] = None,
    encoder: Annotated[
        str | None, option(_MODEL, "A sentence encoder on the Hugging Face hub, or its folder.")
    ] = None,
    trees: Annotated[
        bool, typer.Option("--trees", help="Add boosted trees as a yardstick.", rich_help_panel=_MODEL)
    ] = False,
    as_json: AsJson = False,
    report: Report = None,
    model: Annotated[Path | None, option(OUTPUT, "Train an arm on all rows, and save it here.")] = None,
    arm: Annotated[str | None, option(OUTPUT, "The arm to save.", "the best")] = None,
    force: Force = False,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    sheet: Sheet = None,
    dates: Dates = None,
) -> None:
    """Does training through the earlier stages help on the last one? Judge that against controls."""
    reading = given(
        delimiter=delimiter, decimal=decimal, encoding=encoding, header=header, sheet=sheet, dates=dates
    )
    from cl_theory._compare.saved.file import NEVER_UPDATED
    from cl_theory._compare.saved.model import check_arm

    with plain_errors():
        if arm is not None and check_arm(arm, loss, hidden is not None) and model is None:
            raise ValueError("--arm chooses the model to save. Say where, with --model.")
        check_outputs(table, force, (report, REPORT_MARK), (model, NEVER_UPDATED))
        cl.enable_compile_cache()
        study = cl.compare_table(
            table,
            label=label,
            stage=stage,
            order=None if order is None else _split([order]),
            features=_split(features) if features else None,
            exclude=_split(exclude),
            categorical=_split(categorical),
            where=where,
            loss=loss,
            task=task,
            n=n,
            n_target=n_target,
            seeds=seeds,
            standardize=standardize,
            level=level,
            read_options=reading,
            period=period,
            missing=[code for each in missing or [] for code in _codes(each)],
            group=group,
            time=time,
            text=_split(text),
            encoder=encoder,
            metric=metric,
            hidden=None if hidden is None else _widths(hidden),
            steps=steps,
            learning_rate=learning_rate,
            trees=trees,
            leave_out=leave_out,
            split=split,
            trust=_split(trust),
        )
        print_study(study, as_json)
        if model is not None:
            _save(study.model(arm), model, "trained on all rows")
        write_report(study, report)


def predict(
    model: ModelFile,
    table: TableFile,
    out: Annotated[Path | None, option(OUTPUT, "The CSV or .jsonl file to write.", "standard output")] = None,
    trust: Trust = None,
    force: Force = False,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    sheet: Sheet = None,
    dates: Dates = None,
) -> None:
    """Apply a saved model to a table, and write its rows with the predictions added."""
    reading = given(
        delimiter=delimiter, decimal=decimal, encoding=encoding, header=header, sheet=sheet, dates=dates
    )
    from cl_theory._tables import printable_csv, to_csv
    from cl_theory._tables.write import to_json_lines, with_decimal_points

    with plain_errors():
        check_outputs([model, table], force, (out, None))
        trained = cl.Model.load(model)._trusting(_split(trust))
        rows = trained._read(table, reading)
        scores, notes = trained._scores(rows)
        added = {f"predicted_{trained.label or 'label'}": trained._predictions(scores)}
        if trained.classes is not None and trained.loss in ("logistic", "softmax"):
            chances = trained._labels.probabilities(scores).T.astype("float32")
            added |= {
                f"probability_{name}": each for name, each in zip(trained.classes, chances, strict=True)
            }
        frame = with_decimal_points(rows)
        for name, values in added.items():
            while name in frame.columns:  # Earlier predictions stay.
                name += "_new"
            frame[name] = values
        remark(rows.notes + notes, [])
        if out is None:
            sys.stdout.buffer.write(printable_csv(to_csv(frame)))
        else:
            write_file(out, (to_json_lines if out.suffix.lower() in (".jsonl", ".ndjson") else to_csv)(frame))
            say(f"Predictions for {len(frame):,} rows are in {out}")


def update(
    model: ModelFile,
    table: TableFile,
    out: Annotated[Path, option(OUTPUT, "Where to save the new model.")],
    anchor: Annotated[
        str | None, typer.Option(help="plain, rescaled or curvature.", show_default="by the model")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The stage's name.", show_default="the file's")] = None,
    where: Annotated[
        list[str] | None,
        option(_ROWS, "Conditions as for compare, from now on. '' takes all rows.", "the model's"),
    ] = None,
    trust: Trust = None,
    force: Force = False,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    header: Header = None,
    sheet: Sheet = None,
    dates: Dates = None,
) -> None:
    """Train a saved model on one more stage, without the old rows."""
    reading = given(
        delimiter=delimiter, decimal=decimal, encoding=encoding, header=header, sheet=sheet, dates=dates
    )
    with plain_errors():
        check_outputs([model, table], force, (out, None))
        trained = cl.Model.load(model)._trusting(_split(trust))
        rows = trained._read(table, reading, labelled=True)
        cl.enable_compile_cache()
        updated, notes = trained._limited(rows, where)._updated(rows, None, anchor, name or table.stem)
        remark(rows.notes + notes, [])
        _save(updated, out, f"now of {len(updated.stages)} stages")


def _split(lists: list[str] | None) -> list[str]:
    """Names between commas. One that has a comma of its own goes in double quotes."""
    rows = csv.reader((text.replace("\n", " ") for text in lists or []), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def _codes(text: str) -> list[str]:
    """In age=999,0 both codes are for that column."""
    codes, column = [], ""
    for each in _split([text]):
        name, sign, code = each.rpartition("=")
        codes.append((column := name + sign or column) + code)
    return codes


def _widths(text: str) -> list[int]:
    if not all(width.isdecimal() for width in _split([text])):
        raise ValueError(f"--hidden is {text!r}. Give each hidden layer's width, such as 64 or 64,64.")
    return [int(width) for width in _split([text])]


def _save(model: "cl.Model", path: Path, how: str) -> None:
    model.save(path, force=True)  # The command has checked its outputs before any work.
    remark([], ["The model's solver stopped short of its tolerance."] * (not model.converged))
    say(f"The {model.arm} model, {how}, is in {path}")
