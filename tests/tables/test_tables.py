import csv
import datetime
import gzip
import io
import json
import os
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_theory._tables import Format, Table, printable_csv, read_table, to_csv
from cl_theory._tables.read import _decode
from cl_theory._tables.write import to_json_lines

NAMES = ["site", "day", "price", "count", "ok"]
ROWS = [
    ["Zürich", datetime.date(2024, 1, 31), 1234.5, 1200, True],
    ["site 10", datetime.date(2024, 2, 1), -0.25, 7, False],
    ['a, "b"; c', datetime.date(2023, 12, 5), None, 3, True],
    ["site 2", datetime.date(2024, 3, 4), 1.125, 15000, False],
]
CLEAN = {
    "site": ("text", ["Zürich", "site 10", 'a, "b"; c', "site 2"]),
    "day": ("date", [19753, 19754, 19696, 19786]),
    "price": ("number", [1234.5, -0.25, None, 1.125]),
    "count": ("number", [1200, 7, 3, 15000]),
    "ok": ("text", ["true", "false", "true", "false"]),
}


def saved(rows=(NAMES, *ROWS), number=str, date=str, missing="", **dialect):
    spell = {int: number, float: number, datetime.date: date, type(None): lambda _: missing}
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(
        [spell.get(type(cell), str)(cell) for cell in row] for row in rows
    )
    return out.getvalue()


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def archive():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as file:
        file.writestr("table.csv", saved())
    return out.getvalue()


def labels(table, name):
    codes, levels, _ = table.categories(name)
    return [levels[code] if code >= 0 else None for code in codes]


def values(table, name):
    if table.kind(name) == "text":
        return labels(table, name)
    return [None if np.isnan(value) else value for value in table.numbers(name)]


def contents(table):
    return {name.lower(): (table.kind(name), values(table, name)) for name in table.names}


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, Format(**flags))

    return read


def column(*cells):
    return Table.from_frame(pd.DataFrame({"x": pd.Series(cells, dtype=object)}))


