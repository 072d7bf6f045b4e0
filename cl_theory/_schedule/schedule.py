"""`cl.Schedule`."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from cl_theory._core.arms import REPLAY
from cl_theory._schedule import adapters, checks, file, quota
from cl_theory._schedule.controls import controls
from cl_theory._schedule.order import Order

if TYPE_CHECKING:
    import datasets
    import grain
    import torch


class _Arguments(TypedDict, total=False):
    sources: Mapping[str, int]
    shares: ArrayLike
    steps: ArrayLike
    batch_size: int
    rate_factor: ArrayLike | None
    mu: ArrayLike | None


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """A curriculum as plain data: which rows each update trains on, in any trainer.

    Each batch holds each source's share, rounded up or down, and each stage holds it to within one row.
    Each source goes through shuffled epochs, which carry on from one stage to the next.

    Args:
        sources: Each source's name and its number of rows. The last is the target.
        shares: A list for each stage, with each source's share of the rows. Each list adds up to 1.
        steps: The updates in each stage, as one number for all or one for each.
        batch_size: The rows in one update, over all ranks and all accumulated micro-batches.
        rate_factor: A factor on the learning rate. It is only carried, for your trainer to apply.
        mu: The anchor's strength, as one number for all stages or one for each. It too is only carried.

    Example:
        >>> schedule = cl.Schedule({"web": 900, "maths": 50}, [[0.75, 0.25], [0, 1]], steps=2, batch_size=8)
        >>> source, row = schedule.rows(seed=0)
        >>> (source == 1).sum(axis=1)
        array([2, 2, 8, 8])
        >>> schedule.controls()["mixed"]
        Schedule({'web': 900, 'maths': 50}, shares=[[0.375, 0.625]], steps=4, batch_size=8)
    """

    _sources: tuple[tuple[str, int], ...]
    shares: tuple[tuple[float, ...], ...]
    steps: tuple[int, ...]
    batch_size: int
    rate_factor: float | None
    mu: tuple[float, ...] | None

    def __init__(
        self,
        sources: Mapping[str, int],
        shares: ArrayLike,
        steps: ArrayLike,
        batch_size: int,
        *,
        rate_factor: ArrayLike | None = None,
        mu: ArrayLike | None = None,
    ) -> None:
        sizes = checks.sources(sources)
        table = checks.shares(shares, len(sizes))
        vars(self).update(
            _sources=tuple(sizes.items()),
            shares=table,
            steps=checks.steps(steps, len(table)),
            batch_size=checks.whole("batch_size", batch_size, 1, checks.MAX_BATCH),
            rate_factor=None if rate_factor is None else checks.rate_factor(rate_factor),
            mu=None if mu is None else checks.mu(mu, len(table)),
        )

    @property
    def sources(self) -> dict[str, int]:
        """Each source's name and its number of rows, with the target last."""
        return dict(self._sources)

    @property
    def updates(self) -> int:
        """The number of updates in all the stages together."""
        return sum(self.steps)

    @property
    def counts(self) -> np.ndarray:
        """How many rows each stage draws from each source, with shape (stages, sources)."""
        return np.array(self._counts)

    @functools.cached_property
    def _counts(self) -> list[list[int]]:
        stages = zip(self.shares, self.steps, strict=True)
        return [quota.apportion(shares, steps * self.batch_size) for shares, steps in stages]

    def rows(
        self, seed: int = 0, *, start: int = 0, stop: int | None = None, rank: int = 0, world_size: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each update. Time and memory go only to the updates asked for.

        Args:
            seed: Chooses the shuffles. Give every rank the same one.
            start: The first update, counted from 0. To resume, give the number of updates already made.
            stop: The update to stop before. By default, the schedule's end.
            rank: Which of the `world_size` consecutive, equal parts of each batch to return.
            world_size: How many processes share each batch.

        Returns:
            `(source, row)`, each of shape (stop − start, batch_size / world_size). `source` is a place in
            `sources`, and `row` is a row of that source.
        """
        return Order(self, seed, start, stop, rank, world_size).whole()

    def controls(
        self, *, replay: Sequence[float] = REPLAY, fine_tuning: int | None = None, seed: int = 0
    ) -> dict[str, "Schedule"]:
        """The schedules to compare this one with, each with the same number of updates.

        Args:
            replay: The shares of the earlier sources to try while fine-tuning on the target.
            fine_tuning: How many updates that fine-tuning takes. By default it takes as many as the last
                stage, or half of them if there is only one stage.
            seed: Chooses the order of "shuffled".

        Returns:
            "target_only" and "mixed", and those of "reversed", "shuffled", "unanchored", "replay_0",
            "replay_0.1" and so on that differ from this schedule.
        """
        return controls(self, replay, fine_tuning, seed)

    def replace(self, **changes: Unpack[_Arguments]) -> "Schedule":
        """A copy with some of the constructor's arguments changed."""
        return Schedule(**(self._arguments() | changes))

    def batch_sampler(
        self,
        data: "torch.utils.data.ConcatDataset",
        seed: int = 0,
        *,
        start: int = 0,
        stop: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> adapters.BatchSampler:
        """A `batch_sampler` for PyTorch's `DataLoader`.

        `data` is a `ConcatDataset` of the sources, in the schedule's order. The rest is as for `rows`.
        """
        return adapters.BatchSampler(Order(self, seed, start, stop, rank, world_size), self.sources, data)

    def to_datasets(
        self,
        sources: Mapping[str, "datasets.Dataset"],
        seed: int = 0,
        *,
        start: int = 0,
        stop: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> "datasets.Dataset":
        """A Hugging Face `datasets` table with the rows in order, to be read once without shuffling.

        `sources` has a table for each name, all with the same columns. The rest is as for `rows`.
        """
        order = Order(self, seed, start, stop, rank, world_size)
        return adapters.table(order, adapters.matched(self.sources, sources))

    def to_grain(
        self,
        sources: Mapping[str, "grain.MapDataset"],
        seed: int = 0,
        *,
        start: int = 0,
        stop: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> "grain.MapDataset":
        """A Grain `MapDataset` with the rows in order, to be batched by `batch_size // world_size`.

        `sources` has a `MapDataset` or a sequence for each name. The rest is as for `rows`.
        """
        order = Order(self, seed, start, stop, rank, world_size)
        return adapters.grain_dataset(order, adapters.matched(self.sources, sources))

    def to_levanter(self) -> adapters.LevanterData:
        """The `train_weights` for Levanter's data settings, and a `mixture_block_size` that fits them."""
        return adapters.levanter(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the schedule as JSON."""
        file.write(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Schedule":
        """Read a schedule that `save` wrote."""
        return file.read(cls, path)

    def _arguments(self) -> _Arguments:
        return {
            "sources": self.sources,
            "shares": [list(shares) for shares in self.shares],
            "steps": self.steps[0] if len(set(self.steps)) == 1 else list(self.steps),
            "batch_size": self.batch_size,
            "rate_factor": self.rate_factor,
            "mu": None if self.mu is None else list(self.mu),
        }

    def __repr__(self) -> str:
        _, *rest = (f"{name}={value!r}" for name, value in self._arguments().items() if value is not None)
        return f"Schedule({self.sources!r}, {', '.join(rest)})"
