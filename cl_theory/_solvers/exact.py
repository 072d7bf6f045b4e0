"""The certified solver, as a curriculum uses it."""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory._convex import Fit, hessian
from cl_theory._convex.api import check_mu, check_radius, check_tol
from cl_theory._convex.path import fit_path
from cl_theory._convex.problem import QuadraticPenalty
from cl_theory._convex.robust import MAX_FEATURES, fit_robust
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import at_index, vectorised
from cl_theory._core.pytree import as_leaf, assign, pytree, static, unchecked
from cl_theory._solvers import tuning
from cl_theory._solvers.choices import CrossValidated, LeaveOneOut
from cl_theory._solvers.one_piece import OnePiece, Path
from cl_theory._solvers.problem import Problem
from cl_theory._solvers.table import Batch
from cl_theory.tasks import Adversarial
from cl_theory.tasks._base import Task, input_size
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import has_plain_loss, is_linear

if TYPE_CHECKING:
    from cl_theory._curriculum.stage import Stage


@pytree
class Exact(OnePiece):
    """Train each stage with `cl.solve`, or with its counterpart for an `Adversarial` task's robust loss.

    Attributes:
        tol: The gap to reach, as in `cl.solve`.
        radius: Keeps the solution this close to its anchor. μ may then be zero.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> print(cl.run(curriculum, jax.random.key(0), cl.Exact()).gap <= 1e-5)
        [ True  True]
    """

    tol: ArrayLike | None = None
    radius: ArrayLike | None = None
    _first_order: bool = static(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        assign(
            self,
            tol=as_leaf(check_tol(self.tol)),
            radius=as_leaf(check_radius(self.radius)),
            _first_order=False,
        )

    def check(self, stage: "Stage") -> None:
        """Raise `ValueError` unless the stage is a linear model's convex problem, with a certificate."""
        if not is_linear(task := members(stage.task)[-1]):
            raise ValueError(
                "Exact needs a linear model, but this task has a model of its own. Use cl.Descent."
            )
        if isinstance(task, Adversarial):
            self._check_robust(task)
        elif not has_plain_loss(task):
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

    def _is_plain(self, task: Task) -> bool:
        """Whether the stage is `cl.solve`'s own problem, with all its ways to tune and to save time."""
        return type(self) is Exact and self.radius is None and has_plain_loss(task)

    def _quick(self) -> "Exact":
        """Without the second-order fallback, which takes long to compile and is seldom needed."""
        return unchecked(self, _first_order=True)

    def _fits(self, problem: Problem, batch: Batch, path: Path) -> tuple[Fit, Array | None]:
        """Under the curvature anchor the fits of several decays are averaged, and so are their curvatures."""
        if (before := path.curvature) is None or path.scales is None:
            return OnePiece._fits(self, problem, batch, path)

        def of_decay(pair: tuple[Array, Array]) -> tuple[Fit, Array]:
            mus, decay = pair
            quadratic = tuning.curvature_penalty(problem.anchor, before, decay, jnp.sum(batch.weights))
            fits = self._fit_path(problem.task, batch, decay * problem.anchor, mus, quadratic)
            return fits, curvatures_at(problem.task, batch, fits.params) + decay * before

        fits, curvatures = vectorised(of_decay, (path.mus.T, path.scales[0]))
        mean = functools.partial(jnp.einsum, "md,dm...->m...", path.shares, precision="highest")
        fits = Fit(
            mean(fits.params), fits.gap.max(axis=0), fits.converged.all(axis=0), fits.steps.sum(axis=0)
        )
        return fits, mean(curvatures)

    def _fit_path(
        self,
        task: Task,
        batch: Batch,
        anchor: Array,
        mus: Array,
        quadratic: QuadraticPenalty | None = None,
    ) -> Fit:
        radius, tol = jax.tree.map(lambda leaf: jnp.asarray(leaf, anchor.dtype), (self.radius, self.tol))
        if isinstance(task, Adversarial):
            budget = jnp.asarray(task.budget, anchor.dtype)
            return fit_robust(get_loss(task.loss), task.norm, *batch, anchor, mus, budget, tol)
        return fit_path(
            get_loss(task.loss), *batch, anchor, mus, radius, tol, quadratic, first_order=self._first_order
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


def curvatures_at(task: Task, batch: Batch, params: Array) -> Array:
    """The Hessian of the batch's summed loss at each of some stacked parameters."""
    loss = get_loss(task.loss)
    return jax.vmap(lambda w: hessian.dense(loss, batch.x, loss.encode(batch.y, w), batch.weights, w))(params)
