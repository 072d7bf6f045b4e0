"""`solve` and `solve_path`: check the arguments, then hand them to the compiled path."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from cl_theory._convex.path import fit_path
from cl_theory._convex.problem import Fit
from cl_theory._convex.staging import Arrays, Padding, padded_path, with_fallback
from cl_theory._core import checks
from cl_theory._core.losses import Loss, get_loss, output_shape
from cl_theory._core.numerics import at_index
from cl_theory._core.programs import is_eager

_SMALL = 1 << 18  # Entries. A solve of this size takes far less time than compiling, so it is padded freely.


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

    This is the biased regularised ERM of
    [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    It works under `jit`, `vmap` and `grad`. Invalid concrete arguments raise `ValueError`. A lane whose
    traced arguments are invalid gets NaN parameters and `converged=False`, and leaves the other lanes alone.

    Args:
        x: Features, (n, d), whose dtype sets the precision. Add a constant column for an intercept.
        y: Labels, (n,): ±1 or 0 and 1 for two classes, and 0 to k − 1 for softmax. The squared loss
            also takes (n, k).
        loss: "logistic", "hinge", "squared_hinge", "softmax", "squared", "absolute", "huber", or
            one from `cl.losses`.
        mu: The strength of the anchor. Infinity returns the anchor, and zero needs a radius.
        anchor: The centre of the penalty, shaped like the parameters. None is zero.
        weights: The non-negative sᵢ, (n,). None weighs all rows alike.
        radius: Minimise over ‖w − anchor‖ ≤ radius only.
        tol: The gap to reach. None is 1e-5, or 16 roundings of the objective if that is more.
        classes: The number of softmax classes. None reads it from the anchor, else from the labels.

    Returns:
        A `Fit`: the minimiser, and a duality gap that bounds its suboptimality.

    Example:
        >>> fit = cl.solve([[1.0], [2.0]], [1.0, 2.0], loss="squared", mu=2.5)
        >>> print(fit.params, fit.converged)
        [0.5] True
    """
    radius = check_radius(radius)
    mu = check_mu(checks.scalar("mu", mu), radius)
    return _solve(x, y, loss, mu, anchor, weights, radius, tol, classes)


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
    """`solve` for each of `mus`, from the largest down, sharing the work.

    Args:
        x: Features, (n, d).
        y: Labels, as in `solve`.
        loss: As in `solve`.
        mus: The strengths of the anchor, positive and in any order.
        anchor: The centre of the penalty. None is zero.
        weights: One for each row. None weighs all rows alike.
        tol: As in `solve`.
        classes: As in `solve`.

    Returns:
        A `Fit` whose fields are stacked in the order of `mus`.

    Example:
        >>> path = cl.solve_path([[1.0], [2.0]], [1.0, 2.0], loss="squared", mus=[7.5, 2.5])
        >>> print(path.params[:, 0])
        [0.25 0.5 ]
    """
    return _solve(x, y, loss, check_path(mus), anchor, weights, None, tol, classes)


def _solve(
    x: npt.ArrayLike,
    y: npt.ArrayLike,
    loss: str | Loss,
    mus: Array | np.ndarray,
    anchor: npt.ArrayLike | None,
    weights: npt.ArrayLike | None,
    radius: Array | np.ndarray | None,
    tol: npt.ArrayLike | None,
    classes: int | None,
) -> Fit:
    """For one μ or a vector of them."""
    loss, tol = get_loss(loss), check_tol(tol)
    arrays = check_arrays(loss, x, y, weights, anchor, classes)
    dtype, wanted = precision(arrays.x), slice(len(mus)) if mus.ndim else 0
    # Arrays that the caller has put on certain devices stay there, as they are.
    if not is_eager() or any(isinstance(array, jax.Array) and array.committed for array in arrays):
        given = jax.tree.map(lambda array: jnp.asarray(array, dtype), (*arrays, mus.reshape(-1), radius, tol))
        return at_index(fit_path(loss, *given), wanted)

    rows, columns = arrays.x.shape
    padding = Padding.of(rows, columns, 1 if arrays.x.size <= _SMALL else 1 / 8)
    data = padding.apply(arrays._replace(weights=np.ones(rows)) if weights is None else arrays, dtype)
    with np.errstate(over="ignore"):
        mus, radius, tol = jax.tree.map(lambda number: np.asarray(number, dtype), (mus, radius, tol))
    path = padded_path(mus, data.anchor.size, dtype) if mus.ndim else mus[None]

    def attempt(first_order: bool) -> Fit:
        return fit_path(loss, *data, path, radius, tol, first_order=first_order)

    fits = with_fallback(attempt) if radius is None else jax.device_get(attempt(False))
    return jax.device_put(Fit(fits.params[wanted, :columns], *(field[wanted] for field in fits[1:])))


def check_arrays(
    loss: Loss,
    x: npt.ArrayLike,
    y: npt.ArrayLike,
    weights: npt.ArrayLike | None,
    anchor: npt.ArrayLike | None,
    classes: int | None,
) -> Arrays:
    x, y = checks.table(x, y)
    weights = None if weights is None else _check_weights(weights, len(x))
    anchor = None if anchor is None else checks.finite("anchor", anchor)
    if loss.labels == "classes" and classes is None and anchor is not None and anchor.ndim == 2:
        classes = anchor.shape[-1]
    shape = (x.shape[1], *output_shape(loss, y, classes, weights))
    if anchor is not None and anchor.shape != shape:
        raise ValueError(
            f"anchor has shape {anchor.shape}, but the parameters have shape {shape}. "
            "Pass an anchor fitted on the same features and outputs."
        )
    return Arrays(x, y, weights, np.zeros(shape, np.float32) if anchor is None else anchor)


def precision(x: Array | np.ndarray) -> np.dtype:
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    return np.dtype(
        jax.dtypes.canonicalize_dtype(jnp.promote_types(x.dtype, jnp.float32) if floating else float)
    )


def check_path(mus: npt.ArrayLike) -> Array | np.ndarray:
    mus = check_mu(mus)
    if mus.ndim != 1 or mus.size == 0:
        raise ValueError(f"mus has shape {mus.shape}. Pass a flat list of at least one value.")
    return mus


def check_mu(mu: npt.ArrayLike, radius: npt.ArrayLike | None = None) -> Array | np.ndarray:
    mu = checks.non_negative("mu", mu)
    unbounded = radius is None or (not checks.is_traced(radius) and radius == np.inf)
    if unbounded and not checks.is_traced(mu) and (np.asarray(mu) == 0).any():
        raise ValueError(
            "mu = 0 leaves no certificate, and perhaps no minimum. Use a small mu such as 1e-4, or a radius."
        )
    return mu


def check_radius(radius: npt.ArrayLike | None) -> Array | np.ndarray | None:
    return None if radius is None else checks.non_negative("radius", checks.scalar("radius", radius))


def check_tol(tol: npt.ArrayLike | None) -> Array | np.ndarray | None:
    return None if tol is None else checks.non_negative("tol", checks.scalar("tol", tol))


def _check_weights(weights: npt.ArrayLike, rows: int) -> Array | np.ndarray:
    weights = checks.non_negative("weights", checks.finite("weights", weights))
    if weights.shape != (rows,):
        raise ValueError(f"x has {rows} rows but weights has shape {weights.shape}. Give one for each row.")
    if not checks.is_traced(weights) and not np.asarray(weights).any():
        raise ValueError("All weights are zero, which leaves no rows. Give at least one a positive weight.")
    return weights
