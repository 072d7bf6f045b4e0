"""What a solver must offer."""

from typing import NamedTuple, Protocol, runtime_checkable

from jax import Array

from cl_theory._convex import Fit
from cl_theory._core.parameters import Params
from cl_theory.tasks import Task


class Batch(NamedTuple):
    """A stage's examples, of weight 1, followed by any padding, of weight 0."""

    x: Array
    y: Array
    weights: Array


@runtime_checkable
class Solver(Protocol):
    """A pytree that trains one stage.

    It may also have `fit_path`, which takes a vector of μ and stacks the results, for `cl.sweep` to use,
    and `check(stage)`, which raises `ValueError` for a stage that it cannot train.
    """

    def fit(self, task: Task, batch: Batch, anchor: Params, mu: Array, key: Array) -> Fit:
        """Minimise the batch's weighted mean loss + mu/2 · ‖w − anchor‖²."""


@runtime_checkable
class PathSolver(Protocol):
    def fit_path(self, task: Task, batch: Batch, anchor: Params, mus: Array, key: Array) -> Fit:
        """`fit` for each of `mus`, stacked."""
