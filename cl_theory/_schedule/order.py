"""The rows that one rank sees over a range of updates."""

import bisect
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from cl_theory._schedule import checks, quota, shuffle

if TYPE_CHECKING:
    from cl_theory._schedule.schedule import Schedule

MAX_ROWS = 10**9
_BLOCK_ROWS = 2**14


class Order:
    """The batches from `start` to `stop`, computed a block of updates at a time."""

    def __init__(
        self, schedule: "Schedule", seed: int, start: int, stop: int | None, rank: int, world_size: int
    ) -> None:
        seed = checks.whole("seed", seed, 0, 2**64 - 1)
        self.start = checks.whole("start", start, 0, schedule.updates)
        stop = schedule.updates if stop is None else stop
        self.stop = checks.whole("stop", stop, self.start, schedule.updates)
        world_size = checks.whole("world_size", world_size, 1, checks.MAX_BATCH)
        rank = checks.whole("rank", rank, 0, world_size - 1)
        self.width, spare = divmod(schedule.batch_size, world_size)
        if spare:
            raise ValueError(
                f"A batch of {schedule.batch_size} rows cannot be split equally among {world_size} ranks. "
                "Make batch_size, which counts the rows of all ranks, a multiple of world_size."
            )
        self.updates = self.stop - self.start
        self.block_updates = max(_BLOCK_ROWS // max(schedule.batch_size, len(schedule.sources)), 1)
        self.sizes = np.array(list(schedule.sources.values()))
        self._columns = slice(rank * self.width, (rank + 1) * self.width)
        self._batch_size, self._steps, self._counts = schedule.batch_size, schedule.steps, schedule.counts
        self._starts = list(itertools.accumulate(schedule.steps, initial=0))
        # Keys follow names, so that a source has the same epochs in a schedule and in its controls.
        self._source_keys = np.array([shuffle.key(seed, "source", name) for name in schedule.sources])
        self._batch_key = shuffle.key(seed, "batch")

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(self.start, self.stop, self.block_updates):
            yield self.block(start)

    def whole(self) -> tuple[np.ndarray, np.ndarray]:
        if self.updates * self.width > MAX_ROWS:
            raise ValueError(
                f"These updates hold {self.updates * self.width:,} rows, and at most {MAX_ROWS:,} are listed "
                "at once. Ask for fewer updates with start and stop."
            )
        source, row = (np.empty((self.updates, self.width), np.int64) for _ in range(2))
        for at in range(0, self.updates, self.block_updates):
            part = slice(at, at + self.block_updates)
            source[part], row[part] = self.block(self.start + at)
        return source, row

    def joined(self, source: np.ndarray, row: np.ndarray) -> np.ndarray:
        """The rows' numbers when the sources are laid end to end."""
        return (np.cumsum(self.sizes) - self.sizes)[source] + row

    def block(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        """The source and the row of each place, in the block of updates that begins at `start`."""
        stop = min(start + self.block_updates, self.stop)
        drawn, counts = self._quotas(start, stop)
        slots = np.arange(self._batch_size)

        # First each batch is laid out source by source. A draw is a place in a source's endless epochs.
        grouped = np.repeat(np.indices(counts.shape)[1], counts.ravel()).reshape(len(counts), -1)
        first = drawn + counts.cumsum(axis=0) - counts.cumsum(axis=1)
        draws = np.take_along_axis(first, grouped, axis=1) + slots

        # Then it is shuffled, so that no rank or micro-batch favours a source. Each source's draws stay in
        # order, so that one epoch ends before the next begins even within a batch.
        lots = shuffle.mix(shuffle.mix(self._batch_key, np.arange(start, stop))[:, None], slots)
        source = np.take_along_axis(grouped, lots.argsort(axis=1), axis=1)
        np.put_along_axis(draws, source.argsort(axis=1, kind="stable"), draws.copy(), axis=1)

        source, draws = source[:, self._columns], draws[:, self._columns]
        sizes = self.sizes[source]
        epoch, place = np.divmod(draws, sizes)
        return source, shuffle.permute(place, sizes, shuffle.mix(self._source_keys[source], epoch))

    def _quotas(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that each source gave before `start`, and gives to each update from there to `stop`."""
        first = bisect.bisect_right(self._starts, start) - 1
        drawn = self._counts[:first].sum(axis=0)
        drawn += quota.before(self._counts[first].tolist(), self._steps[first], start - self._starts[first])
        counts = []
        for stage in range(first, bisect.bisect_left(self._starts, stop)):
            begins, steps = self._starts[stage], self._steps[stage]
            within = max(start - begins, 0), min(stop - begins, steps)
            counts.append(quota.per_batch(self._counts[stage].tolist(), steps, *within))
        return drawn, np.concatenate(counts)
