"""A study's numbers in words."""

import math
from collections.abc import Callable

from cl_theory._compare.evidence import Estimate


class Units:
    """Writes a metric to the digits that the narrowest of the intervals can support."""

    def __init__(self, metric: str, arms: dict[str, Estimate]) -> None:
        self.percent = metric == "error"
        self.name = "error" if self.percent else "RMSE"
        self.factor = 100 if self.percent else 1
        widths = [self.factor * (arm.high - arm.low) for arm in arms.values() if arm.high > arm.low]
        digits = 1 - math.floor(math.log10(min(widths, default=1)))
        self.style = f",.{max(digits, 0)}f" if -9 < digits < 9 else ".3e"

    def number(self, value: float, sign: str = "") -> str:
        return format(self.factor * value, sign + "z" + self.style).replace("-", "−")

    def value(self, value: float) -> str:
        return self.number(value) + "%" * self.percent

    def interval(self, estimate: Estimate, sign: str = "") -> str:
        return f"{self.number(estimate.low, sign)} to {self.number(estimate.high, sign)}"


def verdict_of(effect: Estimate) -> str:
    return "helps" if effect.high < 0 else "hurts" if effect.low > 0 else "inconclusive"


def findings(
    metric: str,
    arms: dict[str, Estimate],
    best: str,
    level: float,
    difference: Callable[[str, str], Estimate],
) -> list[str]:
    units, effect = Units(metric, arms), difference("curriculum", "target_only")

    def shown(arm: str) -> str:
        return units.value(arms[arm].mean)

    def beats(arm: str, other: str) -> bool:
        return difference(arm, other).high < 0

    opening = {
        "helps": "The curriculum helps",
        "hurts": "The curriculum hurts",
        "inconclusive": "These rows cannot tell whether the curriculum helps",
    }
    sentences = [
        f"{opening[verdict_of(effect)]}: its {units.name} is {shown('curriculum')}, against "
        f"{shown('target_only')} for the target alone. The difference is {units.number(effect.mean, '+')}"
        f"{' points' * units.percent} ({100 * level:g}% interval: {units.interval(effect, '+')})."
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
    return sentences
