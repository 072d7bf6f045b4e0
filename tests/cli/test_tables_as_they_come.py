"""Several files, periods, codes for missing values, conditions and sentences."""

import io
import json
import shlex
from pathlib import Path

import commands
import numpy as np
import pandas as pd
import pytest

import cl_theory as cl

STUDY = "--label sales --n 25 --n-target 14 --seeds 4"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def run(line, status=0):
    result = commands.invoke(*shlex.split(line))
    assert bool(result.exit_code) == bool(status), result.output
    return result


def study(line):
    return json.loads(run(f"compare {line} {STUDY} --json").stdout)


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, month = np.random.default_rng(0), np.repeat([11, 12, 13], 40)
    frame = pd.DataFrame({"price": rng.normal(5, 2, 120).round(2), "town": rng.choice(["Köln", "Oslo"], 120)})
    frame["sales"] = (30 - 3 * frame.price + 9 * (frame.town == "Oslo") + rng.normal(size=120)).round(2)
    frame["day"] = (np.datetime64("2022-12") + month).astype("M8[D]") + rng.integers(28, size=120)
    frame.assign(month=month).to_csv("shop.csv", index=False)
    return frame.assign(month=month)


def test_a_file_a_stage_or_a_period_gives_the_study_of_a_stage_column(shop):
    clean = study("shop.csv --stage month --exclude day")
    parts = [part[["price", "town", "sales"]] for _, part in shop.groupby("month")]
    parts[0].to_csv("nov.csv", index=False, sep=";", decimal=",")
    parts[1].iloc[:, ::-1].to_parquet("dec.parquet")
    parts[2].to_excel("jan.xlsx", index=False)
    files, monthly = (
        study("nov.csv dec.parquet jan.xlsx"),
        study("shop.csv --stage day --period month --exclude month"),
    )
    for found, names in ((files, ["nov", "dec", "jan"]), (monthly, ["2023-11", "2023-12", "2024-01"])):
        assert (found["arms"], [stage["name"] for stage in found["stages"]]) == (clean["arms"], names)
        again = run(found["settings"]["command"].removeprefix("cl-theory") + " --json")
        assert json.loads(again.stdout)["arms"] == clean["arms"]
    assert study("shop.csv --stage day --period quarter")["settings"]["order"] == ["2023-Q4", "2024-Q1"]
    parts[0].rename(columns={"price": "cost"}).to_csv("nov.csv", index=False)
    assert "nov has 'cost', but jan does not" in run(f"compare nov.csv jan.xlsx {STUDY}", 1).stderr


def test_weeks_are_isos_across_a_new_year(shop):
    days = np.datetime64("2020-12-28") + np.arange(120) % 14
    found = cl.compare_table(
        shop.assign(day=days), label="sales", stage="day", period="week", n=25, n_target=14, seeds=2
    )
    assert [(stage.name, stage.rows) for stage in found.stages] == [("2020-W53", 63), ("2021-W01", 57)]


def test_a_code_for_missing_is_noticed_applied_and_remembered(shop):
    shop.loc[::9, "price"], shop.loc[5, "sales"] = np.nan, np.nan
    shop.to_csv("gaps.csv", index=False)
    shop.to_csv("coded.csv", index=False, na_rep="-200")
    options = "--stage month --exclude day"
    clean = study(f"gaps.csv {options}")
    for flags in ("--missing price=-200 --missing sales=-200", "--missing -200", "--model model.json"):
        found = study(f"coded.csv {options} {flags}")
        assert (found["arms"], found["warnings"]) == (clean["arms"], [])
    coded, gaps = (
        pd.read_csv(io.StringIO(run(f"predict model.json {n}.csv").stdout)) for n in ("coded", "gaps")
    )
    pd.testing.assert_series_equal(coded.predicted_sales, gaps.predicted_sales)


def test_a_code_stays_with_its_column_and_one_that_removes_a_stage_is_pointed_out():
    options = "shop.csv --stage month --exclude day --missing"
    assert study(f"{options} price=999,11")["settings"]["missing"] == ["price=999", "price=11"]
    assert "emptied 40 cells of 'month'" in study(f"{options} 11")["warnings"][0]


def test_conditions_keep_the_rows_that_pandas_does(shop):
    shop = pd.concat([shop] * 3).assign(**{"a>b": "x"})
    shop.to_csv("shop.csv", index=False)
    for flags, kept in {
        "--where town!=Oslo": shop.town != "Oslo",
        "--where 'price>3' --where 'price <= 8.5'": (shop.price > 3) & (shop.price <= 8.5),
        "--where 'day<2024-01-20' --where 'a>b=x'": shop.day < "2024-01-20",
    }.items():
        found = study(f"shop.csv --stage month --exclude day {flags}")
        assert [stage["rows"] for stage in found["stages"]] == shop[kept].groupby("month").size().tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--stage, or give a file for each stage"),
        ("shop.csv", "named twice"),
        ("--stage price --period month", "column of dates"),
        ("--stage day --period decade", "day, week, month"),
        ("--stage month --time town", "no column of dates or numbers"),
        ("--stage month --group town", "too few groups"),
        ("--stage month --where 'town>3'", "holds text"),
        ("--stage month --where town", "has no sign"),
        ("--stage month --hidden wide", "64,64"),
        ("--stage month --text town", "belong together"),
        ("--stage month --text town --encoder ./absent", "encoder|text extra"),
    ],
)
def test_a_bad_flag_names_its_remedy_and_overwrites_nothing(flags, message):
    Path("report.html").write_text(before := '<meta name="generator" content="cl-theory report 1">')
    said = run(f"compare shop.csv {flags} {STUDY} --report report.html", 1).stderr
    assert any(part in " ".join(said.split()) for part in message.split("|"))
    assert Path("report.html").read_text() == before


def test_a_stage_that_lacks_labels_says_so(shop):
    shop.loc[43:79, "sales"] = np.nan
    with pytest.raises(
        ValueError, match="'12' has too few rows, because the label 'sales' is missing in 37 of its 40"
    ):
        cl.compare_table(shop, label="sales", stage="month")


@pytest.mark.hub
def test_sentences_are_embedded_once_and_new_ones_are_labelled(real_data, needs, monkeypatch):
    needs("sentence_transformers")
    for name in ("amazon_cells", "imdb"):
        lines = (real_data("sentences") / f"{name}_labelled.txt").read_bytes().split(b"\n")
        Path(f"{name}.txt").write_bytes(b"\n".join(lines[:1000:10]))
    line = f"compare amazon_cells.txt imdb.txt --label 2 --text 1 --encoder {ENCODER}"
    line += " --loss squared --task classification"
    found = json.loads(run(f"{line} --n-target 8 --seeds 4 --model model.json --json").stdout)
    assert found["arms"]["pooled"]["high"] < 0.4
    encoder = json.loads(Path("model.json").read_text())["columns"]["encoder"]
    assert (encoder["name"], len(encoder["revision"])) == (ENCODER, 40)

    sentences = ['Great, I loved every "minute', "Terrible, a waste of money."]
    Path("new.txt").write_text("\n".join(sentences))
    assert pd.read_csv(io.StringIO(run("predict model.json new.txt").stdout)).predicted_2.tolist() == [1, 0]
    monkeypatch.setattr("cl_theory._compare.data.text._model", None)  # All else must come from the cache.
    assert cl.Model.load("model.json").predict(sentences).tolist() == [1, 0]
    assert len(pd.read_csv(io.StringIO(run("predict model.json imdb.txt").stdout))) == 100
