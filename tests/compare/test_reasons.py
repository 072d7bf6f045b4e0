"""Why a curriculum helps, and what that is worth in labels."""

import json

import numpy as np
import pytest
from studies import tables

import cl_theory as cl


def test_only_the_data_is_credited_where_all_stages_follow_one_law():
    study = cl.compare(tables(), "squared", 16, n_target=14)
    assert sum(part.mean for part in study.why.values()) == pytest.approx(study.effect.mean)
    assert study.why["data"].high < 0
    assert all(study.why[name].low < 0 < study.why[name].high for name in ("order", "anchor"))
    assert json.loads(json.dumps(study.to_dict()))["why"]["data"] == study.why["data"]._asdict()
    assert "having the sources' rows gives" in str(study)


def test_the_order_is_credited_where_the_law_turns():
    rng = np.random.default_rng(0)
    plane, stages = 3 * np.linalg.qr(rng.normal(size=(12, 2)))[0], []
    for angle, rows in zip(np.linspace(0, 1.5 * np.pi, 7), [18] * 6 + [200], strict=True):
        x = rng.normal(size=(rows, 12))
        stages.append((x, x @ plane @ [np.cos(angle), np.sin(angle)] + 0.3 * rng.normal(size=rows)))
    study = cl.compare(stages, "squared", 16, n_target=6)
    assert study.why["order"].high < 0 < study.why["data"].high
    assert min(study.why, key=study.why.get) == "order"


def test_leaving_a_source_out_shows_which_helps_and_which_hurts():
    good, (x, y), target = tables()
    study = cl.compare([good, (x, 100 - y), target], "squared", 16, n_target=14, leave_out=True)
    assert study.sources["1"].low > 0
    without = cl.compare([good, target], "squared", 16, n_target=14, leave_out=True)
    assert without.sources["0"].high < 0
    assert without.why["order"] == (0, 0, 0)
    assert study.sources["1"].mean == pytest.approx(
        study.arms["curriculum"].mean - without.arms["curriculum"].mean, rel=0.15
    )
    assert all(name in study.to_html() for name in ('id="why"', 'id="sources"'))


def test_labels_saved_is_what_really_adding_labels_gives():
    stages = tables(rows=(30, 400))
    study = cl.compare(stages, "squared", 32, n_target=10)
    saved = study.labels_saved
    assert saved.low < saved.mean < saved.high
    fewer, more = (
        cl.compare(stages, "squared", 32, n_target=10 + round(factor * saved.mean)).arms["target_only"].mean
        for factor in (0.75, 1.25)
    )
    assert more < study.arms["curriculum"].mean < fewer
    assert f"about {saved.mean:.0f} more labels" in study.to_html()


def test_labels_saved_is_never_extrapolated():
    short = cl.compare(tables(rows=(40, 40, 30)), "squared", 8, n_target=10)
    assert (short.verdict, short.to_dict()["labels_saved"]) == ("helps", None)
    assert "does not catch up with 11 more labels" in " ".join(str(short).split())
    assert cl.compare(tables(related=-3), "squared", 8, n_target=14).labels_saved is None
