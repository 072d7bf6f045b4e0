"""The diagonal of a model's curvature."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.losses import Loss, SmoothLoss, get_loss
from cl_theory._core.numerics import per_row
from cl_theory.optim._state import widened

_ROWS_AT_A_TIME = 16


def curvature_diagonal(
    predict: Callable[[optax.Params, Array], Array],
    params: optax.Params,
    x: ArrayLike,
    y: ArrayLike,
    loss: str | Loss,
) -> optax.Params:
    """The diagonal of the mean loss's Gauss–Newton matrix, (1/n) Σ JᵢᵀHᵢJᵢ, for `reanchor`.

    J is a prediction's Jacobian in the parameters, and H the loss's Hessian in the prediction. It is exact,
    and for a linear model it is the Hessian's own diagonal. The cost is one backward pass for each row and
    output, so pass a few hundred rows.

    For softmax it is also the Fisher information of elastic weight consolidation,
    [Kirkpatrick et al. (2017)](https://arxiv.org/abs/1612.00796).

    Args:
        predict: Maps (params, a batch of inputs) to predictions, in evaluation mode. One whose rows affect
            each other is refused, or under a trace gives NaN.
        params: Usually the solution of the stage that has just ended.
        x: Inputs of that stage.
        y: Their labels, as for `cl.solve`.
        loss: One of `cl.solve`'s smooth losses.

    Returns:
        A pytree shaped like `params`, in float32 or wider.

    Example:
        >>> x, y = jnp.array([[1.0, 0.0], [3.0, 2.0]]), jnp.zeros(2)
        >>> print(cl.optim.curvature_diagonal(lambda w, x: x @ w, jnp.zeros(2), x, y, "squared"))
        [5. 2.]
    """
    chosen = get_loss(loss)
    if not isinstance(chosen, SmoothLoss):
        raise ValueError(
            f"The {chosen.name} loss has no curvature. Use a smooth one, such as logistic or huber."
        )
    inputs, labels = map(jnp.asarray, checks.table(x, y, flat=False))

    # A model that normalises by its batch gives a lone row the same output whatever its weights.
    alone, beside = (predict(params, inputs[jnp.array([0, other])])[0] for other in (0, -1))
    mixes_rows = jnp.max(jnp.abs(alone - beside)) > 1e-3 * jnp.max(jnp.abs(beside))
    if not checks.is_traced(mixes_rows) and mixes_rows:
        raise ValueError(
            "A row's prediction depends on the other rows, as with batch normalisation in training mode. "
            "Pass a predict that runs the model in evaluation mode."
        )

    def one_row(x: Array, y: Array) -> optax.Params:
        p, pullback = jax.vjp(lambda params: predict(params, x[None]), params)
        label = chosen.encode(y[None], p).reshape(p.shape)
        curvature = chosen.curvature(p, chosen.slope(p, label), label).reshape(-1)
        # The rows of a square root of the loss's Hessian in p.
        roots = jnp.eye(p.size, dtype=p.dtype) - (curvature if chosen.labels == "classes" else 0)
        roots = jnp.sqrt(jnp.maximum(curvature, 0))[:, None] * roots
        (gradients,) = jax.vmap(pullback)(roots.reshape(-1, *p.shape))
        return jax.tree.map(lambda g: jnp.sum(widened(g) ** 2, axis=0), gradients)

    def add(total: optax.Params, rows: Array) -> tuple[optax.Params, None]:
        shares = (rows < len(inputs)) / len(inputs)
        squares = jax.vmap(one_row)(*(array[rows % len(inputs)] for array in (inputs, labels)))
        weighted = jax.tree.map(lambda s: jnp.sum(per_row(shares, s) * s, axis=0, dtype=s.dtype), squares)
        return jax.tree.map(jnp.add, total, weighted), None

    batches = jnp.arange(len(inputs) + -len(inputs) % _ROWS_AT_A_TIME).reshape(-1, _ROWS_AT_A_TIME)
    start = jax.tree.map(lambda w: jnp.full_like(widened(w), jnp.where(mixes_rows, jnp.nan, 0)), params)
    return jax.lax.scan(add, start, batches)[0]
