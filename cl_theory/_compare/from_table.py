"""`compare_table`: from a table's columns to a study."""

import contextlib
import csv
import dataclasses
import hashlib
import io
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cl_theory._compare.api import run_study
from cl_theory._compare.columns import Columns, choose_columns, crossed, parts, read_label
from cl_theory._compare.draws import MAX_WIDTH, Data, check_size
from cl_theory._compare.labels import read_labels
from cl_theory._compare.leaks import find_leaks, sample_rows
from cl_theory._compare.model import as_table
from cl_theory._compare.study import Study
from cl_theory._core.text import count

if TYPE_CHECKING:
    from cl_theory._tables import Table

_MAX_UNUSED = 100


def compare_table(
    table: Any,
    *,
    label: str,
    stage: str,
    order: Sequence[Any] | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    categorical: Sequence[str] = (),
    where: Mapping[str, Any] | None = None,
    loss: str | None = None,
    task: str | None = None,
    n: int | None = None,
    n_target: int | None = None,
    seeds: int | Iterable[int] | None = None,
    standardize: bool = True,
    level: float = 0.95,
    progress: bool | None = None,
    read_options: Mapping[str, Any] | None = None,
) -> Study:
    """`cl.compare` for a table, as `cl-theory compare` does it. Arguments not listed here are the same.

    Args:
        table: A DataFrame, or the path of a CSV, Excel or Parquet file.
        label: The column to predict.
        stage: The column that names each row's stage. `year:month` crosses two.
        order: The stages to use, the target last. None takes all, sorted.
        features: None takes all other columns. `hour:weekday` is a category for each pair of values.
        exclude: Columns to leave out of the features.
        categorical: Columns to treat as categories though they hold numbers or dates.
        where: Keep only the rows that have these values, as in `{"year": 2011}`.
        read_options: Any of `delimiter`, `decimal`, `encoding`, `header`, `sheet` and `dates`.
    """
    source, table = table, as_table(table, **(read_options or {}))
    label, stage_columns, notes, warnings = table.find(label), parts(table, stage), list[str](), list[str]()
    categorical, exclude = ([table.find(name) for name in _listed(names)] for names in (categorical, exclude))
    others = [name for name in table.names if name not in (label, *stage_columns)]
    names = [
        name
        for name in (others if features is None else _listed(features))
        if parts(table, name)[0] not in exclude or name not in table
    ]
    if label in stage_columns or any(label in parts(table, name) for name in names):
        raise ValueError(f"{label!r} is the label, so it cannot be the stage or a feature. Choose others.")
    if not names:
        raise ValueError("No column is left as a feature. Name at least one with --features.")

    rows = _matching(table, where or {}, notes)
    rows, codes, stages = _staged(table, stage_columns, rows, order, notes, warnings)
    values, labelled = read_label(table, label, rows, label in categorical or table.kind(label) == "text")
    if len(labelled) < len(rows):
        notes.append(f"Dropped {count(len(rows) - len(labelled), 'row')} with no label.")
    if not len(labelled):
        raise ValueError(f"Column {label!r} is empty in these stages. Choose another label.")
    rows, codes = labelled, codes[np.searchsorted(rows, labelled)]
    labels, y = read_labels(values, loss, task)
    if (
        labels.classes is not None
        and len(labels.classes) > 2
        and values.dtype != object
        and not (task or loss)
    ):
        notes.append(
            f"Took the {len(labels.classes)} values of {label!r} for classes. For numbers, pass --task "
            "regression."
        )

    columns = choose_columns(table, rows, names, categorical)
    _check_width(columns)
    encoded, filled = columns.read(table, rows)
    by_stage = np.split(
        np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes, minlength=len(stages)))[:-1]
    )
    data = Data(encoded, y, labels, dict(zip(stages, by_stage, strict=True)), standardize)
    unused = _unused_numbers(table, set(others) - set(columns.numbers), rows[sample_rows(len(rows))])
    warnings += find_leaks(data, columns.numbers, [each.name for each in columns.categories], unused)
    notes, table = [*table.notes, *notes, *filled], None  # A large table need not outlive its features.

    study = run_study(data, seeds, n, n_target, level, progress)
    given = {"label": label, "stage": ":".join(stage_columns), "order": stages, "features": names}
    given |= {"categorical": categorical, "where": {str(k): str(v) for k, v in (where or {}).items()}}
    settings = {**given, **study.settings, "read_options": dict(read_options or {})}
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_file():
        with Path(source).expanduser().open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        settings = {"file": Path(source).name, "sha256": digest, **settings}
        settings["command"] = _command(settings)
    changes: dict[str, Any] = {"notes": notes + study.notes, "warnings": warnings + study.warnings}
    return dataclasses.replace(study, settings=settings, _columns=columns, **changes)


