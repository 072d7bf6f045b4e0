"""A schedule in the forms that other libraries take. Each library is imported only when it is asked for."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import TYPE_CHECKING, TypedDict, TypeVar

import numpy as np

from cl_theory._schedule.order import Order

if TYPE_CHECKING:
    import datasets
    import grain
    import torch

    from cl_theory._schedule.schedule import Schedule

Source = TypeVar("Source", bound=Sized)


def matched(sizes: dict[str, int], sources: Mapping[str, Source]) -> list[Source]:
    """The sources in the schedule's order. One of another size would silently give other rows."""
    if not isinstance(sources, Mapping) or set(sources) != set(sizes):
        given = f"has {list(sources)}" if isinstance(sources, Mapping) else f"is a {type(sources).__name__}"
        raise ValueError(f"sources must be a dictionary with the keys {list(sizes)}, but it {given}.")
    for name, size in sizes.items():
        if not isinstance(sources[name], Sized):
            raise ValueError(f"The source {name!r} has no length. Load it without streaming.")
        if len(sources[name]) != size:
            raise ValueError(
                f"The schedule has {size:,} rows of {name!r}, but that source has {len(sources[name]):,}. "
                "Give the schedule the true sizes, with schedule.replace(sources=...)."
            )
    return [sources[name] for name in sizes]


class BatchSampler:
    """The indices of each batch in a `ConcatDataset`. Every pass gives the same batches."""

    def __init__(self, order: Order, sizes: dict[str, int], data: "torch.utils.data.ConcatDataset") -> None:
        parts = getattr(data, "datasets", ())
        if len(parts) != len(sizes):
            raise ValueError(f"data must be a ConcatDataset of the sources {list(sizes)}, in that order.")
        matched(sizes, dict(zip(sizes, parts, strict=True)))
        self._order = order
        self.batch_size = order.width

    def __len__(self) -> int:
        return self._order.updates

    def __iter__(self) -> Iterator[list[int]]:
        for source, row in self._order.blocks():
            yield from self._order.joined(source, row).tolist()


def table(order: Order, sources: list["datasets.Dataset"]) -> "datasets.Dataset":
    import datasets

    columns = [sorted(source.column_names) for source in sources]
    if any(each != columns[0] for each in columns):  # Joining them would fill the gaps with None.
        raise ValueError(
            f"The sources must have the same columns, but they have {columns}. Use their select_columns or "
            "rename_column."
        )
    return datasets.concatenate_datasets(sources).select(order.joined(*order.whole()).ravel())


class SelectionMap:
    """Grain's `DatasetSelectionMap`: the source and the row at each index."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._block = functools.lru_cache(maxsize=16)(order.block)  # Grain's threads read out of turn.

    def __reduce__(self) -> tuple[type["SelectionMap"], tuple[Order]]:
        return SelectionMap, (self._order,)

    def __len__(self) -> int:
        return self._order.updates * self._order.width

    def __getitem__(self, index: int) -> tuple[int, int]:
        update, column = divmod(index % len(self), self._order.width)  # Grain's repeat reads past the end.
        within = update % self._order.block_updates
        source, row = self._block(self._order.start + update - within)
        return int(source[within, column]), int(row[within, column])


def grain_dataset(order: Order, sources: list["grain.MapDataset"]) -> "grain.MapDataset":
    import grain

    parents = [
        each if isinstance(each, grain.MapDataset) else grain.MapDataset.source(each) for each in sources
    ]
    return grain.MapDataset.select_from_datasets(parents, SelectionMap(order))


class LevanterData(TypedDict):
    train_weights: list[tuple[int, dict[str, float]]]
    mixture_block_size: int


def levanter(schedule: "Schedule") -> LevanterData:
    starts = list(itertools.accumulate(schedule.steps[:-1], initial=0))
    # Levanter changes its weights only between blocks, and a block must hold fewer than 2¹⁶ rows.
    period = math.gcd(*starts) * schedule.batch_size or 2**15
    block = next(size for size in range(min(period, 2**16 - 1), 0, -1) if period % size == 0)

    # It rounds each share of a block down, the same way in every block, so the losses add up.
    rows = np.array(schedule.steps) * schedule.batch_size
    kept = rows @ (np.floor(np.array(schedule.shares) * block) / block)
    wanted = schedule.counts.sum(axis=0)
    if (short := kept < 0.95 * wanted - len(rows)).any():
        warnings.warn(
            f"Levanter will round the shares to blocks of {block} rows, which leaves "
            f"{list(itertools.compress(schedule.sources, short))} more than 5% short. Give the stages' steps "
            "a larger common factor, or raise the smallest shares.",
            stacklevel=3,
        )
    weights = [dict(zip(schedule.sources, shares, strict=True)) for shares in schedule.shares]
    return {"train_weights": list(zip(starts, weights, strict=True)), "mixture_block_size": block}
