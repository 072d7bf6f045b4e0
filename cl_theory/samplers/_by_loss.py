"""Samplers that draw uniformly, and weigh a batch by its losses."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.pytree import as_array, assign, pytree, static
from cl_theory.samplers._base import (
    Base,
    Number,
    State,
    for_each_row,
    kept,
    labelled,
    positive,
    ranked,
    share,
)


@pytree
class SelfPaced(Base):
    """Weight 1[ℓ < λ], or if `soft` max(0, 1 − ℓ/λ), with a threshold λ that rises.

    [Kumar, Packer and Koller (2010)](https://papers.nips.cc/paper/3923), and
    [Jiang et al. (2014)](https://doi.org/10.1145/2647868.2654918) for the soft form.

    Attributes:
        start: λ lets this share of the first batch through, and the share rises linearly to `end`.
        end: The share of the last batch.
        soft: Whether weights fall off towards the threshold.
        thresholds: The first and the last λ, between which it grows geometrically, in place of the shares.
        classes: Each training row's class, to keep them balanced.

    Example:
        >>> sampler = cl.samplers.SelfPaced(soft=True, thresholds=(2.0, 8.0))
        >>> print(sampler.update(sampler.init(3, 100), jnp.arange(3), jnp.array([0.5, 1.0, 3.0]))[0])
        [0.75 0.5  0.  ]
    """

    start: Number = 0.5
    end: Number = 1.0
    soft: bool = static(default=False, kw_only=True)
    thresholds: tuple[Number, Number] | None = dataclasses.field(default=None, kw_only=True)
    classes: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        assign(self, start=share("start", self.start), end=share("end", self.end))
        assign(self, classes=labelled("classes", self.classes))
        if self.thresholds is not None:
            if checks.numbers("thresholds", self.thresholds).shape != (2,):
                raise ValueError(
                    f"thresholds is {self.thresholds}. Give the first and the last, as in (1, 5)."
                )
            assign(self, thresholds=tuple(positive("A threshold", each) for each in self.thresholds))

    def _weigh(self, state: State, chosen: Array, losses: Array) -> tuple[Array, None]:
        if self.thresholds is None:
            ranks = ranked(losses, self._classes_of(chosen))
            count = kept(self.start + (self.end - self.start) * state.progress, ranks.size)
            threshold = jnp.where(count < ranks.size, ranks.ordered[ranks.first + count], jnp.inf)
            below = ranks.rank < count
        else:
            threshold = self.thresholds[0] * (self.thresholds[1] / self.thresholds[0]) ** state.progress
            below = losses < threshold
        if not self.soft:
            return below, None
        weights = jnp.where(below & (threshold > 0), jnp.clip(1 - losses / threshold, 0, 1), 0)
        # A model that starts at zero gives all rows one loss, and would never move.
        return jnp.where(jnp.any(weights > 0), weights, below), None


@pytree
class SmallLoss(Base):
    """Keep the share of each batch with the smallest losses. The share falls from 1 to `keep`.

    The rule of co-teaching, [Han et al. (2018)](https://arxiv.org/abs/1804.06872), with one network.

    Attributes:
        keep: The final share: about one less the share of wrong labels.
        warmup: The share of the updates over which it falls, linearly.
        classes: Each training row's class, to keep them balanced.

    Example:
        >>> sampler = cl.samplers.SmallLoss(keep=0.5, warmup=0.0)
        >>> print(sampler.update(sampler.init(4, 100), jnp.arange(4), jnp.array([3.0, 1.0, 4.0, 2.0]))[0])
        [0. 1. 0. 1.]
    """

    keep: Number = 0.6
    warmup: Number = 0.1
    classes: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        assign(self, keep=share("keep", self.keep), warmup=share("warmup", self.warmup, zero=True))
        assign(self, classes=labelled("classes", self.classes))

    def _weigh(self, state: State, chosen: Array, losses: Array) -> tuple[Array, None]:
        length, ranks = self.warmup * state.steps, ranked(losses, self._classes_of(chosen))
        fallen = jnp.where(state.step < length, state.step / length, 1)
        return ranks.rank < kept(1 - (1 - self.keep) * fallen, ranks.size), None


@pytree
class SuperLoss(Base):
    """Weight exp(−W(½ max(−2/e, (ℓ − τ)/λ))), where W is Lambert's function and τ a moving mean of ℓ.

    [Castells, Weinzaepfel and Revaud (2020)](https://papers.nips.cc/paper/2020/hash/2cfa8f9e50e0f510ede9d12338a5f564-Abstract.html).

    Attributes:
        regularization: λ. A smaller one tells easy and hard rows further apart.
        decay: τ keeps this share of itself at each batch, and takes the rest from the batch's mean.
        classes: Each training row's class, to keep them balanced.

    Example:
        >>> sampler = cl.samplers.SuperLoss()
        >>> weights, _ = sampler.update(sampler.init(3, 100), jnp.arange(3), jnp.array([0.0, 1.0, 2.0]))
        >>> print(jax.device_get(weights).round(2))
        [2.72 1.   0.7 ]
    """

    regularization: Number = 1.0
    decay: Number = 0.9
    classes: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        assign(self, regularization=positive("regularization", self.regularization))
        assign(self, decay=share("decay", self.decay, zero=True), classes=labelled("classes", self.classes))

    def _start(self, rows: int) -> tuple[Array, Array]:
        return jnp.zeros(()), jnp.bool_(False)

    def _weigh(self, state: State, chosen: Array, losses: Array) -> tuple[Array, tuple[Array, Array]]:
        (before, begun), finite = state.own, losses < jnp.inf
        mean, decay = (
            jnp.sum(jnp.where(finite, losses, 0) / jnp.maximum(jnp.sum(finite), 1)),
            self.decay * begun,
        )
        tau = jnp.where(finite.any(), decay * before + (1 - decay) * mean, before).astype(before.dtype)
        return jnp.exp(-_lambert((losses - tau) / self.regularization / 2)), (tau, begun | finite.any())


@pytree
class Reducible(Base):
    """Of a larger batch, keep the rows with the most ℓ − ℓ_reference: learnable, and not yet learnt.

    [Mindermann et al. (2022)](https://arxiv.org/abs/2206.07137). A stage scores the larger batch without a
    gradient, and then trains on the rows that are kept.

    Attributes:
        reference: Each training row's loss under a model trained on other rows: see
            `cl.design.held_out_losses`.
        multiple: How many times larger the batch is.
        classes: Each training row's class, to keep them balanced.

    Example:
        >>> sampler = cl.samplers.Reducible([0.0, 3.0, 0.0, 0.0], multiple=2)
        >>> print(sampler.update(sampler.init(4, 100), jnp.arange(4), jnp.array([2.0, 3.0, 0.5, 1.0]))[0])
        [1. 0. 0. 1.]
    """

    reference: Array | np.ndarray
    multiple: int = static(default=4)
    classes: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        assign(self, reference=as_array(for_each_row("reference", self.reference)))
        assign(self, multiple=checks.whole("multiple", self.multiple, 1, 1000))
        assign(self, classes=labelled("classes", self.classes))

    def sample(self, state: State, key: Array, batch_size: int) -> Array:
        """The numbers of `multiple` times `batch_size` rows, drawn uniformly."""
        return Base.sample(self, state, key, self.multiple * batch_size)

    def _weigh(self, state: State, chosen: Array, losses: Array) -> tuple[Array, None]:
        learnt = jnp.where(losses < jnp.inf, self.reference[chosen] - losses, jnp.inf)
        ranks = ranked(learnt, self._classes_of(chosen))
        rank = ranks.rank if self.classes is None else ranked((ranks.rank + 0.5) / ranks.size, None).rank
        return rank < max(len(chosen) // self.multiple, 1), None


def _lambert(x: Array) -> Array:
    """W's principal branch, held at −1 below −1/e. Halley's method, from within a few percent."""
    near, log = jnp.sqrt(jnp.maximum(2 * (jnp.e * x + 1), 0)), jnp.log1p(jnp.maximum(x, -0.3))
    series = -1 + near * (1 - near * (1 / 3 - near * (11 / 72 - near * 43 / 540)))
    w = jnp.where(x < -0.25, series, log * (1 - jnp.log1p(log) / (2 + log)))
    for _ in range(2):
        error = w - x * jnp.exp(-w)
        w -= error / (w + 1 - (w + 2) * error / (2 * w + 2))
    return jnp.where(near < 0.05, series, w)  # At the branch point the step would divide zero by zero.
