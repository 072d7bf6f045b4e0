"""Ways to choose a stage's μ from its own examples."""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from cl_theory._convex.api import check_mu
from cl_theory._core import checks
from cl_theory._core.holdout import FOLDS
from cl_theory._core.pytree import assign, pytree, static


@pytree
class LeaveOneOut:
    """A stage's `mu`, chosen in each run by exact leave-one-out error. For the squared loss only.

    When an example is left out the others keep their weight of 1/n. One decomposition then gives all
    the errors for all the candidates.

    Attributes:
        candidates: The values of μ to choose from. Infinity means not training at all.

    Example:
        >>> task = cl.tasks.LinearRegression(jnp.array([1.0, 0.0]))
        >>> stage = cl.Stage(task, n=30, mu=cl.LeaveOneOut([0.5, 100.0]))
        >>> print(cl.run(cl.Curriculum([stage]), jax.random.key(0)).stage_mu)
        [0.5]
    """

    candidates: Array | np.ndarray

    def __post_init__(self) -> None:
        assign(self, candidates=_flat(check_mu(self.candidates)))


@pytree
class CrossValidated:
    """A stage's `mu`, chosen in each run by the held-out loss over folds. For any loss, model and solver.

    The stage is trained once for each fold and candidate, and then on all its rows. Of a mixture, only the
    last task's rows are held out.

    Attributes:
        candidates: The values of μ to choose from. Infinity means not training at all.
        folds: Their number.
        stratified: Whether each fold gets its share of every class.

    Example:
        >>> task = cl.tasks.LinearRegression(jnp.array([1.0, 0.0]))
        >>> stage = cl.Stage(task, n=30, mu=cl.CrossValidated([0.25, 100.0]))
        >>> print(cl.run(cl.Curriculum([stage]), jax.random.key(0), cl.SGD()).stage_mu)
        [0.25]
    """

    candidates: Array | np.ndarray
    folds: int = static(default=FOLDS)
    stratified: bool = static(default=False, kw_only=True)

    def __post_init__(self) -> None:
        assign(self, candidates=_flat(checks.non_negative("mu", self.candidates)))
        assign(self, folds=checks.whole("folds", self.folds, 2, 1000))


Mu = ArrayLike | LeaveOneOut | CrossValidated


def _flat(candidates: Array | np.ndarray) -> Array | np.ndarray:
    if candidates.ndim != 1 or candidates.size == 0:
        raise ValueError(f"candidates has shape {candidates.shape}. Pass a flat list of values of mu.")
    return candidates.astype(float)
