"""A model's fields as a JSON file. docs/models.md describes the format."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from cl_theory._compare.columns import Category, Columns
from cl_theory._compare.features import Scaling
from cl_theory._compare.labels import Labels
from cl_theory._convex import hessian
from cl_theory._core.checks import readable_format
from cl_theory._core.losses import get_loss
from cl_theory._runtime.files import write_file
from cl_theory._version import __version__

FORMAT, FORMAT_VERSION = "cl-theory model", 1
MAX_BYTES = 1 << 30


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    labels, columns = fields["_labels"], fields["_columns"]
    stored = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        **{name: fields[name] for name in ("arm", "stages", "label", "chosen", "converged")},
        "labels": labels._asdict(),
        "columns": columns and columns._asdict() | {"categories": [c._asdict() for c in columns.categories]},
        "scaling": fields["_scaling"]._asdict(),
        "params": fields["_params"],
        "curvature": fields["_curvature"],
    }
    lines = (
        f"{json.dumps(name)}: {json.dumps(value, default=np.ndarray.tolist, allow_nan=False)}"
        for name, value in stored.items()
    )
    write_file(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = Path(path).expanduser()
    try:
        stored = json.loads(file.read_bytes()) if file.stat().st_size <= MAX_BYTES else None
    except OSError as error:
        raise ValueError(f"Cannot read the model {file}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{file} is not a whole cl-theory model. Pass a file that `compare --model` wrote.")
    readable_format(file, stored.get("format_version"), FORMAT_VERSION)
    try:
        return _fields(stored)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"The model {file} is damaged ({cause}). Restore a copy, or train it again."
        ) from None


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format_version"] != FORMAT_VERSION:
        raise ValueError("its format version is not one that exists")
    loss, classes = get_loss(stored["labels"]["loss"]), stored["labels"]["classes"]
    outputs = len(stored["labels"]["centre"])
    spread = (_array(stored["labels"], name, (outputs,)) for name in ("centre", "scale"))
    labels = Labels(loss.name, None if classes is None else np.array(classes), *spread)
    numbers = len(stored["scaling"]["scale"])
    scaling = Scaling(*(_array(stored["scaling"], name, (numbers,)) for name in Scaling._fields))

    columns, width = None, 1 + numbers
    if (given := stored["columns"]) is not None:
        categories = (
            Category(tuple(c["columns"]), tuple(map(tuple, c["levels"]))) for c in given["categories"]
        )
        columns = Columns(tuple(given["numbers"]), tuple(given["dates"]), tuple(categories), given["unnamed"])
        width = 1 + len(columns.names)
    if not (scaling.scale > 0).all() or (columns and len(columns.numbers) != numbers):
        raise ValueError("its scaling does not fit its columns")
    shape = (width, labels.outputs)
    side = hessian.size(loss, shape)
    return {
        "arm": str(stored["arm"]),
        "stages": tuple(stored["stages"]),
        "label": stored["label"],
        "chosen": dict(stored["chosen"]),
        "converged": bool(stored["converged"]),
        "_columns": columns,
        "_scaling": scaling,
        "_labels": labels,
        "_params": _array(stored, "params", shape),
        "_curvature": None if stored["curvature"] is None else _array(stored, "curvature", (side, side)),
    }


def _array(stored: dict[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(stored[name], float)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"{name} should be finite numbers of shape {shape}")
    return array
