"""Drawing from the easiest rows first, by a given difficulty."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks
from cl_theory._core.pytree import as_array, assign, pytree, static
from cl_theory.samplers._base import Base, Number, State, for_each_row, kept, labelled, ranked, share

# The share of the rows in use, from the first share and the progress from 0 to 1.
PACINGS: dict[str, Callable[[Number, Number], Number]] = {
    "linear": lambda start, t: start + (1 - start) * t,
    "root": lambda start, t: (start**2 + (1 - start**2) * t) ** 0.5,
    "quadratic": lambda start, t: start + (1 - start) * t**2,
    "exponential": lambda start, t: start ** (1 - t),
    "step": lambda start, t: start + (1 - start) * (t >= 1),
}
_SIGNS = {"easy_first": 1, "hard_first": -1, "random": 0}


@pytree
class Paced(Base):
    """Draw uniformly from the easiest share of the rows. The share rises to 1.

    [Hacohen and Weinshall (2019)](https://arxiv.org/abs/1904.03626);
    [Wu, Dyer and Neyshabur (2021)](https://arxiv.org/abs/2012.03107).

    Attributes:
        difficulty: A score for each training row. Lower is easier. `cl.design` has three ways to get one.
        pacing: "linear", "root", "quadratic", "exponential" or "step". Or your own function, which JAX can
            trace, from the progress between 0 and 1 to the share.
        start: The first share.
        until: The share of the updates after which all rows are in use.
        order: "easy_first", or one of its controls: "hard_first" or "random".
        seed: Breaks ties, and decides the random order.
        classes: Each training row's class, to keep them balanced.

    Example:
        >>> sampler = cl.samplers.Paced([9.0, 1.0, 8.0, 7.0], start=0.25)
        >>> print(sampler.sample(sampler.init(4, 100), jax.random.key(0), 3))
        [1 1 1]
    """

    difficulty: Array | np.ndarray
    pacing: str | Callable[[Array], Array] = static(default="linear")
    start: Number = 0.2
    until: Number = 0.8
    order: str = static(default="easy_first", kw_only=True)
    seed: int | Array = dataclasses.field(default=0, kw_only=True)
    classes: Any = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_pacing(self.pacing)
        if self.order not in _SIGNS:
            raise ValueError(f"Unknown order {self.order!r}. Choose one of: {', '.join(_SIGNS)}.")
        scores = for_each_row("difficulty", self.difficulty)
        if isinstance(scores, np.ndarray) and scores.dtype.itemsize > 4:
            scores = np.unique(scores, return_inverse=True)[1]  # Ranks keep what float32 would round away.
        assign(
            self,
            difficulty=as_array(scores),
            start=share("start", self.start),
            until=share("until", self.until),
        )
        assign(self, classes=labelled("classes", self.classes))
        assign(self, seed=self.seed if checks.is_traced(self.seed) else checks.whole("seed", self.seed, 0))

    def sample(self, state: State, key: Array, batch_size: int) -> Array:
        """The numbers of `batch_size` rows, drawn uniformly from those in use."""
        t = jnp.minimum(state.progress / self.until, 1)
        if callable(self.pacing):
            in_use = self.pacing(t)
        else:  # Rounding can end a pacing just short of 1, and the last rows of a large table unused.
            in_use = jnp.where(t < 1, PACINGS[self.pacing](self.start, t), 1)
        return state.own[jax.random.randint(key, (batch_size,), 0, kept(in_use, state.rows))]

    def _start(self, rows: int) -> Array:
        """The rows' numbers, in the order that they come into use."""
        scores, ties = (
            _SIGNS[self.order] * self.difficulty,
            jax.random.bits(jax.random.key(self.seed), (rows,)),
        )
        order = jnp.lexsort((ties, scores))
        if self.classes is None:
            return order
        ranks = ranked(jnp.arange(rows), self.classes.of_row[order])
        return order[jnp.argsort((ranks.rank + 0.5) / ranks.size, stable=True)]


def check_pacing(pacing: str | Callable[[Array], Array]) -> None:
    if not callable(pacing) and pacing not in PACINGS:
        raise ValueError(f"Unknown pacing {pacing!r}. Pass a function, or one of: {', '.join(PACINGS)}.")
