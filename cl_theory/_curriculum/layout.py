"""How a stage's rows are held: which tasks share a table, which rows are copied, and their shares."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._curriculum.controls import Pool
from cl_theory._curriculum.draws import Draws, Part
from cl_theory._curriculum.feed import Feed, Sampling
from cl_theory._curriculum.lending import Planned, trainer_of
from cl_theory._curriculum.reserved import Reserve
from cl_theory._curriculum.stage import Stage
from cl_theory._curriculum.step import Step
from cl_theory._solvers.choices import CrossValidated, LeaveOneOut
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._solvers.table import Table
from cl_theory._solvers.validation import held_count
from cl_theory.samplers import Mixer
from cl_theory.tasks import FromLoss, Mixture, SelfLabelled, Task
from cl_theory.tasks._base import input_size, is_built_in
from cl_theory.tasks._mixture import members
from cl_theory.tasks._rows import HostRows
from cl_theory.tasks._tables import available_rows, table_length

# Up to this many entries, a mixture's rows are copied into one table, from which a batch is quicker to take.
_MAX_JOINED = 1 << 22


class Sizing(NamedTuple):
    """A task with its table padded, the rows to draw for n of a task, and those of the stage's one table."""

    padded: Callable[[Task], Task]
    rows: Callable[[Task, int], int]
    capacity: int


def lay_out(plan: Planned, usual: AnySolver, sizing: Sizing, reserves: Sequence[Reserve | None]) -> Step:
    """A step with its task, its draws and its feed."""
    stage, trainer, tasks, sizes = plan.stage, plan.trainer, members(plan.stage.task), plan.stage.sizes
    groups, spans, streams = _groups(stage), stage._spans(), stage._streams(plan.position)
    own, validation = groups[-1][-1], getattr(trainer, "validation", None)
    batch_sizes = tuple(_batch_size(plan, group[-1], usual, group is groups[-1]) for group in groups)
    shares, sampling = _shares(stage, usual, len(groups) > 1), _sampling(stage, validation, sizes[own])
    holds_out = bool(validation) or isinstance(stage.mu, CrossValidated)
    xp = jnp if checks.is_traced(shares) else np

    def part(index: int, capacity: int, copied: bool, batch_size: int | None) -> Part:
        task, n = tasks[index], sizes[index]
        in_any_order = shares is not None and batch_size is not None and not (holds_out and index == own)
        whole = in_any_order and n == available_rows(task) and is_built_in(task)
        return Part(
            sizing.padded(task),
            n,
            streams[index],
            n if whole else capacity,
            copied or available_rows(task) is None or not (is_built_in(task) or isinstance(task, FromLoss)),
            not whole,
            stage.weights if stage.weights is None or len(tasks) == 1 else stage.weights[spans[index]],
            reserves[index],
            spans[index].start if sampling is not None and any(sampling.by_row) else None,
        )

    parts, capacities, tables = list[tuple[Part, ...]](), [], []
    for group, batch_size in zip(groups, batch_sizes, strict=True):
        count, task = sum(sizes[i] for i in group), sizing.padded(tasks[group[-1]])
        capacity = sizing.capacity if len(groups) == 1 else count
        if len(group) == 1:
            copied = batch_size is None or not isinstance(task, FromLoss)
            parts.append((part(group[0], capacity, copied, batch_size),))
        else:
            copied = batch_size is None or sampling is not None or _is_small(stage, group, plan)
            parts.append(tuple(part(i, sizing.rows(tasks[i], sizes[i]), copied, batch_size) for i in group))
        apart = len(group) > 1 and not copied
        mixed = len(group) > 1 and (shares is not None or apart or sampling is not None)
        within = None if shares is None or not mixed else shares[np.array(group)]
        capacities.append(capacity if len(group) > 1 and copied else None)
        tables.append(
            Table(
                None if group is groups[-1] else task,  # type: ignore[arg-type]
                (),
                count,
                count if apart else capacity if len(group) > 1 else parts[-1][0].capacity,
                tuple(each.task for each in parts[-1]) if apart else (),
                np.array([sizes[i] for i in group], np.int32) if mixed else None,  # type: ignore[arg-type]
                None if within is None else _normalised(within, xp),
            )
        )

    most = parts[-1][-1].capacity
    reserved = reserves[own] is not None and not isinstance(tasks[own], SelfLabelled)
    feed = Feed(
        tuple(tables),
        batch_sizes,
        getattr(trainer, "replace", True),
        None
        if shares is None or len(groups) == 1
        else _normalised(xp.stack([shares[np.array(g)].sum() for g in groups]), xp),
        sizes[own] if holds_out and len(groups[-1]) > 1 else None,
        plan.first,
        (validation, _most_held(validation, most) if reserved else held_count(validation, most))
        if validation
        else None,
        sampling,
        stage.source,
        xp is jnp and (len(groups) > 1 or batch_sizes[0] is not None),
    )
    order = [index for group in groups for index in group]
    if isinstance(stage.sampler, Mixer):
        slots = tuple(range(stage.sampler.groups.count))
    else:
        slots = (
            tuple(order.index(i) if i in order else -1 for i in range(len(tasks))) if len(tasks) > 1 else ()
        )
    nominal = (
        (np.array(sizes, float) if shares is None else shares)[np.array(order)] if len(tasks) > 1 else None
    )
    draws = Draws(tuple(parts), tuple(capacities))
    return Step(sizing.padded(tasks[own]), draws=draws, feed=feed, nominal=nominal, slots=slots)


