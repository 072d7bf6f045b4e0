"""What every reader gives: the logged scores, each with its run."""

import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from cl_theory._core.text import did_you_mean


class Wanted(NamedTuple):
    """The columns that a user named, and the two arms to compare."""

    metric: str
    arm: str
    seed: str | None
    step: str | None
    curriculum: str
    baseline: str


@dataclasses.dataclass
class Log:
    """`points` has a row for each logged score, with its `run`, `arm`, `seed`, `step` and `score`.

    `arm` and `seed` are "" where only the run's name can tell them. `step` is NaN in a log without steps. A
    run that has no score keeps a row whose `score` is NaN. `planned` is the run's intended length, if known.
    """

    points: pd.DataFrame
    unit: str = "steps"
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


def points(**columns: object) -> pd.DataFrame:
    nothing = float("nan")
    return pd.DataFrame({"run": "", "arm": "", "seed": "", "step": nothing, "planned": nothing} | columns)


def words(name: str) -> list[str]:
    """Trackers write one metric as eval_loss, eval/loss or Eval Loss."""
    return re.findall(r"[^\W_]+", name.casefold())


def no_metric(metric: str, logged: Iterable[str]) -> ValueError:
    names = sorted(set(logged))
    return ValueError(
        f"The logs have no metric {metric!r}.{did_you_mean(metric, names)} They have: "
        f"{', '.join(names[:20]) or 'none'}{', …' * (len(names) > 20)}."
    )
