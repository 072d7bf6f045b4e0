"""The command that repeats a study, with every default written out."""

import csv
import io
import shlex
from typing import Any

_FLAGS = (
    *("label", "stage", "period", "order", "features", "categorical", "text", "encoder", "group", "time"),
    *("task", "loss", "metric", "hidden", "steps", "learning_rate", "n", "n_target", "level", "missing"),
    *("split", "trust"),
)


def command(settings: dict[str, Any]) -> str | None:
    """None if the study has a setting that only Python can give."""
    if settings["seeds"] != list(range(len(settings["seeds"]))) or "model" in settings:
        return None
    flags = {name: settings.get(name) for name in _FLAGS} | {"seeds": len(settings["seeds"])}
    flags |= dict.fromkeys(settings["detected"])  # The same table leads to the same findings.
    flags["features"] = flags["features"] or flags["text"]
    words = ["cl-theory", "compare", *(settings.get("files") or [settings["file"]])]
    for name, value in (flags | settings["read_options"]).items():
        if value not in (None, []):
            words += [
                f"--{name.replace('_', '-')}",
                _joined(value) if isinstance(value, list) else str(value),
            ]
    for condition in (
        *(f"{name}={value}" for name, value in settings["where"].items()),
        *settings["conditions"],
    ):
        words += ["--where", condition]
    switches = {
        "--no-standardize": not settings["standardize"],
        "--trees": settings["trees"],
        "--leave-out": settings["leave_out"],
    }
    return shlex.join(words + [switch for switch, on in switches.items() if on])


def _joined(values: list[object]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(values)
    return line.getvalue()
