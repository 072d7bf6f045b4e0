"""Learning how much to draw from each group of rows."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core.pytree import as_array, assign, pytree
from cl_theory.samplers._base import Base, Number, State, for_each_row, labelled, positive, share

# Exp3.S passes about this share of the weight round over a run, so no group is lost for good.
# At 0.1, noise leaks back in once the useful groups stop improving, and then takes over.
_SWITCHES = 0.001
_TICKETS = 2**31


class _Mixture(NamedTuple):
    order: Array  # The rows' numbers, group by group.
    sizes: Array
    log_weights: Array
    mean_loss: Array  # With a reference, the last mean excess loss.
    seen: Array


@pytree
class Mixer(Base):
    """Draw group g with probability π = (1 − explore) · softmax(w) + explore/groups, and learn w.

    By default w follows Exp3.S on learning progress, [Graves et al. (2017)](https://arxiv.org/abs/1704.03003).
    A group in the batch earns the relative fall of its moving mean loss, `2(m − m′)/(|m| + |m′|)`, divided
    by its chance of being in a batch. w rises by `rate` times that, and each group then shares 0.001/steps of
    its weight among the others.

    With a `reference`, w rises by `rate` times the mean of max(ℓ − ℓ_reference, 0) over the group's rows in
    the batch: the excess loss of [Xie et al. (2023)](https://arxiv.org/abs/2305.10429). As in their
    code for DoReMi, a group that is absent from the batch keeps its last excess loss. A group that has never
    been drawn takes the mean of those that have.

    Attributes:
        groups: Each training row's group, as numbers or text. They are numbered in sorted order.
        reference: Each training row's loss under a reference model, to mix by excess loss.
        rate: None is 5 for progress, and 0.1 for excess loss. At DoReMi's 1, the noise of a small batch
            throws nearly all the draws from one group to another.
        explore: The share of the draws that is spread evenly.
        decay: Of the moving mean loss.
        classes: Each training row's class, to keep them balanced.

    Example:
        >>> sampler = cl.samplers.Mixer(["a", "a", "b"], reference=[0.0, 0.0, 1.0], rate=1.0, explore=0.0)
        >>> _, state = sampler.update(sampler.init(3, 100), jnp.arange(3), jnp.ones(3))
        >>> print(jax.device_get(sampler.shares(state)).round(2))
        [0.73 0.27]
    """

    groups: Any
    reference: Array | np.ndarray | None = None
    rate: Any = dataclasses.field(default=None, kw_only=True)
    explore: Number = dataclasses.field(default=0.1, kw_only=True)
    decay: Number = dataclasses.field(default=0.95, kw_only=True)
    classes: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.groups is None:
            raise ValueError("groups is None. Give each training row's group.")
        usual = 5.0 if self.reference is None else 0.1
        assign(self, groups=labelled("groups", self.groups), classes=labelled("classes", self.classes))
        assign(self, rate=positive("rate", usual if self.rate is None else self.rate))
        assign(
            self,
            explore=share("explore", self.explore, zero=True),
            decay=share("decay", self.decay, zero=True),
        )
        if self.reference is not None:
            assign(self, reference=as_array(for_each_row("reference", self.reference)))

    def shares(self, state: State) -> Array:
        """π: how much is drawn from each group now."""
        present = state.own.sizes > 0
        learnt = jax.nn.softmax(state.own.log_weights, where=present)
        return (1 - self.explore) * learnt + self.explore * present / jnp.sum(present)

    def sample(self, state: State, key: Array, batch_size: int) -> Array:
        """The numbers of `batch_size` rows: a group by `shares`, and then one of its rows uniformly."""
        order, sizes, *_ = state.own
        group_key, row_key = jax.random.split(key)
        groups = _draw(group_key, self.shares(state), batch_size)
        return order[
            (jnp.cumsum(sizes) - sizes)[groups] + jax.random.randint(row_key, (batch_size,), 0, sizes[groups])
        ]

    def _start(self, rows: int) -> _Mixture:
        of_row, count = self.groups.of_row, self.groups.count
        return _Mixture(
            order=jnp.argsort(of_row),
            sizes=jnp.bincount(of_row, length=count),
            log_weights=jnp.zeros(count),
            mean_loss=jnp.zeros(count),
            seen=jnp.zeros(count, bool),
        )

    def _weigh(self, state: State, chosen: Array, losses: Array) -> tuple[Array, _Mixture]:
        mixture, groups, finite = state.own, self.groups.of_row[chosen], losses < jnp.inf
        values = losses if self.reference is None else jnp.maximum(losses - self.reference[chosen], 0)
        counts = jnp.bincount(groups, 1.0 * finite, length=self.groups.count)
        means = jnp.bincount(groups, jnp.where(finite, values / counts[groups], 0), length=self.groups.count)
        drawn = counts > 0
        seen = mixture.seen | drawn
        if self.reference is not None:
            last = jnp.where(drawn, means, mixture.mean_loss)
            excess = jnp.where(seen, last, jnp.sum(last) / jnp.maximum(jnp.sum(seen), 1))
            raised = mixture.log_weights + self.rate * excess * drawn.any()
            return jnp.ones_like(losses), mixture._replace(
                log_weights=raised - jnp.max(raised), mean_loss=last, seen=seen
            )

        fall = jnp.where(drawn & mixture.seen, (1 - self.decay) * (mixture.mean_loss - means), 0)
        chance = jnp.maximum(1 - (1 - self.shares(state)) ** len(chosen), 1e-6)
        # A neglected group's loss is large and noisy. Its absolute swings would win it the weight back.
        size = (jnp.abs(mixture.mean_loss) + jnp.abs(mixture.mean_loss - fall)) / 2
        reward = fall / jnp.where(size > 0, size, 1) / chance
        weights = jax.nn.softmax(mixture.log_weights + self.rate * reward, where=mixture.sizes > 0)
        shared, others = _SWITCHES / state.steps, jnp.maximum(jnp.sum(mixture.sizes > 0) - 1, 1)
        return jnp.ones_like(losses), mixture._replace(
            log_weights=jnp.log((1 - shared) * weights + shared * (1 - weights) / others),
            mean_loss=jnp.where(mixture.seen, mixture.mean_loss - fall, means),
            seen=seen,
        )


def _draw(key: Array, shares: Array, count: int) -> Array:
    """Groups drawn by their shares. It counts in integers, since a float32 draw skips shares below 2⁻²³."""
    tickets = jnp.ceil(shares * float(_TICKETS)).astype("uint32")
    tickets = tickets.at[jnp.argmax(shares)].add(jnp.uint32(_TICKETS) - jnp.sum(tickets, dtype="uint32"))
    points = ~jax.random.bits(key, (count,), "uint32") >> 1
    method = "compare_all" if len(shares) <= 64 else "scan"
    return jnp.searchsorted(jnp.cumsum(tickets), points, side="right", method=method)
