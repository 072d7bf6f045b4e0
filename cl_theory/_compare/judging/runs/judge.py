"""From finished runs to their outcome."""

import math

import numpy as np

from cl_theory._compare.judging.evidence import Estimate
from cl_theory._compare.judging.outcome import Outcome, StageFacts
from cl_theory._compare.judging.runs import curves, findings
from cl_theory._compare.judging.runs.evidence import RunEvidence, reliable
from cl_theory._compare.judging.wording import verdict_of
from cl_theory._compare.runs import Arm, Runs
from cl_theory._core import checks


def judge_runs(runs: Runs) -> Outcome:
    checks.coverage(runs.level)
    evidence = RunEvidence(runs)

    def shown(estimate: Estimate) -> Estimate:
        return Estimate(-estimate.mean, -estimate.high, -estimate.low) if runs.negated else estimate

    def rank(name: str) -> tuple[bool, float]:
        return not reliable(runs.arms[name]), math.inf if math.isnan(arms[name].mean) else arms[name].mean

    arms = {name: evidence.of_arm(name) for name in runs.arms}
    differences = {name: evidence.between(name, runs.baseline) for name in runs.arms}
    bands = {name: curves.band(arm, runs.level) for name, arm in runs.arms.items()}
    outcome = Outcome(
        verdict=verdict_of(differences[runs.curriculum]),
        metric=runs.metric,
        arms={name: shown(arm) for name, arm in arms.items()},
        differences=differences,
        best=min(arms, key=rank),
        findings=[],
        stages=[StageFacts(stage.name, stage.rows, stage.n, stage.mu) for stage in runs.stages],
        chosen={name: dict(arm.chosen) for name, arm in runs.arms.items()},
        warnings=[*findings.losses(runs), *runs.warnings],
        notes=[*findings.design(evidence), *runs.notes],
        settings=runs.settings | {"level": runs.level},
        why={name: evidence.between(arm, other) for name, (_, arm, other) in runs.parts.items()},
        labels_saved=None,
        sources={},
        _curve={},
        _basis=runs,
        curves={name: {step: shown(at) for step, at in band.items()} for name, band in bands.items() if band},
        sooner=curves.sooner(runs),
        forgetting={
            stage.name: _over_seeds(stage.forgetting, runs.level)
            for stage in runs.stages
            if stage.forgetting is not None
        },
    )
    outcome.findings.extend(findings.findings(outcome, evidence))
    return outcome


def _over_seeds(values: np.ndarray, level: float) -> Estimate:
    return RunEvidence(Runs({"": Arm("", list(range(len(values))), values)}, "", level=level)).of_arm("")
