"""Judging code by its behaviour: today's must give what a store already holds."""

import numpy as np

from cl_theory._runtime.versions import versions
from cl_theory._solvers.descent import Descent
from cl_theory._store import manifest
from cl_theory._store.folder import Store
from cl_theory._store.layout import VARIABLES, Arrays
from cl_theory._store.lazy import lazy_dataset
from cl_theory._sweep.experiment import Experiment, compute
from cl_theory._sweep.plan import Job
from cl_theory.tasks._base import is_built_in, is_linear

_SEEDS = 2
_ON_CPUS, _ELSEWHERE = 1e-4, 2e-2  # An accelerator's products keep three digits.
_AMPLIFIED = 10
_FLIPPED_ROWS = 0.02  # An error rate moves in steps.
_CERTIFIED = 1e-4  # A solver with a gap this small may have stopped anywhere within it.


def check_reproduces(experiment: Experiment, store: Store, chunk_size: int | None) -> None:
    seeds = store.seeds()[:_SEEDS]
    if not len(seeds) or all(map(_is_known_by_its_digest, experiment.plan.jobs())):
        return
    held = lazy_dataset(store.layout, seeds, store.locate(seeds))
    stored = {name: held[name].values.reshape(-1, *held[name].shape[-2:]) for name in VARIABLES}
    devices = {versions()["device"], *(job["versions"].get("device") for job in manifest.jobs(store.folder))}
    rounding = _ON_CPUS if devices == {"cpu"} else _ELSEWHERE

    def again(nudge: float) -> Arrays:
        nudged = experiment._replace(plan=experiment.plan._replace(nudge=nudge))
        return compute(nudged, seeds, chunk_size, progress=False)

    now = again(0)
    if _moved(stored, now, now, rounding) and (moved := _moved(stored, now, again(rounding), rounding)):
        name, (point, seed, stage) = moved
        places = zip(store.layout.labels, np.unravel_index(point, store.layout.grid), strict=True)
        where = "".join(f" {axis}={labels[index]!r}," for (axis, labels), index in places)
        raise ValueError(
            f"The store {store.folder} holds another experiment. At{where} seed {seeds[seed]}, stage "
            f"{stage}, its {name} is {stored[name][point, seed, stage]:.6g}, and today's code gives "
            f"{now[name][point, seed, stage]:.6g}. Undo the change to your code or to what it reads, or "
            "choose another folder."
        )


def _is_known_by_its_digest(job: Job) -> bool:
    task, solver = job.step.task, job.step.solver
    ours = solver is None or (is_built_in(solver) and not isinstance(solver, Descent))
    return ours and is_built_in(task) and is_linear(task) and isinstance(task.loss, str)


@np.errstate(all="ignore")
def _moved(stored: Arrays, now: Arrays, nudged: Arrays, rounding: float) -> tuple[str, np.ndarray] | None:
    """The first result that differs by more than rounding explains, and its point, seed and stage."""
    reaches = (
        np.where(run["gap"] <= _CERTIFIED, np.sqrt(2 * run["gap"] / run["stage_mu"]), 0)
        for run in (stored, now)
    )
    reach = np.cumsum(np.nan_to_num(sum(reaches), posinf=0), axis=-1)
    for name in ("anchor_distance", "risk", "error"):
        old, new = stored[name], now[name]
        amplified = _AMPLIFIED * np.fmax.reduce(np.abs(nudged[name] - new), axis=1, keepdims=True, initial=0)
        allowed = rounding * (np.abs(old) + 0.01) + 2 * reach * (1 + np.abs(old)) + amplified
        alike = np.abs(new - old) <= allowed + _FLIPPED_ROWS * (name == "error")
        # Where runs diverge, only that they do is the same.
        lost = ~(np.isfinite(old) | np.isfinite(new)) | ~(stored["converged"] | now["converged"])
        if (differs := ~(alike | lost)).any():
            return name, np.argwhere(differs)[0]
    return None
