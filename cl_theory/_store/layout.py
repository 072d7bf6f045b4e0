"""The shape of a sweep's results."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cl_theory._core import parameters
from cl_theory.tasks._base import Task, params_like

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1
# These names are part of the stored format.
VARIABLES = (
    "error",
    "risk",
    "excess_risk",
    "gap",
    "converged",
    "stage_mu",
    "anchor_distance",
    "anchor_scale",
)
# A `…_half` is its variable on half of the test rows. These become coordinates, and so follow any selection.
CURVES, BY_SEED = ("curve", "curve_half"), ("diverged",)
HALVED = ("error", "risk", "curve")
COORDINATES = (
    *BY_SEED,
    "fixed_test_rows",
    *(f"{name}_{part}" for name in HALVED for part in ("all", "half")),
)
Arrays = dict[str, np.ndarray]


def inner_dims(name: str) -> tuple[str, ...]:
    """A variable's axes after those of the grid, as far as it has them."""
    if name == "drawn":
        return "seed", "stage", "component"
    return ("seed", "step", "task") if name in CURVES else ("seed", "stage", "feature", "output")


class Layout(NamedTuple):
    """Each axis's labels, and each variable's dtype and its shape for one point and seed.

    `coordinates` are further ones, each as its dimensions and its values.
    """

    axes: dict[str, np.ndarray]
    variables: dict[str, tuple[str, tuple[int, ...]]]
    coordinates: dict[str, tuple[list[str], Any]]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def labels(self) -> list[tuple[str, list[object]]]:
        return [(name, labels.tolist()) for name, labels in self.axes.items()]

    @property
    def bytes_a_seed(self) -> int:
        each = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in self.variables.values())
        return math.prod(self.grid) * each

    def empty(self, seeds: int) -> Arrays:
        """Arrays of shape (points, seeds, stages, ...)."""
        points = math.prod(self.grid)
        return {
            name: np.full((points, seeds, *shape), np.nan, dtype)
            if name in CURVES
            else np.zeros((points, seeds, *shape), dtype)
            for name, (dtype, shape) in self.variables.items()
        }

    def dataset(self, seeds: np.ndarray, arrays: Mapping[str, "np.ndarray | xr.Variable"]) -> "xr.Dataset":
        """`arrays` have the grid's axes in place of the points."""
        import xarray as xr

        (stages,) = self.variables["error"][1]
        labels = {name: (name, values) for name, values in self.axes.items()}
        # NetCDF 3 has no integer that holds a seed from 2³¹ on.
        wide = {"dtype": "float64", "_FillValue": None} if np.any(seeds >= 2**31) else {}
        variables = {
            name: xr.Variable((*self.axes, *inner_dims(name))[: array.ndim], array)
            for name, array in arrays.items()
        }
        carried = {name: variables.pop(name) for name in COORDINATES if name in variables}
        for name in (name for name in HALVED if f"{name}_half" in carried):
            # With the whole beside the half, a summary can follow a change of units, such as to per cent.
            carried |= {
                f"{name}_all": variables[name].copy(deep=False),
                "fixed_test_rows": xr.Variable((), True),
            }
        return xr.Dataset(
            variables,
            coords={**labels, "seed": xr.Variable("seed", seeds, encoding=wide), "stage": np.arange(stages)}
            | self.coordinates
            | carried,
            attrs={"format_version": FORMAT_VERSION},
        )


def make_layout(
    axes: dict[str, np.ndarray],
    tasks: Sequence[Task],
    stages: int,
    keep_params: bool,
    coordinates: dict[str, Any],
    by_row: bool,
    width: int,
) -> Layout:
    """`by_row` is whether any task has fixed test rows, and `width` the most tasks of a stage."""
    likes = list(map(params_like, tasks))
    dtype = np.result_type(*map(parameters.float_type, likes)).name
    variables: dict[str, tuple[str, tuple[int, ...]]] = dict.fromkeys(VARIABLES, (dtype, (stages,)))
    variables["converged"] = "bool", (stages,)
    if keep_params:
        shapes = {like.shape if parameters.is_array(like) else (parameters.count(like),) for like in likes}
        if len(shapes) > 1:
            raise ValueError(
                "The parameters' shape varies over the grid. Leave keep_params off, or split it."
            )
        variables["params"] = dtype, (stages, *shapes.pop())
    if "stage_start" in coordinates:
        variables["curve"] = dtype, (len(coordinates["step"][1]), stages)
    if width > 1:
        variables["drawn"] = dtype, (stages, width)
    variables |= {f"{name}_half": variables[name] for name in HALVED if by_row and name in variables}
    return Layout(axes, variables | {"diverged": ("bool", ())}, coordinates)
