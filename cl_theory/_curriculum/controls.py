"""The stages of a curriculum's controls. `lending` makes them fair once the solver is known."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.pytree import as_array, assign, pytree, static, unchecked
from cl_theory._curriculum.anchors import check_decay, recency
from cl_theory._curriculum.stage import Lending, Stage, by_row
from cl_theory._solvers.choices import Mu
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.one_piece import AnySolver
from cl_theory.tasks import Mixture, Task
from cl_theory.tasks._mixture import kinds, members
from cl_theory.tasks._objective import is_linear


@pytree
class Pool(Mixture):
    """The tasks of several stages. `solvers` has the solver of each one's stage, or None for the run's.

    With `by_updates`, each share is yet to be multiplied by the updates that its solver makes. Without, rows
    of one shape all get the loss of the last task among them, so that a ramp is pooled at its last attack.
    """

    solvers: tuple[AnySolver | None, ...]
    by_updates: bool = static()

    def __init__(
        self,
        tasks: Sequence[Task],
        shares: ArrayLike | None,
        solvers: Iterable[AnySolver | None],
        by_updates: bool,
    ) -> None:
        Mixture.__init__(self, tasks, shares)
        assign(self, solvers=tuple(solvers), by_updates=by_updates, _kinds=kinds(tasks, not by_updates))


def target(stage: Stage) -> Stage:
    """The stage with the rows of the task that scores it, and no others."""
    if not isinstance(stage.task, Mixture):
        return stage
    span, rows = stage._spans()[-1], stage._spans()[-1].stop
    weights, sampler = by_row(lambda leaf: leaf[span], (stage.weights, stage.sampler), rows)
    position = stage.position[-1] if isinstance(stage.position, tuple) else stage.position
    return dataclasses.replace(
        stage,
        task=stage.task.tasks[-1],
        n=stage.sizes[-1],
        weights=weights,
        sampler=sampler,
        position=position,
    )


def pool(stages: Sequence[Stage], decay: ArrayLike | None = None, by_updates: bool = False) -> Stage:
    """The last stage, with the very examples that all of them draw."""
    decay = None if decay is None else check_decay(checks.scalar("decay", decay))
    used = [
        (index, stage) for index, stage in enumerate(stages) if stage.examples or index == len(stages) - 1
    ]
    if len(used) == 1:
        return stages[-1]
    if any(stage.source is not None for _, stage in used):
        raise ValueError("A source of your own has no rows to pool. Write the control as another source.")
    xp = (
        jnp if checks.is_traced((decay, [(getattr(s.task, "shares", 0), s.weights) for _, s in used])) else np
    )

    def shares(index: int, stage: Stage) -> ArrayLike:
        own = stage.task.shares if isinstance(stage.task, Mixture) else None
        own = xp.asarray(stage.sizes, float) if own is None else xp.asarray(own) * np.sign(stage.sizes)
        size = (
            1
            if by_updates
            else stage.examples * recency(1.0 if decay is None else decay, len(stages) - 1 - index)
        )
        return size * own / own.sum() if stage.examples else own

    def weights(stage: Stage) -> ArrayLike:
        return (
            np.ones(stage._spans()[-1].stop) if stage.weights is None or not stage.examples else stage.weights
        )

    plain = decay is None and not by_updates and all(getattr(s.task, "shares", None) is None for _, s in used)
    mixture = Pool(
        [task for _, stage in used for task in members(stage.task)],
        None if plain else xp.concatenate([shares(*each) for each in used]),
        [stage.solver for _, stage in used for _ in stage.sizes],
        by_updates,
    )
    unweighted = all(stage.weights is None for _, stage in used)
    return dataclasses.replace(
        stages[-1],
        task=mixture,
        n=[n for _, stage in used for n in stage.sizes],
        weights=None if unweighted else xp.concatenate([weights(stage) for _, stage in used]),
        position=tuple(stream for index, stage in used for stream in stage._streams(index)),
    )


def merged(stages: Sequence[Stage], last: Stage, equal_steps: bool, mu: Mu | None) -> list[Stage]:
    """`last` takes the place of all the stages."""
    first = next((stage for stage in stages if stage.examples or stage.lends), last)
    follows = mu is None and _follows(first)
    if mu is not None:
        last = dataclasses.replace(last, mu=mu)
    elif not equal_steps and not is_linear(last.task):
        # It is held to the first weights now, so it is held as the first stage was.
        last = dataclasses.replace(last, mu=first.mu, strengths=first.strengths)
    return [*(_skipped(stage, equal_steps, follows) for stage in stages[:-1]), last]


def without(stages: Sequence[Stage], index: int, equal_steps: bool) -> list[Stage]:
    return [*stages[:index], _skipped(stages[index], equal_steps, _follows(stages[0])), *stages[index + 1 :]]


def _follows(first: Stage) -> bool:
    """Whether a control is anchored stage by stage, as its curriculum is, and not to the first weights.

    A linear model's first weights are zero, so being held to them is a ridge, as with an exact solver. Other
    models may begin at random, and a control must be as free to leave that as the curriculum is.
    """
    return not is_linear(first.task) or (isinstance(first.mu, float) and first.mu == 0)


def _skipped(stage: Stage, lends: bool, follows: bool) -> Stage:
    lending: Lending = "updates and anchor" if follows else "updates"
    return unchecked(stage, n=0, lends=lending if lends and (stage.examples or stage.lends) else None)


def reordered(stages: Sequence[Stage], order: Callable[[int], Sequence[int]]) -> list[Stage]:
    """`order` takes the number of sources. Skipped stages stay, and so do the optimiser's restarts."""
    places = [*(index for index, stage in enumerate(stages[:-1]) if stage.examples), len(stages) - 1]
    result = list(stages)
    for place, other in zip(places, order(len(places) - 1), strict=True):
        here, stage = stages[place], stages[index := places[other]]
        solver = stage.solver
        if isinstance(solver, Descent) and isinstance(here.solver, Descent) and not solver.restarts:
            solver = unchecked(solver, carry_state=here.solver.carry_state)
        kept = {name: getattr(here, name) for name in ("mu", "anchor", "strengths")}
        position = index if stage.position is None else stage.position
        result[place] = dataclasses.replace(stage, position=position, solver=solver, **kept)
    return result


def with_shares(stages: Sequence[Stage], shares: ArrayLike) -> list[Stage]:
    """Stages of mixtures, each with its own row of other shares. They compile as one program."""
    rows = shares if checks.is_traced(shares) else np.asarray(shares)
    return [
        unchecked(stage, task=unchecked(stage.task, shares=as_array(row)))
        for stage, row in zip(stages, rows, strict=True)  # type: ignore[arg-type]
    ]
