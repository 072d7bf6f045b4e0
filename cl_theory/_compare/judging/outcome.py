"""What a comparison found, as a plain value."""

import dataclasses
from typing import Any, NamedTuple

from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.measure import Design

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """`Study` describes the fields. `_curve` is the target alone less the curriculum, by its labels."""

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
    _design: Design

    @property
    def effect(self) -> Estimate:
        """The curriculum less `target_only`. The verdict says on which side of zero its interval lies."""
        return self.differences["curriculum"]

    def to_dict(self) -> dict[str, Any]:
        """What `cl-theory compare --json` prints."""
        arms = {
            name: {
                **arm._asdict(),
                "difference": self.differences[name]._asdict(),
                "chosen": self.chosen[name],
            }
            for name, arm in self.arms.items()
        }
        return {
            "verdict": self.verdict,
            "metric": self.metric,
            "metric_label": self._design.data.labels.metric.title,
            "effect": self.effect._asdict(),
            "why": {name: part._asdict() for name, part in self.why.items()},
            "labels_saved": self.labels_saved and self.labels_saved._asdict(),
            "best": self.best,
            "arms": arms,
            "sources": {name: effect._asdict() for name, effect in self.sources.items()},
            "learning_curve": [{"labels": size, **gap._asdict()} for size, gap in self._curve.items()],
            "stages": [stage._asdict() for stage in self.stages],
            **{name: getattr(self, name) for name in ("findings", "warnings", "notes", "settings")},
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
        }
