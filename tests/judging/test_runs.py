import json
import re

import numpy as np
import pytest
from scipy import stats
from simulated import arm, judged, learning, whole

from cl_theory._compare.judging.runs.evidence import RunEvidence
from cl_theory._compare.runs import Runs
from cl_theory._compare.study import study_of

A, B = np.random.default_rng(0).normal([[1.0], [1.5]], [[0.1], [0.3]], (2, 8))


def ends(estimate):
    return pytest.approx((estimate.low, estimate.high), rel=1e-6)


def test_paired_seeds_get_the_paired_interval_in_whatever_order_they_come():
    study = judged(arm(A), arm(B[::-1], range(7, -1, -1)))
    assert stats.ttest_rel(A, B).confidence_interval() == ends(study.effect)
    assert stats.ttest_1samp(A, 0).confidence_interval() == ends(study.arms["curriculum"])
    assert "seeds are paired" in study.notes[0]


def test_other_seeds_get_welchs_interval():
    study = judged(arm(A), arm(B[:5], range(10, 15)), level=0.9)
    assert stats.ttest_ind(A, B[:5], equal_var=False).confidence_interval(0.9) == ends(study.effect)
    assert "not paired" in study.notes[0]
    assert study.warnings == []


def covers(ours, base, truth, **more):
    effect = RunEvidence(Runs({"a": ours, "b": base}, "loss", **more)).between("a", "b")
    return effect.low < truth < effect.high


def test_partly_paired_seeds_cover_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for luck in rng.normal(size=(400, 12)):
        a, b = luck + 0.3 * rng.normal(size=(2, 12))
        covered += covers(arm(a[:9]), arm(b[5:], range(5, 12)), 0)
    assert 370 <= covered <= 394
    assert "partly paired" in judged(arm(A), arm(B, range(4, 12))).notes[0]


@pytest.mark.parametrize("root", [False, True])
def test_the_interval_allows_for_weighted_test_rows_that_all_seeds_share(root):
    rng, covered, without = np.random.default_rng(0), 0, 0
    for _ in range(300):
        weights = rng.integers(1, 20, 150)
        rows = rng.gamma(3, size=(2, 1, 150)) + rng.gamma(1, size=(2, 5, 150))
        scores = np.average(rows, axis=2, weights=weights) ** (0.5 if root else 1)
        covered += covers(
            *(arm(s, rows=r) for s, r in zip(scores, rows, strict=True)), 0, root=root, row_weights=weights
        )
        without += covers(*map(arm, scores), 0, root=root)
    assert 276 <= covered <= 294
    assert without < 200


def test_one_run_an_arm_gets_no_verdict():
    study = judged(arm([1.0]), arm([2.0]))
    assert study.verdict == "inconclusive"
    assert "only one run" in study.findings[1]
    assert json.loads(json.dumps(study.to_dict(), allow_nan=False))["effect"] == {
        "mean": -1,
        "low": None,
        "high": None,
    }
    assert "no interval" in str(study)


def test_a_crash_is_named_and_only_widens_the_interval():
    crashed = judged(arm([*A[:7], np.nan]), arm(B))
    rest = stats.ttest_rel(A[:7], B[:7]).confidence_interval()
    assert crashed.effect.low < rest.low < rest.high < crashed.effect.high
    assert "curriculum (seed 7)" in crashed.warnings[0]
    missing = judged(arm(A[:7]), arm(B))
    assert missing.effect == crashed.effect
    assert "missing" in missing.warnings[0]


def test_losing_the_worst_runs_makes_no_gain():
    rng = np.random.default_rng(0)
    helped = naive = 0
    for ours, base in rng.normal(size=(300, 2, 12)):
        kept = np.where(ours > np.sort(ours)[7], np.nan, ours)
        helped += RunEvidence(Runs({"a": arm(kept), "b": arm(base)}, "loss")).between("a", "b").high < 0
        naive += stats.ttest_rel(kept, base, nan_policy="omit").confidence_interval().high < 0
    assert helped <= 7 < 30 < naive


@pytest.mark.parametrize("finished", [0, 1, 4])
def test_an_arm_that_mostly_crashes_gets_no_verdict_and_is_not_the_best(finished):
    study = judged(arm([*A[:finished] - 5, *[np.nan] * (8 - finished)]), arm(B))
    assert (study.verdict, study.best) == ("inconclusive", "target_only")
    assert f"{8 - finished} of the 8 runs of curriculum did not finish" in study.findings[1]
    json.dumps(study.to_dict(), allow_nan=False)
    assert not re.search(r"\b(nan|inf)\b", str(study) + study.to_html())


def test_scores_that_differ_by_rounding_alone_are_no_gain():
    assert judged(arm([1.0] * 4), arm([1.0 + 1e-7] * 4)).verdict == "inconclusive"


def test_the_findings_give_the_cause_the_pace_and_what_is_forgotten():
    study = study_of(whole())
    said = " ".join(study.findings)
    assert (study.verdict, study.best) == ("helps", "curriculum")
    assert [part.mean for part in study.why.values()] == pytest.approx([-0.3, -0.2, 0], abs=0.02)
    assert "The gain comes from the data and the order." in said
    assert "both better and sooner" in said
    assert re.search(r"forgets 1 earlier stage.* on web\.", said)
    assert "plain control" not in said
    stored = json.loads(json.dumps(study.to_dict(), allow_nan=False))
    assert stored["forgetting"]["web"]["mean"] == pytest.approx(0.4, abs=0.03)
    assert stored["curves"]["mixed"][0]["mean"] == pytest.approx(3.2, abs=0.02)
    assert stored["sooner"]["curriculum"] == 250  # The first scored step after 150 log(2 / 0.52).
    for method in (study.model, study.radii):
        with pytest.raises(ValueError, match="needs the study of a table"):
            method()


@pytest.mark.parametrize(("replay", "words"), [(1.0, "does as well"), (0.8, "does better")])
def test_the_first_lines_say_if_a_plain_control_does_as_well(replay, words):
    assert study_of(whole(replay)).findings[1].startswith(f"A plain control {words}")


def test_a_curriculum_can_be_only_sooner_but_not_if_it_never_arrives():
    rng = np.random.default_rng(1)
    base = learning(rng, 1.0, 130)
    assert "only sooner" in judged(learning(rng, 1.0, 30), base).findings[-1]
    stuck = judged(learning(rng, 1.2, 10), base)
    assert (stuck.sooner.never, stuck.sooner.curriculum) == (6, 1000)
    assert "neither better nor sooner" in stuck.findings[-1]


def test_the_seeds_that_are_advised_give_the_power_that_is_promised():
    noise = stats.zscore(A, ddof=1)
    advice = judged(arm(B - 0.5 + noise), arm(B)).findings[1]
    assert 33 <= int(re.search(r"about (\d+) seeds", advice)[1]) <= 35  # Cohen's table has 34 for d = 0.5.


def test_more_rows_are_advised_where_more_seeds_would_not_help():
    rng = np.random.default_rng(0)
    rows = 5 + 0.01 * rng.normal(size=(2, 4, 100))
    rows[0] += stats.zscore(rng.normal(size=100)) - 0.1
    advice = judged(*(arm(each.mean(axis=1), rows=each) for each in rows)).findings[1]
    assert 750 <= int(re.search(r"about (\d+) test rows", advice)[1]) <= 850  # (2.8 / 0.1)² is 784.
    assert "More seeds alone would not" in advice
