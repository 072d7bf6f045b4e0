"""A sweep that keeps its results in a store, and computes only what the store lacks."""

import os
import time
import warnings

import jax
import numpy as np
import xarray as xr

from cl_theory._runtime import hosts
from cl_theory._runtime.progress import progress_bar
from cl_theory._store import manifest
from cl_theory._store.folder import Store, claim, writing
from cl_theory._store.layout import Arrays
from cl_theory._store.lazy import lazy_dataset
from cl_theory._store.writer import writer
from cl_theory._sweep.execute import execute
from cl_theory._sweep.experiment import Experiment
from cl_theory._sweep.reproduce import check_same

_LOADED_BYTES = 4 << 20  # Results up to this size come back in memory, and so outlive their folder.
_LISTING_SECONDS = 60  # A network file system may show another host's files this late.


def sweep_into_store(
    experiment: Experiment,
    digests: dict[str, str],
    seeds: np.ndarray,
    folder: str | os.PathLike[str],
    chunk_size: int | None,
    progress: bool | None,
) -> tuple[xr.Dataset, int]:
    """The results, and the number of stages that failed."""
    plan = experiment.plan

    def prepare() -> tuple[Store, np.ndarray]:
        wanted = manifest.describe(experiment.layout, digests, plan.programs, experiment.settings())
        store = claim(folder, wanted)
        check_same(experiment, store, wanted, chunk_size)
        store.scan(verify=True)
        missing = ~store.has(seeds)
        if jax.process_index() == 0 and missing.any():
            store.tidy()
            with writing(store.folder):
                manifest.note_job(store.folder, seeds, plan.programs if len(store.seeds()) else None)
        return store, missing

    store, missing = hosts.together(prepare)
    # A store of an earlier format goes on with the variables that it has.
    layout = experiment.layout._replace(variables=store.layout.variables)
    if "error_half" in experiment.layout.variables.keys() - layout.variables.keys():
        warnings.warn(
            f"The store {folder} is of an earlier format, which keeps nothing of the test rows' own noise. "
            "Its intervals cover the seeds alone. Run the sweep into a new folder for ones that cover both.",
            stacklevel=3,
        )
    # Another job may be adding files, so all processes go by the first one's view.
    missing = np.unpackbits(hosts.gather(np.packbits(missing))[0], count=len(seeds)).view(bool)
    own = hosts.own_share(seeds[missing])

    def compute() -> None:
        with writer(store) as add, progress_bar("Sweeping", len(own), progress) as advance:

            def deliver(positions: range, arrays: Arrays) -> None:
                add(own[positions.start : positions.stop], plan.failures(arrays["converged"]), arrays)

            execute(plan, layout, own, chunk_size, deliver, advance)

    hosts.together(compute)
    deadline = time.monotonic() + _LISTING_SECONDS
    while not store.has(seeds).all():
        if time.monotonic() > deadline:
            raise ValueError(
                f"This process cannot see the others' results in {folder}. Put the store on a file system "
                "that all the hosts share."
            )
        time.sleep(0.1)
        store.scan(verify=True)
    places = store.locate(seeds)
    results = lazy_dataset(layout, seeds, places)
    return results.load() if layout.bytes_a_seed * len(seeds) <= _LOADED_BYTES else results, int(
        places.failed.sum()
    )
