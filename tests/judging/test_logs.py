import json
import re

import numpy as np
import pandas as pd
import pytest
from commands import invoke
from scipy import stats

import cl_theory as cl
from cl_theory._compare.logs.names import split_name

STEPS = [100, 200, 300, 400]
NOISE = np.random.default_rng(0).normal(0, 0.02, (2, 6, 4)) + np.random.default_rng(1).normal(0, 0.1, (6, 1))
LOSSES = np.array([[2.0, 1.4, 1.1, 1.0], [2.2, 1.7, 1.4, 1.3]])[:, None] + NOISE
RUNS = {(arm, seed): LOSSES[i, seed] for i, arm in enumerate(["ours", "plain"]) for seed in range(6)}
LONG = pd.DataFrame(
    [(*run, step, loss) for run, losses in RUNS.items() for step, loss in zip(STEPS, losses, strict=True)],
    columns=["arm", "seed", "step", "eval_loss"],
)
NAMES = LONG.arm + "-seed" + LONG.seed.astype(str)
FINAL = LONG[LONG.step == 400].drop(columns="step")
PAIRED = pytest.approx(tuple(stats.ttest_rel(*LOSSES[..., -1]).confidence_interval()))
WELCH = pytest.approx(tuple(stats.ttest_ind(*LOSSES[..., -1], equal_var=False).confidence_interval()))


def judged(table, **more):
    return cl.compare_runs(table, **{"metric": "eval_loss", "curriculum": "ours", "baseline": "plain"} | more)


def wandb():
    columns = {"train/global_step": STEPS}
    for (arm, seed), losses in RUNS.items():
        for metric, values in (("_step", range(4)), ("train/loss", -losses), ("eval/loss", losses)):
            columns |= {f"{arm}-seed{seed} - {metric}{end}": values for end in ("", "__MIN", "__MAX")}
    return pd.DataFrame(columns)


def keyed():
    rows = pd.DataFrame({"run": NAMES, "tag": "eval/loss", "step": LONG.step, "value": LONG.eval_loss})
    return pd.concat([rows, rows.assign(tag="train/loss", value=0.0)])


LAYOUTS = {
    "long": LONG,
    "in any order": LONG.sample(frac=1, random_state=0),
    "with training rows": pd.concat([LONG, LONG.assign(step=LONG.step + 7, eval_loss=np.nan)]),
    "resumed": pd.concat([LONG[LONG.step == 300].assign(eval_loss=9.0), LONG]),
    "a row a run": FINAL,
    "named runs": LONG.assign(Name=NAMES).drop(columns=["arm", "seed"]),
    "runs in the arm column": LONG.assign(arm=NAMES).drop(columns="seed"),
    "mlflow": FINAL.set_axis(["params.arm", "params.seed", "metrics.eval_loss"], axis=1),
    "keyed": keyed(),
    "wandb": wandb(),
    "a column a run": pd.DataFrame({"Step": STEPS} | {f"{a}_{s}": each for (a, s), each in RUNS.items()}),
    "a column an arm": FINAL.pivot(index="seed", columns="arm", values="eval_loss").reset_index(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_paired_interval_at_the_last_step(layout, tmp_path):
    LAYOUTS[layout].to_csv(tmp_path / "runs.csv", index=False)
    for source in (LAYOUTS[layout], tmp_path / "runs.csv"):
        study = judged(source)
        assert (study.verdict, list(study.arms), study.warnings) == ("helps", ["ours", "plain"], [])
        assert study.effect[1:] == PAIRED
    if study.curves:
        assert study.curves["plain"][300].mean == pytest.approx(LOSSES[1, :, 2].mean())
    assert "tuned alike" in study.notes[-1]


@pytest.mark.parametrize("name", ["run-{}_seed{}-tag-eval_loss.csv", "{}/{}/metrics.csv"])
def test_a_folder_may_have_a_file_for_each_run(name, tmp_path):
    for run, losses in RUNS.items():
        (file := tmp_path / name.format(*run)).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"Wall time": 1.7e9, "Step": STEPS, "Value": losses}).to_csv(file, index=False)
    assert judged(tmp_path).effect[1:] == PAIRED


def test_runs_without_shared_seeds_are_not_paired():
    hashes = [f"{number * 7919:x}7" for number in range(12)]
    for table in (
        FINAL.drop(columns="seed"),
        FINAL.assign(seed=range(12)),
        FINAL.drop(columns="seed").assign(run_id=hashes),
    ):
        assert judged(table).effect[1:] == WELCH
    assert judged(wandb(), seed=None).effect[1:] == WELCH


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("seed_3/ours", ("ours", "3")),
        ("gpt2-ours-s12", ("gpt2-ours", "12")),
        ("replay_0.05/seed=1", ("replay_0.05", "1")),
        ("replay_0.05_2", ("replay_0.05", "2")),
        ("replay_0.05", ("replay_0.05", "")),
        ("ours-seed1-lr3e-4", ("ours-lr3e-4", "1")),
        ("ours-lr3e-4", ("ours-lr3e-4", "")),
    ],
)
def test_a_name_gives_an_arm_and_a_seed(name, parts):
    assert split_name(name, None) == parts


