"""A stage in the form that is compiled. Stages of similar size are padded to share one program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory._convex import Fit, hessian
from cl_theory._convex.problem import Bowl
from cl_theory._core import checks, parameters
from cl_theory._core.losses import get_loss
from cl_theory._core.padding import padded_sizes
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import identity, pytree, signature, static
from cl_theory._curriculum.anchors import Curvature, Rescaled, curvature_size, validation_errors
from cl_theory._curriculum.stage import Stage
from cl_theory._solvers.base import Batch, Solver
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.leave_one_out import LeaveOneOut
from cl_theory.tasks import Dataset, Task
from cl_theory.tasks._base import has_plain_loss, is_linear, params_like
from cl_theory.tasks._dataset import pad_rows

_FREE_ROWS = 32  # Padding up to this many rows costs less than the overhead of a stage.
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


@pytree
class Step:
    """A stage with its solver settled and its number of examples as a leaf. A skipped one has no solver.

    It draws `capacity` rows of its task, after those of any replayed stages, and trains on the first
    `examples` of them all. In a sweep, `mu` may hold several values. A step that `remembers` passes on
    the curvature of its objective, for a curvature anchor after it.
    """

    task: Task
    capacity: int = static(default=0)
    replay: tuple[Stage, ...] = ()
    examples: Any = None
    mu: Any = None
    solver: Solver | None = None
    anchor: Rescaled | Curvature | None = None
    remembers: bool = static(default=False)

    def draw(self, key: Array, position: ArrayLike) -> tuple[Array, Array] | None:
        parts: list[Any] = [(stage.task, index, stage.n) for index, stage in enumerate(self.replay)]
        parts.append((self.task, position, self.capacity))
        samples = [task.sample(jax.random.fold_in(key, index), n) for task, index, n in parts if n]
        if not samples:
            return None
        xs, ys = zip(*samples, strict=True)
        if self.replay and get_loss(self.task.loss).labels == "binary":
            ys = tuple(y > 0 for y in ys)  # One table may write the negative class as 0, another as −1.
        return jnp.concatenate(xs), jnp.concatenate(ys)

    def batch(self, sample: Any, anchor: Params) -> Batch:
        (x, y), dtype = sample, parameters.float_type(anchor)
        # Whole numbers may be a network's tokens.
        x = x.astype(dtype) if is_linear(self.task) or jnp.issubdtype(x.dtype, jnp.floating) else x
        return Batch(x, y, (jnp.arange(len(x)) < self.examples).astype(dtype))

    def train(
        self, sample: Any, previous: Params, curvature: Array | None, key: Array, position: ArrayLike
    ) -> tuple[Outcome, Array | None]:
        """The outcomes, and the curvature that each passes on, stacked over μ."""
        dtype = parameters.float_type(previous)
        if self.solver is None:
            mus, scales = jnp.full(1, jnp.inf, dtype), jnp.ones(1, dtype)
            unchanged = Fit(previous, jnp.zeros(()), parameters.is_finite(previous), jnp.int32(0))
            fits, curvature = jax.tree.map(lambda leaf: leaf[None], (unchanged, curvature))
        else:
            batch = self.batch(sample, previous)
            kept = None
            mus, scales = self._choose(batch, previous)
            if isinstance(self.anchor, Curvature) and curvature is not None:
                kept = scales[0] * curvature
            fits = self._fit(batch, previous, kept, mus, scales, solver_key(key, position))
            curvature = self._curvature_after(batch, fits.params, kept) if self.remembers else None
        params = jax.tree.map(lambda new, old: new.astype(old.dtype), fits.params, previous)
        error, risk, excess = (score.astype(dtype) for score in self.each(self.task.evaluate, params))
        moved = jax.vmap(parameters.distance, (0, None))(params, previous)
        gap = fits.gap.astype(dtype)
        return Outcome(params, error, risk, excess, gap, fits.converged, mus, moved, scales), curvature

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
        self, batch: Batch, previous: Params, kept: Array | None, mus: Array, scales: Array, key: Array
    ) -> Fit:
        solver: Any = self.solver
        if kept is not None:
            bowl = Bowl(kept / jnp.sum(batch.weights), previous)
            return solver._fit_path(self.task, batch, scales[0] * previous, mus, bowl)
        if self.anchor is None and hasattr(solver, "fit_path"):
            return solver.fit_path(self.task, batch, previous, mus, key)

        def fit(pair: tuple[Array, Array]) -> Fit:
            anchor = previous if self.anchor is None else parameters.scaled(previous, pair[1])
            return solver.fit(self.task, batch, anchor, pair[0], key)

        return self.each(fit, (mus, scales))

    def _curvature_after(self, batch: Batch, params: Array, kept: Array | None) -> Array:
        loss = get_loss(self.task.loss)
        own = jax.vmap(lambda w: hessian.dense(loss, batch.x, loss.encode(batch.y, w), batch.weights, w))
        return own(params) if kept is None else own(params) + kept

    def each(self, function: Callable[[Any], Any], stacked: Any) -> Any:
        """Map over μ or seeds. On a CPU a loop over networks is faster than a batch of them."""
        looped = not parameters.is_array(params_like(self.task)) and jax.default_backend() == "cpu"
        return jax.lax.map(function, stacked) if looped else jax.vmap(function)(stacked)


def solver_key(key: Array, position: ArrayLike) -> Array:
    return jax.random.fold_in(key, jnp.uint32(_SOLVER_STREAM) + jnp.uint32(position))


def first_anchor(task: Task, init: Params | None, key: Array) -> Params:
    return task.init(jax.random.fold_in(key, jnp.uint32(_INIT_STREAM))) if init is None else init


def prepare(stages: Sequence[Stage], solver: Solver | None, waste: float) -> list[Step]:
    """Check stages against their solvers, and pad them so that few differ in signature.

    Padding multiplies the rows of a group of stages by at most about `waste`.
    """
    solver = Exact() if solver is None else solver
    checks.member("solver", solver, Solver, "cl.Exact()")
    tasks = _pad_tables([stage.task for stage in stages], waste)
    solvers = [solver if stage.solver is None else stage.solver for stage in stages]
    # A network that is shown all rows at once would count the padding in its batch statistics.
    kinds = [
        (signature(task), 0 if is_linear(task) or getattr(chosen, "batch_size", None) else stage.n)
        for stage, task, chosen in zip(stages, tasks, solvers, strict=True)
    ]
    capacities = padded_sizes([stage.n for stage in stages], kinds, waste, _FREE_ROWS)

    curved = {(s.task.loss, curvature_size(s.task)) for s in stages if isinstance(s.anchor, Curvature)}

    prepared: list[Step] = []
    for stage, task, chosen, capacity in zip(stages, tasks, solvers, capacities, strict=True):
        if stage.examples == 0:
            prepared.append(Step(task))
            continue
        check: Callable[[Stage], None] = getattr(chosen, "check", lambda stage: None)
        check(stage)
        _check_anchor(stage, chosen)
        remembers = bool(curved) and (task.loss, curvature_size(task)) in curved
        prepared.append(
            Step(task, capacity, stage.replay, stage.examples, stage.mu, chosen, stage.anchor, remembers)
        )
    return prepared


def _check_anchor(stage: Stage, solver: Solver) -> None:
    if isinstance(solver, Exact) and solver.radius is None and has_plain_loss(stage.task):
        return
    if isinstance(stage.anchor, Curvature):
        raise ValueError(
            "The curvature anchor needs cl.Exact with no radius. With an optax optimiser of your own, use "
            "cl.optim.add_curvature_penalty."
        )
    if isinstance(stage.anchor, Rescaled) and jnp.size(stage.anchor.scales) > 1:
        raise ValueError(
            "Choosing the anchor's scale needs a plain loss and cl.Exact with no radius. Give one scale, as "
            "in cl.Rescaled(0.5), and sweep it."
        )


def _pad_tables(tasks: list[Task], waste: float) -> list[Task]:
    tables = list({identity(task): task for task in tasks if isinstance(task, Dataset)}.values())
    kinds = [(table.loss, table.classes, table.x.shape[1:], table.y.shape[1:]) for table in tables]
    rows = padded_sizes([len(table.x) for table in tables], kinds, waste, _FREE_ROWS)
    test_rows = padded_sizes([len(table.x_test) for table in tables], kinds, waste, _FREE_ROWS)
    padded = {
        identity(table): pad_rows(table, *sizes)
        for table, *sizes in zip(tables, rows, test_rows, strict=True)
    }
    return [padded.get(identity(task), task) for task in tasks]
