"""From a table's columns to a study's data."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cl_theory._compare.data import stages
from cl_theory._compare.data.clues import Clue, feature_clues
from cl_theory._compare.data.columns import (
    LARGEST,
    Columns,
    choose_columns,
    crossed,
    parts,
    read_label,
    read_ties,
)
from cl_theory._compare.data.dependence import allow_for_dependence
from cl_theory._compare.data.features import Features
from cl_theory._compare.data.files import Files, as_table
from cl_theory._compare.data.labels import read_labels
from cl_theory._compare.data.leaks import check_leaks
from cl_theory._compare.data.metrics import MetricChoice
from cl_theory._compare.data.missing import (
    Codes,
    doubtful_codes,
    find_codes,
    read_codes,
    spelt,
    spelt_codes,
    taken_for_missing,
)
from cl_theory._compare.data.splits import MAX_WIDTH, Data, Prepared, check_size, fewest_rows
from cl_theory._compare.data.text import embed, find_encoder
from cl_theory._core.text import count, listed

if TYPE_CHECKING:
    from cl_theory._tables import Table

_MAX_UNUSED = 100


class Wanted(NamedTuple):
    """The arguments of `compare_table` that say what to take from the table."""

    label: str
    stage: str | None
    period: str | None
    order: Iterable[object] | None
    where: stages.Where
    features: Sequence[str] | None
    exclude: Sequence[str]
    categorical: Sequence[str]
    text: Sequence[str] | None
    encoder: str | os.PathLike[str] | None
    missing: Codes
    group: str | None
    time: str | None
    loss: str | None
    task: str | None
    metric: MetricChoice
    standardize: bool
    split: str
    trust: Sequence[str]


def prepare_table(
    source: object, wanted: Wanted, reading: Mapping[str, str | int]
) -> tuple[Prepared, Columns]:
    """Columns of text are left to `with_text`."""
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if wanted.stage is None and len(sources) < 2:
        raise ValueError("Name the column of the stages with --stage, or give a file for each stage.")
    table: Any = Files(sources, **reading) if sources[1:] else as_table(sources[0], **reading)
    notes, warnings = list[str](), list[str]()
    label, staging = table.find(wanted.label), () if wanted.stage is None else parts(table, wanted.stage)
    group, time = (name and ":".join(parts(table, name)) for name in (wanted.group, wanted.time))
    categorical, texts, trust = (
        [table.find(name) for name in listed(names)]
        for names in (wanted.categorical, wanted.text, wanted.trust)
    )
    names = _feature_names(table, wanted, label, staging, {group, time, *texts})
    codes = read_codes(table, wanted.missing)
    blanked = {name: table.blank(name, own) for name, own in codes.items()}
    if any(blanked.values()):
        notes.append(f"Took {count(sum(blanked.values()), 'cell')} for missing, by --missing.")
    elif codes:
        warnings.append("No cell holds a code of --missing. Check how the code is written.")

    conditions = stages.read_conditions(table, wanted.where)
    numeric = [
        name for name in (label, *names) if name in table and table.find(name) not in (*categorical, *trust)
    ]
    for name, own in _blank_codes(table, numeric, stages.matching(table, conditions, []), notes).items():
        codes[name] = (*codes.get(name, ()), *own)
    staged = _stages(table, wanted, staging, stages.matching(table, conditions, notes), notes)
    text_label = label in categorical or table.kind(label) == "text"
    staged = _keep(staged, read_label(table, label, staged.rows, text_label)[1], "label", label, notes)
    if (groups := read_ties(table, group, None, staged.rows)[0]) is not None:
        staged = _keep(staged, staged.rows[groups >= 0], "group", group, notes)
    if (times := read_ties(table, None, time, staged.rows)[1]) is not None:
        staged = _keep(staged, staged.rows[~np.isnan(times)], "time", time, notes)
    rows, values = staged.rows, read_label(table, label, staged.rows, text_label)[0]
    labels, y = read_labels(values, wanted.loss, wanted.task, wanted.metric)
    guessed = values.dtype != object and not (wanted.task or wanted.loss or wanted.metric)
    if labels.classes is not None and len(labels.classes) > 2 and guessed:
        notes.append(
            f"Took the {len(labels.classes)} values of {label!r} for classes. For numbers, pass --task "
            "regression."
        )

    if any("=" not in code for code in spelt_codes(wanted.missing)):
        warnings += [
            f"--missing also emptied {count(blanked[name], 'cell')} of {name!r}. If that was a real class or "
            "stage, give the code as COLUMN=CODE."
            for name in (*staging, *[label] * (labels.classes is not None))
            if blanked[name]
        ]
    columns = choose_columns(table, rows, names, categorical)
    _check_width(columns)
    used = {label, *texts, *(part for name in names for part in parts(table, name))}
    columns = columns._replace(
        missing=tuple(pair for pair in codes.items() if pair[0] in used),
        where=tuple((table.find(name), sign, value) for name, sign, value in conditions),
    )
    features, filled = columns.read(table, rows)
    ends = np.cumsum(np.bincount(staged.codes, minlength=len(staged.names)))[:-1]
    by_stage = dict(zip(staged.names, np.split(np.argsort(staged.codes, kind="stable"), ends), strict=True))
    data = Data(features, y, labels, by_stage, wanted.standardize, *read_ties(table, group, time, rows))
    notes = [*table.notes, *notes, *filled]
    clues = column_clues(columns, features)
    numbers = {label: y[:, 0]} if labels.classes is None else {}
    numbers |= {clue.name: clue.values for clue in clues if clue.kind == "number"}
    warnings += doubtful_codes({name: x for name, x in numbers.items() if name not in trust})
    clues += _unused_clues(table, rows, {label, *texts, *(clue.name for clue in clues)}, staging)
    warnings += check_leaks(data, clues, trust, "Leave that out with --exclude.")

    settings = _files(sources) | {
        "label": label,
        "stage": ":".join(staging) or None,
        "period": wanted.period,
        "order": staged.names,
        "features": names,
        "categorical": categorical,
        "where": {name: value for name, sign, value in conditions if sign == "="},
        "conditions": ["".join(each) for each in conditions if each.sign != "="],
        "missing": spelt_codes(wanted.missing),
        "group": group,
        "time": time,
        "trust": trust,
        "read_options": dict(reading),
    }
    sentences = {name: np.array(table.text(name), object)[rows] for name in texts}
    prepared = allow_for_dependence(
        Prepared(data, notes, warnings, [], settings, sentences), clues, wanted.split
    )
    ties = {key: prepared.settings[key] for key in ("group", "time")}
    detected = tuple(name for key, name in ties.items() if key in prepared.settings["detected"])
    return prepared, columns._replace(**ties, detected=detected)


def column_clues(columns: Columns, features: Features) -> list[Clue]:
    return feature_clues(features, columns.numbers, [each.name for each in columns.categories], columns.dates)


def with_text(
    prepared: Prepared, columns: Columns, name: str | os.PathLike[str], progress: bool | None
) -> tuple[Prepared, Columns]:
    """Embedding is slow, so it waits until all else has been checked."""
    encoder, features = find_encoder(name), prepared.data.features
    vectors = [embed(encoder, sentences, progress) for sentences in prepared.texts.values()]
    features = features._replace(numbers=np.hstack([features.numbers, *vectors]))
    empty = [
        f"Filled in {count(gaps, 'row')} with no text in {column!r}."
        for column, each in zip(prepared.texts, vectors, strict=True)
        if (gaps := np.isnan(each[:, 0]).sum())
    ]
    settings = {"text": list(prepared.texts), "encoder": encoder.name, "encoder_revision": encoder.revision}
    prepared = prepared._replace(
        data=prepared.data._replace(features=features),
        notes=prepared.notes + empty,
        settings=prepared.settings | settings,
    )
    return prepared, columns._replace(
        texts=tuple(prepared.texts), encoder=encoder, dimensions=vectors[0].shape[1]
    )


def _feature_names(
    table: Any, wanted: Wanted, label: str, staging: Sequence[str], taken: set[str | None]
) -> list[str]:
    if bool(listed(wanted.text)) != (wanted.encoder is not None):
        raise ValueError(
            "--text and --encoder belong together. Name the column, and an encoder such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        )
    exclude = [table.find(name) for name in listed(wanted.exclude)]
    if isinstance(table, Files):
        table.check_columns(exclude if wanted.features is None else None)
    others = [name for name in table.names if name not in (label, *staging, *taken)]
    texts = [table.find(name) for name in listed(wanted.text)]
    names = [
        name
        for name in (others if wanted.features is None else listed(wanted.features))
        if name not in table or table.find(name) not in (*exclude, *texts)
    ]
    if label in staging or any(label in parts(table, name) for name in (*names, *taken) if name):
        raise ValueError(
            f"{label!r} is the label, so it cannot be the stage, the group, the time or a feature. "
            "Choose others."
        )
    if not names and not texts:
        raise ValueError("No column is left as a feature. Name at least one with --features.")
    return names


def _blank_codes(
    table: "Table", names: Sequence[str], rows: np.ndarray, notes: list[str]
) -> dict[str, list[str]]:
    """Empty the cells that clearly hold a code for a missing value, and give those codes by column."""
    found = {
        table.find(name): find_codes(table.numbers(name)[rows])
        for name in names
        if table.kind(name) == "number"
    }
    notes += taken_for_missing(found)
    codes = {name: list(map(spelt, own)) for name, own in found.items() if own}
    for name, own in codes.items():
        table.blank(name, own)
    return codes


def _stages(
    table: Any,
    wanted: Wanted,
    columns: Sequence[str],
    rows: np.ndarray,
    notes: list[str],
) -> stages.Staged:
    order = None if wanted.order is None else listed(wanted.order)
    if wanted.period is not None:
        return stages.by_period(table, columns, str(wanted.period).lower(), rows, order, notes)
    if columns:
        return stages.by_columns(table, columns, rows, order, notes)
    return stages.by_name("the files", rows, table.of_row[rows], table.titles, order, notes)


def _keep(
    staged: stages.Staged, rows: np.ndarray, what: str, column: str | None, notes: list[str]
) -> stages.Staged:
    """Only these rows, which have a label, a group or a time."""
    if not len(rows):
        raise ValueError(f"Column {column!r} is empty in these stages. Choose another {what}.")
    if len(rows) < len(staged.rows):
        notes.append(f"Dropped {count(len(staged.rows) - len(rows), 'row')} with no {what}.")
    codes = staged.codes[np.searchsorted(staged.rows, rows)]
    counts = (np.bincount(each, minlength=len(staged.names)) for each in (staged.codes, codes))
    for name, before, after in zip(staged.names, *counts, strict=True):
        if after < min(before, fewest := fewest_rows(name == staged.names[-1], None)):
            raise ValueError(
                f"Stage {name!r} has too few rows, because the {what} {column!r} is missing in "
                f"{before - after:,} of its {before:,}, and it needs {fewest}. Fill those in, or leave the "
                "stage out with --order or --where."
            )
    return stages.Staged(rows, codes, staged.names)


def _check_width(columns: Columns) -> None:
    width = 1 + len(columns.numbers) + sum(len(each.levels) for each in columns.categories)
    widest = max(columns.categories, key=lambda each: len(each.levels), default=None)
    if width > MAX_WIDTH and widest and len(widest.levels) > width / 4:
        raise ValueError(
            f"Column {widest.name!r} has {len(widest.levels):,} different values, and the limit is "
            f"{MAX_WIDTH:,} features in all. Merge its rare values, or leave it out with --exclude."
        )
    check_size(width, 0, 0)


def _unused_clues(table: "Table", rows: np.ndarray, used: set[str], staging: Sequence[str]) -> list[Clue]:
    clues = []
    for name in [name for name in table.names if name not in used][:_MAX_UNUSED]:
        with contextlib.suppress(ValueError):  # A column that is not used need not be readable.
            if (kind := table.kind(name)) == "date" or (kind == "number" and name not in staging):
                clues.append(Clue(name, table.numbers(name)[rows].clip(-LARGEST, LARGEST), kind, False))
            elif name not in staging and len(set(table.text(name))) < 0.9 * len(table):
                codes = crossed(table, [name], rows)[0]
                clues.append(Clue(name, np.where(codes < 0, np.nan, codes), kind, False))
    return clues


def _files(sources: Sequence[Any]) -> dict[str, Any]:
    """Their names and checksums, if all are files."""
    if not all(isinstance(each, str | os.PathLike) and Path(each).expanduser().is_file() for each in sources):
        return {}
    digests = []
    for source in sources:
        with Path(source).expanduser().open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    if sources[1:]:
        distinct = len({Path(each).name for each in sources}) == len(sources)
        return {
            "files": [Path(each).name for each in sources] if distinct else list(map(str, sources)),
            "sha256": digests,
        }
    return {"file": Path(sources[0]).name, "sha256": digests[0]}
