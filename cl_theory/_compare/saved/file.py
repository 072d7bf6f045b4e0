"""A model's fields as a JSON file. docs/models.md describes the format."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cl_theory._compare.data.columns import Category, Columns
from cl_theory._compare.data.features import Scaling, float_type
from cl_theory._compare.data.labels import Labels
from cl_theory._compare.data.metrics import METRICS
from cl_theory._compare.data.missing import Ranges
from cl_theory._compare.data.splits import MAX_WIDTH
from cl_theory._compare.data.text import Encoder
from cl_theory._compare.tables.neural import Neural, Weights, make_task, read_network
from cl_theory._convex import hessian
from cl_theory._core.checks import readable_format, whole
from cl_theory._core.losses import get_loss
from cl_theory._runtime.files import write_file
from cl_theory._version import __version__

FORMAT, FORMAT_VERSION = "cl-theory model", 3
MAX_BYTES = 1 << 30
# What is near the start of a model that a study could train again. Before version 3, no file says so.
NEVER_UPDATED = f'"format": "{FORMAT}",\n"updates": 0,'.encode()
_USUAL_REACH = 5  # In standard deviations: the range that a file without its ranges is given.


def write(path: str | os.PathLike[str], fields: dict[str, Any]) -> None:
    labels, columns, neural = fields["_labels"], fields["_columns"], fields["_neural"]
    if columns is not None:
        nested = {"categories": [each._asdict() for each in columns.categories]}
        columns = columns._asdict() | nested | {"encoder": columns.encoder and columns.encoder._asdict()}
    stored = {
        "format": FORMAT,
        "updates": fields["updates"],
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        **{name: fields[name] for name in ("arm", "stages", "label", "chosen", "converged")},
        "labels": labels._asdict() | {"metric": labels.metric.name if labels.metric.task else None},
        "columns": columns,
        "scaling": fields["_scaling"]._asdict(),
        "ranges": fields["_ranges"] and fields["_ranges"]._asdict(),
        "network": neural and {name: getattr(neural, name) for name in ("hidden", "steps", "learning_rate")},
        "params": fields["_params"] if neural is None else _by_path(fields["_params"]),
        "curvature": fields["_curvature"],
    }
    lines = (
        f"{json.dumps(name)}: {json.dumps(value, default=np.ndarray.tolist, allow_nan=False)}"
        for name, value in stored.items()
    )
    write_file(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def check_replaceable(path: str | os.PathLike[str], stages: tuple[str, ...], updates: int | None) -> None:
    """A file that has learnt from stages which this model lacks may be all that is left of their rows."""
    try:
        stored = _load(Path(path).expanduser())
        held = tuple(stored["stages"])
    except (ValueError, KeyError, TypeError):
        return
    if (
        stored.get("updates") is None
    ):  # In an old file, only a longer list of the same stages shows an update.
        lost = len(held) > len(stages) and held[: len(stages)] == stages
    else:
        lost = stored["updates"] != 0 and (held != stages[: len(held)] or updates == 0)
    if lost:
        raise ValueError(
            f"The model {path} has been updated, last with the stage {held[-1]!r}, and this one has not. "
            "Choose another name, or pass force=True to replace it."
        )


def _load(file: Path) -> dict[str, Any]:
    try:
        stored = json.loads(file.read_bytes()) if file.stat().st_size <= MAX_BYTES else None
    except OSError as error:
        raise ValueError(f"Cannot read the model {file}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{file} is not a whole cl-theory model. Pass a file that `compare --model` wrote.")
    return stored


def read(path: str | os.PathLike[str], model: object = None) -> dict[str, Any]:
    stored = _load(file := Path(path).expanduser())
    readable_format(file, stored.get("format_version"), FORMAT_VERSION)
    own = isinstance(network := stored.get("network"), dict) and network.get("hidden") is None
    if own and model is None:
        raise ValueError(
            f"{file} holds the weights of your own Flax model, and no code. Load it in Python, with "
            "cl.Model.load(path, model=) and the model that it was trained with."
        )
    if model is not None and not own:
        raise ValueError(f"{file} was not trained with a model of your own. Leave model out.")
    try:
        return _fields(stored, model)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        fault = "is damaged, or was trained with another model" if own else "is damaged"
        raise ValueError(f"The model {file} {fault} ({cause}). Restore a copy, or train it again.") from None


def _fields(stored: dict[str, Any], model: object) -> dict[str, Any]:
    """Version 1 lacks the metric, the network, and the columns' later keys. Version 2 lacks the ranges."""
    if stored["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError("its format version is not one that exists")
    loss, classes = get_loss(stored["labels"]["loss"]), stored["labels"]["classes"]
    outputs = len(stored["labels"]["centre"])
    centre, scale = (_array(stored["labels"], name, (outputs,)) for name in ("centre", "scale"))
    usual = "rmse" if classes is None else "error"
    name = stored["labels"].get("metric", usual)
    metric = METRICS[name] if name else METRICS[usual]._replace(task=None)  # A user's own is not stored.
    labels = Labels(loss.name, None if classes is None else np.array(classes), centre, scale, metric)
    numbers = len(stored["scaling"]["scale"])
    scaling = Scaling(*(_array(stored["scaling"], name, (numbers,)) for name in Scaling._fields))

    columns = None if stored["columns"] is None else _columns(stored["columns"])
    if not (scaling.scale > 0).all() or (columns and len(columns.scaled) != numbers):
        raise ValueError("its scaling does not fit its columns")
    shape, neural = (1 + (len(columns.names) if columns else numbers), labels.outputs), None
    side = hessian.size(loss, shape)
    if (network := stored.get("network")) is not None:
        neural = read_network(network["hidden"], model, network["steps"], network["learning_rate"], ())
    return {
        "arm": str(stored["arm"]),
        "stages": tuple(stored["stages"]),
        "label": stored["label"],
        "chosen": dict(stored["chosen"]),
        "converged": bool(stored["converged"]),
        "updates": None if stored.get("updates") is None else whole("updates", stored["updates"], 0),
        "_ranges": _ranges(stored, scaling, labels),
        "_columns": columns,
        "_scaling": scaling,
        "_labels": labels,
        "_neural": neural,
        "_params": _array(stored, "params", shape)
        if neural is None
        else _weights(stored, neural, labels, shape),
        "_curvature": None if stored["curvature"] is None else _array(stored, "curvature", (side, side)),
    }


def _columns(given: dict[str, Any]) -> Columns:
    return Columns(
        tuple(given["numbers"]),
        tuple(given["dates"]),
        tuple(Category(tuple(c["columns"]), tuple(map(tuple, c["levels"]))) for c in given["categories"]),
        given["unnamed"],
        tuple(given.get("texts", ())),
        Encoder(**given["encoder"]) if given.get("texts") else None,
        whole("dimensions", given.get("dimensions", 0), 0, MAX_WIDTH),
        tuple((name, tuple(codes)) for name, codes in given.get("missing", ())),
        given.get("group"),
        given.get("time"),
        tuple(given.get("detected", ())),
        tuple((name, sign, value) for name, sign, value in given.get("where", ())),
    )


def _ranges(stored: dict[str, Any], scaling: Scaling, labels: Labels) -> Ranges | None:
    if "ranges" not in stored:
        label = (labels.centre[0], labels.scale[0]) if labels.classes is None else (0, 0)
        centre, reach = np.r_[scaling.centre, label[0]], _USUAL_REACH * np.r_[scaling.scale, label[1]]
        return Ranges(centre - reach, centre + reach)
    if (given := stored["ranges"]) is None:
        return None
    low, high = (_array(given, name, (len(scaling.scale) + 1,)) for name in ("low", "high"))
    codes = tuple((int(place), float(code)) for place, code in given["codes"])
    return Ranges(low, high, codes, tuple(given["trusted"]))


def _by_path(weights: Weights) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(weights)
    }


def _weights(stored: dict[str, Any], neural: Neural, labels: Labels, shape: tuple[int, int]) -> Weights:
    variables = jax.eval_shape(make_task(neural, labels, shape[0] - 1).init, jax.random.key(0))
    like = Weights(variables, np.zeros(shape[1], float_type()))
    if extra := stored["params"].keys() - _by_path(like).keys():
        raise ValueError(f"the network has no place for {min(extra)}")
    leaves = [
        _array(stored["params"], name, leaf.shape).astype(leaf.dtype) for name, leaf in _by_path(like).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _array(stored: dict[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(stored[name], float)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"{name} should be finite numbers of shape {shape}")
    return array
