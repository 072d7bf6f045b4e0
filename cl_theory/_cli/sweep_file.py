"""A sweep described in TOML. docs/stores.md lists the keys."""

import functools
import inspect
import tomllib
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import optax

import cl_theory as cl
from cl_theory._core import checks
from cl_theory._core.text import did_you_mean

FORMAT_VERSION = 1
MAX_BYTES = 16 << 20
_KEYS = (
    "format_version",
    "seeds",
    "store",
    "grid",
    "stages",
    "control",
    "equal_steps",
    "every",
    "solver",
    "keep_params",
    "chunk_size",
    "precision",
)
_CONTROLS = (
    "curriculum",
    "target_only",
    "sources_only",
    "pooled",
    "mixed",
    "reversed",
    "shuffled",
    "unanchored",
)
_BY_CONTROLS = ("position", "lends", "strengths", "sampler", "source")
_ARRAYS = ("x", "y", "x_test", "y_test")


class ExperimentFile:
    """A value written "$name" is that axis's value at each point of the grid."""

    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, _read(path)
        self._made: dict[str, object] = {}
        _known(self.settings, _KEYS, "the file")
        # A file that names no version is of the first, whatever the latest is.
        checks.readable_format(path, self._typed("format_version", int, 1), FORMAT_VERSION)
        stages = self._typed("stages", list, [])
        if not stages or not all(isinstance(stage, dict) for stage in stages):
            raise ValueError(f"{path} has no stages. Give each a [[stages]] table with its task, n and mu.")
        self.grid, self.precision = self._typed("grid", dict, {}), self._typed("precision", str, "float32")
        _choose(self.precision, ("float32", "float64"), "precision")
        self.seeds, self.keep_params = self._typed("seeds", int, 256), self._typed("keep_params", bool, False)
        self.chunk_size = self._typed("chunk_size", int, None)
        self.every, self._equal_steps = (
            self._typed("every", int, None),
            self._typed("equal_steps", bool, True),
        )
        store = self._typed("store", str, None)
        self.store = Path("results", path.stem) if store is None else path.parent / Path(store).expanduser()

        self._template = {
            key: self.settings[key] for key in ("stages", "control", "solver") if key in self.settings
        }
        used = set[str]()
        _filled(self._template, lambda name: used.add(_choose(name, self.grid, "axis of [grid]")))
        if unused := [name for name in self.grid if name not in used]:
            raise ValueError(
                f'No setting uses the axis {unused[0]!r}. Write "${unused[0]}" as a value, or remove it.'
            )

    def build(self, /, **point: object) -> cl.Curriculum:
        filled = _filled(self._template, point.__getitem__)
        shared = {"solver": filled["solver"]} if "solver" in filled else {}
        stages = (
            self._call(cl.Stage, shared | stage, f"stage {i}") for i, stage in enumerate(filled["stages"], 1)
        )
        curriculum, control = (
            cl.Curriculum(stages),
            _choose(filled.get("control", "curriculum"), _CONTROLS, "control"),
        )
        return (
            curriculum
            if control == "curriculum"
            else getattr(curriculum, control)(
                **(
                    {"equal_steps": self._equal_steps}
                    if control in ("target_only", "sources_only", "pooled")
                    else {}
                )
            )
        )

    def _typed(self, key: str, kind: type, default: object) -> Any:
        value = self.settings.get(key, default)
        if key in self.settings and type(value) is not kind:
            wanted = {int: "a whole number", str: "text", bool: "true or false", dict: f"a [{key}] table"}
            raise ValueError(
                f"{key} is {value!r} in {self.path}. Give {wanted.get(kind, f'[[{key}]] tables')}."
            )
        return value

    def _object(self, table: object, kinds: dict[str, Callable[..., object]], where: str) -> Any:
        """Equal tables give one object, so a file is read once and grid points can share their work."""
        if not isinstance(table, dict) or "kind" not in table:
            raise ValueError(
                f'{where} needs a table with a kind, such as {{ kind = "{next(iter(kinds))}" }}.'
            )
        make = kinds[_choose(table["kind"], kinds, f"kind for {where}")]
        if (key := repr(table)) not in self._made:
            self._made[key] = self._call(make, {name: table[name] for name in table if name != "kind"}, where)
        return self._made[key]

    def _call(self, make: Callable[..., Any], table: dict[str, Any], where: str) -> Any:
        parameters = inspect.signature(make).parameters
        named = [
            name
            for name, each in parameters.items()
            if each.kind != each.VAR_KEYWORD and name not in _BY_CONTROLS
        ]
        more = (
            inspect.signature(_optimizer(table.get("optimizer", "adam"))).parameters
            if make is _descent
            else {}
        )
        _known(table, [*named, *more], where)
        for name, each in {**more, **parameters}.items():
            if each.annotation in (bool, bool | None) and not isinstance(table.get(name, False), bool):
                raise ValueError(
                    f"In {where}: {name} is {table[name]!r}. Write true or false, without quotation marks."
                )
        if missing := [
            name
            for name in named
            if parameters[name].default is inspect.Parameter.empty and name not in table
        ]:
            raise ValueError(f"{where} has no {missing[0]!r}. Add it.")

        tasks = {
            name: getattr(cl.tasks, name)
            for name in ("GaussianMixture", "LinearRegression", "SphereRegression", "Adversarial")
        }
        nested: dict[str, dict[str, Any]] = {
            "task": tasks | {"Dataset": self._dataset, "Network": cl.tasks.Network},
            "model": {"MLP": _mlp},
            "solver": {"Exact": cl.Exact, "SGD": cl.SGD, "Descent": _descent},
            "anchor": {"Rescaled": cl.Rescaled, "Curvature": cl.Curvature},
        }
        if isinstance(table.get("mu"), dict):
            nested["mu"] = {"LeaveOneOut": cl.LeaveOneOut, "CrossValidated": cl.CrossValidated}
        arguments = {
            name: self._object(value, nested[name], f"the {name} of {where}") if name in nested else value
            for name, value in table.items()
        }
        try:
            return make(**arguments)
        except (ValueError, TypeError) as error:
            raise ValueError(f"In {where}: {error}") from None

    def _dataset(
        self,
        file: str,
        loss: str = "logistic",
        classes: int | None = None,
        held_out: float = 0.3,
        seed: int = 0,
    ) -> cl.tasks.Dataset:
        path = self.path.parent / Path(file).expanduser()
        try:
            with np.load(path, allow_pickle=False) as stored:
                x, y, *test = (stored[name] for name in _ARRAYS if name in stored or name in ("x", "y"))
        except (OSError, KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            cause = getattr(error, "strerror", None) or "it is not an .npz file with x and y"
            raise ValueError(
                f"Cannot read {path}: {cause}. Write it with numpy.savez(file, x=x, y=y)."
            ) from None
        return cl.tasks.Dataset(x, y, *test, loss=loss, classes=classes, held_out=held_out, seed=seed)


def _read(path: Path) -> dict[str, object]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} cannot be read as TOML: {error}. Correct it, and save it as UTF-8."
        ) from None


