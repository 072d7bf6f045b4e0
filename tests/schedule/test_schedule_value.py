import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import cl_theory as cl

STORED = Path(__file__).parents[1] / "stored" / "v3"
SOURCES = {"web": 3_000_000_000, "código": 40, "maths": 7}
SHARES = [[0.7, 0.3, 0], [0.33, 0.33, 0.33], [0.1, 0.05, 0.85]]
SCHEDULE = cl.Schedule(SOURCES, SHARES, [7, 5, 3], 6, rate_factor=1.5, mu=[0, 0.1, 2])


def test_a_schedule_survives_its_file_its_repr_and_a_pickle(tmp_path):
    path = tmp_path / "new" / "schedule.json"
    for schedule in (SCHEDULE, *SCHEDULE.controls().values()):
        schedule.save(path)
        path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True), "utf-8-sig")
        copies = cl.Schedule.load(path), eval(f"cl.{schedule!r}"), pickle.loads(pickle.dumps(schedule))
        assert set(copies) == {schedule}


def test_a_stored_schedule_opens_and_gives_the_rows_that_it_gave():
    stored = cl.Schedule.load(STORED / "schedule.json")
    assert stored == SCHEDULE
    np.testing.assert_array_equal(np.hstack(stored.rows(5)), np.loadtxt(STORED / "schedule-rows.txt"))


def test_every_argument_counts_for_equality():
    changes = {
        "sources": dict(reversed(SOURCES.items())),
        "shares": SHARES[::-1],
        "steps": 5,
        "batch_size": 3,
        "rate_factor": None,
        "mu": 0.1,
    }
    assert all(SCHEDULE.replace(**{name: value}) != SCHEDULE for name, value in changes.items())
    assert SCHEDULE.replace(shares=np.array(SHARES), steps=np.array([7, 5, 3])) == SCHEDULE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sources": [1, 2, 3]}, "must be a dictionary"),
        ({"sources": SOURCES | {"maths": 0}}, "size of 'maths'"),
        ({"shares": [0.5, 0.5, 0]}, "a list for each stage"),
        ({"shares": [[1, 0, 0], [1]]}, "equal length"),
        ({"shares": np.transpose(SHARES)}, r"shares\[0\] adds up to 1.13"),
        ({"shares": [[2, -1, 0]]}, "holds -1"),
        ({"shares": [[1, np.nan, 0]]}, "holds nan"),
        ({"steps": [1, 2]}, "each of the 3 stages"),
        ({"steps": 2.5}, "whole number"),
        ({"steps": 10**12}, "sum of the steps"),
        ({"batch_size": True}, "whole number"),
        ({"rate_factor": 0}, "above 0"),
        ({"mu": [1, 2]}, "each of the 3 stages"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        SCHEDULE.replace(**changes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "", "is not JSON"),
        ("cl-theory schedule", "study", "is not a schedule"),
        ('"version": 1', '"version": 2', "Upgrade"),
        ('"steps"', '"step"', "lacks the field 'steps'"),
        ("0.7", "0.2", "adds up to 0.5"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text(
        (STORED / "schedule.json").read_text("utf-8").replace(old, new), "utf-8"
    )
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        cl.Schedule.load(tmp_path / "bad.json")


def test_controls_have_equal_updates_and_other_orders_have_the_very_same_rows():
    controls = SCHEDULE.controls()
    replays = ["replay_0", "replay_0.1", "replay_0.3", "replay_0.6"]
    assert list(controls) == ["target_only", "mixed", "reversed", "unanchored", *replays]
    assert len({SCHEDULE, *controls.values()}) == 9
    assert {each.rows(0)[0].shape for each in controls.values()} == {(15, 6)}
    assert (controls["target_only"].rows(0)[0] == 2).all()
    source, row = SCHEDULE.rows(1)
    for name in ("mixed", "reversed", "unanchored"):
        other_source, other_row = controls[name].rows(1)
        for i in range(3):
            np.testing.assert_array_equal(other_row[other_source == i], row[source == i])
    assert (controls["reversed"].steps, controls["reversed"].mu) == ((5, 7, 3), (0, 0.1, 2))


def test_replay_keeps_the_proportions_of_the_earlier_sources():
    schedule = cl.Schedule(SOURCES, [[1, 0, 0], [0, 0.5, 0.5]], [30, 20], 8)
    control = schedule.controls(replay=[0.2])["replay_0.2"]
    np.testing.assert_allclose(control.shares, [[0.75, 0.25, 0], [0.15, 0.05, 0.8]])
    assert control.steps == (30, 20)
    assert schedule.controls(fine_tuning=5)["replay_0"].steps == (45, 5)
    with pytest.raises(ValueError, match="below 1"):
        schedule.controls(replay=[5])


@pytest.mark.parametrize(
    ("shares", "steps", "others"),
    [
        ([[1]], 4, []),
        ([[0, 1]], 1, []),
        ([[0, 1]], 4, ["replay_0"]),
        ([[0.5, 0.5]] * 3, [1, 2, 3], ["replay_0"]),
        ([[1, 0], [0, 1]], 4, []),
        ([[1, 0], [1, 0], [0, 1]], 4, []),
        ([[1, 0], [0, 1], [1, 0]], 4, ["reversed", "replay_0"]),
        ([[1, 0], [0.5, 0.5], [0, 1], [1, 0]], 4, ["reversed", "shuffled", "replay_0"]),
    ],
)
def test_a_control_that_is_the_schedule_itself_is_left_out(shares, steps, others):
    schedule = cl.Schedule(dict.fromkeys("ab"[: len(shares[0])], 9), shares, steps, 2)
    assert list(schedule.controls(replay=[0])) == ["target_only", "mixed", *others]
