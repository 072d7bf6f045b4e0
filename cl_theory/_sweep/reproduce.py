"""What ties a store to one sweep: its digests, its programs, and seeds that can be computed again."""

import functools

import numpy as np

from cl_theory._curriculum.digest import Digests
from cl_theory._curriculum.step import Step
from cl_theory._runtime import behaviour, identity, sharding
from cl_theory._runtime.identity import SAME_SETUP, Rounding
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.sgd import SGD
from cl_theory._store import manifest
from cl_theory._store.fingerprint import is_judged_by_behaviour
from cl_theory._store.folder import Store
from cl_theory._store.layout import Arrays
from cl_theory._store.lazy import lazy_dataset
from cl_theory._store.manifest import Manifest
from cl_theory._sweep.chunks import default_chunk_size
from cl_theory._sweep.experiment import Experiment, compute
from cl_theory._sweep.plan import Plan
from cl_theory.tasks._objective import is_linear

_SEEDS = 2
_COMPARED = ("anchor_distance", "risk", "excess_risk", "error", "params")
_CERTIFIED = 1e-4  # A solver with a gap this small may have stopped anywhere within it.
_DIFFERENCES = {
    "grid": "the grid",
    "curricula": "the stages (a task, n or μ)",
    "solver": "the solver",
    "init": "init",
    "variables": "the precision or keep_params",
    "random": "JAX's random generator",
    "every": "every",
    "data": "the data",
}


def programs(plan: Plan) -> str | None:
    """A digest of what each point runs. It is empty if the settings say it all, and None if it is unknown."""
    if all(_is_ours(job.step) for job in plan.jobs()):
        return ""
    digests = Digests()
    parts: list[object] = list(map(digests.of_start, plan.roots))
    parts += [part for job in plan.jobs() for part in (digests.of_stage(job.step), job.points.tolist())]
    return behaviour.joined(parts)


def _is_ours(step: Step) -> bool:
    plain = type(step.trainer) in (type(None), Exact, SGD) and step.is_built_in
    return plain and all(is_linear(task) and isinstance(task.loss, str) for task in step.tasks)


def check_same(experiment: Experiment, store: Store, wanted: Manifest, chunk_size: int | None) -> None:
    """Refuse a store of another experiment."""
    stored, jobs = store.manifest, manifest.jobs(store.folder)
    programs = [stored.get("programs", ""), *(job.get("programs") for job in jobs)]
    held = identity.Held(stored["digests"], programs, [job["versions"] for job in jobs])
    unreadable = [
        name
        for name in ("grid", "curricula", "solver")
        if held.settings.get(name) != wanted["digests"].get(name)
        and _is_unreadable(name, experiment, store, wanted)
    ]
    replay = functools.partial(_replayed, experiment, store, chunk_size)
    found = identity.difference(held, wanted["digests"], experiment.plan.programs, replay, unreadable)
    if found is not None and found.results:
        raise ValueError(
            f"The store {store.folder} holds another experiment. {found.results} Undo the change to your "
            "code or to what it reads, or choose another folder."
        )
    if found is not None:
        named = " and ".join(_DIFFERENCES.get(name, "its format") for name in found.settings)
        raise ValueError(
            f"The store {store.folder} holds another experiment, which differs in {named}. Go back to the "
            f"settings in its {manifest.NAME} to resume, or choose another folder. Only the seeds may change."
        )


def _is_unreadable(part: str, experiment: Experiment, store: Store, wanted: Manifest) -> bool:
    """Whether the store's format gave this part another digest, and its results can tell instead."""
    old, new = store.layout, manifest.layout_of(wanted)
    version = store.manifest["format_version"] if "programs" in store.manifest else 0
    fits = old.grid == new.grid and old.variables.items() <= new.variables.items()
    return fits and is_judged_by_behaviour(experiment.parts()[part], version)


def _replayed(experiment: Experiment, store: Store, chunk_size: int | None, rounding: Rounding) -> str | None:
    """Compute some stored seeds again, and tell of the first result that has moved."""
    store.scan(verify=True)
    if not len(store.seeds()):
        return None
    plan = experiment.plan
    free = chunk_size or default_chunk_size(plan, store.layout, _SEEDS, sharding.local_devices())
    seeds = store.seeds()[: max(_SEEDS, free)]
    held, axes = lazy_dataset(store.layout, seeds, store.locate(seeds)), len(store.layout.grid)
    stored = {str(each): held[each].values.reshape(-1, *held[each].shape[axes:]) for each in held}

    def again(perturbation: float) -> Arrays:
        return compute(
            experiment._replace(plan=plan._replace(perturbation=perturbation)), seeds, chunk_size, False
        )

    now = again(0)
    if _moved(stored, now, now, rounding) and (
        moved := _moved(stored, now, again(rounding.perturbation), rounding)
    ):
        name, at = moved
        places = zip(store.layout.labels, np.unravel_index(at[0], store.layout.grid), strict=True)
        where = "".join(f" {axis}={labels[index]!r}," for (axis, labels), index in places)
        return (
            f"At{where} seed {seeds[at[1]]}, stage {at[2]}, its {name} is {stored[name][at]:.6g}, and "
            f"today's code gives {now[name][at]:.6g}."
        )
    return None


@np.errstate(all="ignore")
def _moved(
    stored: Arrays, now: Arrays, perturbed: Arrays, rounding: Rounding
) -> tuple[str, tuple[int, ...]] | None:
    """The first result that differs by more than rounding explains, and its point, seed and stage."""
    stage_errors = (
        np.where(run["gap"] <= _CERTIFIED, np.sqrt(2 * run["gap"] / run["stage_mu"]), 0)
        for run in (stored, now)
    )
    solver_error = np.cumsum(np.nan_to_num(sum(stage_errors), posinf=0), axis=-1) * (rounding != SAME_SETUP)
    # Where runs diverge, only that they do is the same.
    diverged = ~(stored["converged"] | now["converged"]) & (rounding != SAME_SETUP)
    for name in (name for name in _COMPARED if name in stored):
        old, new = stored[name], now[name]
        inner = (..., *[None] * (old.ndim - 3))
        moved = np.fmax.reduce(
            np.abs(perturbed[name] - new), axis=(1, *range(3, old.ndim)), keepdims=True, initial=0
        )
        more = 2 * solver_error[inner] * (1 + np.abs(old)) + rounding.error_rate * (
            name in ("error", "params")
        )
        if (differs := ~(rounding.explains(old, new, moved, more) | diverged[inner])).any():
            return name, tuple(np.argwhere(differs)[0])
    return None
