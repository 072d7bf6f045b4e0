"""A run's random streams, and the examples that a stage draws from its own."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cl_theory._core.losses import get_loss
from cl_theory._core.parameters import Params
from cl_theory._core.pytree import pytree, static
from cl_theory.tasks import Task
from cl_theory.tasks._objective import objective_of

_SOLVER_STREAM, _INIT_STREAM = 2**31, 2**32 - 1  # Folded into a run's key, clear of any stage's position.


@pytree
class Part:
    """n examples of a task, drawn as `capacity` of them, as at `position` if that is not the stage's own."""

    task: Task
    n: Any
    capacity: int = static()
    position: Any = None


@pytree
class Draws:
    """The parts of any replayed stages and then a stage's own, end to end in `capacity` rows, or apart."""

    parts: tuple[Part, ...]
    capacity: int | None = static()

    def sample(self, key: Array, position: ArrayLike, normals: Sequence[Array | None] = ()) -> Any:
        """`normals` may hold each part's standard normal draws, if they have been made already."""

        def sample(part: Any, draws: Array | None) -> tuple[Array, Array]:
            if draws is not None:
                return part.task._examples(draws[: part.capacity])
            own = part_key(key, position if part.position is None else part.position)
            return objective_of(part.task).draw(own, part.capacity)

        samples = tuple(map(sample, self.parts, normals or [None] * len(self.parts)))
        if self.capacity is None:
            return samples
        if len(samples) == 1 and self.parts[0].capacity == self.capacity:
            return samples[0]
        xs, ys = zip(*samples, strict=True)
        if len(ys) > 1 and get_loss(self.parts[-1].task.loss).labels == "binary":
            ys = tuple(y > 0 for y in ys)  # One table may write the negative class as 0, another as −1.
        # Each row takes its place among the parts, past the padding of those before.
        rows = places = jnp.arange(self.capacity)
        end = 0
        for part in self.parts[:-1]:
            end += part.n
            places += jnp.where(rows >= end, part.capacity - part.n, 0)
        return tuple(jnp.concatenate(arrays).at[places].get(mode="clip") for arrays in (xs, ys))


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
