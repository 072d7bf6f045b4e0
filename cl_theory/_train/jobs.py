"""Many short runs, shared among cores, devices and processes, each kept in a store once it has ended."""

import contextlib
import json
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from cl_theory._core import checks
from cl_theory._core.parameters import Params
from cl_theory._curriculum.step import Step
from cl_theory._runtime import hosts
from cl_theory._runtime.checkpoints import Checkpoints
from cl_theory._runtime.pool import Workers
from cl_theory._train import probes
from cl_theory._train.stage_run import started
from cl_theory.tasks._base import frozen_in, params_like

Record = dict[str, list]  # What a run leaves, as JSON holds it. Its keys are part of the stored format.


class Job(NamedTuple):
    """`run` takes the device to run on. `name` is the record's path in a store."""

    name: str
    run: Callable[[jax.Device | None], Record]


class Jobs(NamedTuple):
    """`code` tells compiled programs apart once a user's code has changed."""

    workers: Workers
    code: Hashable = ""
    store: Checkpoints | None = None

    def all(self, jobs: Sequence[Job], done: Callable[[int, Record], None]) -> list[Record]:
        """`done` hears of this process's own runs by their places, in this thread."""

        def local() -> list[Record]:
            own, records = hosts.own_share(np.arange(len(jobs))).tolist(), []
            for place, record in zip(own, self.workers.map(self._kept, [jobs[i] for i in own]), strict=True):
                done(place, record)
                records.append(record)
            return records

        parts = hosts.gather_bytes(json.dumps(hosts.together(local)).encode()) if jobs else []
        return [record for part in parts for record in json.loads(part)]

    def _kept(self, job: Job, device: jax.Device | None) -> Record:
        return (
            job.run(device) if self.store is None else self.store.remember(job.name, lambda: job.run(device))
        )


def workers_for(steps: Sequence[Step], init: Params | None) -> Workers:
    frozen = {id(leaf): leaf for leaf in frozen_in(steps)}
    return Workers.of((params_like(steps[0].scored_task) if init is None else init, list(frozen.values())))


@contextlib.contextmanager
def open_jobs(
    steps: Sequence[Step],
    init: Params | None,
    store: str | os.PathLike[str] | None,
    parts: Mapping[str, object],
) -> Iterator[Jobs]:
    """For runs that are like these steps. The store is tied to their code, to `init` and to `parts`."""
    hosts.meet()
    if store is None:
        yield Jobs(workers_for(steps, init))
        return
    # Each process keeps its own runs, so that none waits for another's lock.
    folder = checks.folder("store", store) / (f"process-{jax.process_index()}" * (jax.process_count() > 1))
    programs, key = probes.programs(steps), jax.random.key(0, impl="threefry2x32")
    code = object() if programs is None else programs

    def first() -> Params:
        return started(steps[0].scored_task, key, code) if init is None else init

    parts = {**parts, "init": jax.tree.leaves(init)}
    opened = probes.opened(folder, parts, programs, lambda: probes.probe(steps, first(), key, code))
    with contextlib.ExitStack() as stack:
        yield Jobs(workers_for(steps, init), code, hosts.together(lambda: stack.enter_context(opened)))
