"""What finished runs show, in sentences."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from cl_theory._compare.judging.outcome import Outcome
from cl_theory._compare.judging.runs.evidence import Doubt, RunEvidence, paired, reliable
from cl_theory._compare.judging.wording import Units, best_arm, headline, shares, verdict_of
from cl_theory._compare.runs import Runs
from cl_theory._core.intervals import student
from cl_theory._core.text import count

_POWER = 0.8416  # The normal's 80% point: a study of the advised size settles the matter four times in five.
_FACTORS = np.geomspace(1.1, 1000, 200).tolist()


def findings(outcome: Outcome, evidence: RunEvidence) -> list[str]:
    runs = evidence.runs
    first = headline(outcome, "These runs")
    if runs.negated:
        first += f" Higher {outcome._title} is better, so the difference is reversed: below zero is a gain."
    if runs.same:
        level = Units(outcome).value(outcome.arms[runs.curriculum].mean)
        first = f"The curriculum is the target alone, so it gains nothing. Its {outcome._title} is {level}."
        return [first, *_in_bits(outcome, runs), *_plain_control(outcome, evidence)]
    if math.isinf(outcome.effect.low):
        return [first, f"There is no verdict. {_why_no_interval(runs)}"]
    return [
        first,
        *_in_bits(outcome, runs),
        *_plain_control(outcome, evidence),
        *[best_arm(outcome, evidence.between)] * (len(runs.arms) > 2),
        *_what_would_settle(outcome, evidence),
        *_cause(outcome, runs),
        *_sooner(outcome, runs),
        *_forgetting(outcome),
    ]


def design(evidence: RunEvidence) -> list[str]:
    """How the seeds were compared, and what the intervals allow for."""
    runs = evidence.runs
    ours, base = runs.arms[runs.curriculum], runs.arms[runs.baseline]
    pairs = evidence.pairs(runs.curriculum, runs.baseline)
    sizes = f"{count(ours.finished.sum(), 'run')} with {base.finished.sum():,}"
    if paired(ours, base):
        how = f"The seeds are paired: the difference is over the {count(pairs, 'seed')} that both finished."
    elif pairs > 1:
        how = f"The seeds are partly paired: the difference compares {sizes}, and uses the {pairs:,} pairs."
    else:
        how = f"The seeds are not paired: the difference compares {sizes}, by Welch's interval."
    if ours.rows is None or base.rows is None:
        return [how]
    return [
        f"{how} The intervals allow for the seeds and for the {evidence.rows:,} test rows that they share."
    ]


def losses(runs: Runs) -> list[str]:
    """The runs that crashed, and the seeds that an arm lacks."""
    crashed, missing = [], []
    for name, arm in runs.arms.items():
        if seeds := list(itertools.compress(arm.seeds, ~arm.finished)):
            crashed.append(f"{name} ({_seeds(seeds)})")
        other, own = runs.arms[runs.curriculum if name == runs.baseline else runs.baseline], set(arm.seeds)
        seeds = [seed for seed in other.seeds if seed not in own]
        if seeds and len(other.seeds) - len(seeds) > 1:
            missing.append(f"{name} ({_seeds(seeds)})")
    return [
        f"These runs crashed or did not finish, and are left out: {', '.join(crashed)}. They may have been "
        "the worst ones, so the intervals are widened to allow for them."
    ] * bool(crashed) + [
        f"These runs are missing, although the other arm has their seeds: {', '.join(missing)}. If they were "
        "dropped for doing badly, the result flatters their arm."
    ] * bool(missing)


def _seeds(seeds: list[object]) -> str:
    named = [*map(str, seeds[:20]), *[f"{len(seeds) - 20:,} more"] * (len(seeds) > 20)]
    numbered = all(str(seed).isdecimal() for seed in seeds)  # Otherwise they are the runs' own names.
    return f"seed{'s' * (len(seeds) > 1)} " * numbered + _and(named)


def _and(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def _why_no_interval(runs: Runs) -> str:
    if runs.withheld:
        return runs.withheld
    for name in (runs.curriculum, runs.baseline):
        arm = runs.arms[name]
        if not reliable(arm):
            return (
                f"{np.sum(~arm.finished):,} of the {count(len(arm.seeds), 'run')} of {name} did not finish, "
                "and any that did may be the lucky ones. Find the cause, and run them again."
            )
        if len(arm.seeds) < 2:
            return (
                f"There is only one run of {name}, and one run cannot show how much the result varies "
                "from seed to seed. Run each arm with at least three seeds."
            )
    return "Fewer than two seeds finished in both arms. Run the others again."


def _in_bits(outcome: Outcome, runs: Runs) -> list[str]:
    if runs.bits is None:
        return []
    ours, base = (runs.bits * outcome.arms[name].mean for name in outcome._pair)
    against = "" if runs.same else f", against {base:.3f}"
    return [f"The loss is in nats a token. In bits a byte it is {ours:.3f}{against}."]


def _plain_control(outcome: Outcome, evidence: RunEvidence) -> list[str]:
    runs, units = evidence.runs, Units(outcome)
    gaps = {name: evidence.between(runs.curriculum, name) for name in runs.plain if name != runs.baseline}
    level = {name: gap for name, gap in gaps.items() if 0 <= gap.high < math.inf}
    if not level:
        return []
    name = max(level, key=lambda name: level[name].mean)
    how = "better" if level[name].low > 0 else "as well, as far as these runs can tell"
    return [
        f"A plain control does {how}: {name} ({runs.arms[name].meaning}) is at "
        f"{units.value(outcome.arms[name].mean)}. The curriculum less that control is "
        f"{units.change(level[name])}."
    ]


def _what_would_settle(outcome: Outcome, evidence: RunEvidence) -> list[str]:
    if outcome.verdict != "inconclusive":
        return []
    runs = evidence.runs
    gap, doubt = evidence.doubt(runs.curriculum, runs.baseline)
    if doubt.lost and student(runs.level, *doubt.seeds, *doubt.rows) < gap:
        return [
            "The finished runs do differ, but the lost ones could undo that. Run those again to settle it."
        ]
    seeds = max(len(runs.arms[name].seeds) for name in outcome._pair)

    def least(more_seeds: bool, more_rows: bool) -> float | None:
        grown = ((f, _detects(doubt, f**more_seeds, f**more_rows, runs.level)) for f in _FACTORS)
        return next((factor for factor, smallest in grown if smallest < gap), None)

    ways, lead = [], "If the difference is as large as it looks,"
    if by_seeds := least(True, False):
        ways.append(f"about {_about(seeds * by_seeds)} seeds an arm in place of {seeds:,}")
    if by_rows := doubt.rows and least(False, True):
        ways.append(f"about {_about(evidence.rows * by_rows)} test rows in place of {evidence.rows:,}")
    if ways:
        useless = "" if len(ways) > 1 or not doubt.rows else "test rows" if by_seeds else "seeds"
        return [
            f"{lead} {' or '.join(ways)} would settle it."
            + f" More {useless} alone would not." * bool(useless)
        ]
    if both := doubt.rows and least(True, True):
        return [
            f"{lead} it takes both more seeds and more test rows to settle it: about {_about(seeds * both)} "
            f"seeds an arm and {_about(evidence.rows * both)} test rows."
        ]
    more = "seeds and test rows" if doubt.rows else "seeds"
    return [f"The difference is so small that even {_FACTORS[-1]:,.0f} times the {more} would not settle it."]


def _detects(doubt: Doubt, seeds: float, rows: float, level: float) -> float:
    """The smallest difference that so many times the seeds and the rows would usually show."""
    terms = [
        (variance / factor, (freedom + 1) * factor - 1)
        for each, factor in ((doubt.seeds, seeds), (doubt.rows, rows))
        for variance, freedom in each
    ]
    return float(student(level, *terms)) + _POWER * math.sqrt(sum(variance for variance, _ in terms))


def _about(number: float) -> str:
    """Rounded up to two digits."""
    unit = 10 ** max(int(math.log10(number)) - 1, 0)
    return f"{math.ceil(number / unit) * unit:,}"


def _cause(outcome: Outcome, runs: Runs) -> list[str]:
    meanings = {name: meaning for name, (meaning, arm, other) in runs.parts.items() if arm != other}
    if not meanings:
        return []
    if outcome.verdict == "inconclusive":
        return [shares(outcome, meanings)]
    what = "gain" if outcome.verdict == "helps" else "loss"
    clear = [f"the {name}" for name in meanings if verdict_of(outcome.why[name]) == outcome.verdict]
    cause = f"The {what} comes from {_and(clear)}." if clear else f"No one part clearly explains the {what}."
    return [f"{cause} {shares(outcome, meanings)}"]


def _sooner(outcome: Outcome, runs: Runs) -> list[str]:
    if (sooner := outcome.sooner) is None:
        return []
    pace = verdict_of(sooner.difference)
    lead = {
        ("helps", "helps"): "is both better and sooner",
        ("helps", "inconclusive"): "is better in the end, but not clearly sooner",
        ("helps", "hurts"): "is better in the end, but slower on the way",
        ("inconclusive", "helps"): "is only sooner, and not clearly better in the end",
        ("inconclusive", "inconclusive"): "is neither clearly better nor clearly sooner",
        ("inconclusive", "hurts"): "is slower, and not clearly better in the end",
        ("hurts", "helps"): "is sooner on the way, but worse in the end",
    }.get((outcome.verdict, pace), "is neither better nor sooner")
    goal = f"{Units(outcome).value(sooner.level)}, the worst result of {runs.baseline},"
    finished = runs.arms[runs.curriculum].finished.sum()
    if sooner.never == finished:
        return [f"The curriculum {lead}: none of its runs reaches {goal} at any scored step."]
    never = (
        f" In {sooner.never:,} of its {finished:,} runs it never gets there, which counts as the whole run."
    )
    return [
        f"The curriculum {lead}: on average it reaches {goal} after {_steps(sooner.curriculum)} {runs.unit}, "
        f"against {_steps(sooner.baseline)}." + never * bool(sooner.never)
    ]


def _steps(mean: float) -> str:
    return f"{mean:,.0f}" if mean >= 100 else f"{mean:.3g}"


def _forgetting(outcome: Outcome) -> list[str]:
    units = Units(outcome)
    rises = {name: rise for name, rise in outcome.forgetting.items() if rise.low > 0}
    if not rises:
        return ["It does not clearly forget any earlier stage."] * bool(outcome.forgetting)
    worst = sorted(rises, key=lambda name: -rises[name].mean)
    named = [f"{units.change(rises[name])} on {name}" for name in worst[:3]]
    return [
        f"It forgets {count(len(rises), 'earlier stage')}: from a stage's end to the end of training, the "
        f"{units.name} changes by {_and(named)}{', and by less on the rest' * (len(worst) > 3)}."
    ]
