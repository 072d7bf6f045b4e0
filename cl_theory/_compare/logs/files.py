"""Finding the logs in what a user gives: a DataFrame, files or folders."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from cl_theory._compare.data.files import as_table
from cl_theory._compare.data.stages import Where
from cl_theory._compare.logs import trainer_state
from cl_theory._compare.logs.log import Log, Wanted, no_metric, words
from cl_theory._compare.logs.tables import read_log

Source: TypeAlias = pd.DataFrame | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
MAX_FILES = 10_000
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")
_DOWNLOAD = re.compile(r"run-(?P<run>.+)-tag-(?P<tag>.+)")  # How TensorBoard names a chart's file.


def paths_of(source: Source) -> list[Path]:
    if isinstance(source, pd.DataFrame):
        return []
    given = [source] if isinstance(source, str | os.PathLike) else source
    if not (isinstance(given, Sequence) and given and all(isinstance(p, str | os.PathLike) for p in given)):
        raise ValueError(
            "Pass the logs as a DataFrame, or as the path of a file or a folder, or a list of paths."
        )
    return [Path(path).expanduser() for path in given]


def read(source: Source, wanted: Wanted, where: Where, options: Mapping[str, str | int]) -> Log:
    if not (paths := paths_of(source)):
        return read_log(as_table(source, **options), wanted, where)
    files = list(dict.fromkeys(Path(os.path.abspath(file)) for path in paths for file in _logs_in(path)))
    states = [file for file in files if file.name == trainer_state.NAME]
    runs = trainer_state.latest(states) if states else {file.with_suffix(""): file for file in files}
    if len(runs) > MAX_FILES:
        raise ValueError(f"There are {len(runs):,} logs, and the limit is {MAX_FILES:,}. Name fewer folders.")
    if len(states) not in (0, len(files)):
        raise ValueError("Some of these are tables, and some are a Trainer's states. Give one kind.")
    if not states and len(runs) < len(files):
        raise ValueError(
            "Two files differ only in their endings, so may hold the same runs. Name the files to use."
        )
    named = dict(zip(_names(list(runs)), runs.values(), strict=True))
    if states:
        if where:
            raise ValueError("--where chooses the rows of a table. Here, name the folders to use.")
        return trainer_state.read_states(named, wanted.metric)
    if len(files) == 1:
        return read_log(as_table(files[0], **options), wanted, where)
    return _joined(_of_metric(named, wanted.metric), wanted, where, options)


def _logs_in(path: Path) -> list[Path]:
    if not path.is_dir():
        if not path.exists():
            raise ValueError(f"There is no file or folder {path}. Check its name.")
        return [path]
    found = sorted(path.rglob(trainer_state.NAME)) or sorted(
        file for file in path.rglob("[!.]*") if file.suffix.lower() in _TABLES and file.is_file()
    )
    if not found:
        raise ValueError(
            f"{path} holds no {trainer_state.NAME} and no table. Call trainer.save_state() after training, "
            "or export the runs from your tracker as CSV."
        )
    return found


def _names(runs: list[Path]) -> list[str]:
    """Each path without the folders that all share, and without a last part that all share."""
    while len(runs) > 1 and len({run.name for run in runs}) == 1 and not re.search(r"\d", runs[0].name):
        runs = [run.parent for run in runs]
    root = os.path.commonpath([run.parent for run in runs])
    return [run.relative_to(root).as_posix() for run in runs]


def _of_metric(files: dict[str, Path], metric: str) -> dict[str, Path]:
    downloads = [match for name in files if (match := _DOWNLOAD.fullmatch(name))]
    if len(downloads) < len(files):
        return files
    if found := {each["run"]: files[each[0]] for each in downloads if words(each["tag"]) == words(metric)}:
        return found
    raise no_metric(metric, (each["tag"] for each in downloads))


def _joined(files: dict[str, Path], wanted: Wanted, where: Where, options: Mapping[str, str | int]) -> Log:
    logs = []
    for name, file in files.items():
        try:
            logs.append(read_log(as_table(file, **options), wanted, where, name))
        except ValueError as error:
            raise ValueError(f"In {file}: {error}") from None
    if len(units := sorted({log.unit for log in logs})) > 1:
        raise ValueError(f"Some files count {units[0]}, and others {units[1]}. Name one column with --step.")
    notes = list(dict.fromkeys(note for log in logs for note in log.notes))
    return Log(pd.concat([log.points for log in logs], ignore_index=True), units[0], notes)
