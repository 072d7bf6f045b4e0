"""The schedules that a curriculum has to beat. Each has its updates, its batch size and its sources."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cl_theory._core import arms
from cl_theory._schedule import checks

if TYPE_CHECKING:
    from cl_theory._schedule.schedule import Schedule


def controls(
    schedule: "Schedule", replay: Sequence[float], fine_tuning: int | None, seed: int
) -> dict[str, "Schedule"]:
    totals = schedule.counts.sum(axis=0)
    target = np.arange(len(totals)) == len(totals) - 1
    # Whole rows, and not the mean of the shares, so that "mixed" trains on exactly the schedule's rows.
    mixed = schedule.shares[0] if len(schedule.steps) == 1 else totals / totals.sum()
    found = {
        "target_only": schedule.replace(shares=[target], steps=schedule.updates, mu=None),
        "mixed": schedule.replace(shares=[mixed], steps=schedule.updates, mu=None),
    }
    others = {
        **_other_orders(schedule, checks.whole("seed", seed, 0, 2**64 - 1)),
        "unanchored": schedule.replace(mu=None),
        **_replays(schedule, target, replay, fine_tuning),
    }
    return found | {name: each for name, each in others.items() if _course(each) != _course(schedule)}


def _course(schedule: "Schedule") -> list[tuple[tuple[float, ...], float, int]]:
    """What a trainer meets. A boundary between equal stages shows only if it moves an anchor."""
    course: list[tuple[tuple[float, ...], float, int]] = []
    for shares, mu, steps in zip(
        schedule.shares, schedule.mu or [0.0] * len(schedule.steps), schedule.steps, strict=True
    ):
        shares = tuple(round(share, 12) for share in shares)
        if course and not mu and course[-1][:2] == (shares, mu):
            steps += course.pop()[2]
        course.append((shares, mu, steps))
    return course


def _other_orders(schedule: "Schedule", seed: int) -> dict[str, "Schedule"]:
    def reordered(order: Sequence[int]) -> "Schedule":
        shares, steps = zip(*((schedule.shares[i], schedule.steps[i]) for i in order), strict=True)
        return schedule.replace(shares=shares, steps=steps)

    earlier = len(schedule.steps) - 1
    found = {"reversed": reordered(arms.source_order(earlier))}
    if earlier > 2 and _course(third := reordered(arms.third_order(earlier, seed))) != _course(
        found["reversed"]
    ):
        found["shuffled"] = third
    return found


def _replays(
    schedule: "Schedule", target: np.ndarray, replay: Sequence[float], fine_tuning: int | None
) -> dict[str, "Schedule"]:
    shares = checks.amounts("replay", replay).ravel()
    if (shares >= 1).any():
        raise ValueError(f"Each share of replay must be below 1, but replay is {replay!r}.")
    if len(schedule.sources) == 1 or schedule.updates == 1:
        return {}
    if fine_tuning is None:
        fine_tuning = schedule.steps[-1] if len(schedule.steps) > 1 else schedule.updates // 2
    last = checks.whole("fine_tuning", fine_tuning, 1, schedule.updates - 1)
    used = np.array(schedule.steps) @ np.array(schedule.shares)
    return {
        f"replay_{share:g}": schedule.replace(
            shares=[arms.replayed(used, target, each) for each in (1.0, share)],
            steps=[schedule.updates - last, last],
            mu=None,
        )
        for share in np.sort(shares)
    }
