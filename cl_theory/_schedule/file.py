"""A schedule's JSON file. Its version covers the order of the rows too, since a run may resume from it."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from cl_theory._runtime.files import write_file

if TYPE_CHECKING:
    from cl_theory._schedule.schedule import Schedule

FORMAT, VERSION = "cl-theory schedule", 1
_FIELDS = ("shares", "steps", "batch_size", "rate_factor", "mu")


def write(schedule: "Schedule", path: str | os.PathLike[str]) -> None:
    fields = {
        "format": FORMAT,
        "version": VERSION,
        # A list, because tools that sort an object's keys would change which source is the target.
        "sources": [{"name": name, "rows": rows} for name, rows in schedule.sources.items()],
        **{name: getattr(schedule, name) for name in _FIELDS},
    }
    write_file(path, (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode())


def read(kind: type["Schedule"], path: str | os.PathLike[str]) -> "Schedule":
    try:
        fields = json.loads(Path(path).expanduser().read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}). Give a file that Schedule.save wrote.") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f"{path} is not a schedule. Give a file that Schedule.save wrote.")
    if fields.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {fields.get('version')!r}, and this release reads version {VERSION}. "
            "Upgrade cl-theory."
        )
    try:
        sources = {source["name"]: source["rows"] for source in fields["sources"]}
        return kind(sources, **{name: fields[name] for name in _FIELDS})
    except KeyError as error:
        raise ValueError(f"{path} lacks the field {error}. Add it, or save the schedule again.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid schedule: {error}") from None
