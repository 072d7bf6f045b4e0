"""`Text`: what is read, scored and held out."""

import gzip
import json
import os
import warnings

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import scored

import cl_theory as cl
from cl_theory.design._pilot import for_validation
from cl_theory.tasks._rows import HostRows
from cl_theory.tasks._text import corpus, packing, task

MODEL, RNG = cl.models.byte_model(16), np.random.default_rng(0)
LINES = ["".join(RNG.choice(list("abcdefgé "), 50)) + "." for _ in range(300)]
PROSE = "\n".join(LINES) + "\n"


def text(source, context=32, **options):
    return cl.tasks.Text(source, MODEL, context, **options)


def same(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, (one.train, one.test), (other.train, other.test)))


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@given(
    st.lists(
        st.tuples(st.text("QRß", max_size=30), st.text("abé", min_size=1, max_size=30)),
        min_size=2,
        max_size=8,
    ),
    st.integers(2, 24),
)
def test_every_answer_is_scored_once_and_whole_after_the_text_before_it(pairs, context):
    records = [{"q": question, "a": answer} for question, answer in pairs]
    rows = text(records[:1], context, field="a", prompt="q", test=records).test
    assert scored(rows) == "".join(f"{answer}|" for _, answer in pairs)
    tokens, flags = np.asarray(rows["tokens"]), np.asarray(rows["flags"])
    assert not (flags & 3 == 3).any()  # Nothing is scored at the start of a window.
    documents = "".join(
        f"\0{question}{chr(10) * bool(question)}{answer}\0" for question, answer in pairs
    ).encode()
    for row, place in np.argwhere(flags & 1):
        start = np.flatnonzero(flags[row, :place] & 2)[-1]
        assert bytes((tokens[row, start : place + 1] % 256).astype(np.uint8)) in documents


def test_a_file_is_held_out_in_scattered_blocks_and_nothing_is_lost(file):
    found = text(file("a.txt", PROSE))
    train, test = (scored(rows).splitlines() for rows in (found.train, found.test))
    assert sorted(train + test) == sorted(LINES)
    assert 0.15 < len(test) / 300 < 0.25
    assert np.ptp([LINES.index(line) for line in test]) > 150
    assert (found.bytes_per_token, found.notes) == (1, ())
    assert found.text(0) in PROSE


@pytest.mark.parametrize(
    "content",
    [
        PROSE.replace("\n", "\r\n").encode("utf-8-sig"),
        PROSE.replace("\n", "\r").encode("cp1252"),
        PROSE.encode("utf-16"),
        gzip.compress(PROSE.encode()),
    ],
    ids=range(4),
)
def test_a_file_as_people_save_it_gives_the_clean_files_rows(file, content):
    assert same(text(file("saved.txt", content)), text(file("clean.txt", PROSE)))


def test_strings_json_lines_and_parquet_give_the_same_rows_in_any_order(file, tmp_path):
    pd.DataFrame({"body": [*LINES[::-1], None]}).to_parquet(tmp_path / "a.parquet")
    lines = file("a.jsonl", "\n".join(json.dumps({"text": line}) for line in LINES))
    assert same(text(LINES), text(lines))
    assert same(text(LINES), parquet := text(tmp_path / "a.parquet", field="body"))
    assert parquet.notes == ("Left out 1 record with no text to score.",)


def test_copies_of_held_out_text_are_kept_out_of_every_source():
    target = text([*LINES, *LINES[:100]])
    held = scored(target.test).split("|")[:-1]
    assert not set(held) & set(scored(target.train).split("|"))
    sources = [text(LINES, seed=1), text([line[::-1] for line in LINES])]
    with pytest.warns(UserWarning, match="copies of the target's test rows"):
        copied, other, _ = cl.Curriculum(map(cl.Stage, [*sources, target]))
    assert not any(line in scored(copied.task.train) for line in held)
    assert copied.n > sources[0].rows / 2
    assert other.n == sources[1].rows


def test_a_held_out_passage_is_found_wherever_it_begins(file):
    target, source = text(file("a.txt", PROSE)), text(file("b.txt", "Preface. " * 13 + PROSE), seed=3)
    held = scored(target.test).splitlines()

    def leaked(task):
        tokens = np.asarray(task.train["tokens"], np.uint8).tobytes()
        return sum(line[20:32].encode() in tokens for line in held)

    with pytest.warns(UserWarning, match="copies"):
        kept = cl.Curriculum(map(cl.Stage, [source, target])).stages[0].task
    assert leaked(kept) <= leaked(source) / 10 > 1