def test_a_pattern_reads_other_names():
    table = FINAL.assign(run=FINAL.seed.astype(str) + "x" + FINAL.arm + "@9").drop(columns=["arm", "seed"])
    assert judged(table, pattern=r"(?P<seed>\d)x(?P<arm>\w+)").effect[1:] == PAIRED


@pytest.mark.parametrize(("metric", "flag"), [("score", True), ("val/accuracy", None)])
def test_a_higher_score_is_shown_as_it_is_and_its_gain_is_below_zero(metric, flag):
    study = judged(LONG.assign(**{metric: 5 - LONG.eval_loss}), metric=metric, higher_is_better=flag)
    assert (study.verdict, study.best) == ("helps", "ours")
    assert study.effect[1:] == PAIRED
    ours = study.arms["ours"]
    assert ours.low < ours.mean == pytest.approx(5 - LOSSES[0, :, -1].mean())
    assert study.curves["ours"][400] == pytest.approx(ours)
    assert study.sooner.level == pytest.approx(5 - LOSSES[1, :, -1].max())


def test_no_run_is_judged_at_its_best_step():
    lucky = LONG.assign(eval_loss=LONG.eval_loss.mask((LONG.arm == "plain") & (LONG.step == 200), 0.1))
    assert judged(lucky).effect[1:] == PAIRED


@pytest.mark.parametrize("how", ["stops", np.nan, np.inf, "failed"])
def test_a_crashed_run_is_named_and_its_last_score_is_not_used(how):
    lost = (NAMES == "plain-seed2") & (LONG.step > 100)
    if how == "failed":
        table = LONG.assign(State=np.where(NAMES == "plain-seed2", "Failed", "Finished"))
    else:
        table = LONG[~lost] if how == "stops" else LONG.assign(eval_loss=LONG.eval_loss.mask(lost, how))
    study = judged(table)
    assert study.effect.mean == pytest.approx(np.delete(LOSSES[0, :, -1] - LOSSES[1, :, -1], 2).mean())
    assert "plain (seed 2)" in study.warnings[0]


def test_an_arm_with_no_score_at_all_gets_no_verdict():
    study = judged(LONG.assign(eval_loss=LONG.eval_loss.where((LONG.arm == "plain") & (LONG.seed < 2))))
    assert "6 of the 6 runs of ours did not finish" in study.findings[1]


@pytest.mark.parametrize("seed", range(12))
def test_swapping_the_arms_of_a_log_with_holes_mirrors_its_effect(seed):
    rng = np.random.default_rng(seed)
    table = LONG.assign(eval_loss=LONG.eval_loss.mask(rng.random(48) < seed / 24)).sample(
        44, random_state=seed
    )
    study, swapped = judged(table), judged(table[::-1], curriculum="plain", baseline="ours")
    assert study.effect == pytest.approx(-np.array(swapped.effect)[[0, 2, 1]], nan_ok=True)
    json.dumps(study.to_dict(), allow_nan=False)


def test_arms_of_unequal_length_get_no_verdict_unless_a_step_is_named():
    table = LONG[(LONG.arm == "ours") | (LONG.step < 400)]
    study = judged(table)
    assert study.verdict == "inconclusive"
    assert "ours trained for 400 steps, but plain for 300" in study.findings[1]
    assert judged(table, at=300).effect[1:] == pytest.approx(
        stats.ttest_rel(*LOSSES[..., 2]).confidence_interval()
    )


def test_runs_that_log_at_slightly_different_steps_meet_at_one():
    steps = LONG.step + LONG.seed + (LONG.arm == "ours")
    study = judged(LONG.assign(step=steps, eval_loss=9 - steps / 100 + LONG.seed / 7))
    assert (study.verdict, study.warnings, study.settings["at"]) == ("inconclusive", [], 400)
    assert study.effect.mean == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("table", "words"),
    [(LONG[LONG.seed == 0], "only one run"), (FINAL.assign(eval_loss=[1.01] * 6 + [2.02] * 6), "very same")],
)
def test_one_run_an_arm_gets_no_verdict_even_if_it_is_copied(table, words):
    study = judged(table)
    assert study.verdict == "inconclusive"
    assert words in study.findings[1]


def test_rounded_scores_that_agree_by_chance_are_no_gain():
    table = pd.DataFrame({"seed": [0, 1, 2], "ours": [0.11, 0.13, 0.12], "plain": [0.12, 0.14, 0.13]})
    assert judged(table).verdict == "inconclusive"


