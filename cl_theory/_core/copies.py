"""Which rows are copies of one another, and not merely equal by chance.

With a few coarse columns nearly every row equals another, and that is no leak. So the rows that are equal
are counted against three estimates of how many chance would give, and the largest stands:

- The shares of the features' values multiplied together, each block of columns given the one before.
- The near misses. Where rows are equal by chance, others are equal in all but one part, such as the label.
  This holds however the columns within a part are correlated.
- The near misses at both ends. Short windows of text recur far more often than their letters suggest, but
  then others agree except at the start, or except at the end.

Numbers are compared as float32 holds them, so a change of type hides no copy. Whole numbers are compared
exactly, and NaN equals NaN.
"""

import numpy as np
from numpy.typing import ArrayLike

_PARTS = 4  # The features are hashed in this many blocks of neighbouring columns.
_BLOCK_ENTRIES = 1 << 16
_RARITIES = (0.5, 0.05, 0.005)  # Common rows could hide the copies of rarer ones, so they drop out in turn.
_EXCESS, _LEVEL = 3.0, 1e-4  # Copies outnumber what chance gives by this factor, and at this level.


def copies_of_test_rows(
    x: ArrayLike, y: ArrayLike | None, x_test: ArrayLike, y_test: ArrayLike | None
) -> np.ndarray:
    """For each row of (x, y), whether it is a copy of a test row. Rows without labels pass None."""
    source, test = _hashes(x, y), _hashes(x_test, y_test)
    rows = source.shape[1]
    if len(source) != len(test) or not np.isin(test.sum(axis=0), source.sum(axis=0)).any():
        return np.zeros(rows, bool)
    parts = np.hstack([source, test])
    _, first, kinds = np.unique(parts.sum(axis=0), return_index=True, return_inverse=True)
    in_source, in_test = (np.bincount(each, minlength=len(first)) for each in (kinds[:rows], kinds[rows:]))
    copied = _beyond_chance(
        parts[:, first], in_source + in_test, in_test > 0, in_source > 0, rows / len(kinds)
    )
    return copied[kinds[:rows]]


def originals(x: ArrayLike, y: ArrayLike | None) -> np.ndarray:
    """For each row of one table, the number of the first row that it is a copy of, or else its own."""
    parts = _hashes(x, y)
    _, first, kinds, counts = np.unique(
        parts.sum(axis=0), return_index=True, return_inverse=True, return_counts=True
    )
    own = np.arange(len(kinds))
    if len(first) == len(kinds):
        return own
    # Both rows of a pair could have been the one that is repeated, so each stands for half of the chance.
    copied = _beyond_chance(parts[:, first], counts, counts > 0, counts > 1, 0.5)
    return np.where(copied[kinds], first[kinds], own)


def _beyond_chance(
    parts: np.ndarray, counts: np.ndarray, judged: np.ndarray, repeated: np.ndarray, share: float
) -> np.ndarray:
    """Which of the distinct rows are copied.

    Args:
        parts: Their hashes, (parts, distinct rows), with the label's last.
        counts: How often each occurs.
        judged: Those that might have a copy.
        repeated: Those that have an equal.
        share: The share of all rows among which an equal is sought.
    """
    total, whole = counts.sum(), parts.sum(axis=0)

    def others(hashes: np.ndarray) -> np.ndarray:
        """How many rows share this hash with a row, and yet differ from it."""
        places = np.unique(hashes, return_inverse=True)[1]
        return np.bincount(places, counts)[places] - counts

    # Pairs of blocks as well, since a block may cut through the indicators of one category.
    blocks, pieces = len(parts) - 1, [*parts, *(parts[:-2] + parts[1:-1])]
    in_part, in_rest = [others(piece) for piece in pieces], [others(whole - piece) for piece in pieces]
    # The two rows in question must not vouch for their own values being common.
    shares = (np.maximum(np.array(in_part[:blocks]) + counts - 2, 0) + 0.5) / total
    pairs, other_labels = counts @ (counts - 1.0), in_rest[blocks]
    together = (np.reshape(in_part[blocks + 1 :], shares[1:].shape) - other_labels) / total
    given_last = np.maximum(shares[1:], together / shares[:-1])
    same_label = pairs / (pairs + counts @ other_labels)
    # Copies inflate that share. If the features leave the label open, its count among the other rows caps it.
    cap = in_part[blocks] / (other_labels + counts) + 1 / total if same_label < 0.5 else 1
    by_shares = total * shares[0] * np.minimum(given_last, 1).prod(axis=0) * np.minimum(same_label, cap)

    # Each is the fourth cell of a two-by-two table, from the other three.
    near_misses = [
        part * rest / np.maximum(total - part - rest - counts, 1)
        for part, rest in zip(in_part, in_rest, strict=True)
    ]
    ends = [
        (in_rest[0] > 0, in_rest[last] > 0, others(whole - parts[0] - parts[last]) > 0)
        for last in (blocks - 1, blocks)
        if blocks == _PARTS
    ]

    def by_ends(lone: np.ndarray) -> float:
        """Among rows with no equal whose middle recurs, the fourth cell of such a table again."""
        cells = ([np.sum(lone & each) for each in (a, b, middle & ~a & ~b)] for a, b, middle in ends)
        return max((a * b / max(neither, a, b, 1) for a, b, neither in cells), default=0.0)

    from scipy import special  # Loading it would add a twentieth to every first answer.

    for rarity in _RARITIES:
        rare = judged & (share * by_shares < rarity)
        expected = share * max(
            by_ends(rare & ~repeated), *(each[rare].sum() for each in (by_shares, *near_misses))
        )
        observed = np.sum(rare & repeated)
        if observed > _EXCESS * expected and special.gammainc(observed, expected) < _LEVEL:  # Poisson's tail.
            return rare & repeated
    return np.zeros(len(counts), bool)


def _hashes(x: ArrayLike, y: ArrayLike | None) -> np.ndarray:
    """(parts, rows): a hash of each block of features, and then of the label. Their sum hashes the row."""
    x = np.asarray(x)
    x = x.reshape(len(x), np.prod(x.shape[1:], dtype=int))
    y = np.zeros(len(x)) if y is None else np.asarray(y)
    y = y.reshape(len(y), np.prod(y.shape[1:], dtype=int))
    blocks, width = min(_PARTS, x.shape[1]), x.shape[1] + y.shape[1]
    starts = [*(x.shape[1] * block // blocks for block in range(blocks)), x.shape[1]]
    salts = np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64)
    hashes, step = np.empty((len(starts), len(x)), np.uint64), max(_BLOCK_ENTRIES // width, 1)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        cells = np.hstack([x[rows].astype(float), y[rows].astype(float)])
        with np.errstate(over="ignore"):
            cells = np.where(cells == np.rint(cells), cells, cells.astype(np.float32)) + 0.0  # −0 becomes 0.
        cells[np.isnan(cells)] = np.nan
        bits = cells.view(np.uint64) + salts
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's mixer.
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        hashes[:, rows] = np.add.reduceat(bits ^ (bits >> np.uint64(31)), starts, axis=1).T
    return hashes
