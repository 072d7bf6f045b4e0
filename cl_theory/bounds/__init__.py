"""The guarantees of Arora, Wang and Zhang (NeurIPS 2025), their inverses, and settings that achieve them.

The bounds are the paper's. The values of μ and the non-convex constants come from our own derivation.

Arguments broadcast, and the functions work under `jit`, `vmap` and `grad`. Concrete arguments are
computed in float64 on the host, and invalid traced ones give NaN. They share these names:

- `radius`, `alpha`: the r and α of the (r, α) condition.
- `previous`: the excess risk after the stage before.
- `lipschitz`, `smoothness`, `optimal_loss`: ρ, H and L*. Pass `task=` to use a task's own.
- `accuracy`: in an inverse, the excess risk to reach.
"""

from cl_theory.bounds._convex import (
    lipschitz,
    lipschitz_mu,
    lipschitz_samples,
    lipschitz_step,
    smooth,
    smooth_mu,
    smooth_samples,
    smooth_step,
)
from cl_theory.bounds._nonconvex import nonconvex, nonconvex_samples
from cl_theory.bounds._unroll import unroll

__all__ = [
    "lipschitz",
    "lipschitz_mu",
    "lipschitz_samples",
    "lipschitz_step",
    "nonconvex",
    "nonconvex_samples",
    "smooth",
    "smooth_mu",
    "smooth_samples",
    "smooth_step",
    "unroll",
]
