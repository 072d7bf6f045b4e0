"""A convex task's risk, in the form that the search for r needs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex import certificate
from cl_theory._convex.minimum import Minimum, minimum_loss
from cl_theory._convex.problem import Problem
from cl_theory._convex.unconstrained import solve_one
from cl_theory._core import linalg
from cl_theory._core.numerics import change_in, matmul, norm, per_row
from cl_theory._core.programs import program
from cl_theory._core.pytree import pytree
from cl_theory.tasks import Dataset, GaussianMixture, LinearRegression, SphereRegression, Task
from cl_theory.tasks._dataset import training_problem
from cl_theory.tasks._sphere_regression import mean_coordinate


class Landscape:
    """An excess risk, and the solutions of its anchored problem."""

    def excess(self, w: Array) -> tuple[Array, Array]:
        """The excess over the best parameters known, and the size of its rounding error."""
        raise NotImplementedError

    def minimiser(self, near: Array) -> Array:
        """The best parameters known. Where there are many, those nearest to `near`."""
        raise NotImplementedError

    def proximal(self, w: Array, mu: Array, start: Array, tol: Array, wanted: Array) -> tuple[Array, Array]:
        """The v that minimises excess(v) + mu/2 · ‖v − w‖², and a bound on the error in that minimum."""
        raise NotImplementedError

    @property
    def uncertainty(self) -> float | Array:
        """How far the minimum risk may lie below that of the best parameters known."""
        return 0.0


def _eps(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps)


@pytree
class Quadratic(Landscape):
    """½ (w − centre)ᵀ H (w − centre). H is a matrix with these axes as rows, or a diagonal with no axes."""

    centre: Array
    hessian: Array
    curvatures: Array
    axes: Array | None

    def excess(self, w: Array) -> tuple[Array, Array]:
        offset = w - self.centre
        gradient = self.hessian * offset if self.axes is None else matmul(self.hessian, offset)
        diagonal = self.hessian if self.axes is None else jnp.diag(self.hessian)
        sizes = (
            per_row(diagonal, offset) * offset**2
            + jnp.abs(offset * gradient)
            + jnp.abs(gradient * self.centre)
        )
        return jnp.sum(offset * gradient) / 2, lax.stop_gradient(2 * _eps(w) * jnp.sum(sizes))

    def _approach(self, w: Array, shares: Array) -> Array:
        """Go this share of the way to the centre along each axis."""
        if self.axes is None:
            return w - shares * (w - self.centre)
        return w - matmul(self.axes.T, per_row(shares, w) * matmul(self.axes, w - self.centre))

    def minimiser(self, near: Array) -> Array:
        if self.axes is None:
            return jnp.where(self.curvatures > 0, self.centre, near)
        flat = (self.curvatures == 0).any() | (len(self.axes) < len(near))
        nearest = self._approach(near, (self.curvatures > 0).astype(near.dtype))
        value, error = self.excess(nearest)
        return jnp.where(flat & (value <= error), nearest, self.centre)

    def proximal(self, w: Array, mu: Array, start: Array, tol: Array, wanted: Array) -> tuple[Array, Array]:
        def gradient(v: Array) -> Array:
            return jax.grad(lambda v: self.excess(v)[0])(v) + mu * (v - w)

        def newton(g: Array) -> Array:
            if self.axes is None:
                return g / (self.curvatures + mu)
            along = matmul(self.axes, g)
            step = matmul(self.axes.T, along / per_row(self.curvatures + mu, along))
            return step if len(self.axes) == len(w) else step + (g - matmul(self.axes.T, along)) / mu

        v = self._approach(w, self.curvatures / (self.curvatures + mu))
        v = v - newton(gradient(v))  # Removes most of the rounding in the axes.
        # Newton's decrement is exact for a quadratic. It is doubled, for the rounding that is left.
        return v, jnp.abs(jnp.sum(gradient(v) * newton(gradient(v))))


@pytree
class Cone(Landscape):
    """slope · ‖w − centre‖."""

    centre: Array
    slope: Array

    def excess(self, w: Array) -> tuple[Array, Array]:
        value = self.slope * norm(w - self.centre)
        return value, lax.stop_gradient(4 * _eps(w) * value)

    def minimiser(self, near: Array) -> Array:
        return self.centre

    def proximal(self, w: Array, mu: Array, start: Array, tol: Array, wanted: Array) -> tuple[Array, Array]:
        kept = jnp.fmax(1 - self.slope / (mu * norm(w - self.centre)), 0)
        v = self.centre + kept * (w - self.centre)
        return v, _eps(w) * self.slope * norm(v) * (kept > 0)


@pytree
class Mixture(Landscape):
    task: GaussianMixture
    optimum: Array

    def excess(self, w: Array) -> tuple[Array, Array]:
        score = self.task.evaluate(w)
        return score.excess_risk, lax.stop_gradient(8 * _eps(w) * score.risk)

    def minimiser(self, near: Array) -> Array:
        return self.optimum

    def proximal(self, w: Array, mu: Array, start: Array, tol: Array, wanted: Array) -> tuple[Array, Array]:
        # By symmetry the solution lies in the plane of w and the classes' axis. Newton's method runs there.
        axis = self.task.direction
        across = w - jnp.sum(w * axis) * axis
        plane = jnp.stack([axis, across / jnp.maximum(norm(across), 1e-30)])
        target = jnp.stack([jnp.sum(w * axis), norm(across)])

        def gradient(z: Array) -> Array:
            return jax.grad(lambda z: self.task._risk(z[0], norm(z)))(z) + mu * (z - target)

        def unfinished(state: tuple[Array, Array, Array]) -> Array:
            return wanted & (state[1] > 2 * mu * tol) & (state[2] < 50)

        def newton(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            z, _, passes = state
            (a, b), (c, d) = jax.jacfwd(gradient)(z)
            step = matmul(jnp.array([[d, -b], [-c, a]]), gradient(z)) / (a * d - b * c)
            # Lengths are judged by the gradient, whose digits outlast the objective's.
            trials = z - jnp.append(0.25 ** jnp.arange(7, dtype=z.dtype), 0)[:, None] * jnp.nan_to_num(step)
            sizes = jnp.sum(jax.vmap(gradient)(trials) ** 2, axis=1)
            best = jnp.nanargmin(sizes)
            return trials[best], sizes[best], jnp.where(best == len(trials) - 1, 50, passes + 1)

        z, size, _ = lax.while_loop(
            unfinished, newton, (matmul(plane, start), jnp.full_like(mu, jnp.inf), jnp.int32(0))
        )
        return matmul(z, plane), size / (2 * mu)


@pytree
class Sample(Landscape):
    """The mean loss on some rows."""

    problem: Problem
    minimum: Minimum
    best: Array

    def excess(self, w: Array) -> tuple[Array, Array]:
        value, error = certificate.mean_loss(self.problem, w)
        return value - self.best, error

    def minimiser(self, near: Array) -> Array:
        return self.minimum.params

    def proximal(self, w: Array, mu: Array, start: Array, tol: Array, wanted: Array) -> tuple[Array, Array]:
        fit = solve_one(dataclasses.replace(self.problem, anchor=w, tol=tol), mu, wanted, start).fit
        return fit.params, fit.gap

    @property
    def uncertainty(self) -> Array:
        return self.minimum.upper - self.minimum.lower


def check_convex(*tasks: Task) -> None:
    for task in tasks:
        if not isinstance(task, Dataset | GaussianMixture | LinearRegression | SphereRegression):
            raise ValueError(
                f"r has a certified bracket only on the plain built-in tasks, not on {type(task).__name__}. "
                "Put a sample of a convex task in a cl.tasks.Dataset, or use cl.transfer.estimate_radius."
            )


@program
def landscape(task: Any, counts: Array | None = None) -> Landscape:
    """`counts` says how often each training row of a Dataset is counted."""
    if isinstance(task, GaussianMixture):
        return Mixture(task, lax.stop_gradient(task.optimum))
    if isinstance(task, Dataset):
        problem = training_problem(task, counts)
        if task.loss == "squared":
            return _least_squares(problem)
        minimum = minimum_loss(problem)
        # The minimum loss moves with the data as the loss of its minimiser does.
        moving = certificate.mean_loss(problem, minimum.params)[0]
        return Sample(problem, minimum, minimum.upper + change_in(moving))

    dim = task.optimum.size
    if task.loss == "absolute":
        return Cone(task.optimum, task.scale * mean_coordinate(dim))
    hessian = task.covariance if isinstance(task, LinearRegression) else jnp.full(dim, task.scale**2 / dim)
    if hessian.ndim == 1:
        return Quadratic(task.optimum, hessian, lax.stop_gradient(hessian), None)
    scale = jnp.sqrt(lax.stop_gradient(jnp.where(jnp.diag(hessian) > 0, jnp.diag(hessian), 1)))
    values, vectors = linalg.eigh(hessian / scale / scale[:, None])
    roots = jnp.sqrt(jnp.where(values > 8 * _eps(hessian) * values[-1], values, 0))
    return Quadratic(task.optimum, hessian, *_curvatures_and_axes(roots, vectors.T, scale))


def _curvatures_and_axes(roots: Array, basis: Array, scale: Array) -> tuple[Array, Array]:
    """From a factorisation on features of unit size, where a small feature is not mistaken for a flat one."""
    _, singular, axes = linalg.svd(roots[:, None] * basis * scale)
    return jnp.where(jnp.arange(len(singular)) < jnp.sum(roots > 0), singular**2, 0), axes


def _least_squares(problem: Problem) -> Quadratic:
    rows = jnp.sqrt(lax.stop_gradient(problem.weights))[:, None] * problem.x
    scale = jnp.where(problem.column_size > 0, problem.column_size, 1)
    _, roots, basis = linalg.svd(rows / scale)
    roots = jnp.where(roots > 30 * problem.eps * roots[0], roots, 0)
    whiten = jnp.where(roots > 0, 1 / roots, 0)[:, None] * basis / scale

    def newton(w: Array) -> Array:
        return w - matmul(whiten.T, matmul(whiten, problem.gradient(problem.predict(w) - problem.y)))

    # Further steps remove the rounding of the first, and the last one carries the derivative.
    centre = newton(lax.stop_gradient(newton(newton(problem.anchor))))
    return Quadratic(centre, matmul(rows.T, rows), *_curvatures_and_axes(roots, basis, scale))
