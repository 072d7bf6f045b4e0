"""Which rows hold a copy of held-out text: a whole document, or a long passage wherever it begins.

Rows lie in their documents' order, so neighbours are read together as one stream of tokens.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cl_theory.models._language.transformer import FIRST, NEW, SCORED

PASSAGE_BYTES = 100  # Shorter phrases recur by chance, and leaving those out would bias the loss on them.
_BASE = 0x9E3779B97F4A7C15


class _Spans(NamedTuple):
    hashes: np.ndarray
    first_rows: np.ndarray
    last_rows: np.ndarray


def copied_rows(
    blocks: Iterable[Mapping[str, ArrayLike]], test: Mapping[str, ArrayLike], bytes_per_token: float
) -> np.ndarray:
    """For each row of the blocks, whether it holds a part of such a copy."""
    passage = max(round(PASSAGE_BYTES / bytes_per_token), 8)
    known, found = np.unique(_spans(test, passage).hashes), []
    for block in blocks:
        spans, size = _spans(block, passage), len(np.asarray(block["flags"])) + 1
        hit = (
            np.append(known, known[:1] if len(known) else 0)[np.searchsorted(known, spans.hashes)]
            == spans.hashes
        )
        begun, ended = (
            np.bincount(each, minlength=size) for each in (spans.first_rows[hit], spans.last_rows[hit] + 1)
        )
        found.append(np.cumsum(begun - ended)[:-1] > 0)
    return np.concatenate(found)


def _spans(rows: Mapping[str, ArrayLike], passage: int) -> _Spans:
    """Every document, and every run of so many scored tokens, each by a polynomial hash."""
    places = np.flatnonzero((all_flags := np.asarray(rows["flags"])) & NEW)
    flags, tokens = all_flags.ravel()[places], np.asarray(rows["tokens"]).ravel()[places].astype(np.uint64)
    powers, inverses = (
        np.full(len(places), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum((tokens + np.uint64(1)) * powers)])
    scored = np.concatenate([[0], np.cumsum(flags & SCORED, dtype=int)])
    runs, firsts = (
        np.flatnonzero(scored[passage:] - scored[:-passage] == passage),
        np.flatnonzero(flags & FIRST),
    )
    # The last document may go on beyond these rows, and its start alone could equal another's.
    whole = len(firsts) - bool(all_flags[-1, -1] & NEW and len(firsts))
    starts = np.concatenate([runs, firsts[:whole]])
    ends = np.concatenate([runs + passage, np.append(firsts[1:], len(places))[:whole]]).astype(int)
    hashes = (sums[ends] - sums[starts]) * inverses[starts]
    return _Spans(hashes, places[starts] // all_flags.shape[1], places[ends - 1] // all_flags.shape[1])
