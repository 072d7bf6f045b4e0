"""`solve` and `solve_path`: check the arguments, then hand them to the compiled path."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cl_theory._convex.path import fit_path
from cl_theory._convex.problem import Fit
from cl_theory._core import checks
from cl_theory._core.losses import Loss, get_loss, output_shape


def solve(
    x: ArrayLike,
    y: ArrayLike,
    loss: str | Loss = "logistic",
    mu: ArrayLike = 0.1,
    anchor: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    radius: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    *,
    classes: int | None = None,
) -> Fit:
    """Minimise Σ sᵢ ℓ(⟨w, xᵢ⟩, yᵢ) / Σ sᵢ + mu/2 · ‖w − anchor‖², and certify the result.

    This is the biased regularised ERM of Arora, Wang and Zhang (NeurIPS 2025). It works under `jit`,
    `vmap` and `grad`. Invalid concrete arguments raise `ValueError`. A lane whose traced arguments are
    invalid gets NaN parameters and `converged=False`, and leaves the other lanes alone.

    Args:
        x: Features, (n, d), whose dtype sets the precision. Add a constant column for an intercept.
        y: Labels, (n,): ±1 or 0 and 1 for two classes, and 0 to k − 1 for softmax. The squared loss
            also takes (n, k).
        loss: "logistic", "hinge", "squared_hinge", "softmax", "squared", "absolute", "huber", or
            one from `cl.losses`.
        mu: The strength of the anchor. Infinity returns the anchor, and zero needs a radius.
        anchor: Where the penalty pulls, shaped like the parameters. None is zero.
        weights: The non-negative sᵢ, (n,). None weighs all rows alike.
        radius: Minimise over ‖w − anchor‖ ≤ radius only.
        tol: The gap to reach. None is 1e-5, or 16 roundings of the objective if that is more.
        classes: The number of softmax classes. None reads it from the anchor, else from the labels.

    Example:
        >>> fit = cl.solve([[1.0], [2.0]], [1.0, 2.0], loss="squared", mu=2.5)
        >>> print(fit.params, fit.converged)
        [0.5] True
    """
    radius = check_radius(radius)
    mus = check_mu(checks.scalar("mu", mu), radius).reshape(1)
    path = _solve(x, y, loss, mus, anchor, weights, radius, tol, classes)
    return jax.tree.map(lambda stacked: stacked[0], path)


def solve_path(
    x: ArrayLike,
    y: ArrayLike,
    loss: str | Loss = "logistic",
    mus: ArrayLike | Sequence[float] = (0.1, 1.0, 10.0),
    anchor: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    *,
    classes: int | None = None,
) -> Fit:
    """`solve` for each of `mus`, sharing the work. Results are stacked in the order given.

    Example:
        >>> path = cl.solve_path([[1.0], [2.0]], [1.0, 2.0], loss="squared", mus=[7.5, 2.5])
        >>> print(path.params[:, 0])
        [0.25 0.5 ]
    """
    strengths = check_mu(mus)
    if strengths.ndim != 1 or strengths.size == 0:
        raise ValueError(f"mus has shape {strengths.shape}. Pass a flat list of at least one value.")
    return _solve(x, y, loss, strengths, anchor, weights, None, tol, classes)


def _solve(
    x: Any,
    y: Any,
    loss: str | Loss,
    mus: Any,
    anchor: Any,
    weights: Any,
    radius: Any,
    tol: Any,
    classes: int | None,
) -> Fit:
    chosen = get_loss(loss)
    features, labels = checks.table(x, y)
    shares = None if weights is None else _check_weights(weights, len(features))
    centre = None if anchor is None else checks.finite("anchor", anchor)
    if chosen.labels == "classes" and classes is None and centre is not None and centre.ndim == 2:
        classes = centre.shape[-1]
    shape = (features.shape[1], *output_shape(chosen, labels, classes, shares))
    if centre is not None and centre.shape != shape:
        raise ValueError(
            f"anchor has shape {centre.shape}, but the parameters have shape {shape}. "
            "Pass an anchor fitted on the same features and outputs."
        )

    floating = jnp.issubdtype(features.dtype, jnp.floating)
    dtype = jax.dtypes.canonicalize_dtype(
        jnp.promote_types(features.dtype, jnp.float32) if floating else float
    )

    def cast(array: Any) -> Any:
        return None if array is None else jnp.asarray(array, dtype)

    centre = jnp.zeros(shape, dtype) if centre is None else cast(centre)
    data = cast(features), cast(labels), cast(shares)
    return fit_path(chosen, *data, centre, cast(mus), cast(radius), cast(check_tol(tol)))


def check_mu(mu: Any, radius: Any = None) -> Any:
    mu = checks.non_negative("mu", mu)
    unbounded = radius is None or (not checks.is_traced(radius) and radius == np.inf)
    if unbounded and not checks.is_traced(mu) and (np.asarray(mu) == 0).any():
        raise ValueError(
            "mu = 0 leaves no certificate, and perhaps no minimum. Use a small mu such as 1e-4, or a radius."
        )
    return mu


def check_radius(radius: Any) -> Any:
    return None if radius is None else checks.non_negative("radius", checks.scalar("radius", radius))


def check_tol(tol: Any) -> Any:
    return None if tol is None else checks.non_negative("tol", checks.scalar("tol", tol))


def _check_weights(weights: Any, rows: int) -> Any:
    weights = checks.non_negative("weights", checks.finite("weights", weights))
    if weights.shape != (rows,):
        raise ValueError(f"x has {rows} rows but weights has shape {weights.shape}. Give one for each row.")
    if not checks.is_traced(weights) and not np.asarray(weights).any():
        raise ValueError("All weights are zero, which leaves no rows. Give at least one a positive weight.")
    return weights
