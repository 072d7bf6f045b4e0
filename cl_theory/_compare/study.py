"""An outcome with its views and its model."""

import dataclasses
import os

from cl_theory._compare.data.columns import Columns
from cl_theory._compare.data.missing import Ranges
from cl_theory._compare.judging.measure import Design
from cl_theory._compare.judging.outcome import Outcome
from cl_theory._compare.judging.radii import measure_radii
from cl_theory._compare.judging.runs.judge import judge_runs
from cl_theory._compare.runs import Runs
from cl_theory._compare.saved.model import Model, fit_model
from cl_theory._compare.views import report, terminal
from cl_theory._core import checks
from cl_theory._runtime.files import write_file


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(Outcome):
    """The outcome of `cl.compare` or `cl.compare_runs`. Printing it gives the table.

    Each estimate is a (mean, low, high) in the metric's units. Lower is better, so a difference below zero
    is a gain. If `higher_is_better`, the arms and curves are in the metric's own direction, and a difference
    below zero is still a gain. Where runs can give no interval, its ends are infinite.

    Attributes:
        verdict: "helps", "hurts" or "inconclusive": the curriculum against `target_only`, or against the
            baseline that `cl.compare_runs` was given.
        metric: Its name. Errors are fractions, and "auc" is reported as 1 − AUC.
        arms: Each arm's metric on the target's test rows.
        differences: Each arm less `target_only`, paired.
        best: The arm with the least mean, other than `all_on_target` and trees.
        findings: The above, in sentences.
        stages: Each stage's name, rows, n and μ.
        chosen: For each arm, the median over seeds of what tuning chose last.
        warnings: Reasons to doubt the result, such as dependent rows that could not be kept apart.
        notes: What was dropped, filled in or assumed, and how the rows were split.
        settings: What is needed to repeat the study.
        why: Three parts whose means add up to the effect: "data" is `pooled` less `target_only`, "order" is
            `curriculum` less `shuffled`, and "anchor" is `shuffled` less `pooled`. A study of runs names
            its own arms for them in its report.
        labels_saved: How many more labels `target_only` needs to match the curriculum. None if it needs
            none, or if its learning curve ends before it does. `high` is at most that curve's end.
        curves: For runs that were scored as they trained, each arm's metric by the number of updates. These
            intervals allow for the seeds alone.
        sooner: From those curves, the updates that the `curriculum` and the `baseline` take to reach `level`,
            the baseline's worst result, with their `difference`. `never` counts the curriculum's runs that
            do not get there, which are charged all the updates.
        forgetting: For each earlier stage of a `Curriculum`, how much the error on its task rose afterwards.
        sources: With `leave_out`, for each source, the curriculum less the curriculum without it.

    Example:
        >>> x = jax.random.normal(jax.random.key(0), (120, 12))
        >>> y = x.sum(axis=1) + jax.random.normal(jax.random.key(1), (120,))
        >>> study = cl.compare([(x[:90], y[:90]), (x[90:], y[90:])], loss="squared", n_target=10)
        >>> min(study.why, key=study.why.get)
        'data'
    """

    _columns: Columns | None = None
    _ranges: Ranges | None = None

    def __repr__(self) -> str:
        return f"Study(verdict={self.verdict!r}, best={self.best!r}, metric={self.metric!r})"

    def __str__(self) -> str:
        return terminal.as_text(self)

    def model(self, arm: str | None = None) -> Model:
        """Train an arm, by default the best, on all the rows of every stage, test rows included."""
        design, label = self._table("model"), self.settings.get("label")
        return fit_model(design.data, arm or self.best, label, self._columns, design.neural, self._ranges)

    def radii(self, alpha: float = 0.5) -> list[tuple[float, float]]:
        """A bracket on r(w; α) for each stage after the first, at the first seed's linear anchors w."""
        return measure_radii(self._table("radii"), float(checks.size("alpha", alpha)))

    def to_html(self) -> str:
        """The report: one page that loads nothing and runs no script."""
        return report.render(self)

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html` to a file. A failure leaves any file of that name as it was."""
        write_file(path, self.to_html().encode())

    def _table(self, method: str) -> Design:
        if isinstance(self._basis, Runs):
            raise ValueError(
                f"{method}() needs the study of a table, and this one holds only the scores of runs. "
                "Use cl.train to train a curriculum's model, and cl.transfer.radius to measure its radii."
            )
        return self._basis


def study_of(runs: Runs) -> Study:
    """The verdict on finished runs, with its reasons."""
    return Study(**vars(judge_runs(runs)))
