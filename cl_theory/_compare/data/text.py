"""Sentences as vectors, from a pretrained encoder. Each is embedded once, and kept in the user's cache."""

import contextlib
import functools
import hashlib
import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs

from cl_theory._runtime.files import writable_folder
from cl_theory._runtime.progress import progress_bar

CACHE = "embeddings-v1.sqlite"  # The name holds the format's version.
_BATCH = 256


class Encoder(NamedTuple):
    """A model of the Hugging Face hub and its commit, or a folder and the SHA-256 of its files."""

    name: str
    revision: str


def find_encoder(name: Any) -> Encoder:
    if (folder := Path(name).expanduser()).is_dir():
        return Encoder(str(folder.resolve()), _digest(folder))
    with _fetching(name):
        from huggingface_hub import hf_hub_download

        return Encoder(str(name), Path(hf_hub_download(str(name), "config.json")).parent.name)


def embed(encoder: Encoder, texts: Collection[str], progress: bool | None = None) -> np.ndarray:
    """A row for each text. An empty one is missing, and so NaN."""
    keys = {
        text: hashlib.sha256(f"{encoder.revision}\0{text}".encode(errors="replace")).digest()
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
                vectors = _model(encoder).encode(batch, show_progress_bar=False).astype("<f4")
                found |= {text: vector.tobytes() for text, vector in zip(batch, vectors, strict=True)}
                with cache:
                    cache.executemany(
                        "INSERT OR IGNORE INTO embeddings VALUES (?, ?)", [(keys[t], found[t]) for t in batch]
                    )
                advance(len(batch))
    matrix = np.stack([np.frombuffer(found[text], "<f4") for text in texts])
    matrix[[not text for text in texts]] = np.nan
    return matrix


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
def _model(encoder: Encoder) -> Any:
    folder = Path(encoder.name)
    if folder.is_absolute() and _digest(folder) != encoder.revision:
        raise ValueError(
            f"The encoder in {folder} is gone, or has changed since the model was trained. Put it back, or "
            "run the study again."
        )
    with _fetching(encoder.name):
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        return SentenceTransformer(encoder.name, revision=None if folder.is_absolute() else encoder.revision)


@contextlib.contextmanager
def _fetching(name: Any) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ValueError(
            f"Embedding text needs sentence-transformers ({error}). Install cl-theory with its text extra."
        ) from None
    except Exception as error:  # The hub's client and the weights' readers have many kinds of their own.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise ValueError(
            f"Cannot load the encoder {str(name)!r}: {cause}. Give its full name on the Hugging Face hub, "
            "such as sentence-transformers/all-MiniLM-L6-v2, and check the connection; or give a folder."
        ) from None


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".json", ".txt", ".safetensors", ".bin", ".model") and path.is_file():
            with path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
