"""A stage in the form that is compiled. Stages of similar size are padded to share one program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from cl_theory._convex import Fit, hessian
from cl_theory._convex.problem import Bowl
from cl_theory._core import parameters
from cl_theory._core.losses import get_loss
from cl_theory._core.numerics import vectorised
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import pytree, static
from cl_theory._curriculum.anchors import Curvature, Rescaled, validation_errors
from cl_theory._solvers.base import Batch, Solver
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.leave_one_out import LeaveOneOut
from cl_theory.tasks import Task
from cl_theory.tasks._base import has_plain_loss, is_linear, params_like

_SOLVER_STREAM, _INIT_STREAM = 2**31, 2**32 - 1  # Folded into a run's key, clear of any stage's position.


class Outcome(NamedTuple):
    """What one stage leaves behind. See `Result`."""

    params: Params
    error: Array
    risk: Array
    excess_risk: Array
    gap: Array
    converged: Array
    stage_mu: Array
    anchor_distance: Array
    anchor_scale: Array


class Trained(NamedTuple):
    """The part of an `Outcome` that needs no scoring."""

    params: Params
    gap: Array
    converged: Array
    stage_mu: Array
    anchor_scale: Array


@pytree
class Part:
    """n examples of a task, drawn as `capacity` of them. `position` is a replayed stage's own."""

    task: Task
    n: Any
    capacity: int = static()
    position: int | None = static(default=None)


@pytree
class Step:
    """A stage with its solver settled and its numbers of examples as leaves. A skipped one has no solver.

    Its parts are those of any replayed stages and then its own, laid end to end in `capacity` rows. It trains
    on the first `examples` of those. In a sweep, `mu` may hold several values. A step that `remembers`
    passes on the curvature of its objective, for a curvature anchor after it.
    """

    task: Task
    capacity: int = static(default=0)
    parts: tuple[Part, ...] = ()
    examples: Any = None
    mu: Any = None
    solver: Solver | None = None
    anchor: Rescaled | Curvature | None = None
    remembers: bool = static(default=False)

    @property
    def has_fallback(self) -> bool:
        """Whether `first_order` leaves something out, which a fit that fails must then be given."""
        plain = type(self.solver) is Exact and self.solver.radius is None and has_plain_loss(self.task)
        # Choosing a scale by folds compiles the whole solver anyway.
        return plain and not (isinstance(self.anchor, Rescaled) and self.task.loss != "squared")

    def draw(self, key: Array, position: ArrayLike, normals: Sequence[Array | None] = ()) -> Any:
        """`normals` may hold each part's standard normal draws, if they have been made already."""

        def sample(part: Any, draws: Array | None) -> tuple[Array, Array]:
            if draws is not None:
                return part.task._examples(draws[: part.capacity])
            return part.task.sample(
                part_key(key, position if part.position is None else part.position), part.capacity
            )

        samples = list(map(sample, self.parts, normals or [None] * len(self.parts)))
        if len(samples) < 2 and all(part.capacity == self.capacity for part in self.parts):
            return samples[0] if samples else None
        xs, ys = zip(*samples, strict=True)
        if len(ys) > 1 and get_loss(self.task.loss).labels == "binary":
            ys = tuple(y > 0 for y in ys)  # One table may write the negative class as 0, another as −1.
        # Each row takes its place among the parts, past the padding of those before.
        rows = places = jnp.arange(self.capacity)
        end = 0
        for part in self.parts[:-1]:
            end += part.n
            places += jnp.where(rows >= end, part.capacity - part.n, 0)
        return tuple(jnp.concatenate(arrays).at[places].get(mode="clip") for arrays in (xs, ys))

    def batch(self, sample: Any, anchor: Params) -> Batch:
        (x, y), dtype = sample, parameters.float_type(anchor)
        # Whole numbers may be a network's tokens.
        x = x.astype(dtype) if is_linear(self.task) or jnp.issubdtype(x.dtype, jnp.floating) else x
        return Batch(x, y, (jnp.arange(len(x)) < self.examples).astype(dtype))

    def train(
        self,
        sample: Any,
        previous: Params,
        curvature: Array | None,
        key: Array,
        position: ArrayLike,
        first_order: bool = False,
    ) -> tuple[Trained, Array | None]:
        """The fits, and the curvature that each passes on, stacked over μ."""
        dtype = parameters.float_type(previous)
        if self.solver is None:
            mus = jnp.full(jnp.size(0 if self.mu is None else self.mu), jnp.inf, dtype)
            unchanged = Fit(previous, jnp.zeros(()), parameters.is_finite(previous), jnp.int32(0))
            fits, curvature = jax.tree.map(
                lambda leaf: lax.broadcast(leaf, mus.shape), (unchanged, curvature)
            )
            scales = jnp.ones_like(mus)
        else:
            batch = self.batch(sample, previous)
            kept = None
            mus, scales = self._choose(batch, previous)
            if isinstance(self.anchor, Curvature) and curvature is not None:
                kept = scales[0] * curvature
            quick = first_order and self.has_fallback
            fits = self._fit(batch, previous, kept, mus, scales, solver_key(key, position), quick)
            curvature = self._curvature_after(batch, fits.params, kept) if self.remembers else None
        params = jax.tree.map(lambda new, old: new.astype(old.dtype), fits.params, previous)
        return Trained(params, fits.gap.astype(dtype), fits.converged, mus, scales), curvature

    def _choose(self, batch: Batch, previous: Params) -> tuple[Array, Array]:
        """The values of μ to train with, and the anchor's scale for each."""
        dtype, tuned = parameters.float_type(previous), isinstance(self.mu, LeaveOneOut)
        mus = jnp.asarray(self.mu.candidates if tuned else self.mu, dtype).reshape(-1)
        if isinstance(self.anchor, Curvature):
            return mus, jnp.full_like(mus, self.anchor.decay)
        rescaled = self.anchor or Rescaled(1.0)
        scales = jnp.asarray(rescaled.scales, dtype).reshape(-1)
        if not tuned and len(scales) == 1:
            return mus, jnp.broadcast_to(scales, mus.shape)
        errors = validation_errors(scales, self.task, batch, previous, mus)
        if tuned:
            best = jnp.argmin(jnp.min(errors, axis=0), keepdims=True)
            mus, errors = mus[best], errors[:, best]
        return mus, scales[jnp.argmin(errors, axis=0)]

    def _fit(
        self,
        batch: Batch,
        previous: Params,
        kept: Array | None,
        mus: Array,
        scales: Array,
        key: Array,
        first_order: bool,
    ) -> Fit:
        solver: Any = self.solver
        if kept is not None:
            bowl = Bowl(kept / jnp.sum(batch.weights), previous)
            return solver._fit_path(self.task, batch, scales[0] * previous, mus, bowl, first_order)

        def path(anchor: Params, mus: Array) -> Fit:
            if first_order:
                return solver._fit_path(self.task, batch, anchor, mus, None, first_order)
            return solver.fit_path(self.task, batch, anchor, mus, key)

        if self.anchor is None and hasattr(solver, "fit_path"):
            return path(previous, mus)

        def fit(pair: tuple[Array, Array]) -> Fit:
            anchor = previous if self.anchor is None else parameters.scaled(previous, pair[1])
            if first_order:
                return jax.tree.map(lambda stacked: stacked[0], path(anchor, pair[0][None]))
            return solver.fit(self.task, batch, anchor, pair[0], key)

        return each(self.task, fit, (mus, scales))

    def _curvature_after(self, batch: Batch, params: Array, kept: Array | None) -> Array:
        loss = get_loss(self.task.loss)
        own = jax.vmap(lambda w: hessian.dense(loss, batch.x, loss.encode(batch.y, w), batch.weights, w))
        return own(params) if kept is None else own(params) + kept