def test_validation_holds_out_whole_documents():
    (stage,) = for_validation(cl.Curriculum([cl.Stage(text(LINES))]), turn=1)
    tokens = np.asarray(stage.task.test["tokens"], np.uint8).tobytes()
    assert sum(line[:12].encode() in tokens or line[-12:].encode() in tokens for line in LINES) < 0.35 * 240


def test_tokens_are_cached_and_a_large_corpus_trains_from_the_disk(file, monkeypatch):
    path, solver = file("a.txt", PROSE), cl.Descent(optax.sgd(0.1), 2, batch_size=2)
    small = text(path)
    monkeypatch.setattr(corpus, "documents", lambda *_: pytest.fail("It read the text again."))
    monkeypatch.setattr(packing, "_IN_MEMORY", 0)
    large = text(path)
    assert isinstance(large.train, HostRows)
    assert large.text(5) == small.text(5)
    assert cl.run(cl.Curriculum([cl.Stage(large)]), jax.random.key(0), solver).anchor_distance > 0


def test_a_difficulty_cuts_the_training_documents_into_levels(monkeypatch):
    records = [{"text": line[: 10 + n % 30], "grade": -(n % 30)} for n, line in enumerate(LINES)]
    whole = text(records)

    def lengths(by):
        parts = cl.tasks.Text.by_difficulty(records, MODEL, 32, by=by)
        documents = [scored(part.train).split("|")[:-1] for part in parts]
        assert sorted(np.concatenate(documents)) == sorted(scored(whole.train).split("|")[:-1])
        return [np.mean(list(map(len, own))) for own in documents]

    assert np.diff(lengths("length")).min() > 5 > -5 > np.diff(lengths("grade")).max()


def test_documents_are_ranked_by_their_own_loss(tmp_path):
    rng = np.random.default_rng(0)
    MODEL.save(
        jax.tree.map(lambda w: rng.normal(size=w.shape) / 2, jax.eval_shape(MODEL.init, jax.random.key(0))),
        tmp_path,
    )
    model, lines = cl.models.pretrained(tmp_path), ["abc", "defghij", "kl", "mnopq", "rstuvwx", "yz"]
    own = task._read(lines, model, 16, task.Reading())
    tokens = np.array([np.resize([256, *line.encode(), 256], 9) for line in lines])
    losses = optax.softmax_cross_entropy_with_integer_labels(
        model.logits(model.base, tokens[:, :-1]), tokens[:, 1:]
    )
    expected = [np.mean(np.asarray(each)[: len(line) + 1]) for each, line in zip(losses, lines, strict=True)]
    np.testing.assert_allclose(task._losses(model, own, np.arange(6), 16), expected, rtol=1e-4)


