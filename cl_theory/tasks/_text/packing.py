"""Documents packed into rows of one length. No token is scored twice, and none that is scored is left out."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cl_theory.models._language.transformer import FIRST, NEW, SCORED, WINDOW
from cl_theory.tasks._text.corpus import Corpus, cached, opened

_IN_MEMORY = 1 << 25  # Tokens. More stay on disk, and are read a batch at a time.


class Packed(NamedTuple):
    """`split` counts the prompts that some of their answer cannot see whole."""

    rows: dict[str, np.ndarray]
    split: int


def packed(corpus: Corpus, numbers: np.ndarray, context: int) -> Packed:
    """These documents, in this order, as rows of `context` inputs and one last label."""
    width, entries = context + 1, corpus.documents[numbers]

    def write(folder: Path) -> None:
        with opened(folder, "tokens", "flags") as files:
            for row in _rows(corpus, entries, width):
                for file, part in zip(files, row, strict=True):
                    file.write(part.tobytes())

    name = hashlib.sha256(json.dumps(context).encode() + numbers.astype("<i8").tobytes()).hexdigest()[:16]
    folder, dtypes = (
        cached(corpus.folder / name, write, "tokens", "flags"),
        {"tokens": corpus.tokens.dtype, "flags": np.dtype("u1")},
    )
    rows = {name: np.memmap(folder / name, dtype, "r").reshape(-1, width) for name, dtype in dtypes.items()}
    split = int(np.sum((entries["length"] > width) & (entries["scored"] < entries["length"] - 1)))
    small = rows["flags"].size <= _IN_MEMORY
    return Packed({name: np.array(each) if small else each for name, each in rows.items()}, split)


def _rows(corpus: Corpus, entries: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A document that fits in a row is never split. A longer one goes on in the next rows."""
    tokens, flags, filled = np.zeros(width, corpus.tokens.dtype), np.zeros(width, np.uint8), 0
    for first, length, scored in entries[["start", "length", "scored"]].tolist():
        # An answer's later windows see again the half row before them, which may hold its question.
        prompted, done, seen, first_window = scored < length - 1, 0, 0, True
        fresh = length <= width or prompted or width - filled < max(width // 4, 2)
        while done < length:
            if filled and (done or (fresh and length > width - filled)):
                yield tokens, flags
                tokens[:], flags[:], filled = 0, 0, 0
            size = min(width - filled, length - done + seen)
            own = slice(first + done - seen, first + done - seen + size)
            if corpus.flags[own][seen:].any():
                tokens[filled : filled + size] = corpus.tokens[own]
                flags[filled + seen : filled + size] = corpus.flags[own][seen:] & SCORED
                flags[filled + (0 if first_window else seen) : filled + size] |= NEW
                flags[filled] |= WINDOW | FIRST * first_window
                filled, first_window = filled + size, False
            done, seen = done + size - seen, width // 2 if prompted else 1
    yield tokens, flags


def with_whole_documents(rows: dict[str, np.ndarray], next_flags: np.ndarray) -> dict[str, np.ndarray]:
    """Neighbouring rows, no longer scoring a document that begins before them or goes on in the next row.

    If that would leave less than half of them scored, documents are too long for it, and they stay as they
    are.
    """
    flags = np.asarray(rows["flags"])
    documents = np.cumsum(flags & FIRST > 0).reshape(flags.shape)
    cut = (documents == 0) | ((documents == documents[-1, -1]) & (next_flags[0] & FIRST == 0))
    kept = np.where(cut, flags & ~np.uint8(SCORED), flags)
    return rows | {"flags": kept} if 2 * np.sum(kept & SCORED) >= np.sum(flags & SCORED) else rows
