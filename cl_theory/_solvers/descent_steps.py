"""Descent as a pure step. `cl.run` scans it, and `cl.train` and sweeps with curves drive it from the host."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._convex import Fit
from cl_theory._core import loops
from cl_theory._core.numerics import select
from cl_theory._core.parameters import (
    Params,
    float_type,
    is_finite,
    squared_distance,
    trainable,
    with_trainable,
)
from cl_theory._core.pytree import pytree, static
from cl_theory._solvers import optimizers
from cl_theory._solvers.base import Batch
from cl_theory._solvers.batches import Source, Weigh, only_first, sampled, turn, unchanged, weighted_mean
from cl_theory._solvers.objective import PROBE_ROWS, StageObjective, held_out_loss
from cl_theory.tasks._objective import has_plain_loss, objective_of


class Best(NamedTuple):
    params: Params
    loss: Array


class State(NamedTuple):
    """Where a stage's descent has got to.

    Attributes:
        params: The point at which the next gradient is taken.
        optimizer_state: optax's.
        best: With validation, the best parameters so far and their loss.
        sampler_state: With a sampler, its state.
        idle: The updates in which it kept no row.
        rows: What the stage settled at its start: its sampler, or the labels that it gave itself.
        anchor: The centre of the penalty.
        mu: Its strength.
        step: The updates that this stage has made.
        loss: The mean loss of the latest update's batch, without the penalty.
    """

    params: Params
    optimizer_state: optax.OptState
    best: Best | None
    sampler_state: Any
    idle: Array | None
    rows: Any
    anchor: Params
    mu: Array
    step: Array
    loss: Array

    @property
    def solution(self) -> Params:
        """What the stage would give if it ended now."""
        return select(
            self.mu == jnp.inf, self.anchor, _iterate(self) if self.best is None else self.best.params
        )


class HeldOut(NamedTuple):
    """Validation rows: positions in the last source's batch, and 1 for each that is no padding."""

    batch: Batch
    positions: Array
    weights: Array


