"""The certified solver, as a curriculum uses it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex import Fit
from cl_theory._convex.api import check_mu, check_radius, check_tol
from cl_theory._convex.path import fit_path
from cl_theory._convex.problem import QuadraticPenalty
from cl_theory._convex.robust import MAX_FEATURES, fit_robust
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import at_index
from cl_theory._core.pytree import as_leaf, assign, pytree
from cl_theory._solvers.base import Batch
from cl_theory._solvers.choices import CrossValidated, LeaveOneOut
from cl_theory.tasks import Adversarial
from cl_theory.tasks._base import Task, input_size
from cl_theory.tasks._objective import has_plain_loss, is_linear


@pytree
class Exact:
    """Train each stage with `cl.solve`, or with its counterpart for an `Adversarial` task's robust loss.

    Attributes:
        tol: The gap to reach, as in `cl.solve`.
        radius: Keeps the solution this close to its anchor. μ may then be zero.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> print(cl.run(curriculum, jax.random.key(0), cl.Exact()).gap <= 1e-5)
        [ True  True]
    """

    tol: Any = None
    radius: Any = None

    def __post_init__(self) -> None:
        assign(self, tol=as_leaf(check_tol(self.tol)), radius=as_leaf(check_radius(self.radius)))

    def check(self, stage: Any) -> None:
        """Raise `ValueError` unless the stage is a linear model's convex problem, with a certificate."""
        if not is_linear(stage.task):
            raise ValueError(
                "Exact needs a linear model, but this task has a model of its own. Use cl.Descent."
            )
        if isinstance(stage.task, Adversarial):
            self._check_robust(stage.task)
        elif not has_plain_loss(stage.task):
            raise ValueError(
                "Exact solves the plain losses, but this task has its own training_loss. Use cl.Descent."
            )
        check_mu(
            stage.mu.candidates if isinstance(stage.mu, LeaveOneOut | CrossValidated) else stage.mu,
            self.radius,
        )

    def fit(self, task: Task, batch: Batch, anchor: Array, mu: Array, key: Array) -> Fit:
        """The certified minimiser for one μ."""
        return at_index(self.fit_path(task, batch, anchor, mu[None], key), 0)

    def fit_path(self, task: Task, batch: Batch, anchor: Array, mus: Array, key: Array) -> Fit:
        """The certified minimisers for all of `mus`, stacked."""
        return self._fit_path(task, batch, anchor, mus)

    def _fit_path(
        self,
        task: Task,
        batch: Batch,
        anchor: Array,
        mus: Array,
        quadratic: QuadraticPenalty | None = None,
        first_order: bool = False,
    ) -> Fit:
        radius, tol = jax.tree.map(lambda leaf: jnp.asarray(leaf, anchor.dtype), (self.radius, self.tol))
        if isinstance(task, Adversarial):
            budget = jnp.asarray(task.budget, anchor.dtype)
            return fit_robust(get_loss(task.loss), task.norm, *batch, anchor, mus, budget, tol)
        return fit_path(
            get_loss(task.loss), *batch, anchor, mus, radius, tol, quadratic, first_order=first_order
        )

    def _check_robust(self, task: Adversarial) -> None:
        if not task.exact:
            raise ValueError(
                "With bounds, several outputs or a loss of your own, the robust loss has no closed form for "
                "Exact to solve. Use cl.Descent, which attacks each batch."
            )
        if self.radius is not None:
            raise ValueError("Exact cannot keep a robust loss's solution in a ball. Use cl.Descent(radius=).")
        if input_size(task) > MAX_FEATURES:
            raise ValueError(
                f"Exact solves robust losses of up to {MAX_FEATURES:,} features, not {input_size(task):,}. "
                "Use cl.Descent."
            )
