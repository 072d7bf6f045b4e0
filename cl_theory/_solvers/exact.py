"""The certified solver, as a curriculum uses it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._losses import get_loss
from cl_theory._pytree import as_leaf, assign, pytree
from cl_theory._solve import Fit
from cl_theory._solve.api import check_mu, check_tol
from cl_theory._solve.path import fit_path
from cl_theory._solvers.base import Batch
from cl_theory._solvers.leave_one_out import LeaveOneOut
from cl_theory.tasks import Task


@pytree
class Exact:
    """Train each stage with `cl.solve`.

    Attributes:
        tol: The gap to reach, as in `cl.solve`.
    """

    tol: Any = None

    def __post_init__(self) -> None:
        if self.tol is not None:
            assign(self, tol=as_leaf(check_tol(self.tol)))

    def check(self, stage: Any) -> None:
        if not isinstance(stage.mu, LeaveOneOut):
            check_mu(stage.mu)

    def fit(self, task: Task, batch: Batch, anchor: Array, mu: Array, key: Array) -> Fit:
        return jax.tree.map(lambda stacked: stacked[0], self.fit_path(task, batch, anchor, mu[None], key))

    def fit_path(self, task: Task, batch: Batch, anchor: Array, mus: Array, key: Array) -> Fit:
        tol = None if self.tol is None else jnp.asarray(self.tol, anchor.dtype)
        return fit_path(get_loss(task.loss), *batch, anchor, mus, tol)
