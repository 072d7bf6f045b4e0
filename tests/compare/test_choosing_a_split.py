"""A study finds what ties its rows together, and splits by that. Nothing here trains."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from studies import frame, prepared, read, subjects, tables

from cl_theory._compare.data import splits

DAYS = pd.date_range("2024-01-01", periods=140)


def found(table, **options):
    return read(table, **options).settings["detected"]


def sides(data, seed=0, n_target=None):
    """The rows that a seed trains on, and those that it tests on."""
    split = splits.split(data, splits.plan_sizes(data, None, n_target), seed)
    return np.concatenate([*split.stages, split.pool]), split.test


def wavy(rows=(40, 40, 60)):
    """The label follows a slow wave that no feature explains."""
    table = frame(tables(rows=rows))
    return table.assign(y=table.y + 9 * np.sin(np.arange(len(table)) / 4))


def patients(count=30):
    stages, groups = subjects(count=count)
    return frame(stages), np.concatenate(groups)


@pytest.mark.parametrize("name", ["patient_id", "subjectID", "who"])
@pytest.mark.parametrize("spelling", [int, "p{}".format])
def test_a_column_of_subjects_becomes_the_group(name, spelling):
    table, who = patients()
    table[name] = list(map(spelling, who))
    study = read(table, exclude=name)
    trained, tested = sides(study.data)
    assert study.settings["group"] == name
    assert not set(who[trained]) & set(who[tested])
    ignored = read(table, exclude=name, split="random").data
    assert (ignored.groups, ignored.same_subjects) == (None, name)


def test_subjects_are_found_beneath_a_strong_law():
    table, who = frame(tables()), np.arange(140) % 14
    table = table.assign(y=table.y + 20 * table.x0 + 3 * np.random.default_rng(0).normal(size=14)[who])
    assert found(table.assign(patient=who), exclude="patient") == ["group"]


def test_subjects_that_are_a_feature_or_too_few_limit_the_verdict():
    table, who = patients()
    panel = read(table.assign(country=[f"c{each}" for each in who], code=who), exclude="code").data
    assert (panel.groups, panel.same_subjects) == (None, "country")
    table, who = patients(4)
    few = read(table.assign(patient=who), exclude="patient").data
    assert (few.groups, few.same_subjects) == (None, "patient")


@pytest.mark.parametrize("name", ["customers", "temperature", "week_id", "batch"])
@pytest.mark.parametrize("dated", [False, True])
def test_a_column_that_follows_the_season_is_no_group(name, dated):
    table, day = frame(tables(rows=(200, 200, 200))), np.arange(600)
    season = np.sin(day / 30)
    table["y"] += 12 * season
    table[name] = day // 7 if name in ("week_id", "batch") else np.round(20 + 15 * season)
    if dated:
        table["date"] = pd.date_range("2024-01-01", periods=600)
    assert found(table, features=[f"x{i}" for i in range(12)]) in (["time"], ["blocks"])


@pytest.mark.parametrize("column", [{"when": DAYS}, {"day": np.arange(140)}])
def test_a_column_of_times_puts_the_latest_rows_in_the_test(column):
    table = wavy().assign(**column).sample(frac=1, random_state=0)
    study = read(table, exclude=list(column))
    trained, tested = sides(study.data)
    assert study.settings["time"] in column
    assert table.index[trained].max() < table.index[tested].min()
    assert found(frame(tables(), **column), exclude=list(column)) == []


def test_a_source_that_comes_after_the_target_leads_to_blocks_of_time():
    assert found(wavy().assign(date=DAYS[::-1]), exclude="date") == ["blocks"]


def test_a_date_that_the_label_merely_rises_with_is_a_feature():
    table = frame(tables(), born=np.random.default_rng(0).permutation(DAYS))
    assert found(table.assign(y=table.y + table.born.dt.day_of_year / 4)) == []


@pytest.mark.parametrize("interleaved", [False, True])
def test_neighbours_that_are_alike_are_tested_in_blocks(interleaved):
    table = wavy((100, 100, 100)).assign(row=range(300))  # Every file is sorted by its row numbers.
    if interleaved:
        table["stage"] = np.random.default_rng(0).permutation(table.stage)
    trained, tested = sides((study := read(table)).data)
    assert study.settings["detected"] == ["blocks"]
    side = pd.Series({**dict.fromkeys(trained, 0), **dict.fromkeys(tested, 1)}).sort_index()
    assert 0 < np.count_nonzero(np.diff(side)) <= 6


@pytest.mark.parametrize("name", ["iris", "wine", "diabetes", "breast_cancer"])
def test_a_file_that_is_merely_sorted_is_split_at_random(name):
    table = getattr(datasets, f"load_{name}")(as_frame=True).frame.sample(frac=1, random_state=0)
    table["stage"] = np.arange(len(table)) % 2
    first, second, third = table.columns[:3]
    for label, keys in [
        ("target", []),
        ("target", ["target"]),
        ("target", [third]),
        (first, ["target", third]),
    ]:
        assert found(table.sort_values(keys, ascending=False), label=label) == [], (label, keys)
    assert found(table.sort_values(["stage", second]), label="target") == []


def test_independent_rows_are_left_alone():
    rng = np.random.default_rng(0)
    for seed in range(10):
        table = frame(tables(seed, dim=3 + 3 * seed), date=DAYS, user=rng.integers(20, size=140))
        study = read(table, exclude=["date", "user"])
        assert (study.settings["detected"], study.dependence) == ([], [])
    assert not prepared([(np.round(x[:, :2]), np.round(y / 5)) for x, y in tables()]).settings["detected"]


def test_clear_clusters_stand_for_subjects():
    stages, groups = subjects(count=20)
    trained, tested = sides(prepared(stages).data)
    assert not set(np.concatenate(groups)[trained]) & set(np.concatenate(groups)[tested])


@given(st.integers(0, 10**6), st.sampled_from([1, 30, 60]), st.sampled_from([None, "groups", "times"]))
def test_no_stage_trains_on_a_copy_of_a_test_row(seed, copies, tie):
    (a, b), (x, y) = tables(seed, rows=(60, 60))
    own = np.r_[:60, : copies // 2]
    stages = [(np.r_[a, x[-copies:]], np.r_[b, y[-copies:]]), (x[own], y[own])]
    ties = {tie: [np.arange(60 + copies), 200 + np.arange(len(own))]} if tie else {}
    data = prepared(stages, **ties).data
    trained, tested = sides(data, seed)
    assert not set(data.y[trained, 0]) & set(data.y[tested, 0])


def test_copies_are_found_in_another_file_whatever_the_split(tmp_path):
    table = frame(tables(rows=(60, 60))).drop(columns="stage").assign(town=["Oslo", "Lima"] * 60)
    table[:100].to_csv(tmp_path / "source.csv", index=False)
    table[60:].iloc[:, ::-1].to_parquet(tmp_path / "target.parquet")
    data = read([tmp_path / "source.csv", tmp_path / "target.parquet"], stage=None, split="random").data
    trained, tested = sides(data, n_target=50)
    assert not set(data.y[trained, 0].round(9)) & set(data.y[tested, 0].round(9))
