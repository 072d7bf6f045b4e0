"""Linear regression with Gaussian inputs, scored exactly."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._core import checks
from cl_theory._core.numerics import matmul
from cl_theory._core.pytree import as_array, as_leaf, assign, pytree
from cl_theory.tasks._base import Constants, FromNormals, Score


@pytree
class LinearRegression(Constants, FromNormals):
    """x ~ N(0, covariance) and y = ⟨optimum, x⟩ + noise·g, with the half squared loss and exact risks.

    Attributes:
        optimum: The true parameters, (d,).
        covariance: A positive semi-definite (d, d) matrix, or its diagonal, or one variance for all
            features. None is the identity.
        noise: The deviation of the noise in y.

    Example:
        >>> task = cl.tasks.LinearRegression(jnp.array([1.0, 0.0]), covariance=4.0)
        >>> print(task.evaluate(jnp.zeros(2)).excess_risk)
        2.0
    """

    optimum: Any
    covariance: Any = None
    noise: Any = 0.1

    def __post_init__(self) -> None:
        optimum = check_optimum(self.optimum)
        covariance = _check_covariance(1.0 if self.covariance is None else self.covariance, optimum.size)
        assign(
            self,
            optimum=optimum,
            covariance=covariance,
            noise=as_leaf(checks.size("noise", self.noise)),
        )

    @property
    def loss(self) -> str:
        """Always "squared"."""
        return "squared"

    @property
    def optimal_loss(self) -> Array:
        """L*, the minimum risk."""
        return jnp.asarray(self.noise**2 / 2)

    def _input_squares(self) -> tuple[ArrayLike, ArrayLike]:
        return jnp.trace(self.covariance) if self.covariance.ndim == 2 else jnp.sum(self.covariance), jnp.inf

    def init(self, key: Array) -> Array:
        """Zeros, shaped like `optimum`."""
        return jnp.zeros_like(self.optimum)

    @property
    def _normals(self) -> int:
        return int(self.optimum.size + 1)

    def _examples(self, draws: Array) -> tuple[Array, Array]:
        if self.covariance.ndim == 2:
            x = matmul(draws[:, :-1], _cholesky(self.covariance).T)
        else:
            x = draws[:, :-1] * jnp.sqrt(self.covariance)
        return x, matmul(x, self.optimum) + self.noise * draws[:, -1]

    def evaluate(self, params: Array) -> Score:
        """The exact scores. The excess risk is ½ (w − optimum)ᵀ covariance (w − optimum)."""
        offset = params - self.optimum
        scaled = matmul(self.covariance, offset) if self.covariance.ndim == 2 else self.covariance * offset
        excess = jnp.maximum(jnp.sum(offset * scaled), 0) / 2
        risk = excess + self.optimal_loss
        return Score(jnp.sqrt(2 * risk), risk, excess)


def check_optimum(optimum: Any) -> Array:
    optimum = checks.finite("optimum", optimum)
    if optimum.ndim != 1 or optimum.size == 0:
        raise ValueError(f"optimum has shape {optimum.shape}. Pass a vector with one entry a feature.")
    return as_array(optimum)


def _cholesky(covariance: Array) -> Array:
    """A Cholesky factor. A singular matrix gets a few roundings added to its diagonal."""
    dim, used = len(covariance), jnp.diag(covariance) > 0
    matrix = covariance + jnp.diag(jnp.where(used, 0, 1))
    singular = ~jnp.isfinite(jnp.linalg.cholesky(lax.stop_gradient(matrix))[-1, -1])
    padding = jnp.where(singular, 4 * dim * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix), 0)
    return jnp.linalg.cholesky(matrix + jnp.diag(padding)) * used[:, None]


def _check_covariance(covariance: Any, dim: int) -> Array:
    covariance = checks.finite("covariance", covariance)
    if covariance.shape not in ((), (dim,), (dim, dim)):
        raise ValueError(
            f"covariance has shape {covariance.shape}, but optimum has {dim} entries. "
            f"Pass a ({dim}, {dim}) matrix, its diagonal, or one number."
        )
    if covariance.ndim < 2:
        return as_array(checks.non_negative("covariance", covariance) * np.ones(dim))
    if not checks.is_traced(covariance):
        matrix = np.asarray(covariance, np.float64)
        rounding = 1e-5 * np.abs(matrix).max()
        if np.abs(matrix - matrix.T).max() > rounding:
            raise ValueError("covariance is not symmetric. Pass a symmetric matrix, such as (S + S.T) / 2.")
        smallest = np.linalg.eigvalsh(matrix)[0]
        if smallest < -rounding:
            raise ValueError(
                f"covariance is not positive semi-definite: it has the eigenvalue {smallest:.3g}. "
                "Pass a matrix of the form A @ A.T."
            )
    return as_array(covariance)
