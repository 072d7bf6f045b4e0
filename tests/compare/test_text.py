"""How sentences become vectors, against sentence-transformers' own results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cl_theory as cl
from cl_theory._compare.data import text
from cl_theory._compare.data.text import Encoder, embed, find_encoder

MINI = "sentence-transformers/all-MiniLM-L6-v2"
OPENING = "The parcel came on a weekday and the box had the usual label on its side. " * 20
LONG = [f"{OPENING}I love it.", f"{OPENING}I hate it."]


@pytest.fixture
def static(needs):
    """Saves a model that averages the vectors of two words. Such a model has no config.json."""
    needs("sentence_transformers")
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    def save(folder, **settings):
        tokenizer = Tokenizer(models.WordLevel({"word": 0, "é": 1}, unk_token="word"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        module = StaticEmbedding(tokenizer, np.eye(2, dtype="f4"))
        SentenceTransformer(modules=[module], **settings).save(str(folder), create_model_card=False)
        return folder

    return save


@given(st.text("ab .\n", max_size=200), st.integers(1, 30))
def test_pieces_fit_and_lose_nothing(whole, limit):
    pieces = text._pieces(whole, lambda piece: len(piece) <= limit)
    assert "".join(pieces) == whole
    assert max(map(len, pieces)) <= limit


@pytest.mark.hub
def test_a_long_text_is_read_to_its_end_unless_the_model_was_trained_otherwise(needs):
    needs("sentence_transformers")
    encoder = find_encoder(MINI)
    model, half = text._model(encoder), len(OPENING) // 2
    vectors = embed(encoder, [*LONG, "Short."])
    for whole, vector in zip(LONG, vectors, strict=False):
        mean = np.array([half, len(whole) - half]) @ model.encode([whole[:half], whole[half:]])
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)
    np.testing.assert_allclose(vectors[2], model.encode("Short."), atol=1e-5)
    assert np.abs(vectors[0] - vectors[1]).max() > 1e-3

    stored = cl.Model.load(Path(__file__).parents[1] / "stored/v2/text.json")._columns.encoder
    released = stored._replace(revision=encoder.revision)
    np.testing.assert_allclose(embed(released, LONG), model.encode(LONG), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "prompt"),
    [
        ("multilingual-e5-large", {}, "query: "),
        ("e5-small-v2", {"prompts": {"query": "query: ", "passage": "passage: "}}, "query: "),
        ("multilingual-e5-large-instruct", {}, ""),
        ("nomic-embed-text-v1.5", {"prompts": {"query": "", "document": ""}}, "classification: "),
        ("own", {"prompts": {"query": "Search: ", "document": "Text: "}}, "Text: "),
        ("own", {"prompts": {"Classification": "Sort: ", "document": "Text: "}}, "Sort: "),
        ("own", {"prompts": {"classification": "Sort: ", "a": "A: "}, "default_prompt_name": "a"}, "A: "),
    ],
)
def test_an_encoder_gets_its_own_prompt(tmp_path, name, settings, prompt):
    (tmp_path / name).mkdir()
    (tmp_path / name / "config_sentence_transformers.json").write_text(json.dumps(settings))
    assert find_encoder(tmp_path / name).prompt == prompt


def test_the_prompt_is_used_and_a_model_that_records_none_goes_without(static, tmp_path):
    encoder = find_encoder(static(tmp_path / "own", prompts={"classification": "é "}))
    assert embed(encoder, ["word"]).tolist() == [[0.5, 0.5]]
    assert embed(Encoder(*encoder[:2]), ["word"]).tolist() == [[1, 0]]


def test_an_accent_is_the_same_however_it_was_saved(static, tmp_path):
    assert embed(find_encoder(static(tmp_path / "own")), ["é", "e\u0301"]).tolist() == [[0, 1]] * 2


def test_a_hub_model_is_found_without_a_config_and_not_taken_for_a_folder(static, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--own--static", "c" * 40
    static(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    encoder = find_encoder("own/static")
    assert encoder.revision == commit
    monkeypatch.chdir(tmp_path)
    static(Path("own/static"), truncate_dim=1)
    assert embed(encoder, ["word"]).tolist() == [[1, 0]]


def test_a_folders_digest_follows_the_model_and_not_hidden_files(static, tmp_path):
    folder = static(tmp_path / ".models/own")
    (folder / ".cache").mkdir()
    (folder / ".cache/notes.json").write_text("{}")
    encoder, released = find_encoder(folder), Encoder(str(folder), text._digest(folder, hidden=True))
    assert embed(released, ["word"]).tolist() == [[1, 0]]
    shutil.rmtree(folder / ".cache")
    assert find_encoder(folder) == encoder
    static(folder, prompts={"other": "prompt "})
    with pytest.raises(ValueError, match="has changed"):
        embed(encoder, ["word"])
