"""A study's numbers in words."""

import math
from collections.abc import Callable

import numpy as np

from cl_theory._compare.data.metrics import METRICS
from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.outcome import Outcome

PART_NAMES = {
    "data": "having the sources' rows",
    "order": "their order",
    "anchor": "an anchor in place of pooling",
}
_RARE = 0.2  # The share of the rows outside the commonest class, below which the error says little.


class Units:
    """Writes a metric to the digits that the narrowest of the intervals can support."""

    def __init__(self, outcome: Outcome) -> None:
        metric = outcome._design.data.labels.metric
        self.name, self.percent = metric.title, metric.share and metric is not METRICS["auc"]
        self.factor = 100 if self.percent else 1
        widths = [self.factor * (arm.high - arm.low) for arm in outcome.arms.values() if arm.high > arm.low]
        digits = 1 - math.floor(math.log10(min(widths, default=1)))
        self.style = f",.{max(digits, 0)}f" if -9 < digits < 9 else ".3e"

    def number(self, value: float, sign: str = "") -> str:
        return format(self.factor * value, sign + "z" + self.style).replace("-", "−")

    def value(self, value: float) -> str:
        return self.number(value) + "%" * self.percent

    def interval(self, estimate: Estimate, sign: str = "") -> str:
        return f"{self.number(estimate.low, sign)} to {self.number(estimate.high, sign)}"

    def change(self, estimate: Estimate) -> str:
        return f"{self.number(estimate.mean, '+')} ({self.interval(estimate, '+')})"


def verdict_of(effect: Estimate) -> str:
    return "helps" if effect.high < 0 else "hurts" if effect.low > 0 else "inconclusive"


def findings(outcome: Outcome, difference: Callable[[str, str], Estimate]) -> list[str]:
    units, arms, best, effect = Units(outcome), outcome.arms, outcome.best, outcome.effect

    def shown(arm: str) -> str:
        return units.value(arms[arm].mean)

    def beats(arm: str, other: str) -> bool:
        return difference(arm, other).high < 0

    verdicts = {
        "helps": "The curriculum helps",
        "hurts": "The curriculum hurts",
        "inconclusive": "These rows cannot tell whether the curriculum helps",
    }
    data, scope = outcome._design.data, ""
    if data.same_subjects is not None:
        scope = f" for these same subjects (the values of {data.same_subjects!r})"
    elif data.near_rows:
        scope = " for rows that are close to those it trained on"
    sentences = [
        f"{verdicts[outcome.verdict]}{scope}: its {units.name} is {shown('curriculum')}, against "
        f"{shown('target_only')} for the target alone. The difference is {units.number(effect.mean, '+')}"
        f"{' points' * units.percent} ({100 * outcome.settings['level']:g}% interval: "
        f"{units.interval(effect, '+')})."
    ]
    if best == "curriculum":
        sentences.append("The best arm is the curriculum itself.")
    else:
        lead = "clearly ahead" if beats(best, "curriculum") else "though not clearly ahead"
        sentences.append(f"The best arm is {best}, at {shown(best)}, {lead} of the curriculum.")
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
    return sentences + _rare_class(outcome)


def reasons(outcome: Outcome) -> list[str]:
    """Where the effect comes from, and what it is worth in labels."""
    units = Units(outcome)
    parts = [
        f"{PART_NAMES[name]} gives {units.change(part)}"
        for name, part in outcome.why.items()
        if name != "order" or len(outcome.stages) > 2
    ]
    return [f"Of the difference, {', '.join(parts[:-1])}, and {parts[-1]}.", *_worth(outcome)]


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


def _rare_class(outcome: Outcome) -> list[str]:
    data = outcome._design.data
    if data.labels.metric is not METRICS["error"] or outcome.verdict != "inconclusive":
        return []
    commonest = np.bincount(data.y[data.target]).max() / len(data.target)
    return [
        f"One class has {commonest:.0%} of the target's rows, so the error barely tells the arms apart. Try "
        "--metric auc or --metric balanced_error."
    ] * bool(1 - commonest < _RARE)