FRAME = pd.DataFrame(ROWS, columns=NAMES)
TOTAL = ["Total", None, 1235.375, 16210, None]
LINES = FRAME.astype({"day": str}).to_json(orient="records", lines=True)
COPIES = {
    "clean": saved(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "pipes": saved(delimiter="|"),
    "spaces": saved(delimiter=" ", missing="NA"),
    "sep line": "sep=;\n" + saved(delimiter=";"),
    "german": saved(delimiter=";", number=german, date=lambda day: f"{day:%d.%m.%Y}"),
    "french": saved(delimiter=";", number=lambda value: german(value).replace(".", "\u202f")),
    "decimal commas": saved(delimiter=";", number=lambda value: str(value).replace(".", ",")),
    "american": saved(number="{:,}".format, date=lambda day: f"{day.month}/{day.day}/{day:%y}"),
    "money": saved(number=lambda value: f"${value:,}" if value > 0 else f"(${-value})"),
    "month names": saved(date=lambda day: f"{day:%d %b %Y}"),
    "bom": saved().encode("utf-8-sig"),
    "utf-16": saved(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "windows": saved(lineterminator="\r\n").encode("cp1252"),
    "old mac": saved(lineterminator="\r"),
    "decomposed": saved().replace("ü", "u\u0308"),
    "gzip": gzip.compress(saved().encode(), mtime=0),
    "no last line end": saved().rstrip(),
    "quoted": saved(quoting=csv.QUOTE_ALL),
    "space before quotes": saved(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "stray spaces": saved([[f" {name.upper()}\xa0" for name in NAMES], *ROWS], number=" {}\xa0".format),
    "empty rows": saved([[], NAMES, [], ROWS[0], ["  "], *ROWS[1:], [""] * 5, []]),
    "empty columns": saved([["", *row, "", ""] for row in (NAMES, *ROWS)]),
    "some trailing delimiters": saved([NAMES, [*ROWS[0], ""], *ROWS[1:]]),
    "header's trailing delimiter": saved([[*NAMES, ""], *ROWS]),
    "title": "Sales, by site, 2024\n\n" + saved(),
    "padded title": saved([["Sales", "", "", "", ""], ["Exported", "2024-05-01", "", "", ""], NAMES, *ROWS]),
    "groups": saved([["Where", "When", "Sales", "", ""], NAMES, *ROWS]),
    "units": saved([NAMES, ["", "", "$", "-", ""], *ROWS]),
    "totals": saved([NAMES, *ROWS, TOTAL]),
    "footnote": saved() + "Source: a survey\n",
    "padded footnote": saved() + ",,,,\nSource: a survey,,,,\n",
    "index": FRAME.to_csv(),
    "index read back": FRAME.rename_axis("Unnamed: 0").to_csv(),
    **{f"missing as {word}": saved(missing=word) for word in ("NA", "?", "N/A", "null", "#N/A", "-", "None")},
    "excel": workbook(data=[NAMES, *ROWS]),
    "excel with extras": workbook(
        notes=[["Read me"], ["Prices are net"]],
        data=[["Sales"], [], *([None, *row] for row in (NAMES, *ROWS, TOTAL))],
    ),
    "json lines": LINES,
    "json lines in a fence": f"```json\n// Sales\n{LINES}```",
    "json array": FRAME.astype({"day": str}).to_json(orient="records", indent=2),
    "stray nul": saved().replace("1200", "1200\0"),
    "json lines from windows": gzip.compress(f"\n{LINES}".replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "json lines without nulls": LINES.replace('"price":null,', ""),
    "parquet": FRAME.to_parquet(),
    "parquet with an index": FRAME.set_axis([5, 3, 9, 1]).astype({"site": "category"}).to_parquet(),
}


@pytest.mark.parametrize("how", COPIES)
def test_every_copy_gives_the_clean_values(read, how):
    table = read(COPIES[how])
    assert contents(table) == CLEAN
    assert labels(table, "price") == ["1234.5", "-0.25", None, "1.125"]
    assert table.categories("day").levels == ["2023-12-05", "2024-01-31", "2024-02-01", "2024-03-04"]
    assert table.has_header
    written = table.as_written()
    assert (len(written), list(written)) == (4, table.names)


def test_what_is_skipped_or_assumed_is_noted(read):
    assert read(saved()).notes == []
    for how, words in {
        "title": "row 1 above",
        "empty rows": "empty rows 3, 5, 9, 10",
        "windows": "--encoding",
        "totals": "row 6, 'Total'",
        "units": "row 2",
        "footnote": "row 6",
        "index": "column 1",
        "excel with extras": "--sheet",
    }.items():
        assert words in " ".join(read(COPIES[how]).notes)
    table = column("Rome", "ROME", "Oslo")
    assert table.categories("x").levels == ["Oslo", "ROME", "Rome"]
    assert "'ROME' and 'Rome'" in table.notes[0]


def test_a_data_frame_is_read_alike_and_left_alone(read):
    for frame in (FRAME, FRAME.astype(object), FRAME.convert_dtypes(), FRAME.astype({"day": "M8[ns]"})):
        before = frame.copy()
        table = Table.from_frame(frame)
        assert contents(table) == CLEAN
        table.numbers("price")[:] = 0
        pd.testing.assert_frame_equal(frame, before)
    frame = pd.DataFrame(
        {
            "month": pd.period_range("2011-09", periods=2, freq="M"),
            "time": pd.to_datetime(["1970-01-02 13:00+01:00", None]),
            "0": np.float32([0.1, 1.234]),
        }
    )
    for table in (Table.from_frame(frame), read(frame.to_parquet())):
        assert labels(table, "month") == ["2011-09", "2011-10"]
        assert values(table, "time") == [1.5, None]
        assert labels(table, "0") == ["0.1", "1.234"]


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("1,2.5,a\n3,4.5,b\n", ["1", "2", "3"], 2),
        ("1,,\n3,4.5,6\n7,8,9\n", ["1", "2", "3"], 3),
        ("?,a\n2,b\n3,c\n", ["1", "2"], 3),
        ("# Rain, daily\nx,y\n1,2\n# gap\n3,4\n\x1a", ["x", "y"], 2),
        ("1,5;2,5\n3,5;4,5\n", ["1", "2"], 2),
        ("red,big\nblue,big\nred,small\n", ["1", "2"], 3),
        ("colour,size\nblue,big\nred,small\n", ["colour", "size"], 2),
        (",size\nblue,big\nred,small\n", ["column 1", "size"], 2),
        ("Shirts\ncolour,size\nblue,big\n", ["colour", "size"], 1),
        ("By,Ann\nRows,2\n\nx,y\n1,2\n3,4\n", ["x", "y"], 2),
        ("0,1,2\n0.5,3,4\n1.5,2,9\n", ["0", "1", "2"], 2),
        ("0,1\n1,1\n1,0\n", ["1", "2"], 3),
        ("land,2019,2020\nPeru,5,7\nChad,4,1\n", ["land", "2019", "2020"], 2),
        ("price\n1,5\n2,25\n", ["price"], 2),
        ("city\nNew York\nSan José\n", ["city"], 2),
        ('"first\nname",x\na,1\nb,2\n', ["first name", "x"], 2),
    ],
)
def test_the_header_is_found(read, text, names, rows):
    table = read(text)
    assert (table.names, len(table)) == (names, rows)


def test_flags_settle_the_layout(read):
    assert read("400,410\n1,2\n", header=1).names == ["400", "410"]
    assert values(read("a,b\nc,d\n", header=0), "1") == ["a", "c"]
    assert contents(read('x,"y\n' * 150 + saved(), header=151)) == CLEAN
    assert contents(read(saved(delimiter="~"), delimiter="~")) == CLEAN
    assert contents(read(saved().encode("utf-8-sig"), encoding="UTF8")) == CLEAN
    assert contents(read(saved().encode("utf-16-be"), encoding="utf-16-be")) == CLEAN
    assert labels(read("x,y\nОмск,1\n".encode("cp1251"), encoding="cp1251"), "x") == ["Омск"]
    assert Format(delimiter="tab") == Format(delimiter="\\t") == Format(delimiter="\t")
    book = workbook(one=[["a", "b"], [1, 2]], two=[["c", "d"], NAMES, *ROWS])
    with pytest.raises(ValueError, match=r"'one', 'two'.*--sheet"):
        read(book)
    assert contents(read(book, sheet="TWO", header=2)) == contents(read(book, sheet="2")) == CLEAN


@pytest.mark.parametrize(
    ("text", "flag", "readings"),
    [
        ("x;y\n1.234;a\n5;b\n", "decimal", {".": 1.234, ",": 1234}),
        ('x,y\n"1,234",a\n5,b\n', "decimal", {".": 1234, ",": 1.234}),
        ("x;y\n1.234;0.5\n2,5;1.5\n", "decimal", {".": 1.234, ",": 1234}),
        ("x,y\n01/02/1970,a\n03/04/1970,b\n", "dates", {"dmy": 31, "mdy": 1}),
    ],
)
def test_an_ambiguous_value_names_its_flag(read, text, flag, readings):
    table = read(text)
    values(table, "y")
    for ask in (table.numbers, table.categories):
        with pytest.raises(ValueError, match=f"'x' has '.*' in row 2.*--{flag}"):
            ask("x")
    for choice, value in readings.items():
        assert read(text, **{flag: choice}).numbers("x")[0] == value


def test_other_cells_settle_an_ambiguous_value(read):
    assert values(read("x,y\n1.234,1\n"), "x") == [1.234]
    assert values(read("x;y\n1.234;0,5\n"), "x") == [1234]
    assert values(read("x;y\n1.234;0.5\n"), "x") == [1.234]
    assert values(read("x,y\n01/02/1970,1/13/1970\n"), "x") == [1]
    assert values(read(workbook(data=[["x"], [1.234], ["2,5"], ["1.000,5"]])), "x") == [1.234, 2.5, 1000.5]


def test_blocks_of_a_long_file_agree(read, monkeypatch):
    monkeypatch.setattr("cl_theory._tables.delimited._BLOCK", 1)
    rows = [["007", "12", "a\nb" if 1000 < i < 3000 else "c", "0,5"] for i in range(4000)]
    text = saved([["code", "n", "note", "f"], *rows, ["A1", "1.234", "c", "NA"]], delimiter=";")
    table = read(text)
    assert table.categories("code").levels == ["7", "A1"]
    assert values(table, "n") == [12] * 4000 + [1234]
    assert values(table, "f") == [0.5] * 4000 + [None]
    assert labels(table, "note").count("a\nb") == 1999
    assert table.as_written()["code"][0] == "007"
    with pytest.raises(ValueError, match="'A1' in row 6001"):
        table.kind("code")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "12 kg"], "'12 kg' in row 3.*--categorical x"),
        (["2024-01-31", "2024-02-30", "2024-03-01"], "'2024-02-30' in row 2.*dates"),
        ([f"{n} kg" for n in range(20)], "unit.*--categorical x"),
        ([1.0, np.inf], "'inf' in row 2"),
        (["1", "1e999"], "'1e999' in row 2"),
        (["a", "b", "1"], "'a' in row 1"),
        (["$1", "€2"], "one currency"),
        (["13/01/2024", "01/13/2024", "01/02/2024"], "other way round"),
    ],
)
def test_a_cell_that_is_no_number_is_named(cells, message):
    with pytest.raises(ValueError, match=message):
        column(*cells).numbers("x")