def test_a_sweep_is_refused_until_one_setting_is_chosen():
    table = pd.concat([LONG.assign(lr=0.1), LONG.assign(lr=0.2, eval_loss=3.0)])
    with pytest.raises(ValueError, match=r"more than one result for seed 0 of ours.*--where"):
        judged(table)
    assert judged(table, where={"lr": 0.1}).effect[1:] == PAIRED


GROUPED = {"Step": STEPS, "Group: ours - loss": 2.0, "Group: ours - loss__MIN": 1.0}


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (LONG, {"metric": "eval_los"}, "Did you mean 'eval_loss'"),
        (wandb(), {"metric": "loss"}, "They have: _step, eval/loss, train/loss"),
        (keyed(), {"metric": "loss"}, "They have: eval/loss, train/loss"),
        (LONG, {"curriculum": "our"}, "no arm 'our'. Did you mean 'ours'"),
        (LONG, {"baseline": "ours"}, "Name two arms"),
        (LONG, {"seed": "trial"}, "no column 'trial'"),
        (LONG.drop(columns="seed"), {}, "more than one result"),
        (LONG.drop(columns="arm"), {}, "no column 'arm'"),
        (LONG.assign(seed=LONG.seed.mask(LONG.index == 3)), {}, "Row 4 has a score but no seed"),
        (LONG.assign(eval_loss=np.nan), {}, "Neither arm has any score"),
        (LONG, {"at": 500}, "No run has a score at 500"),
        (LONG, {"pattern": "("}, "not a regular expression"),
        (pd.DataFrame(GROUPED), {"metric": "loss"}, "Turn grouping off"),
        ("nowhere", {}, "no file or folder"),
        ([], {}, "Pass the logs"),
    ],
)
def test_bad_input_names_its_cause(table, options, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        judged(table, **options)


def save_states(folder, planned=400):
    for (arm, seed), losses in RUNS.items():
        history = [{"step": step, "eval_loss": loss} for step, loss in zip(STEPS, losses, strict=True)]
        # Trainer.evaluate() after load_best_model_at_end scores the best checkpoint, under the last step.
        ended = [*history, {"step": 400, "train_runtime": 1.0}, {"step": 400, "eval_loss": 0.0}]
        for place, entries in {
            "checkpoint-90": history[:1],
            "" if seed % 2 else "checkpoint-400": ended,
        }.items():
            (run := folder / arm / f"seed{seed}" / place).mkdir(parents=True, exist_ok=True)
            state = {"max_steps": planned if arm == "ours" else 400, "best_model_checkpoint": "checkpoint-90"}
            (run / "trainer_state.json").write_text(json.dumps(state | {"log_history": entries}))


def test_a_trainers_folders_are_judged_by_their_last_state(tmp_path):
    save_states(tmp_path)
    assert judged(tmp_path).effect[1:] == PAIRED
    assert judged(sorted(tmp_path.glob("*/seed*"))).effect[1:] == PAIRED
    (tmp_path / "ours/seed1/trainer_state.json").unlink()
    assert "ours (seed 1)" in judged(tmp_path).warnings[0]
    save_states(tmp_path, planned=450)
    assert "trained for 450 updates" in judged(tmp_path).findings[1]
    (tmp_path / "ours/seed1/trainer_state.json").write_text('{"log_hi')
    with pytest.raises(ValueError, match=r"seed1.trainer_state.json is damaged"):
        judged(tmp_path)


def test_a_schedules_controls_give_the_reasons():
    mixed = LONG[LONG.arm == "ours"].assign(arm="mixed", eval_loss=(LOSSES[0] + NOISE[1] / 9 - 0.01).ravel())
    study = judged(pd.concat([LONG.replace("plain", "target_only"), mixed]), baseline="target_only")
    assert study.findings[1].startswith("A plain control does")
    assert "The gain comes from the data." in " ".join(study.findings)


def test_the_command_prints_the_study_and_keeps_its_input(tmp_path):
    LONG.to_csv(runs := tmp_path / "runs.csv", index=False)
    command = ["judge", runs, "--metric", "eval_loss", "--curriculum", "ours", "--baseline", "plain"]
    assert "Verdict: helps" in invoke(*command, "--report", tmp_path / "report.html").stdout
    assert 'id="curves"' in (tmp_path / "report.html").read_text("utf-8")
    stored = json.loads(invoke(*command, "--json", "--higher-is-better").stdout)
    assert (stored["verdict"], stored["higher_is_better"]) == ("hurts", True)
    assert "already an input" in invoke(*command, "--report", runs, "--force").stderr


def test_an_arm_whose_accent_is_encoded_in_two_ways_is_one_arm():
    names = np.where(FINAL.arm == "plain", "plain", np.where(FINAL.seed < 2, "e\u0301", "\u00e9"))
    assert judged(FINAL.assign(arm=names), curriculum="e\u0301").effect[1:] == PAIRED
