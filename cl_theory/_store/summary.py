"""A store's progress and means, read a file at a time."""

import itertools
import math
import os
from typing import Any

import numpy as np

from cl_theory._core.intervals import HALVES, half_width, rows_variance
from cl_theory._store import chunk_file, manifest
from cl_theory._store.folder import Places, Store

VARIABLES = ("error", "risk", "excess_risk")
FORMAT, FORMAT_VERSION = "cl-theory summary", 1


def summarize_store(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """What `cl-theory show --json` prints. Means are of the last stage, and NaN becomes None."""
    store = Store(folder)
    store.scan(verify=True)
    seeds, jobs = store.seeds(), manifest.jobs(store.folder)
    places, axes = store.locate(seeds), store.manifest["axes"]
    moments = {name: _mean_and_interval(store, seeds, places, name) for name in VARIABLES}

    def point(index: int, labels: tuple[object, ...]) -> dict[str, Any]:
        ends = {
            name: dict(zip(("mean", "low", "high"), map(_finite, each[index]), strict=True))
            for name, each in moments.items()
        }
        labels = tuple(
            str(label) if isinstance(label, float) and not math.isfinite(label) else label for label in labels
        )
        return {"at": dict(zip(store.layout.axes, labels, strict=True)), **ends}

    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "seeds_done": len(seeds),
        "seeds_wanted": max(_covered([pair for job in jobs for pair in job["seeds"]]), len(seeds)),
        "stages": store.layout.variables["error"][1][0],
        "failed_stages": int(places.failed.sum()),
        "damaged": sorted(path.name for path in store.damaged),
        "jobs": jobs,
        "points": list(
            itertools.starmap(point, enumerate(itertools.product(*(axis["labels"] for axis in axes))))
        ),
    }


def _mean_and_interval(store: Store, seeds: np.ndarray, places: Places, name: str) -> np.ndarray:
    count, points, variables = len(seeds), math.prod(store.layout.grid), store.layout.variables
    total, squares, halves, shift = np.zeros(points), np.zeros(points), np.zeros((points, HALVES)), None
    if not count:
        return np.full((points, 3), np.nan)
    order = np.argsort(places.file, kind="stable")
    with np.errstate(invalid="ignore"):
        for group in np.split(order, np.flatnonzero(np.diff(places.file[order])) + 1):

            def read(name: str, group: np.ndarray = group) -> np.ndarray:
                return chunk_file.read_variable(places.paths[places.file[group[0]]], name)[
                    :, places.row[group]
                ]

            values = read(name)[..., -1].astype(float)
            values = np.where(read("diverged"), np.nan, values)
            if f"{name}_half" in variables:
                np.add.at(halves.T, seeds[group] % HALVES, (read(f"{name}_half")[..., -1] - values).T)
            shift = (
                values[:, :1] if shift is None else shift
            )  # Sums from one of the values keep their digits.
            total, squares = (
                total + np.sum(values - shift, axis=1),
                squares + np.sum((values - shift) ** 2, axis=1),
            )
        variance = np.maximum(squares - total**2 / count, 0) / (count - 1)
        half = half_width(
            variance / count, count, *rows_variance(halves, np.bincount(seeds % HALVES, minlength=HALVES))
        )
        mean = np.ravel(shift) + total / count  # type: ignore[arg-type]
    return np.column_stack([mean, mean - half, mean + half])


def _covered(ranges: list[list[int]]) -> int:
    count = reached = 0
    for start, stop in sorted(ranges):
        count, reached = count + max(stop - max(start, reached), 0), max(reached, stop)
    return count


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
