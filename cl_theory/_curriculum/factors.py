"""The one number by which any solver is tuned: a factor on its learning rate, or else on μ."""

import dataclasses

from jax import Array
from jax.typing import ArrayLike

from cl_theory._core.pytree import identity, unchecked
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.lending import trainer_of
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.descent import Descent
from cl_theory._solvers.one_piece import AnySolver, takes_steps


def faster(solver: AnySolver, factor: ArrayLike) -> AnySolver:
    """A trainer of the user's own is tuned by its field `learning_rate`, if it has one."""
    if isinstance(solver, Descent):
        return solver._faster(factor)
    rate = getattr(solver, "learning_rate", None) if dataclasses.is_dataclass(solver) else None
    return solver if rate is None else unchecked(solver, learning_rate=factor * rate)


def with_factor(curriculum: Curriculum, solver: AnySolver, factor: ArrayLike) -> Curriculum:
    """Multiply each stage's learning rate, or its μ if it is solved in one piece."""

    def changed(stage: Stage) -> Stage:
        own = solver if stage.solver is None else stage.solver
        if takes_steps(trainer_of(own, own)):
            return unchecked(stage, solver=faster(own, factor))
        return unchecked(stage, mu=factor * stage.mu) if isinstance(stage.mu, float | Array) else stage

    return unchecked(curriculum, stages=tuple(map(changed, curriculum)))


def is_tunable(curriculum: Curriculum, solver: AnySolver) -> bool:
    return identity(with_factor(curriculum, solver, 1.0)) != identity(with_factor(curriculum, solver, 2.0))
