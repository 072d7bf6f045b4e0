"""What a solver must offer."""

from typing import NamedTuple, Protocol, runtime_checkable

from jax import Array

from cl_theory._convex import Fit
from cl_theory._core.parameters import Params
from cl_theory.tasks import Task


class Batch(NamedTuple):
    """The examples that a `Solver` is given.

    Attributes:
        x: The inputs, one a row.
        y: Their labels.
        weights: 1 for an example, unless its stage has a decay or is mixed, and 0 for the padding that
            follows.

    Example:
        >>> batch = cl.Batch(jnp.ones((3, 1)), jnp.array([1.0, 3.0, 0.0]), jnp.array([1.0, 1.0, 0.0]))
        >>> print(jnp.average(batch.y, weights=batch.weights))
        2.0
    """

    x: Array
    y: Array
    weights: Array


@runtime_checkable
class Solver(Protocol):
    """A pytree that trains one stage.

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


@runtime_checkable
class PathSolver(Protocol):
    def fit_path(self, task: Task, batch: Batch, anchor: Params, mus: Array, key: Array) -> Fit:
        """`fit` for each of `mus`, stacked."""
