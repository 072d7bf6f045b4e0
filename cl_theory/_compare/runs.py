"""Finished runs of several arms, from any trainer. This is all that their judging reads."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from cl_theory.design._search.found import Found


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """One way to train, run once for each seed. Lower scores are better.

    Attributes:
        meaning: What it is, in a few words.
        seeds: Arms that have the same ones are paired.
        scores: Each run's result, or NaN if it crashed.
        rows: (seeds, test rows): each row's error at that result, if that is known. All arms share the rows.
        steps: The updates at which `curves` were scored.
        curves: (seeds, steps), with NaN where a run has no score.
        chosen: What tuning chose, as the median over the seeds.
        tuning: The validation error of each value that was tried for the number that `Runs.tuned` names.
        expected: For each seed, the mean score that its tuned settings give over the seeds.
    """

    meaning: str
    seeds: list[Hashable]
    scores: np.ndarray
    rows: np.ndarray | None = None
    steps: np.ndarray | None = None
    curves: np.ndarray | None = None
    chosen: dict[str, float] = dataclasses.field(default_factory=dict)
    tuning: dict[float, float] = dataclasses.field(default_factory=dict)
    expected: np.ndarray | None = None

    @property
    def finished(self) -> np.ndarray:
        return np.isfinite(self.scores)


@dataclasses.dataclass(frozen=True, eq=False)
class StageRuns:
    """A stage of the curriculum itself.

    Attributes:
        rows: Those of its tables, or those that it draws.
        drawn: The share of its rows that came from each source, by name, as the mean over the seeds.
        forgetting: For each seed, the final error on this stage's task less that at the stage's end. None
            if its task is the target.
    """

    name: str
    rows: int
    n: int
    mu: float
    updates: int
    drawn: dict[str, float]
    forgetting: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """The arms, and what is known of how they were trained and scored.

    Attributes:
        metric: Its name, such as "error", "rmse" or "loss".
        share: Whether it is a fraction, shown in per cent.
        root: Whether a score is the root of the mean of its `rows`.
        row_weights: How much each test row counts, such as its tokens. None is alike.
        parts: Each part of the effect as its meaning, an arm, and the arm that is taken from it. They add up
            to the effect. The two arms are the same one where a part does not apply.
        plain: The arms that need no curriculum, such as fine-tuning with replay.
        tuned: What was tuned, such as "factor on the learning rate".
        splits: How many consecutive seeds' validation rows tuned each seed, counting from its own.
        negated: Whether the scores are the negatives of a metric for which higher is better.
        resolution: The step to which the scores were rounded.
        unit: What the steps count.
        withheld: Why these runs can give no interval, as a sentence, if their numbers do not show it.
        same: Whether the curriculum is the baseline itself.
        bits: The bits a byte for each unit of the metric, if that is a loss on text.
        search: What found the curriculum, if a search did.
    """

    arms: dict[str, Arm]
    metric: str
    curriculum: str = "curriculum"
    baseline: str = "target_only"
    level: float = 0.95
    share: bool = False
    root: bool = False
    row_weights: np.ndarray | None = None
    parts: dict[str, tuple[str, str, str]] = dataclasses.field(default_factory=dict)
    plain: tuple[str, ...] = ()
    tuned: str = ""
    splits: int = 1
    stages: list[StageRuns] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    settings: dict[str, object] = dataclasses.field(default_factory=dict)
    negated: bool = False
    resolution: float = 0.0
    unit: str = "updates"
    withheld: str = ""
    same: bool = False
    bits: float | None = None
    search: Found | None = None
