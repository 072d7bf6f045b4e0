"""Which of a stage's rows an update sees."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core.pytree import pytree, static
from cl_theory._solvers.base import Batch
from cl_theory.samplers import Reducible, Sampler
from cl_theory.tasks import Task
from cl_theory.tasks._shuffle import in_epochs

Weigh = Callable[[Array], tuple[Any, Any]]  # From losses to their weights, and a sampler's next state.


@pytree
class Source:
    """Updates draw from the first `examples`, or else by `totals`, the running sum of the weights."""

    task: Task
    batch: Batch
    examples: Any
    batch_size: int | None = static()
    totals: Array | None = None

    def positions(self, key: Array, number: Array, replace: bool) -> Array | None:
        """Those of the update with this number. None is all."""
        if self.batch_size is None:
            return None
        shape, draw = (self.batch_size,), jax.random.fold_in(key, number)
        if (totals := self.totals) is not None:
            return jnp.searchsorted(totals, totals[-1] * (1 - jax.random.uniform(draw, shape, totals.dtype)))
        if replace:
            return jax.random.randint(draw, shape, 0, self.examples)
        return in_epochs(
            key, jnp.uint32(number) * self.batch_size + jnp.arange(*shape, dtype=jnp.uint32), self.examples
        )


def only_first(batch: Batch, examples: Any) -> Batch:
    """Other rows become copies of weight zero, which keeps them out of batch statistics too."""
    places = jnp.arange(len(batch.x))
    x, y = jax.tree.map(lambda array: array[places % examples], batch[:2])
    return Batch(x, y, batch.weights * (places < examples))


def turn(shares: Array, number: Array) -> Array:
    """Whose turn an update is. Multiples of the golden ratio give each its share of any run of updates."""
    point = (jnp.uint32(number) * jnp.uint32(0x9E3779B9)).astype(shares.dtype) / 2.0**32
    return jnp.sum(jnp.cumsum(shares)[:-1] <= point * jnp.sum(shares))


def unchanged(weights: Array | None, state: Any = None) -> Weigh:
    return lambda losses: (weights, state)


def sampled(
    sampler: Sampler, state: Any, key: Array, size: Any, score: Callable[[Array], Array]
) -> tuple[Array, Weigh]:
    """The positions that a sampler chooses. `score` gives the losses at some, without a gradient."""
    chosen = sampler.sample(state, key, size)
    if not isinstance(sampler, Reducible):
        return chosen, lambda losses: lax.stop_gradient(sampler.update(state, chosen, losses))
    weights, after = sampler.update(state, chosen, score(chosen))
    weights, places = lax.top_k(weights, size)
    return chosen[places], unchanged(weights, after)


def weighted_mean(losses: Array, weights: Array | None) -> Array:
    """Zero if no row has any weight."""
    if weights is None:
        return jnp.mean(losses)
    total = jnp.sum(weights)
    return jnp.sum(weights * losses) / jnp.where(total > 0, total, 1)
