"""`sweep`: from a builder and a grid to a labelled Dataset."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from cl_theory._core import checks
from cl_theory._core.checks import read_seeds
from cl_theory._core.parameters import Params
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.prepare import Sharing
from cl_theory._runtime import hosts
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._store.layout import Arrays
from cl_theory._sweep.experiment import Experiment, compute, make_experiment

if TYPE_CHECKING:
    import xarray as xr

# A sweep repeats each program many times, so it accepts less padding than a single run does.
SHARING = Sharing(1.5, 1 / 8)


class ConvergenceWarning(UserWarning):
    """Some stages of a sweep did not converge. Their results are kept, and marked in `converged`.

    Example:
        >>> import warnings
        >>> stage = cl.Stage(cl.tasks.LinearRegression(jnp.array([1.0, 0.0])), n=30)
        >>> with warnings.catch_warnings(action="error", category=cl.ConvergenceWarning):
        ...     print(cl.sweep(cl.Curriculum([stage]), seeds=8)["converged"].values.all())
        True
    """


def sweep(
    build: Callable[..., Curriculum] | Curriculum,
    grid: Mapping[str, Iterable[object]] | None = None,
    seeds: int | Iterable[int] = 256,
    *,
    store: str | os.PathLike[str] | None = None,
    solver: AnySolver | None = None,
    init: Params | None = None,
    keep_params: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
    every: int | None = None,
) -> "xr.Dataset":
    """Run a curriculum at every point of a grid, for every seed.

    Seed s is `cl.run` with `jax.random.key(s)`, to the solver's tolerance. So all points see the same
    draws, and a seed's result does not depend on the chunk size or on the other seeds.

    The seeds are shared among all devices, and among all processes after `cl.connect` or
    `jax.distributed.initialize`. Every process must then make the same call, and each gets all the results.

    Args:
        build: Takes one keyword for each axis and returns a Curriculum. It gets plain Python values, so
            it may branch on them and set n or the number of stages. With no grid, pass a Curriculum.
        grid: The values along each axis.
        seeds: A count, for the seeds 0, 1, …, or the seeds themselves.
        store: A folder that keeps finished seeds. The same call again computes only what is missing, and
            one with other settings is refused. Large results then come back lazily.
        solver: As in `cl.run`.
        init: As in `cl.run`.
        keep_params: Also return each stage's parameters, as `params`. A pytree's are laid end to end,
            as by `jax.flatten_util.ravel_pytree`.
        chunk_size: Seeds vectorised together on each device. None fits a CPU's cache or an accelerator's
            memory. It is halved if the memory runs out.
        progress: Whether to draw a progress bar. None does so for long work in a terminal or notebook.
        every: Also return `curve`: the error on every stage's `task` after each so many updates and after
            the last, as `cl.train` gives it. A shorter run is padded with NaN.

    Returns:
        `error`, `risk`, `excess_risk`, `gap`, `converged`, `stage_mu`, `anchor_distance` and
        `anchor_scale`, as in `cl.Result`, over the grid's axes, `seed` and `stage`. A shorter curriculum
        repeats its last stage's results to the end. With a mixture there is `drawn` too, over `component`.
        Further coordinates tell `cl.summarize` which runs diverged, and how noisy the test rows are.

    Example:
        >>> task = cl.tasks.LinearRegression(jnp.array([1.0, 0.0]))
        >>> build = lambda mu: cl.Curriculum([cl.Stage(task, n=30, mu=mu)])
        >>> dict(cl.sweep(build, grid={"mu": [0.1, 1.0]}, seeds=8)["error"].sizes)
        {'mu': 2, 'seed': 8, 'stage': 1}
    """

    def prepare() -> tuple[np.ndarray, Experiment]:
        if chunk_size is not None:
            checks.whole("chunk_size", chunk_size, 1)
        if store is not None:
            checks.folder("store", store)
        chosen, experiment = (
            read_seeds(seeds),
            make_experiment(build, grid, solver, init, keep_params, SHARING, every),
        )
        if store is None:
            return chosen, experiment
        from cl_theory._sweep.reproduce import programs  # It loads xarray.

        return chosen, experiment._replace(plan=experiment.plan._replace(programs=programs(experiment.plan)))

    hosts.meet()
    chosen, experiment = hosts.together(prepare)
    digests = experiment.digests() if store is not None or jax.process_count() > 1 else {}
    if jax.process_count() > 1:
        _check_all_agree(repr((digests, store is None)).encode() + chosen.tobytes())
    if store is None:
        arrays = hosts.together(lambda: compute(experiment, hosts.own_share(chosen), chunk_size, progress))
        arrays = {name: hosts.joined_shares(array, len(chosen), axis=1) for name, array in arrays.items()}
        results, failed = (
            labelled(experiment, chosen, arrays),
            experiment.plan.failures(arrays["converged"]).sum(),
        )
    else:
        from cl_theory._sweep.durable import sweep_into_store  # It loads xarray.

        results, failed = sweep_into_store(experiment, digests, chosen, store, chunk_size, progress)
    if failed:
        warnings.warn(
            f"{failed:,} of {results['converged'].size:,} stages did not converge; `converged` marks them. "
            "With Exact, standardise the features, raise mu or enable float64. Otherwise training diverged, "
            "a network collapsed to one class, or a sampler mostly kept no row.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return results


def labelled(experiment: Experiment, seeds: np.ndarray, arrays: Arrays) -> "xr.Dataset":
    layout = experiment.layout
    return layout.dataset(seeds, {name: a.reshape(*layout.grid, *a.shape[1:]) for name, a in arrays.items()})


def _check_all_agree(description: bytes) -> None:
    digests = hosts.gather(np.frombuffer(hashlib.sha256(description).digest(), np.uint8))
    if (other := (digests != digests[0]).any(axis=1)).any():
        raise ValueError(
            f"Process {other.argmax()} was given another sweep than process 0. Give every process the same "
            "grid, seeds, data and store."
        )
