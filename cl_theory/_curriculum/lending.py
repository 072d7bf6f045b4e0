"""Once the solver is known, a control's skipped stages make their updates on the rows of one that trains."""

from collections.abc import Sequence
from typing import NamedTuple

from cl_theory._core.pytree import unchecked
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.base import Trainer
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.one_piece import AnySolver, as_trainer, takes_steps
from cl_theory.tasks import Task
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import is_linear


class Planned(NamedTuple):
    """What happens at one position of a curriculum.

    Attributes:
        stage: Has the rows that are trained on, and the penalty.
        scored: The task that scores the result.
        position: That of the stage whose rows these are, which decides the draws.
        first: The updates that earlier positions made on them.
        keeps_anchor: None, unless one anchor spans several positions. Then whether an earlier one has set it.
    """

    stage: Stage
    trainer: Trainer
    scored: Task
    position: int
    first: int = 0
    keeps_anchor: bool | None = None


def planned(stages: Sequence[Stage], usual: AnySolver) -> list[Planned]:
    plan = [
        Planned(stage, trainer_of(stage.solver, usual), members(stage.task)[-1], index)
        for index, stage in enumerate(stages)
    ]
    for host, lenders in _lenders(stages).items():
        rows, own = stages[host], plan[host].trainer
        lending = [i for i in lenders if takes_steps(own) and takes_steps(plan[i].trainer)]
        follows = stages[lenders[0]].lends == "updates and anchor"
        if follows and lenders[0] < host and lenders[0] not in lending and not is_linear(rows.task):
            # It is held to the first weights in one piece, so it is held as the first stage was.
            plan[host] = plan[host]._replace(stage=unchecked(rows, mu=stages[lenders[0]].mu))
        first = 0
        for index in sorted([*lending, host]) if lending else ():
            kept = ("mu", "anchor", "strengths") if follows and index != host else ()
            stage = unchecked(plan[host].stage, **{name: getattr(stages[index], name) for name in kept})
            trainer = plan[index].trainer
            if isinstance(trainer, Descent) and isinstance(own, Descent):  # How to draw goes with the rows.
                trainer = unchecked(trainer, batch_size=own.batch_size, replace=own.replace)
            plan[index] = Planned(
                stage, trainer, plan[index].scored, host, first, None if follows else first > 0
            )
            first += trainer.steps
    return plan


def in_effect(stages: Sequence[Stage], usual: AnySolver) -> list[Stage]:
    """Without any lending that changes nothing, as under an exact solver. A store knows a control so."""
    return [
        unchecked(stage, lends=None) if not each.stage.examples and is_linear(stage.task) else stage
        for stage, each in zip(stages, planned(stages, usual), strict=True)
    ]


def trainer_of(solver: AnySolver | None, usual: AnySolver) -> Trainer:
    return as_trainer(usual if solver is None else solver)


def _lenders(stages: Sequence[Stage]) -> dict[int, list[int]]:
    """By the position of the stage that they lend to."""
    trained, found = [index for index, stage in enumerate(stages) if stage.examples], dict[int, list[int]]()
    for index, stage in enumerate(stages):
        if stage.lends and not stage.examples and trained:
            found.setdefault(next((each for each in trained if each > index), trained[-1]), []).append(index)
    return found
