"""A study's numbers in words."""

import math
from collections.abc import Callable

import numpy as np

from cl_theory._compare.data.metrics import METRICS
from cl_theory._compare.data.splits import Data
from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.outcome import Outcome
from cl_theory._compare.runs import Runs

PART_NAMES = {
    "data": "having the sources' rows",
    "order": "their order",
    "anchor": "an anchor in place of pooling",
}
_RARE = 0.2  # The share of the rows outside the commonest class, below which the error says little.


class Units:
    """Writes a metric to the digits that the narrowest of the intervals can support."""

    def __init__(self, outcome: Outcome) -> None:
        basis = outcome._basis
        metric = basis if isinstance(basis, Runs) else basis.data.labels.metric
        self.name, self.percent = outcome._title, metric.share and metric is not METRICS["auc"]
        self.factor = 100 if self.percent else 1
        spans = [arm.high - arm.low for arm in outcome.arms.values()]
        if isinstance(basis, Runs):  # Pairs can be far surer than their arms, and runs may not vary at all.
            size = max((abs(arm.mean) for arm in outcome.arms.values() if math.isfinite(arm.mean)), default=0)
            spans = [span for span in (*spans, outcome.effect.high - outcome.effect.low) if span > size / 1e5]
            spans = [span for span in spans if span < math.inf] or [size / 100]
        digits = 1 - math.floor(
            math.log10(min((self.factor * span for span in spans if span > 0), default=1))
        )
        self.style = f",.{max(digits, 0)}f" if -9 < digits < 9 else ".3e"

    def number(self, value: float, sign: str = "") -> str:
        if math.isnan(value):
            return "unknown"
        return format(self.factor * value, sign + "z" + self.style).replace("-", "−")

    def value(self, value: float) -> str:
        return self.number(value) + "%" * (self.percent and not math.isnan(value))

    def interval(self, estimate: Estimate, sign: str = "") -> str:
        if math.isinf(estimate.low):
            return "no interval"
        return f"{self.number(estimate.low, sign)} to {self.number(estimate.high, sign)}"

    def change(self, estimate: Estimate) -> str:
        return f"{self.number(estimate.mean, '+')} ({self.interval(estimate, '+')})"


def verdict_of(effect: Estimate) -> str:
    return "helps" if effect.high < 0 else "hurts" if effect.low > 0 else "inconclusive"


def headline(outcome: Outcome, unsure: str, scope: str = "") -> str:
    """The verdict and its figures. `unsure` says what cannot tell, such as "These rows"."""
    units, effect, (curriculum, baseline) = Units(outcome), outcome.effect, outcome._pair
    verdicts = {
        "helps": "The curriculum helps",
        "hurts": "The curriculum hurts",
        "inconclusive": f"{unsure} cannot tell whether the curriculum helps",
    }
    level = f"{100 * outcome.settings['level']:g}% interval: " * math.isfinite(effect.low)
    return (
        f"{verdicts[outcome.verdict]}{scope}: its {units.name} is "
        f"{units.value(outcome.arms[curriculum].mean)}, against {units.value(outcome.arms[baseline].mean)} "
        f"for {'the target alone' if baseline == 'target_only' else baseline}. The difference is "
        f"{units.number(effect.mean, '+')}{' points' * units.percent} ({level}{units.interval(effect, '+')})."
    )


def best_arm(outcome: Outcome, difference: Callable[[str, str], Estimate]) -> str:
    best, curriculum = outcome.best, outcome._pair[0]
    if best == curriculum:
        return "The best arm is the curriculum itself."
    lead = "clearly ahead" if difference(best, curriculum).high < 0 else "though not clearly ahead"
    shown = Units(outcome).value(outcome.arms[best].mean)
    return f"The best arm is {best}, at {shown}, {lead} of the curriculum."


def shares(outcome: Outcome, meanings: dict[str, str]) -> str:
    """What each of these parts adds to the effect."""
    units = Units(outcome)
    parts = [f"{meaning} gives {units.change(outcome.why[name])}" for name, meaning in meanings.items()]
    return f"Of the difference, {', '.join(parts[:-1])}{', and ' * (len(parts) > 1)}{parts[-1]}."


def findings(outcome: Outcome, data: Data, difference: Callable[[str, str], Estimate]) -> list[str]:
    """Those of a table's study."""
    units, arms, best = Units(outcome), outcome.arms, outcome.best

    def shown(arm: str) -> str:
        return units.value(arms[arm].mean)

    def beats(arm: str, other: str) -> bool:
        return difference(arm, other).high < 0

    scope = ""
    if data.same_subjects is not None:
        scope = f" for these same subjects (the values of {data.same_subjects!r})"
    elif data.near_rows:
        scope = " for rows that are close to those it trained on"
    sentences = [headline(outcome, "These rows", scope), best_arm(outcome, difference)]
    if not beats(best, "constant"):
        sentences.append(
            f"A constant predictor does as well as far as these rows can tell, at {shown('constant')}: no "
            "arm is clearly better than ignoring the features."
        )
    elif not beats("curriculum", "constant"):
        sentences.append(f"The curriculum is not clearly better than a constant, at {shown('constant')}.")
    if "all_on_target" in arms and beats("all_on_target", best):
        sentences.append(
            f"As many labels from the target alone would do better still: {shown('all_on_target')}."
        )
    if trees := min((arm for arm in arms if "trees" in arm), key=lambda arm: arms[arm].mean, default=None):
        how = "better" if beats(trees, best) else "worse" if beats(best, trees) else "no clearly better"
        sentences.append(f"Gradient-boosted trees do {how} than the best arm: {trees} is at {shown(trees)}.")
    return sentences + _rare_class(outcome, data)


def reasons(outcome: Outcome) -> list[str]:
    """Where the effect comes from, and what it is worth in labels."""
    meanings = {name: each for name, each in PART_NAMES.items() if name != "order" or len(outcome.stages) > 2}
    return [shares(outcome, meanings), *_worth(outcome)]


def _worth(outcome: Outcome) -> list[str]:
    saved, (first, *_, last) = outcome.labels_saved, [*outcome._curve, max(outcome._curve)]
    if saved is not None:
        more = " or more" * (outcome._curve[last].high > 0)
        return [
            f"The target alone would need about {saved.mean:,.0f} more labels to do as well "
            f"({saved.low:,.0f} to {saved.high:,.0f}{more})."
        ]
    if outcome.verdict != "helps":
        return []
    if last > first:
        return [
            f"The target alone does not catch up with {last - first:,} more labels, where its curve ends."
        ]
    return ["The target has no labels to spare, to count how many this saves. Lower --n-target for that."]


def _rare_class(outcome: Outcome, data: Data) -> list[str]:
    if data.labels.metric is not METRICS["error"] or outcome.verdict != "inconclusive":
        return []
    commonest = np.bincount(data.y[data.target]).max() / len(data.target)
    return [
        f"One class has {commonest:.0%} of the target's rows, so the error barely tells the arms apart. Try "
        "--metric auc or --metric balanced_error."
    ] * bool(1 - commonest < _RARE)
