"""From stages to steps: check them against their solvers, and pad them so that few programs are compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from cl_theory._core import checks
from cl_theory._core.padding import padded_sizes, round_up
from cl_theory._core.pytree import identity, signature
from cl_theory._curriculum.anchors import Curvature, Rescaled, curvature_size
from cl_theory._curriculum.stage import Stage
from cl_theory._curriculum.step import Part, Step
from cl_theory._solvers.base import Solver
from cl_theory._solvers.descent import any_length
from cl_theory._solvers.exact import Exact
from cl_theory.tasks import Adversarial, Dataset, Task
from cl_theory.tasks._base import (
    has_plain_loss,
    innermost,
    input_size,
    is_built_in,
    is_linear,
    with_innermost,
)
from cl_theory.tasks._dataset import pad_rows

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


def prepare(stages: Sequence[Stage], solver: Solver | None, sharing: Sharing) -> list[Step]:
    solver = Exact() if solver is None else solver
    checks.member("solver", solver, Solver, "cl.Exact()")
    padded = _pad_tables([each.task for stage in stages for each in (stage, *stage.replay)], sharing)
    solvers = [solver if stage.solver is None else stage.solver for stage in stages]

    kinds, sizes = [], []
    for stage, chosen in zip(stages, solvers, strict=True):
        # A network that is shown all rows at once would count the padding in its batch statistics.
        harmless = is_linear(stage.task) or bool(getattr(chosen, "batch_size", None))
        kinds.append((signature(padded(stage.task)), 0 if harmless else stage.examples))
        rounded = harmless and is_built_in(stage.task) and is_built_in(chosen)
        sizes.append(sharing.rows(stage.examples, input_size(stage.task)) if rounded else stage.examples)
    capacities = padded_sizes(sizes, kinds, sharing.within, _FREE_ROWS)
    curved = {(s.task.loss, curvature_size(s.task)) for s in stages if isinstance(s.anchor, Curvature)}

    def part(stage: Stage, position: int | None) -> Part:
        rows = sharing.rows(stage.n, input_size(stage.task)) if is_built_in(stage.task) else stage.n
        return Part(padded(stage.task), stage.n, rows, position)

    prepared: list[Step] = []
    for stage, chosen, capacity in zip(stages, solvers, capacities, strict=True):
        task = padded(stage.task)
        if stage.examples == 0:
            prepared.append(Step(task))
            continue
        check: Callable[[Stage], None] = getattr(chosen, "check", lambda stage: None)
        check(stage)
        _check_anchor(stage, chosen)
        parts = [part(each, i) for i, each in enumerate(stage.replay) if each.n]
        parts += ([part(stage, None)] if stage.n else []) if parts else [Part(task, stage.n, capacity)]
        chosen = chosen if sharing.across is None else any_length(chosen)
        remembers = bool(curved) and (task.loss, curvature_size(task)) in curved
        prepared.append(
            Step(task, capacity, tuple(parts), stage.examples, stage.mu, chosen, stage.anchor, remembers)
        )
    return prepared


def _check_anchor(stage: Stage, solver: Solver) -> None:
    if isinstance(solver, Exact) and solver.radius is None and has_plain_loss(stage.task):
        return
    if isinstance(stage.anchor, Curvature):
        raise ValueError(
            "The curvature anchor needs cl.Exact with no radius. With an optax optimiser of your own, use "
            "cl.optim.add_curvature_penalty."
        )
    if isinstance(stage.anchor, Rescaled) and jnp.size(stage.anchor.scales) > 1:
        raise ValueError(
            "Choosing the anchor's scale needs a plain loss and cl.Exact with no radius. Give one scale, as "
            "in cl.Rescaled(0.5), and sweep it."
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