def test_a_full_disk_is_named_and_leaves_no_half_of_a_cache(monkeypatch, tmp_path):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(corpus, "_entry", full)
        with pytest.raises(ValueError, match=r"No space left.*XDG_CACHE_HOME"):
            text(LINES)
    assert not list((tmp_path / "cache").glob("*/*/*/"))


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "", {}, r"a\.txt.*no text"),
        ("a.txt", " \n", {}, "no text"),
        ("a.txt", "Short.", {}, r"a\.txt.*too short"),
        ("a.txt", b"\x81\x00\x00\x00" * 9, {}, "--encoding"),
        ("a.txt", PROSE, {"encoding": "klingon"}, "no encoding"),
        ("a.txt", PROSE, {"context": 10**6}, "context"),
        ("a.txt", "año año ñ".encode()[:-1], {}, "middle of a character"),
        ("a.csv", "a,b", {}, "Save it as"),
        ("a.jsonl", '{"answer": "a"}', {"field": "anser"}, "Did you mean 'answer'"),
        ("a.jsonl", '{"answer": "a"}', {}, "'answer'. Name one with --field"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', {}, "Line 2 is not valid JSON"),
        ("a.jsonl", '{"messages": [{"from": "gpt"}]}', {}, 'needs a "role"'),
        ("a.parquet", "PAR1", {}, "damaged"),
    ],
    ids=range(13),
)
def test_bad_input_names_its_cause(file, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        text(file(name, content), **options)


def kept_rows(*tasks):
    with warnings.catch_warnings(action="ignore"):
        return [stage.task.train for stage in cl.Curriculum(map(cl.Stage, tasks))]


@pytest.mark.parametrize("context", [8, 16, 32, 128])
def test_a_short_answer_to_a_long_question_is_kept_out_whatever_its_white_space(context):
    records = [{"q": line, "a": f"<{n}>"} for n, line in enumerate(LINES[:60])]
    target = text(records[:30], context, field="a", prompt="q")
    source = text(records, context, field="a", prompt="q", held_out=0)
    held = set(scored(target.test).split("|")[:-1])
    left = set(scored(kept_rows(source, target)[0]).split("|"))
    assert (len(held), held & left) == (6, set())
    assert len(left) > 40
    short = [f"doc {n:04}" for n in range(100)]
    target, source = text(short, 9), text([f"{each}\n" for each in short], 16, held_out=0)
    assert not set(scored(target.test).split("|")[:-1]) & set(
        scored(kept_rows(source, target)[0]).split("\n|")
    )


def test_an_instruction_that_every_document_has_is_no_copy():
    target = text([f"{LINES[0]} {LINES[1]} {line}" for line in LINES[2:100]], 256)
    assert len(kept_rows(target)[0]["tokens"]) == target.rows


def test_a_test_that_is_mostly_training_text_is_still_kept_out():
    target = text(LINES[:60], 70, test=LINES[45:65])
    assert sorted(scored(kept_rows(target)[0]).split("|")[:-1]) == sorted(LINES[:45])


def test_the_short_blocks_of_a_small_file_are_found_inside_longer_ones(file):
    lines = [line + line[:14][::-1] for line in LINES]
    target, source = (
        text(file("a.txt", "\n".join(lines[:40]))),
        text(file("b.txt", "\n".join(lines)), held_out=0),
    )
    left = scored(kept_rows(source, target)[0])
    assert not any(line[20:40] in left for line in scored(target.test).splitlines())


def test_frames_bytes_gaps_and_prompts_of_every_kind_are_read_as_meant(file):
    def read(*records, **options):
        return text(list(records), 64, held_out=0, **options)

    frame = pd.DataFrame({"text": [*LINES, np.nan]})
    assert same(text(frame), text(LINES))
    assert same(text(file("train", frame.to_json(orient="records", lines=True))), text(LINES))
    assert scored(read({"text": "é\na".encode()}, {"text": None}).train) == "é\na|"
    assert read({"prompt": 0, "completion": "a"}, field="completion").text(0) == "0\na"
    turn = np.array([{"role": "assistant", "content": None, "tool_calls": ["f"]}])
    chat = read({"prompt": "Q", "completion": turn})
    assert (chat.text(0), scored(chat.train)) == ('user: Q\nassistant: ["f"]', '["f"]\n')
    for source, message in [({"text": LINES}, "dictionary"), ([str(file("a.txt", PROSE))], "names of files")]:
        with pytest.raises(ValueError, match=message):
            text(source)
    with pytest.raises(ValueError, match="blocks of one length"):
        cl.tasks.Text.by_difficulty(file("a.txt", PROSE), MODEL)


def test_a_cache_that_has_lost_a_file_is_made_again(tmp_path):
    whole = text(LINES)
    next(tmp_path.rglob("index")).unlink()
    assert same(text(LINES), whole)


@pytest.mark.parametrize("turn", range(4))
def test_validation_scores_no_document_that_is_partly_trained_on(turn):
    found = text(LINES[:60], 16)
    reduced = for_validation(cl.Curriculum([cl.Stage(found)]), turn).stages[0].task
    *documents, rest = scored(reduced.test).split("|")
    assert not rest
    assert len(documents) > 8
    assert set(documents) <= set(LINES)


def test_what_a_killed_job_left_in_the_cache_is_cleared(tmp_path):
    (remains := tmp_path / ".name.partial").mkdir()
    (remains / "half").touch()
    folder = corpus.cached(tmp_path / "name", lambda folder: (folder / "whole").touch(), "whole")
    assert ([path.name for path in folder.iterdir()], remains.exists()) == (["whole"], False)


def test_a_nested_field_is_named_with_a_dot():
    records = [{"reply": {"text": line}} for line in LINES]
    assert same(text(records, field="reply.text"), text(LINES))
    with pytest.raises(ValueError, match=r"--field reply\.text"):
        text(records, field="reply")


def test_a_folder_a_device_and_an_object_over_several_lines_are_named(file, tmp_path):
    pretty = file("a.json", json.dumps({"text": "a"}, indent=1))
    for source, cause in {tmp_path: "is a folder", os.devnull: "a pipe or", pretty: "several lines"}.items():
        with pytest.raises(ValueError, match=cause):
            text(source)
