"""A source's tokens, kept in the user's cache and read from there without being held in memory."""

import contextlib
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import filelock
import numpy as np
import platformdirs

from cl_theory._runtime.files import writable_folder
from cl_theory.models._language.tokenizer import Encoded, Tokenizer
from cl_theory.models._language.transformer import SCORED
from cl_theory.tasks._text.documents import Document, Reading, TextSource, documents, listed, path_of

CACHE = "tokens-v1"  # The name holds the format's version.
# For each document: where its tokens lie, how many are scored and their bytes, and the hash of its text.
INDEX = np.dtype(
    [(name, "<i8") for name in ("start", "length", "scored", "bytes")] + [("hash", "<u8"), ("score", "<f8")]
)
_BATCH_CHARACTERS = 1 << 18


class Corpus(NamedTuple):
    """All the documents' tokens end to end, with each one's flags."""

    folder: Path
    tokens: np.ndarray
    flags: np.ndarray
    documents: np.ndarray
    notes: list[str]


def corpus_of(source: TextSource, reading: Reading, tokenizer: Tokenizer, vocabulary: int) -> Corpus:
    if (path := path_of(source)) is None:
        source = listed(source)
        content = hashlib.sha256(json.dumps(source, default=_plain).encode())
    else:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256")
    dtype = np.dtype("<u2" if vocabulary <= 2**16 else "<u4")
    content.update(json.dumps([reading, tokenizer.digest, dtype.str, path and path.suffixes[-2:]]).encode())

    def write(folder: Path) -> None:
        notes: list[str] = []
        with opened(folder, "tokens", "flags", "index") as (tokens, flags, index):
            start = 0
            for document, (own, scored) in _tokenised(
                documents(source, reading, tokenizer, notes), tokenizer
            ):
                if own.max() >= vocabulary:
                    raise ValueError(
                        "The model's tokenizer has more tokens than its weights. Use their own pair."
                    )
                if scored.any():
                    tokens.write(own.astype(dtype).tobytes())
                    flags.write((scored * np.uint8(SCORED)).tobytes())
                    index.write(_entry(document, start, scored).tobytes())
                    start += len(own)
        if not start:
            raise ValueError(" ".join(["There is no text in it.", *notes, "Leave it out, or give it some."]))
        (folder / "notes.json").write_text(json.dumps(notes))

    home = platformdirs.user_cache_path("cl-theory") / CACHE / content.hexdigest()[:32]
    folder = cached(home, write, "tokens", "flags", "index", "notes.json")
    tokens, flags = np.memmap(folder / "tokens", dtype, "r"), np.memmap(folder / "flags", np.uint8, "r")
    notes = json.loads((folder / "notes.json").read_bytes())
    return Corpus(folder, np.asarray(tokens), np.asarray(flags), np.fromfile(folder / "index", INDEX), notes)


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)  # An array's repr is shortened.


def cached(folder: Path, write: Callable[[Path], None], *names: str) -> Path:
    """A folder is whole or absent: it is written under another name, and renamed."""

    def is_whole() -> bool:
        return all((folder / name).exists() for name in names)

    if is_whole():
        return folder
    partial = writable_folder(folder.parent) / f".{folder.name}.partial"
    try:
        with filelock.FileLock(partial.with_suffix(".lock")):
            if is_whole():  # Another process was quicker.
                return folder
            # A job may have been killed, or a cleaner of caches may have taken some of the files.
            for remains in (partial, folder):
                shutil.rmtree(remains, ignore_errors=True)
            try:
                partial.mkdir()
                write(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise ValueError(
            f"Cannot keep its tokens in {folder.parent}: {error.strerror}. Free some space there, or set "
            "XDG_CACHE_HOME to another folder."
        ) from None
    return folder


@contextlib.contextmanager
def opened(folder: Path, *names: str) -> Iterator[list[IO[bytes]]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context((folder / name).open("wb")) for name in names]


def _tokenised(
    stream: Iterator[Document], tokenizer: Tokenizer
) -> Iterator[tuple[Document, tuple[np.ndarray, np.ndarray]]]:
    for batch in _batches(stream):
        for document, encoded in zip(batch, tokenizer.encode([each.text for each in batch]), strict=True):
            yield document, _framed(document, encoded, tokenizer)


def _batches(stream: Iterable[Document]) -> Iterator[list[Document]]:
    own, sizes = itertools.tee(stream)
    totals = itertools.accumulate(len(each.text) for each in sizes)
    for _, batch in itertools.groupby(
        zip(own, totals, strict=True), lambda pair: pair[1] // _BATCH_CHARACTERS
    ):
        yield [document for document, _ in batch]


def _framed(document: Document, encoded: Encoded, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens between the special ones, and which are scored. A chat template brings its own."""
    scored = np.full(len(encoded.tokens), document.spans is None)
    for start, end in document.spans or ():
        scored |= (encoded.ends > start) & (encoded.ends <= end)
    before = {"chat": [], "answer": tokenizer.before_prompt}.get(document.form, [tokenizer.start])
    after = [tokenizer.end] * (document.form in ("plain", "answer"))
    scored = np.concatenate([np.zeros(len(before), bool), scored, np.ones(len(after), bool)])
    scored[0] = False  # Nothing comes before it to predict it from.
    return np.concatenate([np.array(before, int), encoded.tokens, np.array(after, int)]), scored


def _entry(document: Document, start: int, scored: np.ndarray) -> np.ndarray:
    text = document.text
    size = sum(len(text[first:last].encode()) for first, last in document.spans or [(0, len(text))])
    digest = hashlib.blake2b(" ".join(text.split()).encode(), digest_size=8).digest()
    return np.array((start, len(scored), scored.sum(), size, int.from_bytes(digest), document.score), INDEX)
