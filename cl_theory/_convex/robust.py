"""The robust losses: the method of multipliers, with semismooth Newton steps.

A new variable t ≥ ‖w‖_* makes each row's error linear in z = (w, t). The rows' kinks and that cone get
multipliers and a quadratic penalty, which leaves a function of z with a continuous gradient. Newton's
method minimises it; then the multipliers move, and the penalty grows.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._convex.problem import Fit, Problem, make_problem
from cl_theory._convex.robust_loss import dual_norm, into_ball, next_slopes, robust_gap
from cl_theory._core import linalg, loops
from cl_theory._core.bracket import bisect
from cl_theory._core.losses import Loss
from cl_theory._core.numerics import any_lane, change_in, matmul, norm, select
from cl_theory._core.programs import program
from cl_theory._core.pytree import pytree, static

MAX_FEATURES = 4096  # Each step factorises a square matrix of this size.
_MAX_STEPS, _PATIENCE = 400, 60
_STEPS_A_ROUND = 15  # The most Newton steps before the multipliers move.
_PENALTY_GROWTH = 3.0
_HALVINGS = 16
_DERIVATIVE_ROUNDS = 200


class _Multipliers(NamedTuple):
    slopes: Array  # The rows' (b, c).
    cone: Array  # (ζ, κ), with ζ in the adversary's ball of radius κ.


@pytree
class _Lagrangian:
    problem: Problem
    mu: Array
    budget: Array
    penalty: Array
    ball: str = static()

    @property
    def cone_penalty(self) -> Array:
        return self.penalty * lax.stop_gradient(self.mu + jnp.mean(self.problem.column_size**2) / 10)

    def rows(self, p: Array, t: Array, old: _Multipliers) -> Array:
        return next_slopes(self.problem.loss, p, self.problem.y, self.budget * t, old.slopes, self.penalty)

    def cone(self, z: Array, old: _Multipliers) -> Array:
        moved = old.cone + self.cone_penalty * _mirrored(z)
        vector, radius = moved[:-1], moved[-1]
        if self.ball == "l2":
            radius = jnp.maximum(radius, (radius + norm(vector)) / 2)
        else:
            # The new radius is the mean of the old one and of the entries that exceed the new one.
            sizes, old_radius = lax.stop_gradient((jnp.abs(vector), radius))
            means = (old_radius + jnp.cumsum(-jnp.sort(-sizes))) / jnp.arange(2, len(z) + 1)
            over = sizes > jnp.maximum(jnp.max(means), old_radius)
            radius = (radius + jnp.sum(over * jnp.abs(vector))) / (1 + jnp.sum(over))
        radius = jnp.maximum(radius, 0)
        return jnp.append(into_ball(vector, radius, self.ball), radius)

    def updated(self, z: Array, old: _Multipliers) -> _Multipliers:
        return _Multipliers(self.rows(self.problem.predict(z[:-1]), z[-1], old), self.cone(z, old))

    def gradient(self, z: Array, new: _Multipliers) -> Array:
        in_w = self.problem.gradient(new.slopes[0]) + self.mu * (z[:-1] - self.problem.anchor)
        return jnp.append(in_w, self.budget * self.problem.mean(new.slopes[1])) + _mirrored(new.cone)

    def factor(self, z: Array, old: _Multipliers) -> Array:
        """The Cholesky factor of a generalised Hessian."""
        problem, p = self.problem, self.problem.predict(z[:-1])
        _, change = jax.linearize(lambda p, t: self.rows(p, t, old), p, z[-1])
        by_p, by_t = change(jnp.ones_like(p), 0 * z[-1]), change(jnp.zeros_like(p), jnp.ones_like(z[-1]))
        block = matmul(problem.x.T * (problem.weights * by_p[0]), problem.x)
        edge, corner = problem.gradient(by_t[0]), self.budget * problem.mean(by_t[1])
        hessian = jnp.block([[block, edge[:, None]], [edge, corner]])
        hessian += jax.jacfwd(lambda z: _mirrored(self.cone(z, old)))(z)
        # t has no curvature of its own, and rounding must not make the matrix indefinite.
        ridge = jnp.full_like(z, self.mu).at[-1].set(self.mu / len(z) / 1000)
        return linalg.cholesky(
            hessian + jnp.diag(ridge + 8 * problem.eps * len(z) ** 0.5 * jnp.diag(hessian))
        )

    def step_length(self, z: Array, move: Array, old: _Multipliers) -> Array:
        """The minimum along a move, by bisection on the slope, which rounding spoils later than the value."""
        problem = self.problem
        p, dp = problem.predict(z[:-1]), problem.predict(move[:-1])

        def slope(length: Array) -> Array:
            at = z + length * move
            b, c = self.rows(p + length * dp, at[-1], old)
            rest = _mirrored(self.cone(at, old)).at[:-1].add(self.mu * (at[:-1] - problem.anchor))
            return problem.mean(b * dp + c * self.budget * move[-1]) + jnp.sum(rest * move)

        ends = bisect(lambda log: slope(jnp.exp(log)) > 0, jnp.array([-24, 1], z.dtype), _HALVINGS)
        return jnp.exp(jnp.mean(ends))


def _mirrored(z: Array) -> Array:
    return z.at[-1].multiply(-1)


class _Point(NamedTuple):
    z: Array
    multipliers: _Multipliers
    penalty: Array


class _State(NamedTuple):
    point: _Point
    best: Fit
    best_point: _Point
    active: Array
    in_round: Array
    steps: Array


def _solve(lagrangian: _Lagrangian, wanted: Array) -> tuple[Fit, _Point]:
    problem, ball = lagrangian.problem, lagrangian.ball

    def iterate(state: _State) -> _State:
        z, old, penalty = state.point
        now = dataclasses.replace(lagrangian, penalty=penalty)
        gradient = now.gradient(z, now.updated(z, old))
        move = -linalg.cho_solve(now.factor(z, old), gradient)
        failed = ~jnp.all(jnp.isfinite(move))
        z = jnp.where(failed, z, z + now.step_length(z, move, old) * move)
        new = now.updated(z, old)

        # This w, unlike z's own, has its zeros exactly.
        w = (old.cone + now.cone_penalty * z - new.cone)[:-1] / now.cone_penalty
        gap, tol = robust_gap(problem, w, new.slopes, now.mu, now.budget, ball)
        better = state.active & (gap < state.best.gap)
        found = Fit(w, gap, gap <= tol, state.steps + 1), _Point(z, new, penalty)
        best, best_point = select(better, found, (state.best, state.best_point))

        shift = jnp.sum((new.cone - old.cone) ** 2) / now.cone_penalty
        shift += problem.mean(jnp.sum((new.slopes - old.slopes) ** 2, axis=0)) / penalty
        solved = -jnp.sum(gradient * move) <= shift / 10
        moves = solved | (state.in_round >= _STEPS_A_ROUND)
        # A round that Newton's method could not finish was too ill-conditioned for this precision.
        penalty = jnp.where(
            solved, penalty * _PENALTY_GROWTH, jnp.where(moves | failed, penalty / _PENALTY_GROWTH, penalty)
        )
        point = _Point(z, select(moves, new, old), jnp.minimum(penalty, problem.eps**-0.5))
        active = state.active & ~best.converged & (state.steps - best.steps < _PATIENCE)
        return _State(
            point, best, best_point, active, jnp.where(moves, 0, state.in_round + 1), state.steps + 1
        )

    z, none = jnp.append(problem.anchor, dual_norm(problem.anchor, ball)), jnp.int32(0)
    start = _Point(z, _Multipliers(jnp.zeros((2, len(problem.x)), z.dtype), 0 * z), lagrangian.penalty)
    unsolved = Fit(problem.anchor, jnp.full((), jnp.inf, z.dtype), jnp.bool_(False), none)
    first = _State(start, unsolved, start, wanted, none, none)
    end = loops.while_loop(lambda s: any_lane(s.active) & (s.steps < _MAX_STEPS), iterate, first)
    return end.best, end.best_point


@jax.custom_jvp
def _derivative(lagrangian: _Lagrangian, point: _Point) -> Array:
    """Zero, with the solution's derivative. Unless it is differentiated, it costs nothing to compile."""
    return jnp.zeros_like(lagrangian.problem.anchor)


