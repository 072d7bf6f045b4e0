"""What a run gives."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from cl_theory._core import checks, parameters
from cl_theory._core.parameters import Params
from cl_theory._core.text import count

_COLUMNS = ("error", "risk", "excess_risk", "gap", "converged", "stage_mu", "anchor_distance", "anchor_scale")
_MAX_ROWS = 20


class Result(NamedTuple):
    """The outcome of a curriculum. All but `params` and `init` have one entry a stage, on its own task.

    Attributes:
        params: The parameters after the last stage.
        error: The fraction misclassified, or the root mean squared error.
        risk: The expected loss.
        excess_risk: The risk above the best possible, or NaN if the task does not know that.
        gap: The solver's bound on its error, or NaN if it has none. Zero for a skipped stage.
        converged: Whether the solver succeeded. A network that has collapsed to one class has not.
        stage_mu: The μ used: the one chosen if there was a choice, and infinity for a skipped stage.
        anchor_distance: How far the stage moved its trainable parameters, in the ℓ2 norm.
        anchor_scale: The c of a `Rescaled` anchor, the decay of a `Curvature`, and otherwise 1.
        stage_params: The parameters after each stage.
        init: The first stage's anchor.
        diverged: Whether the stage's numbers blew up or its input was invalid, so that its scores mean
            nothing.
        drawn: For each stage, the share of its rows that came from each task of its `Mixture`, or from each
            group of its `Mixer`. Any other stage has a 1, a skipped one a 0, and zeros fill up the row.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> result = cl.run(curriculum, jax.random.key(0))
        >>> print(result.converged, result.stage_mu, result.stage_params.shape)
        [ True  True] [1. 1.] (2, 5)
    """

    params: Params
    error: Array
    risk: Array
    excess_risk: Array
    gap: Array
    converged: Array
    stage_mu: Array
    anchor_distance: Array
    anchor_scale: Array
    stage_params: Params
    init: Params
    diverged: Array
    drawn: Array

    def __repr__(self) -> str:
        scores = {name: getattr(self, name) for name in _COLUMNS}
        plain = all(isinstance(each, jax.Array | np.ndarray) for each in jax.tree.leaves(self))
        if not plain or checks.is_traced(self) or any(np.ndim(each) != 1 for each in scores.values()):
            return f"Result({', '.join(self._fields)}; error is {_outline(self.error)})"
        arrays = {name: np.asarray(each) for name, each in scores.items()}
        shown = {name: a for name, a in arrays.items() if not np.isnan(a).all()}
        shown = {name: a for name, a in shown.items() if name != "anchor_scale" or (a != 1).any()}
        stages = len(self.error)
        rows = [
            [str(i), *(str(a[i]) if a.dtype == bool else f"{a[i]:.4g}" for a in shown.values())]
            for i in range(stages)
        ]
        if stages > _MAX_ROWS:
            rows[_MAX_ROWS // 2 : -_MAX_ROWS // 2] = [["…"] * len(rows[0])]
        table = [["stage", *shown], *rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        title = (
            f"Result of {count(stages, 'stage')}, with {count(parameters.count(self.params), 'parameter')}"
        )
        return "\n".join([title, *("  ".join(map(str.rjust, row, widths)) for row in table)])


def _outline(field: object) -> str:
    return f"of shape {field.shape}" if isinstance(field, jax.Array | np.ndarray) else repr(field)
