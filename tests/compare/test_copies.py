"""Copies of rows, judged against chance."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cl_theory._core.copies import copies_of_test_rows, originals


def coins(rng, rows):
    return rng.integers(2, size=rows)


def one_hot(rng, rows):
    codes = rng.integers(8, size=(rows, 3))
    return np.eye(8)[codes].reshape(rows, -1), codes.sum(axis=1) % 2


def survey(rng, rows):
    """Twelve answers from 1 to 3, which one opinion mostly decides."""
    x = np.digitize(rng.normal(size=(rows, 1)) + 0.5 * rng.normal(size=(rows, 12)), [-0.5, 0.5])
    return x, coins(rng, rows)


def countries(rng, rows):
    return np.random.default_rng(0).normal(size=(100, 10))[rng.integers(100, size=rows)], coins(rng, rows)


def sums(rng, rows):
    x = rng.integers(47, size=(rows, 2))
    return x, x.sum(axis=1) % 47


BY_CHANCE = {
    "three coarse columns": lambda rng, rows: (rng.integers(4, size=(rows, 3)), coins(rng, rows)),
    "one column that fixes the label": lambda rng, rows: (x := rng.integers(10, size=(rows, 1)), x % 2),
    "sparse": lambda rng, rows: (rng.random((rows, 60)) < 0.02, rng.random(rows) < 0.1),
    "one-hot": one_hot,
    "survey": survey,
    "countries": countries,
    "sums": sums,
}
FINE = {
    "numbers": lambda rng, rows: (rng.normal(size=(rows, 2)), coins(rng, rows)),
    "many bits": lambda rng, rows: (rng.integers(2, size=(rows, 60)), coins(rng, rows)),
    "a fine label": lambda rng, rows: (rng.integers(4, size=(rows, 3)), rng.normal(size=rows)),
    "images": lambda rng, rows: (rng.integers(256, size=(rows, 4, 4), dtype="u1"), coins(rng, rows)),
}


@pytest.mark.parametrize("kind", BY_CHANCE)
def test_independent_rows_that_are_equal_are_no_copies(kind):
    equal = called = 0
    for seed, rows in enumerate([200, 1000, 3000] * 3):
        x, y = BY_CHANCE[kind](np.random.default_rng(seed), rows)
        equal += rows - len(np.unique(np.c_[x, y], axis=0))
        called += np.sum(originals(x, y) != np.arange(rows))
        called += copies_of_test_rows(x[100:], y[100:], x[:100], y[:100]).sum()
    assert called < equal / 100


@given(st.sampled_from(list(FINE)), st.integers(0, 10**6), st.integers(10, 30))
def test_exactly_the_copied_rows_are_found(kind, seed, copied):
    x, y = FINE[kind](np.random.default_rng(seed), 200)
    found = copies_of_test_rows(x[30 - copied :].astype("f4"), y[30 - copied :, None], x[:30], y[:30])
    np.testing.assert_array_equal(found, np.arange(170 + copied) < copied)
    rows = np.r_[:200, :copied, :copied]
    np.testing.assert_array_equal(originals(x[rows], y[rows]), rows)


def test_copies_are_found_among_rows_that_chance_repeats():
    x, y = BY_CHANCE["sparse"](np.random.default_rng(0), 1000)
    found, ones = copies_of_test_rows(x, y, x[:300], y[:300]), x.sum(axis=1)
    assert found[:300][ones[:300] > 2].all()
    assert not found[ones == 0].any()


def test_the_same_features_with_other_labels_are_no_copies():
    x, y = FINE["numbers"](rng := np.random.default_rng(0), 200)
    assert not copies_of_test_rows(x, rng.permutation(y), x[:60], y[:60]).any()
    x[::3, 0] = np.nan
    assert copies_of_test_rows(x, None, x[:60], None).sum() == 60
    assert not copies_of_test_rows(x[:, :1], y, x, y).any()


@pytest.mark.parametrize("labelled", [False, True])
def test_windows_of_text_that_recur_are_no_copies_but_a_copied_passage_is(labelled):
    rng = np.random.default_rng(0)
    words = [bytes(rng.integers(97, 123, rng.integers(2, 8), np.uint8)) for _ in range(2000)]

    def windows(count):
        text = b" ".join(words[min(rank, 2000) - 1] for rank in rng.zipf(1.15, 3 * count) if rank <= 2000)
        return np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), 9)

    def copies(train, test):
        parts = [(rows[:, :-1], rows[:, -1]) if labelled else (rows, None) for rows in (train, test)]
        return copies_of_test_rows(*parts[0], *parts[1])

    train, test = windows(2000), windows(1000)
    assert len({*map(bytes, train)} & {*map(bytes, test)}) > 1000
    assert not copies(train, test).any()
    assert copies(np.vstack([train, test]), test)[len(train) :].mean() > 0.5
