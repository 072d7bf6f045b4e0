"""`compare`, `predict` and `update`, as a user runs them."""

import io
import json
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path

import commands
import numpy as np
import pandas as pd
import pytest
from commands import ROOT

import cl_theory as cl

STUDY = "--label sales --stage month --n 30 --n-target 14 --seeds 4"
MARKUP = '<img src=x onerror="alert(1)">'


def invoke(line, *more):
    return commands.invoke(*shlex.split(line), *more)


def run(line, *more):
    result = invoke(line, *more)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"month": rng.permutation(np.repeat([9, 10, 11], 40)), "price": rng.normal(5, 2, 120).round(2)}
    )
    frame["town"] = rng.choice(["Köln", "=1+1", "Oslo"], 120)
    frame["sales"] = (30 - 3 * frame.price + 9 * (frame.town == "Oslo") + rng.normal(size=120)).round(2)
    frame.to_csv("shop.csv", index=False)
    return frame


def test_copies_of_a_table_give_one_result(shop):
    clean = json.loads(run(f"compare shop.csv {STUDY} --json").stdout)
    assert [stage["name"] for stage in clean["stages"]] == ["9", "10", "11"]
    assert clean["arms"]["curriculum"]["low"] < 1.1 < clean["arms"]["constant"]["low"]

    text = shop.rename(columns=lambda name: f" {name.upper()}").to_csv(index=False, sep=";", decimal=",")
    Path("messy.csv").write_bytes(f"Sales by town\n\n{text}\n;;;\n".replace("\n", "\r\n").encode("utf-16"))
    shop.to_parquet("shop.parquet")
    for name in ("messy.csv", "shop.parquet"):
        assert json.loads(run(f"compare {name} {STUDY} --json").stdout)["arms"] == clean["arms"]
    study = cl.compare_table(shop, label="sales", stage="month", n=30, n_target=14, seeds=4)
    assert study.to_dict()["arms"] == clean["arms"]
    assert (
        json.loads(run(clean["settings"]["command"].removeprefix("cl-theory"), "--json").stdout)["arms"]
        == clean["arms"]
    )


def test_dropped_and_filled_rows_are_counted(shop):
    shop.loc[:1, "sales"], shop.loc[2, "month"], shop.loc[3:5, "price"] = np.nan, np.nan, np.nan
    shop.to_csv("gaps.csv", index=False, na_rep="?")
    said = run(f"compare gaps.csv {STUDY}").stderr
    assert all(part in said for part in ("2 rows with no label", "1 row with no stage", "Filled in 3 rows"))


def test_dates_sort_as_dates_and_text_stages_are_a_guess(shop):
    def study(names):
        table = shop.assign(month=shop.month.map(dict(zip([9, 10, 11], names, strict=True))))
        return cl.compare_table(table, label="sales", stage="month", n=30, n_target=14, seeds=2)

    dated = study(["30/11/2023", "15/12/2023", "13/01/2024"])
    assert ([stage.name for stage in dated.stages], dated.warnings) == (
        ["2023-11-30", "2023-12-15", "2024-01-13"],
        [],
    )
    assert "--order" in study(["easy", "medium", "hard"]).warnings[0]


def test_columns_that_give_the_label_away_are_named(shop):
    shop["online"] = np.random.default_rng(1).normal(5, 3, 120).round(2)
    shop["in_store"], shop["log_sales"] = shop.sales - shop.online, np.log(shop.sales + 20)

    def warnings(*features):
        return cl.compare_table(
            shop, label="sales", stage="month", features=features, n=30, n_target=14, seeds=2
        ).warnings

    assert warnings("price", "town") == []
    assert "'in_store' and 'online' together" in warnings("price", "in_store")[0]
    assert "'log_sales' gives" in warnings("price", "log_sales")[0]
    shop["sales"] = np.digitize(shop.sales, [14, 22]) * 1.5
    shop["code"], shop["refund"] = shop.sales.map({0: 7, 1.5: 2, 3: 4}), shop.online.where(shop.sales > 0)
    assert [each.split()[0] for each in warnings("price", "code", "refund")] == ["'code'", "'refund'"]


def test_a_model_predicts_for_new_rows_and_learns_a_new_category(shop):
    run(f"compare shop.csv {STUDY} --model model.json --arm curvature")
    Path("new.csv").write_text("Town;PRICE\nOslo;5,5\n=1+1;2,0\nLima;5,0\nKöln;NA\n", "utf-8")
    result = run("predict model.json new.csv")
    table = pd.read_csv(io.StringIO(result.stdout))
    assert table.Town.tolist() == ["Oslo", "'=1+1", "Lima", "Köln"]
    assert table.predicted_sales.tolist() == pytest.approx([22.5, 24, 18, 15], abs=1.5)
    assert "'Lima'" in result.stderr

    later = shop.iloc[:30].copy()
    later.loc[:14, ["town", "sales"]] = pd.DataFrame({"town": "Lima", "sales": 50 - 3 * later.price})
    later.to_csv("december.csv", index=False)
    run("update model.json december.csv --out next.json")
    updated = cl.Model.load("next.json")
    assert updated.stages == ("9", "10", "11", "december")
    with pytest.warns(UserWarning, match="Filled in 1 row"):
        assert updated.predict("new.csv") == pytest.approx([22.5, 24, 35, 15], abs=1.5)


