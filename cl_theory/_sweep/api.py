"""`sweep`: from a builder and a grid to a labelled Dataset."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from cl_theory import _checks, _weights
from cl_theory._curriculum.stage import Curriculum
from cl_theory._curriculum.step import Outcome
from cl_theory._solvers.base import Solver
from cl_theory._sweep.execute import default_chunk_size, execute
from cl_theory._sweep.grid import build_points, read_axes, read_seeds
from cl_theory._sweep.plan import make_plan
from cl_theory._weights import Params
from cl_theory.tasks._base import params_like

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1
MAX_RESULT_BYTES = 16 << 30
# A sweep repeats each program many times, so it accepts less padding than a single run does.
_WASTE = 1.5


class ConvergenceWarning(UserWarning):
    """Some stages of a sweep did not converge. Their results are kept, and marked in `converged`."""


def sweep(
    build: Callable[..., Curriculum] | Curriculum,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Iterable[int] = 256,
    *,
    solver: Solver | None = None,
    init: Params | None = None,
    keep_params: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> "xr.Dataset":
    """Run a curriculum at every point of a grid, for every seed.

    Seed s is `cl.run` with `jax.random.key(s)`, to the solver's tolerance. So all points see the same
    draws, and a seed's result does not depend on the chunk size or on the other seeds.

    Args:
        build: Takes one keyword for each axis and returns a Curriculum. It gets plain Python values, so
            it may branch on them and set n or the number of stages. With no grid, pass a Curriculum.
        grid: The values along each axis.
        seeds: A count, for the seeds 0, 1, …, or the seeds themselves.
        solver: As in `cl.run`.
        init: As in `cl.run`.
        keep_params: Also return each stage's parameters, as `params`. A pytree's are laid end to end,
            as by `jax.flatten_util.ravel_pytree`.
        chunk_size: Seeds vectorised together. None fits the cache and the memory.
        progress: Whether to draw a progress bar. None does so for long work in a terminal or notebook.

    Returns:
        `error`, `risk`, `excess_risk`, `gap`, `converged`, `stage_mu`, `anchor_distance` and
        `anchor_scale`, as in `cl.Result`, over the grid's axes, `seed` and `stage`. A shorter curriculum
        repeats its last stage's results to the end.

    Example:
        >>> task = cl.tasks.GaussianMixture(dim=10)
        >>> build = lambda mu: cl.Curriculum([cl.Stage(task, n=20, mu=mu)])
        >>> dict(cl.sweep(build, grid={"mu": [0.1, 1.0]}, seeds=8)["error"].sizes)
        {'mu': 2, 'seed': 8, 'stage': 1}
    """
    results, failed = run_sweep(build, grid, seeds, solver, init, keep_params, chunk_size, progress, _WASTE)
    if failed:
        warnings.warn(
            f"{failed:,} of {results['converged'].size:,} stages did not converge; `converged` marks them. "
            "With Exact, standardise the features, raise mu or enable float64. Otherwise tune the step size.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return results


def run_sweep(
    build: Any,
    grid: Any,
    seeds: Any,
    solver: Solver | None,
    init: Any,
    keep_params: bool,
    chunk_size: int | None,
    progress: bool | None,
    waste: float,
) -> tuple["xr.Dataset", int]:
    """The results, and the number of stages that failed."""
    # Imported here to keep `import cl_theory` light.
    import xarray as xr

    from cl_theory._progress import progress_bar

    axes, seed_values = read_axes(grid), read_seeds(seeds)
    if chunk_size is not None:
        chunk_size = min(_checks.whole("chunk_size", chunk_size, 1), len(seed_values))
    curricula = build_points(build, axes)
    plan = make_plan(curricula, solver, waste, init)

    sizes = {name: len(axis.values) for name, axis in axes.items()}
    shape = (math.prod(sizes.values()), len(seed_values), len(plan.levels))
    results = _allocate(shape, {_stored_like(params_like(task)) for task in plan.roots}, keep_params)
    with progress_bar("Sweeping", len(seed_values) * len(plan.jobs()), progress) as advance:
        execute(plan, seed_values, chunk_size or default_chunk_size(plan), results, advance)

    failed = 0
    for point, curriculum in enumerate(curricula):
        failed += int(np.count_nonzero(~results["converged"][point, :, : len(curriculum)]))
        for array in results.values():
            array[point, :, len(curriculum) :] = array[point, :, len(curriculum) - 1, None]

    dims = (*axes, "seed", "stage", "feature", "output")
    shaped = {name: array.reshape(*sizes.values(), *array.shape[1:]) for name, array in results.items()}
    labels = {name: (name, axis.labels) for name, axis in axes.items()}
    dataset = xr.Dataset(
        {name: (dims[: array.ndim], array) for name, array in shaped.items()},
        coords={**labels, "seed": seed_values, "stage": np.arange(len(plan.levels))},
        attrs={"format_version": FORMAT_VERSION},
    )
    return dataset, failed


def _stored_like(like: Params) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        like.shape if _weights.is_array(like) else (_weights.count(like),), _weights.float_type(like)
    )


def _allocate(shape: tuple[int, ...], params: set[Any], keep_params: bool) -> dict[str, np.ndarray]:
    dtype = np.result_type(*(like.dtype for like in params))
    layout: dict[str, Any] = dict.fromkeys(Outcome._fields[1:], (shape, dtype))
    layout["converged"] = shape, np.dtype(bool)
    if keep_params:
        if len(params) > 1:
            raise ValueError(
                "The parameters' shape varies over the grid. Leave keep_params off, or split it."
            )
        layout["params"] = shape + params.pop().shape, dtype
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"The results would take {size / 2**30:,.0f} GiB, and the limit is {MAX_RESULT_BYTES >> 30}. "
            "Sweep ranges of seeds one at a time, with seeds=range(start, stop)."
        )
    return {name: np.empty(*spec) for name, spec in layout.items()}
