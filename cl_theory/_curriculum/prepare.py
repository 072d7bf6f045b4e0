"""From stages to steps: check them against their solvers, and pad them so that few programs are compiled."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_theory._core import checks
from cl_theory._core.padding import padded_sizes, round_up
from cl_theory._core.pytree import identity, signature
from cl_theory._curriculum.anchors import Curvature, Rescaled, curvature_size, recency
from cl_theory._curriculum.draws import Draws, Part
from cl_theory._curriculum.stage import Stage
from cl_theory._curriculum.step import Sampling, Step, Turn
from cl_theory._solvers.base import Solver
from cl_theory._solvers.choices import CrossValidated
from cl_theory._solvers.descent import Descent, any_length, is_stepwise, with_steps
from cl_theory._solvers.descent_steps import held_count
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.optimizers import share_state
from cl_theory.tasks import Adversarial, Dataset, FromLoss, Network, SelfLabelled, Task
from cl_theory.tasks._base import innermost, input_size, is_built_in, params_like, with_innermost
from cl_theory.tasks._dataset import pad_rows
from cl_theory.tasks._objective import has_plain_loss, is_linear
from cl_theory.tasks._tables import table_length

_FREE_ROWS = 32  # Padding up to this many rows costs less than the overhead of a stage.
# In entries. Small examples are padded freely. Copying large ones on every call costs more than it saves.
_SMALL, _LARGE = 1 << 18, 1 << 23


class Sharing(NamedTuple):
    """How much padding to accept, for the sake of sharing programs.

    Attributes:
        within: The factor by which the rows of one call's stages may grow, to be all of one size.
        across: The share by which small stages may grow, to be of the size of a later call's. None is for
            a trace, whose caller compiles it by its shapes whatever is done here.
    """

    within: float
    across: float | None

    def rows(self, count: int, width: int) -> int:
        if self.across is None or count == 0 or count * width > _LARGE:
            return count
        waste = self.across if count * width <= _SMALL else min(self.across, 1 / 8)
        return round_up(count, waste, int(max(_FREE_ROWS * waste, 8)))


# A single run or a pilot sweep is short, so compiling fewer programs is worth a good deal of padding.
FOR_SHORT_RUNS = Sharing(8.0, 1.0)


def prepare(
    curricula: Sequence[Sequence[Stage]], solver: Solver | None, sharing: Sharing
) -> list[list[Step]]:
    usual = Exact() if solver is None else solver
    checks.member("solver", usual, Solver, "cl.Exact()")
    stages = [stage for curriculum in curricula for stage in curriculum]
    padded = _pad_tables([each.task for stage in stages for each in (stage, *stage.replay)], sharing)
    solvers = [_solver_of(stage, usual) for stage in stages]

    kinds, sizes = [], []
    for stage, chosen in zip(stages, solvers, strict=True):
        # A network that is shown all rows at once would count the padding in its batch statistics.
        harmless = is_linear(stage.task) or bool(getattr(chosen, "batch_size", None))
        kinds.append((signature(padded(stage.task)), 0 if harmless else stage.examples))
        rounded = harmless and is_built_in(stage.task) and is_built_in(chosen)
        sizes.append(sharing.rows(stage.examples, input_size(stage.task)) if rounded else stage.examples)
    capacities = padded_sizes(sizes, kinds, sharing.within, _FREE_ROWS)
    curved = {(s.task.loss, curvature_size(s.task)) for s in stages if isinstance(s.anchor, Curvature)}

    def part(stage: Stage, position: int | None, exact: bool) -> Part:
        rows = (
            stage.n if exact or not is_built_in(stage.task) else sharing.rows(stage.n, input_size(stage.task))
        )
        return Part(padded(stage.task), stage.n, rows, position if stage.position is None else stage.position)

    def step_of(stage: Stage, chosen: Any, capacity: int) -> Step:
        task = padded(stage.task)
        if stage.examples == 0:
            return Step(task)
        check_stage(stage, chosen)
        members = [(each, i) for i, each in [*enumerate(stage.replay), (None, stage)] if each.n]
        apart, shares = bool(members[1:]) and _takes_turns(stage, chosen), _shares(stage, usual)
        if members == [(stage, None)]:
            draws = Draws((Part(task, stage.n, capacity, stage.position),), capacity)
        else:
            draws = Draws(tuple(part(*member, apart) for member in members), None if apart else capacity)
        more: dict[str, Any] = {"examples": stage.examples}
        if apart:
            others = [each for each, _ in members[:-1]]
            turns = (
                Turn(padded(s.task), s.n, getattr(s.solver, "batch_size", chosen.batch_size)) for s in others
            )
            more = {"examples": stage.n, "turns": tuple(turns), "shares": tuple(s.n * w for s, w in shares)}
        elif members[1:] and (stage.mixed or stage.decay is not None):
            ends = itertools.accumulate(each.n for each, _ in shares)
            more |= {"ends": tuple(ends), "shares": tuple(weight for _, weight in shares)}
        if isinstance(stage.mu, CrossValidated) or (is_stepwise(chosen) and chosen.validation):
            more |= {"own": stage.n, "max_own": draws.parts[-1].capacity}
        more["remembers"] = bool(curved) and (task.loss, curvature_size(task)) in curved
        more["sampling"], anchor = (
            None if stage.sampler is None else _sampling(stage, chosen),
            _anchor_of(stage),
        )
        if sharing.across is not None and (stage.sampler is None or is_built_in(stage.sampler)):
            chosen = any_length(chosen)
        return Step(task, draws, mu=stage.mu, solver=chosen, anchor=anchor, strengths=stage.strengths, **more)

    steps = map(step_of, stages, solvers, capacities)
    return [_carrying(list(itertools.islice(steps, len(curriculum)))) for curriculum in curricula]


def _solver_of(stage: Stage, usual: Solver) -> Solver:
    solver = usual if stage.solver is None else stage.solver
    others = [usual if each is None else each for each in stage.updates_of]
    if not others or not isinstance(solver, Descent):
        return solver
    return with_steps(solver, solver.steps + sum(each.steps for each in others if isinstance(each, Descent)))


def _anchor_of(stage: Stage) -> Any:
    """A linear classifier already fits its own labels, so anchored to itself it would never turn."""
    stuck = isinstance(stage.task, SelfLabelled) and is_linear(stage.task) and stage.task.loss != "squared"
    return Rescaled(0.0) if stuck and stage.anchor is None else stage.anchor


def _sampling(stage: Stage, solver: Descent) -> Sampling:
    held, length = (
        held_count(solver.validation, stage.n) if solver.validation else 0,
        table_length(stage.task),
    )
    by_row = tuple(
        not stage.replay and np.shape(leaf)[:1] == (length,) for leaf in jax.tree.leaves(stage.sampler)
    )
    return Sampling(stage.sampler, stage.position, stage.examples - held, by_row)


def _shares(stage: Stage, usual: Solver) -> list[tuple[Stage, Any]]:
    """The replayed stages that have examples and then this one, with the weight of one example of each."""

    def weight(each: Stage, age: int) -> Any:
        solver = usual if each.solver is None else each.solver
        by_updates = (solver.steps if isinstance(solver, Descent) else 1) / each.n if stage.mixed else 1.0
        return by_updates * recency(1.0 if stage.decay is None else stage.decay, age)

    found = [
        (each, weight(each, len(stage.replay) - i)) for i, each in enumerate((*stage.replay, stage)) if each.n
    ]
    return [(each, weight / found[-1][1]) for each, weight in found] if stage.mixed else found


def _takes_turns(stage: Stage, solver: Solver) -> bool:
    """Pooled rows all get the last task's loss, which suits neither any rows nor a mixture of attacks."""
    own_loss = not has_plain_loss(stage.task) and type(stage.task) is not Network
    return is_stepwise(solver) and (isinstance(stage.task, FromLoss) or (bool(stage.mixed) and own_loss))


