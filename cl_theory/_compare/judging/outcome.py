"""What a comparison found, as a plain value."""

import dataclasses
import math
from typing import Any, NamedTuple

from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.measure import Design
from cl_theory._compare.runs import Runs

FORMAT, FORMAT_VERSION = "cl-theory study", 1
# Each part of the effect is the first arm less the second. In turn they lead from the target alone to the
# curriculum, so they add up.
PARTS = {
    "data": ("pooled", "target_only"),
    "order": ("curriculum", "shuffled"),
    "anchor": ("shuffled", "pooled"),
}


class StageFacts(NamedTuple):
    """A stage's rows, how many each seed trains on, and the curriculum's median μ there."""

    name: str
    rows: int
    n: int
    mu: float


class Sooner(NamedTuple):
    """The mean number of updates that each arm takes to reach `level`, the baseline's worst result.

    A run that never gets there counts as taking all the updates. `never` is how many of the curriculum's do
    so, and `difference` is the curriculum's updates less the baseline's.
    """

    level: float
    curriculum: float
    baseline: float
    difference: Estimate
    never: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """`Study` describes the fields.

    `_basis` is a table's design, or finished runs. `_curve` is the target alone less the curriculum, by its
    labels.
    """

    verdict: str
    metric: str
    arms: dict[str, Estimate]
    differences: dict[str, Estimate]
    best: str
    findings: list[str]
    stages: list[StageFacts]
    chosen: dict[str, dict[str, float]]
    warnings: list[str]
    notes: list[str]
    settings: dict[str, Any]
    why: dict[str, Estimate]
    labels_saved: Estimate | None
    sources: dict[str, Estimate]
    _curve: dict[int, Estimate]
    _basis: Design | Runs
    curves: dict[str, dict[float, Estimate]] = dataclasses.field(default_factory=dict)
    sooner: Sooner | None = None
    forgetting: dict[str, Estimate] = dataclasses.field(default_factory=dict)

    @property
    def _pair(self) -> tuple[str, str]:
        """The names of the curriculum's arm and of the baseline's."""
        basis = self._basis
        return (
            (basis.curriculum, basis.baseline) if isinstance(basis, Runs) else ("curriculum", "target_only")
        )

    @property
    def _title(self) -> str:
        if isinstance(self._basis, Runs):
            return "RMSE" if self.metric == "rmse" else self.metric
        return self._basis.data.labels.metric.title

    @property
    def effect(self) -> Estimate:
        """The curriculum less the baseline. The verdict says on which side of zero its interval lies."""
        return self.differences[self._pair[0]]

    def to_dict(self) -> dict[str, object]:
        """What the commands print with `--json`. The ends of an interval that is not known are None."""
        arms = {
            name: {
                **_plain(arm),
                "difference": _plain(self.differences[name]),
                "chosen": self.chosen[name],
            }
            for name, arm in self.arms.items()
        }
        return {
            "verdict": self.verdict,
            "metric": self.metric,
            "metric_label": self._title,
            "effect": _plain(self.effect),
            "why": {name: _plain(part) for name, part in self.why.items()},
            "labels_saved": self.labels_saved and self.labels_saved._asdict(),
            "best": self.best,
            "arms": arms,
            "sources": {name: effect._asdict() for name, effect in self.sources.items()},
            "learning_curve": [{"labels": size, **gap._asdict()} for size, gap in self._curve.items()],
            "stages": [stage._asdict() for stage in self.stages],
            **(self._of_runs(self._basis) if isinstance(self._basis, Runs) else {}),
            **{name: getattr(self, name) for name in ("findings", "warnings", "notes", "settings")},
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
        }

    def _of_runs(self, runs: Runs) -> dict[str, object]:
        return {
            "curriculum": runs.curriculum,
            "baseline": runs.baseline,
            "higher_is_better": runs.negated,
            "curves": {
                name: [{"step": step, **_plain(point)} for step, point in curve.items()]
                for name, curve in self.curves.items()
            },
            "sooner": self.sooner and self.sooner._asdict() | {"difference": _plain(self.sooner.difference)},
            "forgetting": {name: _plain(rise) for name, rise in self.forgetting.items()},
            "bits_per_byte": runs.bits
            and {
                name: _plain(Estimate(*(runs.bits * end for end in arm))) for name, arm in self.arms.items()
            },
            "search": runs.search and runs.search.to_dict(),
        }


def _plain(estimate: Estimate) -> dict[str, float | None]:
    """JSON has no infinity and no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in estimate._asdict().items()}
