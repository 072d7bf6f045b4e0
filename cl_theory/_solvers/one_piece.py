"""Solvers that train a stage in one piece. As trainers, they make a single update."""

from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._convex import Fit
from cl_theory._core import checks
from cl_theory._core.numerics import at_index, each
from cl_theory._core.parameters import Params, is_array, is_finite, scaled
from cl_theory._core.pytree import pytree
from cl_theory._solvers.base import Trainer
from cl_theory._solvers.judging import Ending
from cl_theory._solvers.problem import Problem, Update
from cl_theory._solvers.table import Batch
from cl_theory.tasks import Task


@runtime_checkable
class Solver(Protocol):
    """A pytree that trains a stage in one piece. It is the short way to write a `Trainer` without steps.

    It may also have `fit_path`, which takes a vector of μ and stacks the results, for `cl.sweep` to use,
    and `check(stage)`, which raises `ValueError` for a stage that it cannot train.

    Example:
        >>> @jax.tree_util.register_static
        ... class Ridge:
        ...     def fit(self, task, batch, anchor, mu, key):
        ...         return cl.solve(batch.x, batch.y, "squared", mu, anchor, batch.weights)
        >>> isinstance(Ridge(), cl.Solver)
        True
    """

    def fit(self, task: Task, batch: Batch, anchor: Params, mu: Array, key: Array) -> Fit:
        """Minimise the batch's weighted mean loss + mu/2 · ‖w − anchor‖²."""


AnySolver = Trainer | Solver


class Path(NamedTuple):
    """Several values of μ for one problem, as rows. With `curvature`, there is a column for each decay.

    Attributes:
        scales: The factor on the anchor for each, or None for the plain anchor.
        shares: The weight of each column in the average.
        curvature: What the stages before passed on to the curvature anchor.
    """

    mus: Array
    scales: Array | None = None
    shares: Array | None = None
    curvature: Array | None = None


class OnePiece:
    """The methods of a `Trainer`, for a class that has `fit`."""

    steps: ClassVar[int] = 1

    def fit(self, task: Task, batch: Batch, anchor: Params, mu: Array, key: Array) -> Fit:
        raise NotImplementedError

    def init(self, problem: Problem) -> Ending:
        """As a `Trainer`: the state before its one update."""
        return Ending(problem.start, jnp.full_like(problem.mu, jnp.nan), jnp.bool_(False), jnp.bool_(False))

    def advance(self, problem: Problem, state: Ending, update: Update) -> tuple[Ending, None]:
        """As a `Trainer`: train the whole stage."""
        return at_index(self._along(problem, Path(problem.mu.reshape(1, 1))), 0), None

    def solution(self, problem: Problem, state: Ending) -> Params:
        """As a `Trainer`: the parameters."""
        return state.params

    def _finish(self, problem: Problem, state: Ending) -> Ending:
        return state

    def _along(self, problem: Problem, path: Path) -> Ending:
        """The whole stage for each μ, stacked. A solver that follows a path of them is quicker so."""
        batch = problem.batch
        scale = problem._table.mean_weight(batch)
        fits, carry = self._fits(problem, batch, path._replace(mus=path.mus / scale))
        gap = jnp.asarray(scale * fits.gap).astype(path.mus.dtype)
        # A certified solver that misses its tolerance still has a gap, which says how good its answer is.
        diverged = ~jax.vmap(is_finite)(fits.params) | (~fits.converged & ~jnp.isfinite(gap))
        return Ending(fits.params, gap, fits.converged, diverged, carry)

    def _fits(self, problem: Problem, batch: Batch, path: Path) -> tuple[Fit, Array | None]:
        if path.scales is None and hasattr(self, "fit_path"):
            return self.fit_path(problem.task, batch, problem.anchor, path.mus[:, 0], problem.key), None

        def fit(pair: tuple[Array, Array | None]) -> Fit:
            anchor = problem.anchor if pair[1] is None else scaled(problem.anchor, pair[1])
            return self.fit(problem.task, batch, anchor, pair[0], problem.key)

        return each(fit, at_index((path.mus, path.scales), (slice(None), 0)), is_array(problem.anchor)), None


@pytree
class Fitting(OnePiece):
    """A user's own `Solver`, as a trainer."""

    solver: Solver

    def fit(self, task: Task, batch: Batch, anchor: Params, mu: Array, key: Array) -> Fit:
        return self.solver.fit(task, batch, anchor, mu, key)

    def __getattr__(self, name: str) -> object:
        if name not in ("fit_path", "check"):
            raise AttributeError(name)
        return getattr(self.solver, name)


def as_trainer(solver: AnySolver) -> Trainer:
    if isinstance(solver, Solver) and not isinstance(solver, Trainer):
        checks.member("solver", solver, Solver, "cl.Exact()")
        return Fitting(solver)
    checks.member("solver", solver, Trainer, "cl.Exact()")
    return solver


def takes_steps(trainer: Trainer) -> bool:
    """Whether more updates would train it further, so that a fair control must be given as many."""
    return not isinstance(trainer, OnePiece)
