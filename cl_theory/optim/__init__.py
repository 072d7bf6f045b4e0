"""The anchor as optax transformations, for any pytree of parameters.

All of them need `params` in `update`, and take the same two options:

- `anchor`: a pytree like the parameters. None means a copy of the parameters given to `init`.
- `mask`: a prefix of the parameters' tree holding booleans, or a function of the parameters that returns
  one. Only leaves marked True are anchored. An optimiser still trains the others. "matching" anchors the
  leaves that `anchor` has with the same path and shape, as for a pretrained model with a new head.

A strength, learning rate or radius may be a schedule of the step count.
"""

from cl_theory.optim._gauss_newton import curvature_diagonal
from cl_theory.optim._state import AnchorState, reanchor
from cl_theory.optim._transformations import (
    add_anchor_penalty,
    add_curvature_penalty,
    project_to_anchor,
    proximal_adam,
    proximal_sgd,
)

__all__ = [
    "AnchorState",
    "add_anchor_penalty",
    "add_curvature_penalty",
    "curvature_diagonal",
    "project_to_anchor",
    "proximal_adam",
    "proximal_sgd",
    "reanchor",
]