@_derivative.defjvp
def _derivative_jvp(
    primals: tuple[_Lagrangian, _Point], tangents: tuple[_Lagrangian, _Point]
) -> tuple[Array, Array]:
    rounds = functools.partial(_further_rounds, point=lax.stop_gradient(primals[1]))
    return _derivative(*primals), jax.jvp(rounds, primals[:1], tangents[:1])[1]


def _further_rounds(lagrangian: _Lagrangian, point: _Point) -> Array:
    """Rounds that stay at the solution, so that their derivative converges to the solution's."""
    now, fixed = dataclasses.replace(lagrangian, penalty=point.penalty), (point.z, point.multipliers)
    inverse = linalg.cho_solve(
        lax.stop_gradient(now).factor(*fixed), jnp.eye(len(point.z), dtype=point.z.dtype)
    )

    def pinned(value: Array, change: Array) -> Array:
        return value + change_in(change)

    def one_round(_: int, carry: tuple[Array, _Multipliers]) -> tuple[Array, _Multipliers]:
        z, old = carry
        z = pinned(point.z, z - matmul(inverse, now.gradient(z, now.updated(z, old))))
        return z, jax.tree.map(pinned, point.multipliers, now.updated(z, old))

    return loops.fori_loop(0, _DERIVATIVE_ROUNDS, one_round, fixed)[0][:-1]


@functools.partial(program, static_argnums=(0, 1))
def fit_robust(
    loss: Loss,
    ball: str,
    x: Array,
    y: Array,
    weights: Array,
    anchor: Array,
    mus: Array,
    budget: Array,
    tol: Array | None,
) -> Fit:
    """Certified solutions, stacked over μ. As in `fit_path`, invalid input gives NaN."""
    problem, valid = make_problem(loss, x, y, weights, anchor, tol)

    def fit(mu: Array) -> Fit:
        pinned, usable = mu == jnp.inf, valid & (mu > 0) & (budget >= 0)
        lagrangian = _Lagrangian(problem, jnp.where(pinned | ~usable, 1, mu), budget, jnp.ones_like(mu), ball)
        found, point = _solve(lax.stop_gradient(lagrangian), usable & ~pinned)
        params = jnp.where(pinned, anchor, found.params + _derivative(lagrangian, point))
        params, gap = (
            jnp.where(usable, value, jnp.nan) for value in (params, jnp.where(pinned, 0, found.gap))
        )
        return Fit(params, gap, usable & (pinned | found.converged), found.steps)

    return lax.map(fit, mus)
