"""Every arm's runs, first on validation rows and then on test rows, and what they leave to be judged."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from cl_theory._compare.curricula.arms import Arms, Variant
from cl_theory._compare.curricula.running import Runner, Wanted
from cl_theory._compare.runs import Arm, Runs, StageRuns
from cl_theory._core.arms import MEANINGS, PLAIN
from cl_theory._core.holdout import VALIDATION
from cl_theory._core.pytree import identity
from cl_theory._curriculum import curves
from cl_theory._curriculum.curriculum import Curriculum
from cl_theory._curriculum.factors import is_tunable, with_factor
from cl_theory._curriculum.scores import Guided
from cl_theory._curriculum.step import Step
from cl_theory._runtime.versions import versions
from cl_theory._store.fingerprint import plain_repr
from cl_theory._train import tuning
from cl_theory._train.jobs import Job, Jobs, Record
from cl_theory._train.tuning import STEP, Choice, Trial, Tuned
from cl_theory.design._pilot import for_validation, validation_task
from cl_theory.samplers import Mixer
from cl_theory.tasks import FromLoss, GaussianMixture, Task, Text
from cl_theory.tasks._base import innermost
from cl_theory.tasks._mixture import members
from cl_theory.tasks._objective import objective_of
from cl_theory.tasks._scoring import is_scored_by_row
from cl_theory.tasks._tables import available_rows, table_of

if TYPE_CHECKING:
    import xarray as xr

_SPLITS_KEPT = 3  # Jobs come seed by seed, so few splits of the tables are needed at a time.


@dataclasses.dataclass(eq=False)
class Trials:
    """`most_held` caps the validation rows. `names` has a name for each task of a mixture."""

    curriculum: Curriculum
    arms: Arms
    runner: Runner
    jobs: Jobs
    seeds: list[int]
    most_held: int
    callback: "Callable[[xr.DataArray], object] | None" = None
    names: Sequence[str] = ()

    def __post_init__(self) -> None:
        curriculum, arms, runner = self.curriculum, self.arms, self.runner
        self.target = members(curriculum.stages[-1].task)[-1]
        rows = available_rows(self.target)
        self.held = None if rows is None else min(round(VALIDATION * rows), self.most_held)
        self.whole = {name: arms.build(name, curriculum) for name in arms.names}
        self.variants = {name: len(each) for name, each in self.whole.items()}
        if arms.is_target_alone:  # The same runs serve both arms.
            del self.variants["target_only"]
        self.tunable = is_tunable(curriculum, runner.solver)
        self.advance: Callable[[float], None] = lambda runs: None
        self._lock, self._split = threading.Lock(), functools.lru_cache(_SPLITS_KEPT)(self._split_of)

    def validate(self, trials: list[Trial]) -> list[np.ndarray]:
        def make(trial: Trial) -> tuple[Curriculum, Task]:
            with self._lock:
                arms, task = self._split(trial.seed if table_of(self.target) else 0)
            return self._at(arms[trial.arm][trial.variant], trial.power), task

        jobs = [
            self._job(
                "validation/{}/variant-{}-power-{}-seed-{}".format(*t),
                Wanted(t.seed, functools.partial(make, t)),
            )
            for t in trials
        ]
        records = self._run(jobs, trials, "validation")
        return [np.array([record[name] for name in Guided._fields]) for record in records]

    def test(self, tuned: dict[str, Tuned]) -> dict[str, list[Record]]:
        scored = [members(stage.task)[-1] for stage in self.curriculum]
        followed = tuple(None if identity(task) == identity(self.target) else task for task in scored)

        def job(trial: Trial, stop: int) -> Job:
            wanted = Wanted(
                trial.seed,
                lambda: (self._at(self.whole[trial.arm][trial.variant], trial.power), self.target),
                stop,
                followed if trial.arm == "curriculum" else (),
            )
            return self._job("test/{}/variant-{}-power-{}-seed-{}-stop-{}".format(*trial, stop), wanted)

        pairs = [
            (Trial(arm, choice.variant, choice.power, seed), choice.stop)
            for arm in self.variants
            for seed, choice in zip(self.seeds, tuned[arm].choices, strict=True)
        ]
        records, count = (
            self._run([job(*pair) for pair in pairs], [trial for trial, _ in pairs], "test"),
            len(self.seeds),
        )
        return {arm: records[index * count : (index + 1) * count] for index, arm in enumerate(self.variants)}

    def runs(
        self, tuned: dict[str, Tuned], records: dict[str, list[Record]], steps: list[Step], level: float
    ) -> Runs:
        rows = _first_rows(self.target)
        tuned, records = (
            {"target_only": tuned["curriculum"]} | tuned,
            {"target_only": records["curriculum"]} | records,
        )
        loss, table = objective_of(self.target).loss, innermost(self.target)
        share = loss is not None and (
            loss.labels != "real"
            or isinstance(table, GaussianMixture)
            or bool(getattr(table, "classes", None))
        )
        is_loss = isinstance(self.target, FromLoss) and self.target.error is None
        what = "factor on the learning rate" if self.arms.stepwise else "factor on μ"
        limited = [arm for arm, each in tuned.items() if each.at_the_limit and self.arms.stepwise]
        return Runs(
            {arm: self._arm(arm, tuned[arm], records[arm]) for arm in self.arms.names},
            "loss" if is_loss else "error" if share or loss is None else "rmse",
            level=level,
            share=share,
            root=rows is not None and rows[1],
            row_weights=None if rows is None or np.ptp(rows[0]) == 0 else rows[0],
            parts=self.arms.parts(),
            plain=tuple(arm for arm in PLAIN if arm in self.arms.names),
            tuned=what if self.tunable else "",
            bits=self.target.bits_per_byte(1.0) if isinstance(self.target, Text) else None,
            splits=tuning.split_count(len(self.seeds)),
            stages=self._stages(steps, tuned["curriculum"].choices, records["curriculum"]),
            notes=[self._how_tuned(what), *self.arms.notes],
            same=self.arms.is_target_alone,
            warnings=[f"The best {what} is at the end of its range for {', '.join(limited)}."]
            * bool(limited),
            settings={
                "seeds": self.seeds,
                "level": level,
                "solver": plain_repr(self.runner.solver),
                "updates": int(curves.ends_of(steps)[-1]),
                **({} if rows is None else {"test_rows": len(rows[0])}),
                "versions": versions(),
            },
        )

    def _split_of(self, seed: int) -> tuple[dict[str, list[Variant]], Task]:
        reduced = for_validation(self.curriculum, seed, self.most_held)
        return {name: self.arms.build(name, reduced) for name in self.arms.names}, validation_task(reduced)

    def _at(self, variant: Variant, power: int) -> Curriculum:
        return with_factor(variant.curriculum, self.runner.solver, STEP**power)

    def _job(self, name: str, wanted: Wanted) -> Job:
        return Job(name, functools.partial(self.runner.run, wanted))

    def _run(self, jobs: list[Job], trials: list[Trial], rows: str) -> list[Record]:
        def done(place: int, record: Record) -> None:
            self.advance(jax.process_count())
            if self.callback is not None:
                import xarray as xr

                arm, variant, power, seed = trials[place]
                coords = {
                    "arm": arm,
                    "seed": seed,
                    "factor": STEP**power,
                    "rows": rows,
                    **self.whole[arm][variant].settings,
                }
                steps = self.runner.marks if len(self.runner.marks) else [1]
                self.callback(xr.DataArray(record["error"], coords | {"step": steps}, "step", "error"))

        return self.jobs.all(jobs, done)

    def _arm(self, name: str, tuned: Tuned, records: list[Record]) -> Arm:
        errors, marks = np.array([record["error"] for record in records]), self.runner.marks
        variants, powers, stops = np.transpose(tuned.choices)
        chosen = {"factor": float(STEP ** _median(powers))} if self.tunable else {}
        chosen |= {"stop": float(marks[_median(stops)])} if len(marks) else {}
        return Arm(
            MEANINGS[name],
            list(self.seeds),
            errors[np.arange(len(errors)), stops],
            np.array([record["rows"] for record in records]) if "rows" in records[0] else None,
            marks if len(marks) else None,
            errors if len(marks) else None,
            chosen | self.whole[name][variants[0]].settings,
            tuned.errors if self.tunable else {},
            np.array(
                [_finite_mean(errors[powers == p, stop]) for p, stop in zip(powers, stops, strict=True)]
            ),
        )

    def _stages(self, steps: list[Step], choices: list[Choice], records: list[Record]) -> list[StageRuns]:
        mus, drawn, before, after = (
            np.array([record[name] for record in records])
            for name in ("mu", "drawn", "at_its_end", "at_stop")
        )
        ends, names, found = curves.ends_of(steps), _names(self.curriculum, self.target), []
        stops = self.runner.marks[[choice.stop for choice in choices]] if len(self.runner.marks) else ends[-1]
        for index, (stage, step) in enumerate(zip(self.curriculum, steps, strict=True)):
            own = [names[identity(task)] for task in members(stage.task)]
            own = list(self.names) or own
            if isinstance(stage.sampler, Mixer):
                own = [f"group {group}" for group in range(stage.sampler.groups.count)]
            shares = dict.fromkeys(own, 0.0)
            for name, share in zip(own, drawn[:, index].mean(axis=0), strict=False):
                shares[name] += float(share)
            # A run that was stopped before a stage's end has had nothing of it to forget.
            forgetting = np.where(stops >= ends[index], after[:, index] - before[:, index], 0.0)
            tasks = zip(members(stage.task), stage.sizes, strict=True)
            found.append(
                StageRuns(
                    f"stage {index + 1}",
                    sum(available_rows(task) or n for task, n in tasks),
                    stage.examples,
                    float(np.median(mus[:, index])),
                    int(step.updates),
                    shares,
                    None if np.isnan(before[:, index]).all() else forgetting,
                )
            )
        return found

    def _how_tuned(self, what: str) -> str:
        chosen = " and ".join([f"its {what}"] * self.tunable + ["its stopping point"] * self.arms.stepwise)
        if table_of(self.target) is not None:
            where = f"on {self.held:,} of the target's training rows, another part for each seed"
            where += ", and then trained on all of them"
        else:
            where = "on a draw of its own" if is_scored_by_row(self.target) else "by the target's own scores"
        untuned = "" if self.tunable else " The solver has no learning_rate or fixed μ to tune."
        return (f"Every arm chose {chosen} {where}." if chosen else "No arm was tuned.") + untuned


def _first_rows(task: Task) -> tuple[np.ndarray, bool] | None:
    """Each test row's weight, and whether its error is a square."""
    if not is_scored_by_row(task):
        return None

    def weights(task: Task) -> tuple[jax.Array, bool]:
        scores = task.score_rows(task.init(jax.random.key(0)))  # type: ignore[attr-defined]
        return scores.error_weights, scores.squared

    found, squared = jax.jit(weights)(task)
    return np.asarray(found, float), bool(squared)


def _names(curriculum: Curriculum, target: Task) -> dict[object, str]:
    others = dict.fromkeys(identity(task) for stage in curriculum for task in members(stage.task))
    del others[identity(target)]
    return {name: f"source {number}" for number, name in enumerate(others, 1)} | {identity(target): "target"}


def _finite_mean(values: np.ndarray) -> float:
    return float(np.ma.masked_invalid(values).mean(keepdims=True).filled(np.nan)[0])


def _median(values: np.ndarray) -> int:
    return int(np.quantile(values, 0.5, method="lower"))
