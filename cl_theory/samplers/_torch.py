"""A sampler in a PyTorch training loop. The tensors' own methods do all that is needed of PyTorch."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory.samplers._base import Sampler, warn_if_none_kept

if TYPE_CHECKING:
    from torch import Tensor


class TorchBatches:
    """A `batch_sampler` for PyTorch's `DataLoader`, which also weighs each batch's losses.

    One pass over it is the whole run. A further pass draws new batches, and the sampler goes on from where
    it stopped.

    Args:
        sampler: One of `cl.samplers`, or your own.
        rows: How many training rows there are.
        steps: How many batches the run has. It is also this object's length.
        batch_size: The rows in a batch. `Reducible` draws a multiple of that.
        seed: Decides the draws.

    Attributes:
        state: The sampler's state now.

    Example:
        >>> batches = cl.samplers.TorchBatches(cl.samplers.SmallLoss(), rows=500, steps=100, batch_size=32)
        >>> len(batches), len(next(iter(batches)))
        (100, 32)
    """

    def __init__(self, sampler: Sampler, rows: int, steps: int, batch_size: int, *, seed: int = 0) -> None:
        checks.member("sampler", sampler, Sampler, "cl.samplers.SmallLoss()")
        self._sampler = jax.device_put(sampler)
        self._steps = checks.whole("steps", steps, 1)
        self._batch_size = checks.whole("batch_size", batch_size, 1)
        self._key = jax.random.key(checks.whole("seed", seed, 0, 2**32 - 1))
        self.state = sampler.init(checks.whole("rows", rows, 1), self._steps)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(self._steps):
            chosen, self._key = _sample(self._sampler, self.state, self._key, self._batch_size)
            yield chosen.tolist()

    def weigh(self, chosen: "Tensor", losses: "Tensor") -> "Tensor":
        """A weight for each row of a batch, from the rows' numbers and their losses. Call it once a batch.

        The weights have the losses' type and device, and no gradient.
        """
        found, self.state = _update(
            self._sampler, self.state, chosen.cpu().numpy(), losses.detach().float().cpu().numpy()
        )
        weights = np.array(found)
        warn_if_none_kept(self._sampler, weights)
        return losses.new_tensor(weights)


@functools.partial(jax.jit, static_argnames="batch_size")
def _sample(sampler: Sampler, state: object, key: Array, batch_size: int) -> tuple[Array, Array]:
    key, next_key = jax.random.split(key)
    return sampler.sample(state, key, batch_size), next_key


# Donating saves a copy, at every step, of a state that has an entry for each row.
@functools.partial(jax.jit, donate_argnames="state")
def _update(sampler: Sampler, state: object, chosen: Array, losses: Array) -> tuple[Array, object]:
    return sampler.update(state, chosen, losses)
