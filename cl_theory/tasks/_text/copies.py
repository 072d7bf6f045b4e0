"""Which rows hold a copy of held-out text: a whole document, or a long passage wherever it begins.

Rows lie in their documents' order, so neighbours are read together as one stream of tokens. White space and
the tokens that frame a document are passed over, and a span of the stream is known by a polynomial hash.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from cl_theory.models._language.transformer import FIRST, NEW, SCORED

TextRows = Mapping[str, ArrayLike]
PASSAGE_BYTES = 80  # Shorter phrases recur by chance, and leaving those out would bias the loss on them.
_MOST_DOCUMENTS = 3  # A phrase in more of the target's documents is a form of words, such as an instruction.
_BASE = 0x9E3779B97F4A7C15


class _Stream:
    def __init__(self, rows: TextRows, blank: np.ndarray) -> None:
        flags, tokens = np.asarray(rows["flags"]), np.asarray(rows["tokens"])
        places = np.flatnonzero((flags & NEW > 0) & ~np.isin(tokens, blank))
        self.rows, self.scored = places // flags.shape[1], flags.ravel()[places] & SCORED > 0
        is_first = np.diff(np.cumsum(flags.ravel() & FIRST > 0)[places], prepend=-1) > 0
        self.documents, self.firsts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
        self.ends = np.append(self.firsts, len(places))[1:]
        powers, self._inverses = (
            np.full(len(places), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
        )
        terms = (tokens.ravel()[places].astype(np.uint64) + np.uint64(1)) * powers
        self._sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])

    def hashes(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return (self._sums[ends] - self._sums[starts]) * self._inverses[starts]

    def runs(self, length: int, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts and ends of all spans of so many of these tokens, within one document."""
        totals = np.concatenate([[0], np.cumsum(among)])
        starts = np.flatnonzero(totals[length:] - totals[:-length] == length)
        starts = starts[self.documents[starts] == self.documents[starts + length - 1]]
        return starts, starts + length


def copied_rows(
    blocks: Iterable[TextRows], test: TextRows, train: TextRows, bytes_per_token: float, blank: np.ndarray
) -> np.ndarray:
    """For each row of the blocks, whether it holds a part of such a copy.

    `train` has some of the target's training rows, which help to tell its forms of words.
    """
    half = max(round(PASSAGE_BYTES / bytes_per_token / 2), 4)
    held = _Stream(test, blank)
    starts, ends = held.runs(half, held.scored)
    usual = _among(held.hashes(starts, ends), _usual([held, _Stream(train, blank)], half))
    own = held.scored & ~_covered(starts[usual], ends[usual], len(held.scored))
    # A document that is too short to have a passage is known by half of one.
    short = own & (np.bincount(held.documents, own) < 2 * half)[held.documents]
    whole, passages = np.unique(held.hashes(held.firsts, held.ends)), {2 * half: own, half: short}
    known = {size: np.unique(held.hashes(*held.runs(size, among))) for size, among in passages.items()}

    def copied(block: TextRows) -> np.ndarray:
        stream, found = _Stream(block, blank), np.zeros(len(np.asarray(block["flags"])), bool)
        searches = [(stream.firsts, stream.ends, whole)]
        searches += [(*stream.runs(size, stream.scored), each) for size, each in known.items() if len(each)]
        for starts, ends, hashes in searches:
            hit = _among(stream.hashes(starts, ends), hashes)
            found |= _covered(stream.rows[starts[hit]], stream.rows[ends[hit] - 1] + 1, len(found))
        return found

    return np.concatenate(list(map(copied, blocks)))


def _usual(streams: list[_Stream], length: int) -> np.ndarray:
    """The hashes of the spans that many different documents have."""
    spans, documents = [], []
    for stream in streams:
        starts, ends = stream.runs(length, stream.scored)
        spans.append(stream.hashes(starts, ends))
        documents.append(stream.hashes(stream.firsts, stream.ends)[stream.documents[starts]])
    every = np.concatenate(spans)
    once = np.unique(every * np.uint64(_BASE) + np.concatenate(documents), return_index=True)[1]
    hashes, counts = np.unique(every[once], return_counts=True)
    return hashes[counts > _MOST_DOCUMENTS]


def _among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin` would sort all of a large block."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered[np.searchsorted(ordered, hashes) % len(ordered)] == hashes


def _covered(starts: np.ndarray, ends: np.ndarray, size: int) -> np.ndarray:
    return np.cumsum(np.bincount(starts, minlength=size + 1) - np.bincount(ends, minlength=size + 1))[:-1] > 0
