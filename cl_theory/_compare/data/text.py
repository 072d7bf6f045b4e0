"""Sentences as vectors, from a pretrained encoder. Each is embedded once, and kept in the user's cache."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
import re
import sqlite3
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import platformdirs

from cl_theory._runtime.files import writable_folder
from cl_theory._runtime.progress import progress_bar

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

CACHE = "embeddings-v1.sqlite"  # The name holds the format's version.
_BATCH = 256
_SETTINGS = "config_sentence_transformers.json"
_SUFFIXES = (".json", ".txt", ".safetensors", ".bin", ".model")  # Of the files that decide an embedding.
_GAPS = (re.compile(r"[.!?]\s|[\n。]"), re.compile(r"\s"))
# These families were trained with a prefix that their model cards ask for, and their settings leave out.
_PROMPTS = {
    r"\be5-(small|base|large)(?!.*instruct)": "query: ",
    r"\bnomic-embed-text": "classification: ",
}


class Encoder(NamedTuple):
    """A pretrained encoder, and how it reads a text.

    Attributes:
        name: A model of the Hugging Face hub, or the absolute path of a folder.
        revision: The model's commit, or the SHA-256 of the folder's files.
        prompt: What goes before each text. None leaves that to sentence-transformers.
        pieces: Whether a text is read whole: in Unicode's NFC, and in pieces if it is too long. Otherwise
            only its start is read, as it was typed.
    """

    name: str
    revision: str
    # A saved model that records neither was trained with these.
    prompt: str | None = None
    pieces: bool = False


def find_encoder(name: str | os.PathLike[str]) -> Encoder:
    with _fetching(name := os.fspath(name)):
        if (folder := Path(name).expanduser()).is_dir():
            name, revision = str(folder.resolve()), _digest(folder)
            settings = folder / _SETTINGS if (folder / _SETTINGS).is_file() else None
        else:
            from huggingface_hub import hf_hub_download

            # A static model has no config.json, and a plain transformer has no modules.json.
            found = _optional_file(name, "modules.json") or Path(hf_hub_download(name, "config.json"))
            revision = found.parent.name
            settings = _optional_file(name, _SETTINGS, revision)
        prompt = _prompt(name, json.loads(settings.read_bytes()) if settings else {})
    return Encoder(name, revision, prompt, pieces=True)


def embed(encoder: Encoder, texts: Collection[str], progress: bool | None = None) -> np.ndarray:
    """A row for each text. An empty one is missing, and so NaN."""
    keys = {
        text: hashlib.sha256(
            json.dumps([encoder.revision, encoder.prompt, encoder.pieces, text]).encode()
        ).digest()
        for text in [*texts, ""]
    }
    with _cache() as cache:
        found = {
            text: row[0]
            for text, key in keys.items()
            for row in cache.execute("SELECT vector FROM embeddings WHERE key = ?", [key])
        }
        new = sorted(keys.keys() - found.keys(), key=lambda text: (len(text), text))  # For less padding.
        with progress_bar("Embedding", len(new), progress if new else False) as advance:
            for batch in (new[first : first + _BATCH] for first in range(0, len(new), _BATCH)):
                vectors = _encode(encoder, batch).astype("<f4")
                found |= {text: vector.tobytes() for text, vector in zip(batch, vectors, strict=True)}
                with cache:
                    cache.executemany(
                        "INSERT OR IGNORE INTO embeddings VALUES (?, ?)", [(keys[t], found[t]) for t in batch]
                    )
                advance(len(batch))
    matrix = np.stack([np.frombuffer(found[text], "<f4") for text in texts])
    matrix[[not text for text in texts]] = np.nan
    return matrix


def _prompt(name: str, settings: dict) -> str:
    """The prompt for features. A "query" prompt in the settings is usually an instruction to search."""
    prompts = {kind.lower(): prompt for kind, prompt in (settings.get("prompts") or {}).items()}
    choices = [
        prompts.get((settings.get("default_prompt_name") or "").lower()),
        prompts.get("classification"),
        *(prompt for family, prompt in _PROMPTS.items() if re.search(family, name, re.IGNORECASE)),
        prompts.get("document"),
        prompts.get("passage"),
    ]
    return next(filter(None, choices), "")


def _encode(encoder: Encoder, texts: list[str]) -> np.ndarray:
    model = _model(encoder)
    limit = (encoder.pieces and model.max_seq_length) or math.inf

    def fits(text: str) -> bool:
        if limit == math.inf:
            return True
        return len(model.tokenizer(f"{encoder.prompt}{text}", verbose=False)["input_ids"]) <= limit

    if encoder.pieces:  # To a tokenizer of bytes, these would be other words.
        texts = [unicodedata.normalize("NFC", text).replace("\xa0", " ") for text in texts]
    pieces = [_pieces(text, fits) for text in texts]
    flat = list(itertools.chain.from_iterable(pieces))
    vectors = model.encode(flat, prompt=encoder.prompt, show_progress_bar=False)
    by_text = np.split(vectors, np.cumsum(list(map(len, pieces)))[:-1])
    return np.stack([_pooled(own, list(map(len, parts))) for own, parts in zip(by_text, pieces, strict=True)])


def _pieces(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Halves a text until each piece fits: between sentences if it can, or else between words."""
    if len(text) < 2 or fits(text):
        return [text]
    middle, margin = len(text) // 2, len(text) // 4
    for gap in _GAPS:
        if cuts := [found.end() for found in gap.finditer(text, margin, len(text) - margin - 1)]:
            break
    cut = min(cuts, key=lambda place: abs(place - middle), default=middle)
    return _pieces(text[:cut], fits) + _pieces(text[cut:], fits)