def _carrying(steps: list[Step]) -> list[Step]:
    """Mark the stages that pass an optimiser's state on. They must all have one optimiser."""
    trained = [(index, step.solver) for index, step in enumerate(steps) if step.solver is not None]
    carried = {
        b for (_, _), (b, solver) in itertools.pairwise(trained) if getattr(solver, "carry_state", None)
    }
    giving = {a for (a, _), (b, _) in itertools.pairwise(trained) if b in carried}
    chain = [(index, solver) for index, solver in trained if index in carried | giving]
    for (a, before), (b, after) in itertools.pairwise(chain):
        if not (
            is_stepwise(before)
            and is_stepwise(after)
            and share_state(before, after, params_like(steps[a].task))
        ):
            raise ValueError(
                f"carry_state needs one optimiser, but stages {a} and {b} have different ones. Give them the "
                "same, whose numbers may differ, or leave carry_state out."
            )
    return [
        dataclasses.replace(step, fresh=index not in carried) if index in carried | giving else step
        for index, step in enumerate(steps)
    ]


def check_stage(stage: Stage, solver: Solver) -> None:
    check: Callable[[Stage], None] = getattr(solver, "check", lambda stage: None)
    check(stage)
    if isinstance(stage.task, FromLoss) and not isinstance(solver, Descent):
        raise ValueError("A FromLoss task needs cl.Descent. Pass one, such as cl.Descent(optax.adam(1e-3)).")
    if stage.sampler is not None:
        _check_sampled(stage, solver)
    weighted = stage.mixed or stage.decay is not None or isinstance(stage.task, FromLoss)
    special = stage.strengths is not None or (weighted and stage.replay and isinstance(solver, Descent))
    if special and not is_stepwise(solver):
        raise ValueError("Strengths, and weights on minibatches, need cl.Descent without restarts.")
    if isinstance(stage.task, FromLoss) and stage.replay and not stage.n:
        raise ValueError("A FromLoss stage that replays others needs rows of its own. Raise n.")
    if isinstance(solver, Exact) and solver.radius is None and has_plain_loss(stage.task):
        return
    if isinstance(stage.anchor, Curvature):
        raise ValueError(
            "The curvature anchor needs cl.Exact with no radius. With an optax optimiser of your own, use "
            "cl.optim.add_curvature_penalty."
        )
    several = isinstance(stage.anchor, Rescaled) and jnp.size(stage.anchor.scales) > 1
    if several and not isinstance(stage.mu, CrossValidated):
        raise ValueError(
            "Choosing the anchor's scale needs a plain loss and cl.Exact with no radius, or else "
            "mu=cl.CrossValidated(…). Or give one scale, as in cl.Rescaled(0.5), and sweep it."
        )


