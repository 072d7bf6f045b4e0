"""A stage in the form that is compiled. Stages of similar size are padded to share one program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory import _checks, _weights
from cl_theory._curriculum.stage import Stage
from cl_theory._losses import get_loss
from cl_theory._padding import padded_sizes
from cl_theory._pytree import identity, pytree, signature, static
from cl_theory._solve import Fit
from cl_theory._solvers.base import Batch, Solver
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.leave_one_out import LeaveOneOut
from cl_theory._weights import Params
from cl_theory.tasks import Dataset, Task
from cl_theory.tasks._base import is_linear, params_like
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


@pytree
class Step:
    """A stage with its solver settled and its number of examples as a leaf. A skipped one has no solver.

    It draws `capacity` rows of its task, after those of any replayed stages, and trains on the first
    `examples` of them all. In a sweep, `mu` may hold several values.
    """

    task: Task
    capacity: int = static(default=0)
    replay: tuple[Stage, ...] = ()
    examples: Any = None
    mu: Any = None
    solver: Solver | None = None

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
        (x, y), dtype = sample, _weights.float_type(anchor)
        # Whole numbers may be a network's tokens.
        x = x.astype(dtype) if is_linear(self.task) or jnp.issubdtype(x.dtype, jnp.floating) else x
        return Batch(x, y, (jnp.arange(len(x)) < self.examples).astype(dtype))

    def train(self, sample: Any, anchor: Params, key: Array, position: ArrayLike) -> Outcome:
        """The outcomes, stacked over μ."""
        dtype = _weights.float_type(anchor)
        if self.solver is None:
            mus = jnp.full(1, jnp.inf, dtype)
            unchanged = Fit(anchor, jnp.zeros(()), _weights.is_finite(anchor), jnp.int32(0))
            fits = jax.tree.map(lambda leaf: leaf[None], unchanged)
        else:
            batch = self.batch(sample, anchor)
            mu = self.mu.choose(batch, anchor) if isinstance(self.mu, LeaveOneOut) else self.mu
            mus = jnp.asarray(mu, dtype).reshape(-1)
            key = solver_key(key, position)
            if hasattr(self.solver, "fit_path"):
                fits = self.solver.fit_path(self.task, batch, anchor, mus, key)
            else:
                fits = self.each(functools.partial(self.solver.fit, self.task, batch, anchor, key=key), mus)
        params = jax.tree.map(lambda new, old: new.astype(old.dtype), fits.params, anchor)
        error, risk, excess = (score.astype(dtype) for score in self.each(self.task.evaluate, params))
        moved = jax.vmap(_weights.distance, (0, None))(params, anchor)
        return Outcome(params, error, risk, excess, fits.gap.astype(dtype), fits.converged, mus, moved)

    def each(self, function: Callable[[Any], Any], stacked: Any) -> Any:
        """Map over μ or seeds. On a CPU a loop over networks is faster than a batch of them."""
        looped = not _weights.is_array(params_like(self.task)) and jax.default_backend() == "cpu"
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
    _checks.member("solver", solver, Solver, "cl.Exact()")
    tasks = _pad_tables([stage.task for stage in stages], waste)
    solvers = [solver if stage.solver is None else stage.solver for stage in stages]
    # A network that is shown all rows at once would count the padding in its batch statistics.
    kinds = [
        (signature(task), 0 if is_linear(task) or getattr(chosen, "batch_size", None) else stage.n)
        for stage, task, chosen in zip(stages, tasks, solvers, strict=True)
    ]
    capacities = padded_sizes([stage.n for stage in stages], kinds, waste, _FREE_ROWS)

    prepared: list[Step] = []
    for stage, task, chosen, capacity in zip(stages, tasks, solvers, capacities, strict=True):
        if stage.examples == 0:
            prepared.append(Step(task))
            continue
        check: Callable[[Stage], None] = getattr(chosen, "check", lambda stage: None)
        check(stage)
        prepared.append(Step(task, capacity, stage.replay, stage.examples, stage.mu, chosen))
    return prepared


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