def test_true_and_false_stay_booleans_and_match_one_and_zero(shop):
    table = shop.assign(sales=shop.sales > 18, town=shop.town == "Oslo")
    model = cl.compare_table(table, label="sales", stage="month", n_target=28, seeds=2).model()
    assert (model.predict(table) == table.sales).mean() > 0.9
    np.testing.assert_array_equal(model.predict(table.astype({"town": int})), model.predict(table))


def test_a_text_label_gets_classes_and_probabilities(shop):
    shop.assign(sales=np.where(shop.sales > 18, "good", "=poor")).to_csv("shop.csv", index=False)
    result = run(
        "compare shop.csv --label sales --stage month --n-target 28 --seeds 4 --model model.json --json"
    )
    assert json.loads(result.stdout)["metric"] == "error"
    run("predict model.json shop.csv --out out.csv")
    table = pd.read_csv("out.csv")
    assert set(table.predicted_sales) == {"good", "'=poor"}
    assert (table.predicted_sales == table.sales).mean() > 0.9
    assert ((table.probability_good > 0.5) == (table.predicted_sales == "good")).all()


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(dict(attrs))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_names_as_text(shop):
    shop.assign(month=shop.month.astype(str) + "<script>").rename(columns={"price": MARKUP}).to_csv(
        "shop.csv", index=False
    )
    found = json.loads(run(f"compare shop.csv {STUDY} --report report.html --json").stdout)
    page = Page(Path("report.html").read_text("utf-8"))
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    settings = found["settings"]
    for part in (
        MARKUP,
        "11<script>",
        settings["sha256"],
        settings["command"],
        *found["findings"],
        *found["arms"],
    ):
        assert part in page.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare shop.csv --label sale --stage month", "Did you mean 'sales'"),
        (f"compare shop.csv {STUDY} --order 9,10,12", "no value '12'"),
        (f"compare shop.csv {STUDY} --order 9", "one stage only"),
        (f"compare shop.csv {STUDY} --features sales", "is the label"),
        (f"compare shop.csv {STUDY} --n 500", "too few rows"),
        (f"compare shop.csv {STUDY} --where town", "COLUMN=VALUE"),
        (f"compare shop.csv {STUDY} --report shop.csv --force", "already an input"),
        (f"compare shop.csv {STUDY} --report notes.txt", "--force"),
        (f"compare shop.csv {STUDY} --report notes.txt/r.html", "Cannot write"),
        (f"compare shop.csv {STUDY} --model m.json --arm best", "Choose one of"),
        (f"compare named.csv {STUDY} --model m.json", "identifier"),
        ("compare named.csv --label late --stage month --exclude name", "one class only"),
        (f"compare nowhere.csv {STUDY}", "nowhere.csv"),
        ("predict notes.txt shop.csv --out out.csv", "not a whole cl-theory model"),
    ],
)
def test_bad_input_gets_a_message_and_changes_no_file(shop, line, message):
    shop.assign(name=[f"row {i}" for i in range(120)], late=shop.month > 10).to_csv("named.csv", index=False)
    Path("notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = invoke(line)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.optimised
def test_the_tutorial_runs_and_matches_an_independent_study(real_data, tmp_path, monkeypatch):
    (tmp_path / "hour.csv").symlink_to(real_data("bike") / "hour.csv")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8").replace("\\\n", "")
    Path("tomorrow.csv").write_text(re.search(r"```text\n(.*?)```", page, re.DOTALL)[1])
    leaky, honest, later, predicted = (
        run(line) for line in re.findall(r"^\$ cl-theory (.*)", page, re.MULTILINE)
    )
    assert "'casual' and 'registered' together give the label away" in leaky.stderr
    assert "Pass --time dteday" in honest.stderr
    assert "Warning" not in later.stderr
    assert "Verdict: helps" in later.stdout
    assert "Verdict: helps" in honest.stdout
    # Measured by a separate implementation.
    for arm, expected in {"curriculum": 63.0, "target_only": 126.7, "pooled": 81.7, "reversed": 93.2}.items():
        assert float(re.search(rf"^ {arm} +(\S+)", honest.stdout, re.MULTILINE)[1]) == pytest.approx(
            expected, rel=0.06
        )
    night, rush, *_ = pd.read_csv(io.StringIO(predicted.stdout)).predicted_cnt
    assert night < 60 < 400 < rush
