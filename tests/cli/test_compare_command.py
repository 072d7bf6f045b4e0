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
from cl_theory._tables import read_table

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


def test_a_code_in_new_rows_is_missing_though_training_had_none(shop):
    run(f"compare shop.csv {STUDY} --model model.json")
    shop.loc[::7, "price"], shop.loc[::9, "sales"] = np.nan, np.nan
    shop.to_csv("gaps.csv", index=False)
    shop.to_csv("coded.csv", index=False, na_rep="-200")

    def predicted(line):
        return pd.read_csv(io.StringIO(run(f"predict {line}").stdout)).predicted_sales

    assert predicted("model.json coded.csv").equals(predicted("model.json gaps.csv"))
    assert predicted("model.json coded.csv --trust price")[0] == pytest.approx(30 + 3 * 200, rel=0.1)
    for name in ("gaps", "coded"):
        run(f"update model.json {name}.csv --out {name}.json")
    assert predicted("coded.json shop.csv").equals(predicted("gaps.json shop.csv"))


def test_an_update_keeps_the_studys_conditions(shop):
    other = shop.assign(sales=-shop.sales)
    pd.concat([shop.assign(site="A"), other.assign(site="B")]).to_csv("sites.csv", index=False)
    other.assign(site="B").to_csv("b.csv", index=False)
    run(f"compare sites.csv {STUDY} --where site=A --exclude site --model model.json")
    run("update model.json sites.csv --out both.json")
    run("update model.json shop.csv --where '' --out a.json")
    run("update model.json sites.csv --where site=B --out b.json")
    both, a, b = (cl.Model.load(f"{name}.json").predict(shop) for name in ("both", "a", "b"))
    np.testing.assert_array_equal(both, a)
    assert np.std(a - shop.sales) < 1.2 < np.std(b - shop.sales)
    assert "--where site=A, and this table has none" in invoke("update both.json b.csv --out c.json").stderr
    assert "no column 'site'" in invoke("update both.json shop.csv --out c.json").stderr
    assert "unlike 120 rows here" in run("predict both.json sites.csv").stderr


def test_an_updated_model_is_replaced_only_by_force(shop):
    for _ in range(2):
        run(line := f"compare shop.csv {STUDY} --model model.json")
    first = cl.Model.load("model.json")
    first.update(shop, name="12").save("model.json")
    assert "--force" in invoke(line).stderr
    for model in (first, first.update(shop, name="other")):
        with pytest.raises(ValueError, match="force=True"):
            model.save("model.json")
    cl.Model.load("model.json").update(shop, name="13").save("model.json")
    assert cl.Model.load("model.json").stages == ("9", "10", "11", "12", "13")
    run(f"{line} --force")
    assert cl.Model.load("model.json").updates == 0


def test_an_update_refuses_rows_that_would_spoil_the_model(shop):
    options = {"label": "sales", "stage": "month", "n": 30, "n_target": 14, "seeds": 4}
    model = cl.compare_table(shop, **options).model()
    with pytest.raises(ValueError, match="'price' gives the label away"):
        model.update(shop.assign(price=shop.sales / 2))
    with pytest.raises(ValueError, match="too few labelled rows: 0"):
        model.update(shop.assign(sales=np.nan))
    classes = shop.assign(sales=shop.sales > 18)
    with pytest.raises(ValueError, match="one class only, True"):
        cl.compare_table(classes, loss="squared", **options).model().update(classes[classes.sales])


@pytest.mark.parametrize(
    ("cells", "flags", "values"),
    [
        (["1,142", "2,297", "0,000"], "--decimal ,", [1.142, 2.297, 0]),
        (["1.142", "2.297", "5"], "--decimal ,", [1142, 2297, 5]),
        (["1,142", "2,297", "5"], "--decimal .", [1142, 2297, 5]),
        (["-1.142,5", "2,297", "1,5e1"], "", [-1142.5, 2.297, 15]),
        (["1,142%", "-2,5%", "3%"], "", [0.01142, -0.025, 0.03]),
        (["1.142", "2.5", "1,000.5"], "", [1.142, 2.5, 1000.5]),
    ],
)
def test_what_predict_writes_reads_back_as_it_was(shop, cells, flags, values):
    run(f"compare shop.csv {STUDY} --model model.json")
    Path("new.csv").write_text("price;town\n" + "".join(f"{cell};Oslo\n" for cell in cells))
    run(f"predict model.json new.csv {flags} --out out.csv")
    assert read_table("out.csv").numbers("price") == pytest.approx(values)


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
        (f"compare shop.csv {STUDY} --split blocks", "auto or random"),
        (f"compare shop.csv {STUDY} --trust prize", "Did you mean 'price'"),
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
    first, *others = re.findall(r"^\$ cl-theory (.*)", page, re.MULTILINE)
    assert "'casual' and 'registered' together give the label away" in invoke(first).stderr
    by_time, at_random, predicted = map(run, others)
    assert "close in 'dteday' are alike" in by_time.stderr
    assert "Warning" not in by_time.stderr
    assert "Verdict: helps" in by_time.stdout
    assert "Verdict: helps" in at_random.stdout
    # Measured by a separate implementation.
    for arm, expected in {"curriculum": 63.0, "target_only": 126.7, "pooled": 81.7, "reversed": 93.2}.items():
        assert float(re.search(rf"^ {arm} +(\S+)", at_random.stdout, re.MULTILINE)[1]) == pytest.approx(
            expected, rel=0.06
        )
    night, rush, *_ = pd.read_csv(io.StringIO(predicted.stdout)).predicted_cnt
    assert night < 60 < 400 < rush
