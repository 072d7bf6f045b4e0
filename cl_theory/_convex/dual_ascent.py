"""The hinge and absolute losses without a factorisation: accelerated projected ascent on the dual.

The dual's variables are the rows' slopes β, which give w = a − Xᵀ(sβ)/μ, and its gradient is the residuals.
This is FISTA with the restarts of O'Donoghue and Candès (2015). An iteration reads X twice, and about
2.5·‖x‖/√μ of them are needed, so it leaves a small μ to the interior-point method.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from cl_theory._convex import certificate
from cl_theory._convex.problem import Fit, Method, Problem, Solution
from cl_theory._core import loops
from cl_theory._core.losses import KinkedLoss
from cl_theory._core.numerics import any_lane, count_of

_SHARE = 0.8  # Of the tolerance. The rest is left for the certificate's allowance for rounding.
# The step grows while it can, since only the rows near their kink limit it in the end.
_LIPSCHITZ_DECAY = 0.9


class _Dual(NamedTuple):
    slopes: Array
    shift: Array  # XXᵀ(sβ), by which the predictions fall for μ = 1.


class _Iterate(NamedTuple):
    now: _Dual
    before: _Dual
    lipschitz: Array
    since_restart: Array  # Steps since the momentum was last restarted.
    active: Array
    steps: Array
    passes: Array


def dual_ascent(problem: Problem) -> Method:
    """Each μ starts from the slopes for the one before."""
    low, high = cast(KinkedLoss, problem.loss).slopes(problem.y)
    at_anchor = problem.predict(problem.anchor) - problem.y
    max_steps = 200 + 6 * min(problem.x.shape)  # About twice the cost of the interior-point method.

    def solve(state: tuple[_Dual, Array], mu: Array, wanted: Array) -> tuple[tuple, Solution]:
        def iterate(state: _Iterate) -> _Iterate:
            now, momentum = state.now, state.since_restart / (state.since_restart + 3)
            lookahead = _Dual(*(a + momentum * (a - b) for a, b in zip(now, state.before, strict=True)))
            slopes = jnp.clip(
                lookahead.slopes + (mu * at_anchor - lookahead.shift) / state.lipschitz, low, high
            )
            slopes = jnp.where(state.active, slopes, now.slopes)
            shift = problem.predict(problem.gradient(slopes))

            move, residual = slopes - lookahead.slopes, at_anchor - shift / mu
            losses = jnp.maximum(high * residual, low * residual)
            terms = losses - slopes * residual, losses, move * (shift - lookahead.shift), move**2
            slack, loss, curvature, size, alignment = problem.means(*terms, move * (slopes - now.slopes))
            lipschitz = jnp.fmin(
                jnp.fmax(_LIPSCHITZ_DECAY * state.lipschitz, curvature / size), problem.row_square
            )
            lipschitz = jnp.where(state.active, lipschitz, state.lipschitz)
            since_restart = jnp.where(alignment < 0, 0, state.since_restart + 1)
            active = state.active & (slack > _SHARE * problem.tolerance(loss))
            steps = state.steps + state.active
            return _Iterate(
                _Dual(slopes, shift), now, lipschitz, since_restart, active, steps, state.passes + 1
            )

        tractable, none = wanted & (4 * problem.row_square < mu * max_steps**2), jnp.int32(0)
        first = _Iterate(state[0], state[0], state[1], jnp.zeros_like(mu), tractable, none, none)
        end = loops.while_loop(lambda s: any_lane(s.active) & (s.passes < max_steps), iterate, first)
        w = problem.anchor - problem.gradient(end.now.slopes) / mu
        found = certificate.kinked_gap(problem, w, end.now.slopes, mu)
        fit = Fit(w, found.gap, found.gap <= problem.tolerance(found.objective), end.steps)
        return (end.now, end.lipschitz), Solution(fit, mu)

    zero = jnp.zeros_like(at_anchor)
    return Method((_Dual(zero, zero), problem.row_square / count_of(problem.column_size > 0)), solve)
