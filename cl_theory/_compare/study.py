"""What a comparison found."""

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np

from cl_theory._compare.columns import Columns
from cl_theory._compare.draws import Data, Sizes
from cl_theory._compare.evidence import Estimate
from cl_theory._compare.model import Model, fit_model
from cl_theory._compare.radii import measure_radii
from cl_theory._core import checks
from cl_theory._runtime.files import write_file

FORMAT, FORMAT_VERSION = "cl-theory study", 1


class StageFacts(NamedTuple):
    """A stage's rows, how many each seed trains on, and the curriculum's median μ there."""

    name: str
    rows: int
    n: int
    mu: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The outcome of `cl.compare`. Printing it gives the table.

    Attributes:
        verdict: "helps", "hurts" or "inconclusive": the curriculum against `target_only`.
        metric: "rmse", or "error" as a fraction.
        arms: Each arm's metric on the target's test rows, as (mean, low, high).
        differences: Each arm less `target_only`, paired. Below zero is better.
        best: The arm with the least mean, of those that need no further labels.
        findings: The above, in sentences.
        stages: Each stage's name, rows, n and μ.
        chosen: For each arm, the median over seeds of what tuning chose last.
        warnings: Reasons to doubt the result, such as features that give the label away.
        notes: What was dropped, filled in or assumed.
        settings: What is needed to repeat the study.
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
    _data: Data
    _sizes: Sizes
    _columns: Columns | None = None

    @property
    def effect(self) -> Estimate:
        """The curriculum less `target_only`. The verdict says on which side of zero its interval lies."""
        return self.differences["curriculum"]

    def __repr__(self) -> str:
        return f"Study(verdict={self.verdict!r}, best={self.best!r}, metric={self.metric!r})"

    def __str__(self) -> str:
        from cl_theory._compare.terminal import as_text

        return as_text(self)

    def model(self, arm: str | None = None) -> Model:
        """Train an arm, by default the best, on all the rows of every stage, test rows included."""
        return fit_model(self._data, arm or self.best, self.settings.get("label"), self._columns)

    def radii(self, alpha: float = 0.5) -> list[tuple[float, float]]:
        """A bracket on r(w; α) for each stage after the first, at the first seed's anchors w."""
        alpha = float(checks.size("alpha", alpha))
        return measure_radii(self._data, self._sizes, int(np.min(self.settings["seeds"])), alpha)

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
            "effect": self.effect._asdict(),
            "best": self.best,
            "arms": arms,
            "stages": [stage._asdict() for stage in self.stages],
            **{name: getattr(self, name) for name in ("findings", "warnings", "notes", "settings")},
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
        }

    def to_html(self) -> str:
        """The report: one page that loads nothing and runs no script."""
        from cl_theory._compare.report import render

        return render(self)

    def save_report(self, path: str | os.PathLike[str]) -> None:
        write_file(path, self.to_html().encode())
