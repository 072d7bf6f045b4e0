"""`compare_runs`: read the logs, bring the runs to one step, and judge them."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from cl_theory._compare.data.stages import Where
from cl_theory._compare.logs import files, names
from cl_theory._compare.logs.align import align
from cl_theory._compare.logs.log import Log, Wanted, words
from cl_theory._compare.runs import Arm, Runs
from cl_theory._compare.study import Study, study_of
from cl_theory._core import checks
from cl_theory._core.arms import MEANINGS
from cl_theory._core.text import listed
from cl_theory._tables.cells import tidy
from cl_theory._version import __version__

_LOWER = {
    "loss",
    "error",
    "err",
    "perplexity",
    "ppl",
    "nll",
    "mse",
    "rmse",
    "mae",
    "wer",
    "cer",
    "bpb",
    "bpc",
}
_HIGHER = {
    *("accuracy", "acc", "f", "auc", "auroc", "precision", "recall", "bleu", "sacrebleu", "rouge", "rougel"),
    *(
        "reward",
        "return",
        "success",
        "match",
        "em",
        "pass",
        "correlation",
        "pearson",
        "spearmanr",
        "mcc",
        "iou",
    ),
    *("miou", "map", "ndcg", "mrr", "psnr", "ssim", "dice"),
}
# The names that `Schedule.controls` gives.
_UNSEEN = (
    "A log cannot show the test rows' own noise: the intervals allow for the seeds alone, so a gain may hold "
    "only on these test rows. Nor can it show whether the arms were tuned alike, had the same labelled "
    "rows, or kept the test rows out of training and tuning."
)


def compare_runs(
    table: files.Source,
    *,
    metric: str,
    arm: str = "arm",
    seed: str | None = "seed",
    step: str | None = "step",
    curriculum: str = "curriculum",
    baseline: str = "target_only",
    higher_is_better: bool | None = None,
    level: float = 0.95,
    at: float | None = None,
    pattern: str | None = None,
    where: Where = None,
    read_options: Mapping[str, str | int] | None = None,
) -> Study:
    r"""Did the curriculum's runs beat the baseline's? Judge the logs of any trainer.

    Every run is judged at one common last step, and runs with the same seed are paired. There is no verdict
    from one run an arm, from arms that trained for unequal lengths, or if over a third of an arm's runs
    crashed. The findings then say why.

    Args:
        table: A DataFrame, a file, a folder, or a list of files or folders. A table has a row for each run or
            each logged step, or else a column for each run. A folder holds transformers' `trainer_state.json`
            files, or a table for each run.
        metric: The column or the logged name of the score, which should come from test rows.
        arm: The column of each run's arm. Without one, a run's name, such as "ours-seed1", gives its arm.
        seed: The column of each run's seed. None pairs no runs.
        step: The column of steps. Left as it is, it also finds `global_step` or `epoch`. None uses no steps.
        curriculum: The arm to judge.
        baseline: The arm to judge it against. All the other arms are shown as controls.
        higher_is_better: None goes by the metric's name, and takes lower to be better if that does not tell.
            Arms are shown in the metric's own direction, but a difference below zero is always a gain.
        level: The intervals' coverage.
        at: The step to judge at, in place of the last. Choose it before you look at the scores.
        pattern: A regular expression that finds a run's `arm`, and perhaps its `seed`, in its name, such as
            `(?P<arm>\w+)-(?P<seed>\d+)`.
        where: As in `cl.compare_table`.
        read_options: As in `cl.compare_table`.

    Returns:
        A `Study`, whose arms have the names that they have in the logs.

    Example:
        >>> import pandas as pd
        >>> runs = pd.DataFrame({
        ...     "arm": ["ours"] * 3 + ["plain"] * 3,
        ...     "seed": [0, 1, 2] * 2,
        ...     "accuracy": [0.842, 0.851, 0.836, 0.801, 0.815, 0.799],
        ... })
        >>> study = cl.compare_runs(runs, metric="accuracy", curriculum="ours", baseline="plain")
        >>> study.verdict, round(study.effect.mean, 3)
        ('helps', -0.038)
    """
    checks.coverage(level)
    wanted = Wanted(str(metric), arm, seed or None, step or None, tidy(str(curriculum)), tidy(str(baseline)))
    compiled = names.read_pattern(pattern)
    log = files.read(table, wanted, where, read_options or {})
    higher = _is_higher(wanted.metric, log) if higher_is_better is None else bool(higher_is_better)
    if "train" in words(wanted.metric) or (wanted.metric == "loss" and log.points["planned"].notna().any()):
        log.warnings.append(
            f"{metric} seems to be scored on training rows, which differ from arm to arm, so easier rows "
            "would pass for a gain. Judge a score on test rows that all the arms share."
        )
    for column in ("run", "arm"):  # Names that look the same are the same.
        log.points[column] = log.points[column].map(functools.cache(tidy))
    log.points["score"] *= -1 if higher else 1
    aligned = align(names.identify(log, wanted, compiled), log, wanted, at)
    arms = {name: dataclasses.replace(each, meaning=_meaning(name)) for name, each in aligned.arms.items()}
    pair = {name: arms[name] for name in (wanted.curriculum, wanted.baseline)}
    runs = Runs(
        arms,
        wanted.metric,
        wanted.curriculum,
        wanted.baseline,
        float(level),
        parts=_parts(arms, wanted),
        plain=tuple(
            name for name in arms if name not in pair and (name == "mixed" or name.startswith("replay_"))
        ),
        negated=higher,
        resolution=_resolution(np.concatenate([each.scores[each.finished] for each in pair.values()])),
        withheld=aligned.unequal or _unseeded(pair, log),
        unit=log.unit,
        notes=[*log.notes, _UNSEEN],
        warnings=log.warnings,
        settings={
            "logs": list(map(str, files.paths_of(table))),
            "metric": wanted.metric,
            "higher_is_better": higher,
            "curriculum": wanted.curriculum,
            "baseline": wanted.baseline,
            **{role: name for role in ("arm", "seed", "step") if (name := getattr(wanted, role)) != role},
            "at": aligned.step and (int(aligned.step) if aligned.step % 1 == 0 else float(aligned.step)),
            "pattern": pattern,
            "where": [f"{k}={v}" for k, v in where.items()] if isinstance(where, Mapping) else listed(where),
            "read_options": dict(read_options or {}),
            "runs": {name: len(each.seeds) for name, each in arms.items()},
            "versions": {"cl-theory": __version__},
        },
    )
    return study_of(runs)


def _is_higher(metric: str, log: Log) -> bool:
    parts = {word.rstrip("0123456789") for word in words(metric)}
    if parts & _LOWER:
        return False
    if parts & _HIGHER:
        log.notes.append(f"By its name, a higher {metric} is better. If not, pass --lower-is-better.")
        return True
    log.warnings.append(
        f"A lower {metric} is taken to be better. Settle it with --lower-is-better or --higher-is-better."
    )
    return False


def _meaning(arm: str) -> str:
    if arm.startswith("replay_"):
        return f"fine-tuning with a replay share of {arm.removeprefix('replay_')}"
    return MEANINGS.get(arm, "")


def _parts(arms: dict[str, Arm], wanted: Wanted) -> dict[str, tuple[str, str, str]]:
    if "mixed" not in arms or wanted.baseline != "target_only" or wanted.curriculum == "mixed":
        return {}
    free = "unanchored" if "unanchored" in arms else wanted.curriculum
    return {
        "data": ("having the sources' rows", "mixed", wanted.baseline),
        "order": ("their order", free, "mixed"),
        "anchor": ("the anchor", wanted.curriculum, free),
    }


def _resolution(scores: np.ndarray) -> float:
    """The last decimal place that the scores were written to."""
    steps = (10.0**-digits for digits in range(7) if np.allclose(scores.round(digits), scores, 1e-12, 0))
    return next(steps, 0.0)


def _unseeded(pair: dict[str, Arm], log: Log) -> str:
    """Why there is no interval, if the runs are copies of one another."""
    scores = {name: arm.scores[arm.finished] for name, arm in pair.items()}
    same = [name for name, each in scores.items() if len(each) > 1 and np.ptp(each) == 0]
    if len(same) == 2:
        return "Each arm's runs have the very same score, so they count as one. Check that the seed is used."
    log.warnings += [
        f"Every run of {name} has the very same score. Check that its seed is used." for name in same
    ]
    return ""