def _pooled(vectors: np.ndarray, weights: list[int]) -> np.ndarray:
    """Their mean, as long as they are. A plain mean would be shorter, the longer the text."""
    if len(vectors) == 1:
        return vectors[0]
    mean = np.average(vectors, axis=0, weights=weights)
    return mean * np.average(np.linalg.norm(vectors, axis=1), weights=weights) / (np.linalg.norm(mean) or 1)


@contextlib.contextmanager
def _cache() -> Iterator[sqlite3.Connection]:
    path = writable_folder(platformdirs.user_cache_path("cl-theory")) / CACHE
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS embeddings (key BLOB PRIMARY KEY, vector BLOB)")
            yield cache
    except sqlite3.Error as error:
        raise ValueError(f"Cannot use the cache {path}: {error}. Remove it, and it is made anew.") from None


@functools.lru_cache(maxsize=1)
def _model(encoder: Encoder) -> "SentenceTransformer":
    source, folder = encoder.name, Path(encoder.name)
    # The digest in a model that records no prompt took in hidden files too.
    if folder.is_absolute() and _digest(folder, hidden=encoder.prompt is None) != encoder.revision:
        raise ValueError(
            f"The encoder in {folder} is gone, or has changed since the model was trained. Put it back, or "
            "run the study again."
        )
    with _fetching(encoder.name):
        from huggingface_hub import snapshot_download
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        if not folder.is_absolute() and folder.exists():  # The library would load this namesake instead.
            wanted = [f"*{suffix}" for suffix in _SUFFIXES]
            source = snapshot_download(source, revision=encoder.revision, allow_patterns=wanted)
        return SentenceTransformer(source, revision=None if Path(source).is_absolute() else encoder.revision)


def _optional_file(name: str, file: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except EntryNotFoundError:
        return None


@contextlib.contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ValueError(
            f"Embedding text needs sentence-transformers ({error}). Install cl-theory with its text extra."
        ) from None
    except Exception as error:  # The hub's client and the weights' readers have many kinds of their own.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise ValueError(
            f"Cannot load the encoder {name!r}: {cause}. Give its full name on the Hugging Face hub, "
            "such as sentence-transformers/all-MiniLM-L6-v2, and check the connection; or give a folder."
        ) from None


def _digest(folder: Path, hidden: bool = False) -> str:
    """Hidden files are the bookkeeping of the hub's client, of Git or of an editor, and come and go."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        shown = not any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix in _SUFFIXES and path.is_file() and (shown or hidden):
            with path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