def _check_sampled(stage: Stage, solver: Any) -> None:
    if not is_stepwise(solver) or solver.batch_size is None:
        raise ValueError(
            f"A sampler chooses the rows of each update, and this {type(solver).__name__} draws no batches. "
            "Use cl.Descent with a batch_size and no restarts, or for an exact solver cl.design.paced."
        )
    if solver.replace is not None or (stage.replay and isinstance(stage.task, FromLoss)):
        raise ValueError(
            "A sampler makes its own draws from one table. Leave out replace=False, and any pooling."
        )


def check_first(stages: Sequence[Stage], init: Any) -> None:
    task = next((stage.task for stage in stages if stage.examples), None)
    pretrained = (
        isinstance(task, SelfLabelled) and isinstance(task.task, Network) and task.task.start is not None
    )
    if isinstance(task, SelfLabelled) and init is None and not pretrained:
        raise ValueError(
            "The first stage that trains is self-labelled, but has no model to label it. Put a labelled "
            "stage before it, or pass a trained model as init."
        )


def _pad_tables(tasks: list[Task], sharing: Sharing) -> Callable[[Task], Task]:
    """A function that gives each of these tasks with its table, if it has one, in longer arrays."""

    def table_of(task: Task) -> Any:
        # An attack's random starts go by batches of test rows, which padding would shift.
        known = isinstance(task, Dataset) or (is_built_in(task) and not isinstance(task, Adversarial))
        return innermost(task) if known and isinstance(innermost(task), Dataset) else None

    tables = list({identity(table): table for table in map(table_of, tasks) if table is not None}.values())
    kinds = [(table.loss, table.classes, table.x.shape[1:], table.y.shape[1:]) for table in tables]
    # Training rows are only drawn from, but every test row is scored.
    rows = [sharing._replace(across=sharing.across and 1.0).rows(*table.x.shape) for table in tables]
    test_rows = [sharing.rows(*table.x_test.shape) for table in tables]
    lengths = (padded_sizes(sizes, kinds, sharing.within, _FREE_ROWS) for sizes in (rows, test_rows))
    longer = {
        identity(table): pad_rows(table, *sizes) for table, *sizes in zip(tables, *lengths, strict=True)
    }
    return lambda task: (
        task if (table := table_of(task)) is None else with_innermost(task, longer[identity(table)])
    )