def _filled(value: object, look_up: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each, look_up) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, look_up) for each in value]
    return look_up(value[1:]) if isinstance(value, str) and value.startswith("$") else value


def _known(table: dict[str, object], keys: Collection[str], where: str) -> None:
    for key in table:
        _choose(key, keys, f"key in {where}")


def _choose(value: object, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        hint = did_you_mean(value, choices)
        raise ValueError(
            f"{value!r} is not a known {what}.{hint} Choose from: {', '.join(choices) or 'none yet'}."
        )
    return value


def _optimizer(name: object) -> Callable[..., object]:
    return getattr(
        optax, _choose(name, ("adam", "adamw", "adagrad", "lbfgs", "lion", "rmsprop", "sgd"), "optimizer")
    )


def _descent(
    optimizer: str = "adam",
    steps: int = 1000,
    batch_size: int | None = None,
    tol: float | None = None,
    radius: float | None = None,
    restarts: int = 0,
    validation: float | None = None,
    carry_state: bool = False,
    replace: bool = True,
    **settings: Any,
) -> cl.Descent:
    for name, value in settings.items():
        if not isinstance(value, int | float) and not name.endswith("dtype"):
            raise ValueError(f"{name} is {value!r}. Give a number, true or false, without quotation marks.")
        if isinstance(value, int):
            checks.whole(name, value, -(2**31))
    options: dict[str, Any] = {"batch_size": batch_size, "tol": tol, "radius": radius, "restarts": restarts}
    options |= {"validation": validation, "carry_state": carry_state, "replace": replace}
    return cl.Descent(_optimizer(optimizer), steps, **options, **settings)


def _mlp(sizes: list[int], dropout: float = 0.0, batch_norm: bool = False) -> Callable[..., object]:
    return functools.partial(cl.models.MLP, sizes, dropout=dropout, batch_norm=batch_norm)