@pytest.mark.parametrize(
    ("cells", "levels", "ordered"),
    [
        ([10, "9", 1.0, "1,0", "01", None], ["1", "9", "10"], True),
        (["A", 1.0, "2,50", "31/01/2024", "None"], ["1", "2.5", "2024-01-31", "A", "None"], False),
        (["site 10", " site 2 ", "Site 3"], ["site 2", "Site 3", "site 10"], False),
        (["Feb 2011", "2010-12", "January 2011"], ["2010-12", "2011-01", "2011-02"], True),
        (["March", "Jan", "february"], ["Jan", "february", "March"], True),
        (["1/31/2024 1:30 PM", "2024-01-31T00:00Z"], ["2024-01-31", "2024-01-31T13:30:00"], True),
        ([True, "TRUE", "False"], ["false", "true"], False),
        (["1.1%", 0.011, "−5"], ["-5", "0.011"], True),
        ([None, "NA"], [], False),
    ],
)
def test_levels_have_one_spelling_and_their_own_order(cells, levels, ordered):
    categories = column(*cells).categories("x")
    assert (categories.levels, categories.ordered) == (levels, ordered)
    assert categories.codes.dtype == np.int32


def test_long_codes_stay_apart(read):
    codes = [2**60, 2**60 + 1]
    frame = pd.DataFrame({"x": pd.array([*codes, None], "Int64"), "y": 1})
    for content in (frame.to_csv(index=False), frame.to_parquet(), None):
        table = read(content) if content else Table.from_frame(frame)
        assert labels(table, "x") == [*map(str, codes), None]
        assert str(codes[1]).encode() in to_csv(table.as_written())