def _groups(stage: Stage) -> list[list[int]]:
    """The tasks that have rows, by their kind. The last of them ends the last group."""
    kinds, groups = stage.task._kinds if isinstance(stage.task, Mixture) else (0,), dict[int, list[int]]()
    for index, (kind, n) in enumerate(zip(kinds, stage.sizes, strict=True)):
        if n:
            groups.setdefault(kind, []).append(index)
    return sorted(groups.values(), key=lambda group: group[-1])


def _batch_size(plan: Planned, index: int, usual: AnySolver, is_last: bool) -> int | None:
    """In a control, rows of another shape keep the batch size of the stage that they came from."""
    size = getattr(plan.trainer, "batch_size", None)
    if is_last or not isinstance(plan.stage.task, Pool):
        return size
    return getattr(trainer_of(plan.stage.task.solvers[index], usual), "batch_size", size)


def _shares(stage: Stage, usual: AnySolver, takes_turns: bool) -> Array | np.ndarray | None:
    """For each task. None draws evenly from all the rows, and counts nothing."""
    if not isinstance(task := stage.task, Mixture) or stage.sampler is not None:
        return None
    if task.shares is None:
        return None if isinstance(task, Pool) and not takes_turns else np.array(stage.sizes, float)
    shares = task.shares if checks.is_traced(task.shares) else np.asarray(task.shares, float)
    if isinstance(task, Pool) and task.by_updates:
        return shares * np.array([trainer_of(solver, usual).steps for solver in task.solvers], float)
    return shares


def _normalised(shares: Array | np.ndarray, xp: object) -> Array:
    """Shares that are all zero become even, so that a derivative can tell what raising them would do."""
    total = shares.sum()
    return xp.where(total == 0, 1 / len(shares), shares / xp.where(total == 0, 1, total))  # type: ignore[attr-defined]


def _is_small(stage: Stage, group: list[int], plan: Planned) -> bool:
    """Or must be copied whatever its size, for a gap or a closed form."""
    if getattr(plan.trainer, "tol", None) is not None or isinstance(stage.mu, LeaveOneOut):
        return True
    tasks = members(stage.task)
    on_host = any(isinstance(getattr(tasks[i], "train", None), HostRows) for i in group)
    return not on_host and sum(stage.sizes[i] * input_size(tasks[i]) for i in group) <= _MAX_JOINED


def _sampling(stage: Stage, validation: float | None, own: int) -> Sampling | None:
    if stage.sampler is None:
        return None
    length = stage._spans()[-1].stop if all(map(table_length, members(stage.task))) else None
    by_row = tuple(np.shape(leaf)[:1] == (length,) for leaf in jax.tree.leaves(stage.sampler))
    return Sampling(
        stage.sampler, stage.examples - (held_count(validation, own) if validation else 0), by_row
    )


def _most_held(share: float, rows: int) -> int:
    """Each row is reserved by chance. Any beyond five deviations are neither trained nor validated on."""
    return min(rows, math.ceil(share * rows + 5 * math.sqrt(share * rows)))