def score(task: Task, params: Params, previous: Params) -> tuple[Array, ...]:
    """The error, the risk, the excess risk, and the distance moved."""
    dtype = parameters.float_type(previous)
    return *(value.astype(dtype) for value in task.evaluate(params)), parameters.distance(params, previous)


def outcome(trained: Trained, scores: Sequence[Any]) -> Outcome:
    error, risk, excess_risk, distance = scores
    return Outcome(
        **trained._asdict(), error=error, risk=risk, excess_risk=excess_risk, anchor_distance=distance
    )


def is_looped(task: Task) -> bool:
    """On a CPU a loop over networks is faster than a batch of them."""
    return not parameters.is_array(params_like(task)) and jax.default_backend() == "cpu"


def each(task: Task, function: Callable[[Any], Any], stacked: Any) -> Any:
    """Map over μ or seeds."""
    several = len(jax.tree.leaves(stacked)[0]) > 1
    return lax.map(function, stacked) if several and is_looped(task) else vectorised(function, stacked)


def threefry(key: Array) -> Array:
    """Under vmap the rbg generators draw from the first lane's key alone, which would tie runs together."""
    data = jax.random.key_data(key)
    return key if data.shape[-1] == 2 else jax.random.wrap_key_data(data[..., :2], impl="threefry2x32")


def part_key(key: Array, position: ArrayLike) -> Array:
    return jax.random.fold_in(key, position)


def solver_key(key: Array, position: ArrayLike) -> Array:
    return jax.random.fold_in(key, jnp.uint32(_SOLVER_STREAM) + jnp.uint32(position))


def first_anchor(task: Task, init: Params | None, key: Array) -> Params:
    return task.init(jax.random.fold_in(key, jnp.uint32(_INIT_STREAM))) if init is None else init
