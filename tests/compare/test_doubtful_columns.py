"""Leaks of the label, codes for a missing value, and the order of the stages. Nothing here trains."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from studies import frame, prepared, read, tables

from cl_theory._compare.data.missing import Ranges, find_codes

TABLE = frame(tables())
NOISE = np.random.default_rng(1).normal(size=140)
HIGH = TABLE.y > 51


@pytest.mark.parametrize(
    "columns",
    [
        {"leak": 100 * TABLE.y},
        {"leak": np.log(TABLE.y - 30)},
        {"leak": TABLE.y.round(1)},
        {"leak": TABLE.y.round()},
        {"leak": np.where(HIGH, "high", "low")},
        {"leak": TABLE.y.where(TABLE.stage == 2, 50 + NOISE)},
        {"leak": TABLE.y - NOISE, "rest": NOISE},
        {"y": HIGH, "leak": TABLE.y},
        {"y": HIGH, "leak": HIGH + NOISE / 100},
        {"y": HIGH, "leak": np.where(HIGH, NOISE, np.nan)},
        {"y": HIGH, "leak": np.where(HIGH, np.exp(NOISE), 0)},
        {"y": HIGH, "leak": np.where(HIGH, "paid", np.where(NOISE > 0, "late", "lost"))},
        {"y": TABLE.y.round() % 3, "leak": (TABLE.y.round() % 3).map({0: 7, 1: 2, 2: 4})},
    ],
)
def test_a_leaked_label_is_refused_unless_the_column_is_trusted(columns):
    with pytest.raises(ValueError, match=r"'leak'.* the label away.*--exclude.*--trust leak"):
        read(TABLE.assign(**columns))
    assert "leak" in read(TABLE.assign(**columns), trust="leak").settings["features"]


def test_a_leak_in_an_array_is_refused():
    with pytest.raises(ValueError, match="'x12' gives the label away"):
        prepared([(np.c_[x, -y], y) for x, y in tables()])


def test_a_strong_feature_is_no_leak():
    iris, wine = (load(as_frame=True).frame for load in (datasets.load_iris, datasets.load_wine))
    for table in (iris.assign(target=iris.target == 0), wine[wine.target != 1]):
        warnings = read(table.assign(stage=np.arange(len(table)) % 2), label="target").warnings
        assert "alone tells the classes apart" in warnings[0]
    growth = np.random.default_rng(0).exponential(size=(140, 2)).cumsum(axis=0)
    assert not read(TABLE.assign(y=growth[:, 0], population=growth[:, 1])).warnings
    assert not read(TABLE.assign(y=TABLE.y * (NOISE > 0), employed=NOISE > 0)).warnings
    assert not read(TABLE.assign(y=TABLE.y + 100 * (NOISE > 0), treated=NOISE > 0)).warnings
    assert not read(
        pd.concat([TABLE[::10]] * 9)[["x0", "y", "stage"]].assign(stage=np.arange(126) % 2)
    ).warnings
    # The column that is left out may have been computed from the label.
    (warning,) = read(TABLE.assign(profit=TABLE.y - TABLE.x0), exclude="profit").warnings
    assert "'x0' and 'profit' together" in warning


@pytest.mark.parametrize(
    ("data", "extra", "codes"),
    [
        (np.linspace(0.1, 12, 100), [-200] * 5, [-200]),
        (np.linspace(2, 2500, 500), [-200] * 5, [-200]),
        (np.linspace(-20, 35, 100), [-999.9], [-999.9]),
        (np.arange(100) % 5 + 1, [98, 99, 99, -9, -9, -8], [-9, -8, 98, 99]),
        (np.arange(18, 90), [999] * 4, [999]),
        (np.arange(18, 90), [-1] * 4, [-1]),
        (np.arange(100) % 2, [-999] * 9, [-999]),
        (np.resize([4.99, 9.99, 19.99], 100), [99.99] * 9, []),
        (np.resize([199, 299, 349, 399], 100), [999] * 9, []),
        (np.resize(np.arange(20, 56), 100), [99] * 9, []),
        (np.geomspace(100, 41_310, 100), [99_999] * 9, []),
        (np.arange(100) % 2, [-1] * 30, []),
        (np.linspace(-190, 400, 100), [-200] * 3, []),
        (np.zeros(100), [999] * 9, []),
    ],
)
def test_a_code_lies_far_from_the_data_and_prices_or_capped_hours_do_not(data, extra, codes):
    assert sorted(find_codes(np.r_[data, extra, np.nan])) == sorted(codes)


@pytest.mark.parametrize("labels", [TABLE.y, HIGH * 1.0], ids=["numbers", "classes"])
def test_a_code_gives_the_study_of_an_empty_cell(labels):
    gaps = TABLE.assign(y=labels.mask(TABLE.index % 9 == 0), x0=TABLE.x0.mask(TABLE.index % 7 == 0))
    coded, clean = gaps.fillna(-200), read(gaps, where=["x0<1"]).data
    np.testing.assert_equal(tuple(read(coded, where=["x0<1"]).data[:2]), tuple(clean[:2]))
    arrays = prepared([(part.iloc[:, :12], part.y) for _, part in coded.groupby("stage")], None)
    np.testing.assert_equal(tuple(arrays.data[:2]), tuple(read(gaps).data[:2]))
    assert "--trust x0" in arrays.notes[0]
    assert read(coded, trust="x0").data.features.numbers[:, 0].min() == -200


def test_later_rows_are_held_against_the_range_of_training():
    summer = Ranges(np.array([15.0, 0.0]), np.array([30.0, 1.0]), codes=((0, 99.0),))
    assert summer.codes_in(0, np.array([20, -200, 99, -1, 9999, 45])) == [-200, 99, 9999]
    assert summer.codes_in(0, np.array([-100, -93.5, -120.2])) == []


def order(values, name="stage", shuffled=True, **more):
    table = frame(tables(rows=(20,) * len(values), dim=2)).drop(columns="stage")
    table = table.assign(**{key: np.repeat(each, 20) for key, each in ({name: values} | more).items()})
    table = table.sample(frac=1, random_state=0) if shuffled else table
    return list(read(table, stage=name, features=["x0", "x1"]).data.stages)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("level", ["easy", "Medium", "hard"]),
        ("stage", ["week 9", "week 10", "week 11"]),
        ("stage", ["Q4 2023", "Q1 2024", "Q2 2024"]),
        ("stage", ["phase A", "phase B"]),
        ("stage", ["Nov", "Dec", "Jan"]),
        ("stage", ["Sat", "Sun", "Mon"]),
        ("stage", ["Q3", "Q4", "Q1"]),
        ("stage", [11, 12, 1]),
        ("month", [8, 9, 10, 11, 12, 1, 2, 3]),
        ("month", [1, 6, 11]),
        ("week", [51, 52, 1, 2]),
        ("stage", [1, 2, 12]),
        ("stage", ["2023-11-30", "2024-01-13"]),
    ],
)
def test_stages_come_in_their_own_order(name, values):
    assert order(values, name) == list(map(str, values))


def test_the_file_or_its_dates_tell_where_a_year_of_months_starts():
    months = [*range(7, 13), *range(1, 7)]
    assert order(months, "month", shuffled=False) == list(map(str, months))
    assert order(months, "month", year=[2023] * 6 + [2024] * 6) == list(map(str, months))
    assert order([1, 12], "month", date=pd.to_datetime(["2024-01-15", "2024-12-15"])) == ["1", "12"]
    assert order(["Oslo", "Bonn", "Lima"], shuffled=False) == ["Oslo", "Bonn", "Lima"]
    crossed = TABLE.assign(month=TABLE.stage.map({0: 11, 1: 12, 2: 1}), year=2023 + TABLE.stage // 2)
    assert list(read(crossed, stage="month:year").data.stages) == ["11:2023", "12:2023", "1:2024"]


@pytest.mark.parametrize(
    ("values", "shuffled"),
    [(["Oslo", "Bonn", "Lima"], True), (["Bonn", "Lima", "Oslo"], False), (["Oct", "Feb"], True)],
)
def test_an_order_that_nothing_tells_is_refused(values, shuffled):
    with pytest.raises(ValueError, match="--order"):
        order(values, shuffled=shuffled)