def test_a_table_outlasts_a_change_to_its_file(read):
    table = read("a\n01\n")
    read("a\n22\n")
    assert table.as_written()["a"].tolist() == ["01"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_the_encoding_is_told_from_the_whole_file(read, monkeypatch, encoding, end):
    monkeypatch.setattr("cl_theory._tables.read._PIECE", 7)
    words = ["plain"] * 1000 + ["é€ü" * n for n in range(1, 9)]
    table = read(end.join(["word", *words]).encode(encoding), header=1)
    assert (table.text("word"), table.rows[-1]) == (words, 1009)
    assert len(table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize("delimiter", [",", "\t", "§"])
def test_rows_are_those_of_the_csv_module_wherever_a_block_ends(read, monkeypatch, delimiter):
    monkeypatch.setattr("cl_theory._tables.delimited._BLOCK", 1)
    rng = np.random.default_rng(0)
    words = ["x" + "".join(rng.choice(list('ab ,§\t"\n\n'), 12)) + "y" for _ in range(3000)]
    rows = [[word, i, *[""] * (i % 3)] for i, word in enumerate(words)]
    text = saved([["word", "n"], *rows], delimiter=delimiter)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    starts = [reader.line_num + 1 for _ in reader][:-1]
    table = read(text, delimiter=delimiter)
    assert (table.text("word"), values(table, "n")) == (words, list(range(3000)))
    assert table.rows.tolist() == starts


@given(st.text("é°µ€“”½±ÃÂ\xa0 ,;#-a1", min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_valid_unicode_is_never_taken_for_windows_1252(text, encoding):
    assert _decode(text.encode(encoding), None) == (text, [])


def test_a_cell_may_be_a_long_document(read):
    document = 'A line, with "quotes".\n' * 10_000 + "The end"
    assert read(saved([["text", "y"], [document, 1], ["short", 0]])).text("text") == [document, "short"]


def test_json_lines_keep_what_their_values_mean(read):
    records = [
        {"text": 'two\nlines\u2028and "half" \ud83d', "meta": {"n": 1.234}, "id": 2**60, "tags": ["é"]},
        {"id": 2**60 + 1, "meta": {"n": "2,5", "late": True}, "text": "Total", "x": float("nan")},
    ]
    table = read("\n\n".join(map(json.dumps, records)))
    assert table.names == ["text", "meta.n", "id", "tags", "meta.late", "x"]
    assert table.text("text") == ['two\nlines\u2028and "half" \ufffd', "Total"]
    assert (values(table, "meta.n"), values(table, "x")) == ([1.234, 2.5], [None, None])
    assert (labels(table, "meta.late"), table.text("tags")) == ([None, "true"], ['["é"]', ""])
    assert labels(table, "id") == [str(2**60), str(2**60 + 1)]
    assert table.rows.tolist() == [1, 3]


def test_json_lines_that_are_written_read_back_as_they_were(read):
    for content in LINES, COPIES["clean"], COPIES["parquet"]:
        assert contents(read(to_json_lines(read(content).as_written()))) == CLEAN
    written = to_json_lines(read(LINES).as_written()).splitlines()
    assert list(map(json.loads, written)) == list(map(json.loads, LINES.splitlines()))


def test_names_and_levels_are_found_as_typed(read):
    table = read("Wind Speed,a,A,b,b,day,gap\n1.0,New York,1,1,1,31/01/2024,\n2.5,x,1,1,1,01/02/2024,\n")
    assert [table.find(name) for name in ("windspeed ", "a", "A")] == ["Wind Speed", "a", "A"]
    assert ("B" in table, "c" in table) == (True, False)
    assert (table.kind("gap"), values(table, "gap")) == ("number", [None, None])
    assert [table.level("wind speed", typed) for typed in ("1.00", "2,5")] == ["1", "2.5"]
    assert table.level("a", " new york") == "New York"
    assert table.level("day", "1/2/2024") == "2024-02-01"
    with pytest.raises(ValueError, match="Did you mean 'New York'"):
        table.level("a", "New Yrok")
    with pytest.raises(ValueError, match="Did you mean 'Wind Speed'"):
        table.find("wind sped")
    with pytest.raises(ValueError, match="Columns 4 and 5"):
        table.find("b")
    with pytest.raises(ValueError, match="go by number, 1 to 2"):
        read("1,5\n3,4\n").find("x")


def test_cells_are_given_as_text(read):
    for content in COPIES["clean"], COPIES["excel"], COPIES["parquet"], LINES:
        table = read(content)
        assert table.text("site") == CLEAN["site"][1]
        assert table.text("price") == ["1234.5", "-0.25", "", "1.125"]
        assert table.text("count") == ["1200", "7", "3", "15000"]
    assert column(" a b ", None, "NA", "007").text("x") == ["a b", "", "NA", "007"]


def test_a_typed_number_or_date_is_read_as_the_column_is(read):
    table = read("x;day;word\n0,5;1/13/1970;a\n2;1/14/1970;b\n")
    assert [table.number("x", typed) for typed in ("1.234", "2,5", "2.5", "-1e3")] == [1234, 2.5, 2.5, -1000]
    assert [table.number("day", typed) for typed in ("02/01/1970", "1970-01-03 12:00")] == [31, 2.5]
    for name, typed, remedy in (("x", "1970-01-03", "1234.5"), ("day", "7", "2024-01-31"), ("word", "1", "")):
        with pytest.raises(ValueError, match=f"'{name}' holds.*{remedy}"):
            table.number(name, typed)
    with pytest.raises(ValueError, match="two ways"):
        read("day\n2024-01-31\n").number("day", "01/02/2024")


def test_missing_value_codes_are_blanked(read):
    table = read("a;b;c;d\n-200;-200,0;Unknown;1.234\n-200.0;UNKNOWN;x;-200\n200;2,5;-200;1\n")
    assert [table.blank(name, ["-200", "unknown"]) for name in "abcd"] == [2, 2, 2, 1]
    assert [values(table, name) for name in "abc"] == [
        [None, None, 200],
        [None, None, 2.5],
        [None, "x", None],
    ]
    assert table.as_written()["b"].tolist() == ["-200,0", "UNKNOWN", "2,5"]
    assert (table.blank("a", ["-200"]), table.blank("c", [])) == (0, 0)
    assert column("Not known", "a fine film").blank("x", ["not KNOWN"]) == 1
    frame = pd.DataFrame({"f": np.float32([-9.99, 1]), "i": [2, -1], "t": ["1 Jan 1900", "1970-01-02"]})
    table = Table.from_frame(frame)
    assert [table.blank(name, ["-9.99", "-1", "2.5", "1900-01-01"]) for name in frame] == [1, 1, 1]
    assert [values(table, name) for name in frame] == [[None, 1], [2, None], [None, 1]]


@pytest.mark.parametrize(
    "sentences",
    [
        ['" It opens, and stays open.', "Good.", 'A "fine" film, too.', "Bad."],
        ['"It opens here', "Good, or so.", 'and ends here"', "Bad."],
        ['"Great" is the word, yes.', "Good."],
        ["Good, or so.", "Fine."] * 100 + ['"Late'],
    ],
)
def test_bare_quotes_between_tabs_are_text(read, sentences):
    table = read("".join(f"{sentence}  \t{i % 2}\n" for i, sentence in enumerate(sentences)))
    assert (table.names, table.text("1")) == (["1", "2"], sentences)
    assert read("\n".join(sentences), delimiter="tab", header=0).text("1") == sentences


def test_proper_quotes_between_tabs_are_quotes(read):
    cells = ['"Great" is the word', "two\nlines", "a\ttab", "plain"]
    assert read(saved([["x", "y"], *([cell, 1] for cell in cells)], delimiter="\t")).text("x") == cells
    cells = ['a "b"', "looks\t1\nlike rows", "plain"]
    assert read(saved([["x", "y"], *([cell, 1] for cell in cells)], delimiter="\t")).text("x") == cells


REFUSED = {
    "is empty": b"",
    "file is empty": b"\xef\xbb\xbf",
    "line of over": "a" * (2**24 + 1),
    "Row 3 opens a quote .* not closed": '"a"\t"b"\n"x"\t"y"\n"x"\t"y',
    "no rows of data": "a,b\n",
    "names but no rows": workbook(data=[["a", "b"]]),
    "Row 3 has 3 cells": "a,b\n1,2\n3,4,5\n6,7\n",
    "Row 3 has 2 cells": "a,b,c\n1,2,3\n4,5\n",
    "Row 3 has 1 cell ": "a,b\nx,1\ny\nz,2\n",
    "Row 2 opens a quote": 'a,b\n1,"x\n2,y\n3,"z\n4,w\n',
    "Row 3 opens a quote": 'a,b\n1,x\n2,"y\n',
    "not text": np.random.default_rng(0).bytes(2000),
    "--encoding": b"a,b\n\x81\xff,1\n",
    "--encoding, such as .* utf-16-le": saved().encode("utf-16-le"),
    "nested JSON arrays": "[[1, 2], [3, 4]]",
    "Line 2 is not valid JSON": '[{"a": 1},\n{"a": ]',
    "Line 3 is not valid JSON .Unterminated string": '{"a": 1}\n\n{"a": "cut',
    "Row 2 is not a JSON object": '{"a": 1}\n[1]',
    "line 1 goes on over several lines.*on each line": '{\n  "a": 1\n}',
    "nested too deeply": '{"a": ' + "[" * 100_000,
    "two fields called 'a.b'": '{"a.b": 1, "a": {"b": 2}}',
    r"old \.xls": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500),
    "zip archive": archive(),
    "workbook is damaged": COPIES["excel"][:-100],
    "Parquet file is damaged": COPIES["parquet"][:-100],
    "incomplete gzip": COPIES["gzip"][:-20],
    "10,000 columns": "a," * 10_001,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(read, message, caplog):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message])
    assert not caplog.records


def test_bad_paths_flags_and_sizes_are_refused(read, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="is a folder"):
        read_table(tmp_path)
    with pytest.raises(ValueError, match="no file"):
        read_table(tmp_path / "absent.csv")
    for flag, value in {
        "delimiter": ";;",
        "decimal": ";",
        "encoding": "zip",
        "header": -1,
        "dates": "y",
    }.items():
        with pytest.raises(ValueError, match=f"--{flag}"):
            Format(**{flag: value})
    monkeypatch.setattr("cl_theory._tables.format.MAX_ROWS", 3)
    for content in ("a\n" + "1\n" * 200, COPIES["parquet"], COPIES["excel"], LINES):
        with pytest.raises(ValueError, match="more than 3 rows"):
            read(content)
    monkeypatch.setattr("cl_theory._tables.format.MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="GiB of contents"):
        read(gzip.compress(b"a" * 2000))


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
def test_a_pipe_is_read():
    source, sink = os.pipe()
    with open(sink, "wb") as stream:
        stream.write(saved().encode())
    with open(source, "rb"):
        assert contents(read_table(f"/dev/fd/{source}")) == CLEAN


def test_text_stays_text_in_a_spreadsheet():
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " =1", "-1.5", "-1,5", "é", "a\r=1"]
    expected = [f"'{cell}" for cell in cells[:7]] + cells[7:]
    for dtype in (object, "string", "category"):
        frame = pd.DataFrame({"=name": pd.Series(cells, dtype=dtype), "y": -1.5})
        rows = list(csv.reader(io.StringIO(to_csv(frame).decode(), newline="")))
        assert rows == [["'=name", "y"], *([cell, "-1.5"] for cell in expected)]


WORDS = st.text('abé ,;|\t"\n', max_size=6).map("x{}y".format)
NUMBERS = st.none() | st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**6), 10**6)


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(WORDS, NUMBERS, st.dates()), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "Report\n\n"]),
)
def test_a_saved_table_comes_back(tmp_path_factory, rows, delimiter, mark, encoding, end, title):
    rows = [*rows, ("xy", 0.5, datetime.date(2024, 1, 1))]  # 0.5 shows the decimal mark.
    text = saved(
        [["word", "number", "day"], *rows],
        number=lambda value: str(value).replace(".", mark),
        delimiter=delimiter,
        lineterminator=end,
    )
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    path.write_bytes((title + text).encode(encoding))
    table = read_table(path)
    words, numbers, days = map(list, zip(*rows, strict=True))
    assert labels(table, "word") == words
    assert values(table, "number") == numbers
    assert labels(table, "day") == list(map(str, days))


def test_an_ordered_categorical_keeps_its_order_in_a_frame_and_in_parquet(tmp_path):
    order = ["low", "medium", "unused", "high"]
    levels = pd.Categorical(["high", None, "low", "medium"], order, ordered=True)
    frame = pd.DataFrame({"level": levels, "plain": levels.as_unordered()})
    frame.to_parquet(tmp_path / "a.parquet")
    for table in (Table.from_frame(frame), read_table(tmp_path / "a.parquet")):
        assert (table.ranking("level"), table.ranking("plain")) == (["low", "medium", "high"], None)


def test_printed_cells_cannot_steer_a_terminal():
    frame = pd.DataFrame({"a": ["x\x1b[2J", "y\rz\x9b", "é\t"]})
    assert printable_csv(to_csv(frame)).decode() == 'a\r\nx\ufffd[2J\r\n"y\ufffdz\ufffd"\r\né\t\r\n'
