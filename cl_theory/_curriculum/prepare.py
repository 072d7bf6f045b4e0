"""From stages to steps: check them against their trainers, and pad them so that few programs are compiled."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from cl_theory._core.padding import padded_sizes, round_up
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import identity, signature
from cl_theory._curriculum.anchors import Curvature, Rescaled, curvature_size
from cl_theory._curriculum.layout import Sizing, lay_out
from cl_theory._curriculum.lending import Planned, planned
from cl_theory._curriculum.reserved import Reserve, Reserves
from cl_theory._curriculum.stage import Stage
from cl_theory._curriculum.step import Step
from cl_theory._solvers.base import Trainer
from cl_theory._solvers.choices import CrossValidated
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.one_piece import AnySolver, takes_steps
from cl_theory.tasks import Adversarial, Dataset, FromLoss, Mixture, Network, SelfLabelled, Task
from cl_theory.tasks._base import innermost, input_size, is_built_in, params_like, with_innermost
from cl_theory.tasks._dataset import pad_rows
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import has_plain_loss, is_linear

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
    curricula: Sequence[Sequence[Stage]], solver: AnySolver | None, sharing: Sharing
) -> list[list[Step]]:
    usual, reserves = Exact() if solver is None else solver, Reserves()
    plans = [planned(stages, usual) for stages in curricula]
    flat = [each for plan in plans for each in plan]
    padded = _pad_tables(
        [task for each in flat for task in (*members(each.stage.task), each.scored)], sharing
    )
    curved = {(s.task.loss, curvature_size(s.task)) for s, *_ in flat if isinstance(s.anchor, Curvature)}

    def rows(task: Task, n: int) -> int:
        return sharing.rows(n, input_size(task)) if is_built_in(task) else n

    def step_of(each: Planned, capacity: int, reserved: list[Reserve | None]) -> Step:
        stage, trainer = each[:2]
        if not stage.examples:
            return Step(padded(each.scored))
        check_stage(stage, trainer)
        step = lay_out(each, usual, Sizing(padded, rows, capacity), reserved)
        # A length that is a leaf spares compiling anew, but has no reverse derivative.
        plain = stage.source is None and (stage.sampler is None or is_built_in(stage.sampler))
        any_length = sharing.across is not None and plain and hasattr(trainer, "_any_length")
        return dataclasses.replace(
            step,
            scored=None if identity(step.task) == identity(scored := padded(each.scored)) else scored,
            trainer=trainer._any_length() if any_length else trainer,  # type: ignore[attr-defined]
            length=trainer.steps if any_length else None,
            position=each.position,
            mu=stage.mu,
            anchor=_anchor_of(stage),
            strengths=stage.strengths,
            remembers=bool(curved) and (step.task.loss, curvature_size(step.task)) in curved,
            keeps_anchor=each.keeps_anchor,
        )

    reserved = [each for plan in plans for each in reserves.of(plan)]
    steps = map(step_of, flat, _capacities(flat, padded, sharing), reserved)
    return [_carrying(list(itertools.islice(steps, len(plan)))) for plan in plans]


def _capacities(plan: Sequence[Planned], padded: Callable[[Task], Task], sharing: Sharing) -> list[int]:
    kinds: list[Hashable] = []
    sizes = []
    for stage, trainer, *_ in plan:
        task = members(stage.task)[-1]
        # A network that is shown all rows at once would count the padding in its batch statistics.
        harmless = is_linear(task) or bool(getattr(trainer, "batch_size", None))
        kinds.append((signature(padded(task)), 0 if harmless else stage.examples))
        rounded = harmless and is_built_in(stage.task) and is_built_in(getattr(trainer, "solver", trainer))
        sizes.append(sharing.rows(stage.examples, input_size(task)) if rounded else stage.examples)
    return padded_sizes(sizes, kinds, sharing.within, _FREE_ROWS)


def _anchor_of(stage: Stage) -> Rescaled | Curvature | None:
    """A linear classifier already fits its own labels, so anchored to itself it would never turn."""
    stuck = isinstance(stage.task, SelfLabelled) and is_linear(stage.task) and stage.task.loss != "squared"
    return Rescaled(0.0) if stuck and stage.anchor is None else stage.anchor


def _carrying(steps: list[Step]) -> list[Step]:
    """Mark the stages that pass an optimiser's state on. They must all have one optimiser."""
    trained = [(index, step.trainer) for index, step in enumerate(steps) if step.trainer is not None]
    carried = {
        index
        for index, trainer in trained[1:]
        if getattr(trainer, "carry_state", False) and hasattr(trainer, "_can_go_on_from")
    }
    giving = {a for (a, _), (b, _) in itertools.pairwise(trained) if b in carried}
    chain = [(index, trainer) for index, trainer in trained if index in carried | giving]
    for (a, before), (b, after) in itertools.pairwise(chain):
        if not (
            hasattr(after, "_can_go_on_from") and after._can_go_on_from(before, params_like(steps[a].task))
        ):
            raise ValueError(
                f"carry_state needs one optimiser, but stages {a} and {b} have different ones. Give them the "
                "same, whose numbers may differ, or leave carry_state out."
            )
    return [
        dataclasses.replace(step, fresh=index not in carried) if index in carried | giving else step
        for index, step in enumerate(steps)
    ]


def check_stage(stage: Stage, trainer: Trainer) -> None:
    check: Callable[[Stage], None] = getattr(trainer, "check", lambda stage: None)
    check(stage)
    if not takes_steps(trainer):
        _check_in_one_piece(stage)
    if stage.sampler is not None and getattr(trainer, "batch_size", None) is None:
        raise ValueError(
            f"A sampler chooses the rows of each update, and this {type(trainer).__name__} draws no batches. "
            "Use cl.Descent with a batch_size, or for an exact solver cl.design.paced."
        )
    if stage.sampler is not None and not getattr(trainer, "replace", True):
        raise ValueError("A sampler makes its own draws. Leave out replace=False.")
    if isinstance(trainer, Exact) and trainer.radius is None and has_plain_loss(stage.task):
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


def _check_in_one_piece(stage: Stage) -> None:
    if any(isinstance(task, FromLoss) for task in members(stage.task)):
        raise ValueError("A FromLoss task needs cl.Descent. Pass one, such as cl.Descent(optax.adam(1e-3)).")
    if stage.strengths is not None or stage.source is not None:
        raise ValueError("Strengths and sources need a solver that takes steps. Use cl.Descent.")
    if (
        isinstance(stage.task, Mixture)
        and len({k for k, n in zip(stage.task._kinds, stage.sizes, strict=True) if n}) > 1
    ):
        raise ValueError(
            "This solver trains on one table, so pooled or mixed tasks need one loss, one attack and rows "
            "of one shape. Give them the same, or use cl.Descent, under which they take turns."
        )


def check_first(stages: Sequence[Stage], init: Params | None) -> None:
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

    def table_of(task: Task) -> Dataset | None:
        # An attack's random starts go by batches of test rows, which padding would shift.
        known = isinstance(task, Dataset) or (is_built_in(task) and not isinstance(task, Adversarial))
        return table if known and isinstance(table := innermost(task), Dataset) else None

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