@pytree
class Descending:
    """All that stays fixed while a stage descends. Updates take turns among several sources, by `shares`.

    The last source is the stage's own. `sharding` splits each batch over devices.
    """

    solver: Any
    sources: tuple[Source, ...]
    key: Array
    shares: Array | None = None
    held_out: HeldOut | None = None
    strengths: Any = None
    sampler: Any = None
    sharding: Any = static(default=None)

    def begin(
        self, start: Params, anchor: Params, mu: Array, carried: Any = None, fresh: Any = True
    ) -> State:
        """`carried` is an earlier stage's optimiser state, which is used unless `fresh`."""
        w, nan = trainable(start), jnp.full((), jnp.nan, float_type(anchor))
        state = optimizers.made(self.solver, anchor).init(w)
        optimizers.check(state, in_ball=self.solver.radius is not None)
        if carried is not None:
            # A ball's own state holds its centre, which has moved.
            carried = carried if self.solver.radius is None else (carried[0], state[1])
            w, state = select(fresh, (w, state), (optimizers.resumed(carried, w), carried))
        best = None if self.held_out is None else Best(start, self._validate(start))
        return State(with_trainable(start, w), state, best, None, None, None, anchor, mu, jnp.int32(0), nan)

    def step(self, state: State, number: Array) -> State:
        """One update. `number` is `state.step`, apart so that it can be the same in all lanes of a vmap."""
        updates = [functools.partial(self._update, source) for source in self.sources]
        if self.shares is None:
            changes = updates[0](state, number)
        else:
            changes = loops.switch(turn(self.shares, number), updates, state, number)
        state = state._replace(step=state.step + 1, **changes)
        if state.best is None:
            return state

        def check(best: Best) -> Best:
            now = Best(params := _iterate(state), self._validate(params))
            return select(now.loss < best.loss, now, best)

        due = ((number + 1) % self.solver._interval == 0) | (number + 1 == self.solver.steps)
        return state._replace(best=loops.cond(due, check, lambda best: best, state.best))

    def advance(self, state: State, first: ArrayLike, last: ArrayLike) -> State:
        """Each update's draws depend only on its number, so it is all one where a driver pauses."""
        return loops.fori_loop(first, last, lambda number, state: self.step(state, number), state)

    def finish(self, state: State, may_collapse: bool = False) -> Fit:
        solver, objective, params = self.solver, self.objective(state), state.solution
        gap = objective.gap(params, solver.radius)
        # A sampler may rightly leave some rows with a large loss, so their mean tells nothing.
        stable = objective.stable(params) if self.sampler is None else is_finite(params)
        succeeded = stable & (may_collapse or ~objective.collapsed(params))
        succeeded &= state.idle is None or 2 * state.idle <= state.step
        return objective.finish(
            params, gap, succeeded if solver.tol is None else gap <= solver.tol, state.step
        )

    def objective(self, state: State) -> StageObjective:
        own = self.sources[-1]
        probe = (
            None if own.batch_size is None or has_plain_loss(own.task) else max(own.batch_size, PROBE_ROWS)
        )
        return StageObjective(own.task, own.batch, state.anchor, state.mu, probe, self.strengths)

    def _update(self, source: Source, state: State, number: Array) -> dict[str, Any]:
        """The fields of the state that an update changes."""
        objective, mu = objective_of(source.task), jnp.where(state.mu == jnp.inf, 1, state.mu)
        batch_key, _, model_key = jax.random.split(self.key, 3)

        def rows_at(positions: Array | None) -> Any:
            rows = objective.rows(*source.batch[:2], positions)
            return rows if self.sharding is None else lax.with_sharding_constraint(rows, self.sharding)

        if self.sampler is None:
            positions = source.positions(batch_key, number, self.solver.replace is None)
            weigh = unchanged(source.batch.weights if positions is None else None)
        else:
            key, size = jax.random.fold_in(batch_key, number), source.batch_size
            positions, weigh = sampled(
                self.sampler,
                state.sampler_state,
                key,
                size,
                lambda at: objective.losses(state.params, rows_at(at), None)[0],
            )
        rows = rows_at(positions)

        def forward(w: Any, weigh: Weigh = weigh) -> tuple[Array, Any]:
            params = with_trainable(state.params, w)
            losses, after = objective.losses(params, rows, jax.random.fold_in(model_key, number))
            weighed = weigh(lax.stop_gradient(losses))
            loss = weighted_mean(losses, weighed[0])
            return loss + mu / 2 * squared_distance(params, state.anchor, self.strengths), (
                after,
                loss,
                weighed,
            )

        w, optimizer = trainable(state.params), optimizers.made(self.solver, state.anchor)
        (value, (params, loss, (weights, sampler_state))), grad = jax.value_and_grad(forward, has_aux=True)(w)
        extra = optimizers.extra_arguments(
            state.optimizer_state, value, grad, lambda w: forward(w, unchanged(weights))[0]
        )
        updates, after = optimizer.update(*optimizers.differentiable(grad, state.optimizer_state), w, **extra)
        changes = {
            "params": with_trainable(params, optax.apply_updates(w, updates)),
            "optimizer_state": after,
        }
        if state.idle is not None:
            changes |= {"sampler_state": sampler_state, "idle": state.idle + ~jnp.any(weights > 0)}
        return changes | {"loss": loss.astype(state.loss.dtype)}

    def _validate(self, params: Params) -> Array:
        assert self.held_out is not None
        return held_out_loss(self.sources[-1].task, self.held_out.batch, params, *self.held_out[1:])


def hold_out(source: Source, share: float, own: Any, max_own: int) -> tuple[Source, HeldOut]:
    """Set aside the last rows: this share of the stage's `own`, which are `max_own` at the most."""
    count = held_count(share, own)
    places, kept = jnp.arange(held_count(share, max_own)), source.examples - count
    held = HeldOut(source.batch, kept + jnp.minimum(places, count - 1), places < count)
    if source.batch_size is None:
        batch = only_first(source.batch, kept)
    else:
        batch = source.batch._replace(weights=source.batch.weights * (jnp.arange(len(source.batch.x)) < kept))
    totals = None if source.totals is None else jnp.cumsum(batch.weights)
    return Source(source.task, batch, kept, source.batch_size, totals), held


def held_count(share: float, own: Any) -> Any:
    """In whole numbers, so that the host and the device agree. The share is taken to a thousandth."""
    parts = max(round(1000 * share), 1)
    count = own // 1000 * parts + (own % 1000 * parts + 500) // 1000
    return count + (count < 1) - (count >= own)


def _iterate(state: State) -> Params:
    return with_trainable(state.params, optimizers.answer(state.optimizer_state, trainable(state.params)))