def _listed(values: Any) -> list[str]:
    return [values] if isinstance(values, str) else [str(value) for value in values]


def _matching(table: "Table", where: Mapping[str, Any], notes: list[str]) -> np.ndarray:
    keep = np.ones(len(table), bool)
    for name, value in where.items():
        codes, levels, *_ = table.categories(name)
        keep &= codes == levels.index(table.level(name, value))
    if not keep.any():
        raise ValueError("No row meets all the conditions of --where. Drop one of them.")
    if not keep.all():
        notes.append(f"Left out {count(np.sum(~keep), 'row')} by --where.")
    return np.flatnonzero(keep)


def _staged(
    table: "Table",
    columns: Sequence[str],
    rows: np.ndarray,
    order: Any,
    notes: list[str],
    warnings: list[str],
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The rows of the chosen stages, each one's place in the order, and the stages' names."""
    codes, levels = crossed(table, columns, rows)
    if missing := np.sum(codes < 0):
        notes.append(f"Dropped {count(missing, 'row')} with no stage.")
    rows, codes = rows[codes >= 0], codes[codes >= 0]
    if order is not None:
        chosen = [_level(table, columns, typed) for typed in _listed(order)]
        if len(set(chosen)) < len(chosen):
            raise ValueError("The order names a stage twice. List each once, with the target last.")
    elif all(rankings := [table.ranking(name) for name in columns]):
        ranks = [{level: rank for rank, level in enumerate(ranking or ())} for ranking in rankings]
        chosen = sorted(levels, key=lambda level: list(map(dict.get, ranks, level)))
    else:
        # Stages that follow one another in the file are probably meant in that order.
        firsts = codes[np.flatnonzero(np.diff(codes, prepend=-1))]
        chosen = [levels[code] for code in firsts] if len(firsts) == len(levels) else levels
        shown = ", ".join(":".join(level) for level in chosen[:12]) + ", …" * (len(chosen) > 12)
        warnings.append(f"The stages are text, so their order is a guess: {shown}. Set it with --order.")
    if len(chosen) < 2:
        raise ValueError(
            f"There is {'one stage only' if chosen else 'no stage'} in {':'.join(columns)!r}. A curriculum "
            "needs a source and a target: choose another column, or list more stages."
        )
    check_size(0, 0, len(chosen))

    place = {level: index for index, level in enumerate(chosen)}
    codes = np.array([place.get(level, -1) for level in levels], int)[codes]
    if outside := np.sum(codes < 0):
        notes.append(f"Left out {count(outside, 'row')} of stages that are not in the order.")
    return rows[codes >= 0], codes[codes >= 0], [":".join(level) for level in chosen]


def _level(table: "Table", columns: Sequence[str], typed: str) -> tuple[str, ...]:
    values = typed.split(":", len(columns) - 1)
    if len(values) < len(columns):
        raise ValueError(
            f"The stage {typed!r} needs a value for each of {':'.join(columns)}. Join them with colons."
        )
    return tuple(map(table.level, columns, values))


def _check_width(columns: Columns) -> None:
    width = 1 + len(columns.numbers) + sum(len(each.levels) for each in columns.categories)
    widest = max(columns.categories, key=lambda each: len(each.levels), default=None)
    if width > MAX_WIDTH and widest and len(widest.levels) > width / 4:
        raise ValueError(
            f"Column {widest.name!r} has {len(widest.levels):,} different values, and the limit is "
            f"{MAX_WIDTH:,} features in all. Merge its rare values, or leave it out with --exclude."
        )
    check_size(width, 0, 0)


def _unused_numbers(table: "Table", names: set[str], rows: np.ndarray) -> dict[str, np.ndarray]:
    found = {}
    for name in [name for name in table.names if name in names][:_MAX_UNUSED]:
        with contextlib.suppress(ValueError):  # A column that is not used need not be readable.
            if table.kind(name) == "number":
                found[name] = table.numbers(name)[rows].clip(-1e100, 1e100)
    return found


def _command(settings: dict[str, Any]) -> str | None:
    """The command that repeats a study, with every default written out."""
    if settings["seeds"] != list(range(len(settings["seeds"]))):
        return None
    names = ("label", "stage", "order", "features", "categorical", "task", "loss", "n", "n_target", "level")
    flags = (
        {name: settings[name] for name in names}
        | {"seeds": len(settings["seeds"])}
        | settings["read_options"]
    )
    words = ["cl-theory", "compare", settings["file"]]
    for name, value in flags.items():
        if value not in (None, []):
            words += [
                f"--{name.replace('_', '-')}",
                _joined(value) if isinstance(value, list) else str(value),
            ]
    for name, value in settings["where"].items():
        words += ["--where", f"{name}={value}"]
    return shlex.join(words + ["--no-standardize"] * (not settings["standardize"]))


def _joined(values: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values)
    return line.getvalue()
