"""`search`: check what it is given, run the plan, and put the answer in its public form."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import jax
import numpy as np
from numpy.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.parameters import Params, is_float
from cl_theory._curriculum.factors import faster, is_tunable
from cl_theory._curriculum.lending import trainer_of
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._curriculum.run import check_run
from cl_theory._runtime.progress import progress_bar
from cl_theory._schedule import checks as schedule_checks
from cl_theory._schedule.schedule import Schedule
from cl_theory._solvers.one_piece import AnySolver, takes_steps
from cl_theory._train.jobs import open_jobs
from cl_theory.design._search import plan
from cl_theory.design._search.found import Found, findings
from cl_theory.design._search.limits import Limits, PerSource
from cl_theory.design._search.space import MIN_ROWS, Point, Space, at
from cl_theory.design._search.trials import Trials, with_checkpoints
from cl_theory.tasks import FromLoss, Mixture, Task
from cl_theory.tasks._base import check_task
from cl_theory.tasks._tables import available_rows, table_of

Tasks = Task | Sequence[Task] | Mapping[str, Task]
MAX_SOURCES, MAX_STAGES, MAX_BUDGET = 200, 100, 1_000_000
_FIRST_MU = 0.01


def search(
    sources: Tasks,
    target: Tasks,
    solver: AnySolver,
    stages: int = 4,
    budget: float = 100,
    seed: int = 0,
    *,
    mu: ArrayLike | Literal["search"] | None = None,
    min_share: PerSource = None,
    max_share: PerSource = None,
    max_repeats: PerSource = None,
    aim: Literal["mean", "worst"] = "mean",
    proxy: tuple[Tasks, Tasks] | None = None,
    proxy_solver: AnySolver | None = None,
    method: Literal["auto", "runs"] = "auto",
    n: int | Sequence[int | None] | None = None,
    init: Params | None = None,
    store: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Found:
    """Find each stage's mixture of the sources and the target, and the learning rate, for the target's risk.

    It starts from the best plain recipe, and follows gradients through whole training runs. If real changes
    show that those mislead, it searches over whole runs by CMA-ES. Every run holds out another part of the
    target's training rows to be scored on, and no test row has any say. Judge the answer with
    `cl.compare(found)`.

    Differentiating through training follows [Maclaurin, Duvenaud and Adams (2015)](https://arxiv.org/abs/1502.03492).

    Args:
        sources: Tasks of one model, as a list or by name.
        target: The task to do well on. Or several, as a list or by name.
        solver: Its `steps` are each stage's. For one optimiser and one schedule throughout, give it
            `carry_state=True`.
        stages: Their number.
        budget: In plain training runs. A gradient counts as five.
        seed: Decides the search's own runs. None of them has a seed that `cl.compare` uses by default.
        mu: The anchor's strength, as one number or one a stage, or "search" to choose it too. None is 0, or
            1 for an exact solver.
        min_share: The least share in any stage: one number for all, a list with the target's last, or a
            dictionary by name.
        max_share: The greatest, in the same form.
        max_repeats: How often the whole run may draw each row on average, in the same form.
        aim: Whether several targets count by the "mean" of their risks or by the "worst".
        proxy: `(sources, target)` again, as tasks of a smaller model, to search on in their place.
        proxy_solver: A solver with fewer updates to search with. Each table is cut in proportion, so that
            its rows repeat as often as they will in the real run. The budget counts the proxy's runs.
        method: "runs" never takes a gradient, for a loss that has none.
        n: The rows of each task, as one number or a list: a table's first, or so many draws. All the stages
            have the same ones. None takes all of a table's.
        init: As in `cl.run`.
        store: A folder that keeps finished runs. The same call again makes only those that are missing.
        progress: As in `cl.sweep`.

    Returns:
        A `Found`, with the `curriculum` and the `solver` to run, and the `schedule` for other trainers.

    Example:
        >>> def task(slope):
        ...     return cl.tasks.LinearRegression(jnp.full(2, slope))
        >>> solver = cl.Descent(optax.sgd, 4, batch_size=8, learning_rate=0.1)
        >>> found = cl.design.search([task(-1.0)], task(1.0), solver, stages=2, budget=3, n=50)
        >>> found.shares.dims, found.cost
        (('stage', 'source'), 3.0)
    """
    import xarray as xr

    stages, seed = checks.whole("stages", stages, 1, MAX_STAGES), checks.whole("seed", seed, 0, 2**31 - 1)
    budget = checks.whole("budget", np.floor(checks.size("budget", budget)), plan.MIN_BUDGET, MAX_BUDGET)
    for name, value, known in (("aim", aim, ("mean", "worst")), ("method", method, ("auto", "runs"))):
        if value not in known:
            raise ValueError(f"Unknown {name} {value!r}. Choose {known[0]!r} or {known[1]!r}.")
    names, real = _space(sources, target, n, stages, solver)
    small = real if proxy is None and proxy_solver is None else _proxy(names, real, proxy, proxy_solver, n)
    limits = Limits.of(names, real.drawn / np.array(real.stage.sizes), min_share, max_share, max_repeats)
    mus, with_mu = _mus(mu, stages, not real.takes_steps)

    even = Point(limits.nearest(np.ones((stages, len(names)))), np.asarray(1.0), mus)
    real_init = check_run(at(real.stage, even), jax.random.key(0), init)[1]
    own_init, example = real_init if proxy is None else None, at(small.stage, even)
    steps, tunable = (
        prepare([example.stages], small.solver, FOR_SHORT_RUNS)[0],
        is_tunable(example, small.solver),
    )
    # With no batches, every update draws all the rows however few they are.
    share = small.drawn / real.drawn if getattr(small.solver, "batch_size", None) else 1.0
    suspects = [name for name, task in zip(names, small.tasks, strict=True) if _has_nan(task)]
    parts = {"the tasks": small.stage, "the solver": small.solver, "the aim": (aim, small.targets, share)}
    with (
        open_jobs(steps, own_init, store, parts | {"the kind": "search"}) as jobs,
        progress_bar("Searching", budget, progress) as advance,
    ):
        trials = Trials(small, jobs, budget, seed, own_init, aim == "worst", share, advance)
        ending = plan.search(trials, limits, mus, with_mu, tunable, method, suspects)
        advance(trials.left)

    def labelled(values: np.ndarray, name: str) -> xr.DataArray:
        return xr.DataArray(values, {"stage": np.arange(stages), "source": names}, ("stage", "source"), name)

    point, stepwise = ending.chosen.point, real.takes_steps
    factor, (costs, risks, kinds) = float(point.factor) if tunable else 1.0, zip(*trials.history, strict=True)
    point = point if stepwise else point._replace(mu=factor * point.mu)
    sound = ending.sound_factor
    schedule = Schedule(
        dict(zip(names, real.stage.sizes, strict=True)),
        point.shares,
        real.steps,
        min(real.batch_size, schedule_checks.MAX_BATCH),
        rate_factor=factor if stepwise and tunable else None,
        mu=point.mu if point.mu.any() else None,
    )
    return Found(
        at(real.stage, point),
        faster(solver, factor) if stepwise else solver,
        schedule,
        labelled(np.array(point.shares), "share"),
        ending.chosen.name,
        ending.method,
        trials.cost,
        findings(ending, trials.history, budget),
        ending.risks,
        None if ending.worth is None else labelled(ending.worth, "worth"),
        xr.DataArray(list(risks), {"cost": list(costs), "kind": ("cost", list(kinds))}, "cost", "risk"),
        real_init,
        None
        if sound is None or small is not real
        else faster(with_checkpoints(solver, real.tasks[-1], stages), sound),
    )


def _space(
    sources: Tasks, target: Tasks, n: int | Sequence[int | None] | None, stages: int, solver: AnySolver
) -> tuple[list[str], Space]:
    earlier, targets = _named(sources, "source"), _named(target, "target")
    if both := earlier.keys() & targets.keys():
        raise ValueError(f"A source and a target are both called {min(both)!r}. Rename one.")
    tasks = earlier | targets
    checks.whole("The number of sources and targets", len(tasks), 2, MAX_SOURCES)
    sizes = list(n) if isinstance(n, Iterable) else [n] * len(tasks)
    if len(sizes) != len(tasks):
        raise ValueError(
            f"n has {len(sizes)} entries for {len(tasks)} tasks. Give one each, the target last."
        )
    for (name, task), size in zip(tasks.items(), sizes, strict=True):
        if size is not None:
            checks.whole("n", size, 1)
        if (rows := available_rows(task)) is None and size is None:
            raise ValueError(f"{name!r} has no table of rows, so say how many to draw. Pass n.")
        if name in targets and (rows or MIN_ROWS) < MIN_ROWS:
            raise ValueError(
                f"A search needs validation rows, so give {name!r} at least {MIN_ROWS} to train on."
            )
    trainer_of(None, solver)
    return list(tasks), Space.of(list(tasks.values()), sizes, len(targets), stages, solver)


def _named(tasks: Tasks, role: str) -> dict[str, Task]:
    if isinstance(tasks, Mapping):
        named = {str(name): task for name, task in tasks.items()}
    elif isinstance(tasks, Iterable):
        named = {f"{role} {number}": task for number, task in enumerate(tasks, 1)}
    else:
        named = {role: tasks}
    if not named:
        raise ValueError(f"There is no {role}. Give at least one task, such as a cl.tasks.Dataset.")
    for name, task in named.items():
        check_task(task)
        if isinstance(task, Mixture):
            raise ValueError(f"{name!r} is a Mixture. The search chooses the shares, so give its own tasks.")
    return named


def _proxy(
    names: list[str],
    real: Space,
    tasks: tuple[Tasks, Tasks] | None,
    solver: AnySolver | None,
    n: int | Sequence[int | None] | None,
) -> Space:
    solver = real.solver if solver is None else solver
    if takes_steps(trainer_of(None, solver)) != real.takes_steps:
        raise ValueError(
            "One of solver and proxy_solver takes steps and the other does not. Give two of a kind."
        )
    if tasks is None:
        return Space(real.stage, real.targets, real.stages, solver)
    if not isinstance(tasks, Sequence) or len(tasks) != 2:
        raise ValueError("proxy is a pair: the sources and the target, as tasks of the smaller model.")
    sources, target = _in_order(tasks[0], names[: -real.targets]), _in_order(tasks[1], names[-real.targets :])
    small = _space(sources, target, n, real.stages, solver)[1]
    if (len(small.tasks), small.targets) != (len(real.tasks), real.targets):
        raise ValueError("The proxy needs one task for each source and each target, in the same order.")
    return small


def _in_order(tasks: Tasks, names: list[str]) -> Tasks:
    if not isinstance(tasks, Mapping):
        return tasks
    if sorted(own := _named(tasks, "task")) != sorted(names):
        raise ValueError(f"The proxy has {', '.join(own)} for {', '.join(names)}. Give them the same names.")
    return {name: own[name] for name in names}


def _has_nan(task: Task) -> bool:
    """Rows that stay on the host are not read for this."""
    rows = table.train if isinstance(table := table_of(task), FromLoss) else None
    return not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(rows) if is_float(leaf))


def _mus(mu: ArrayLike | None, stages: int, exact: bool) -> tuple[np.ndarray, bool]:
    """Each stage's first μ, and whether to search it."""
    if isinstance(mu, str) and mu != "search":
        raise ValueError(f'mu is {mu!r}. Give a number, one for each stage, or "search".')
    if mu is None or isinstance(mu, str):
        return np.full(stages, 1.0 if exact else _FIRST_MU * (mu is not None)), mu is not None
    return np.array(schedule_checks.mu(mu, stages)), False
