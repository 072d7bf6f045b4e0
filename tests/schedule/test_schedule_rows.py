import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import cl_theory as cl


@st.composite
def schedules(draw):
    sizes = draw(st.lists(st.integers(1, 70), min_size=1, max_size=6))
    stage = st.lists(st.integers(0, 30), min_size=len(sizes), max_size=len(sizes)).filter(any)
    weights = np.array(draw(st.lists(stage, min_size=1, max_size=4))) ** 2
    return cl.Schedule(
        {f"source {i}": size for i, size in enumerate(sizes)},
        weights / weights.sum(axis=1, keepdims=True),
        [draw(st.integers(1, 40)) for _ in weights],
        draw(st.sampled_from([1, 2, 7, 12, 600])),  # The largest takes several blocks.
    )


@settings(max_examples=40)
@given(schedules())
def test_each_batch_and_each_stage_hold_the_shares_to_within_rounding(schedule):
    source, row = schedule.rows(0)
    assert source.shape == row.shape == (sum(schedule.steps), schedule.batch_size)
    held = (source[..., None] == np.arange(len(schedule.sources))).sum(axis=1)
    stages = np.split(held, np.cumsum(schedule.steps)[:-1])
    for stage, shares, counts in zip(stages, np.array(schedule.shares), schedule.counts, strict=True):
        assert np.abs(stage - shares * schedule.batch_size).max() < 1 - 1e-9
        assert np.abs(stage.sum(axis=0) - shares * schedule.batch_size * len(stage)).max() < 1 - 1e-9
        np.testing.assert_array_equal(stage.sum(axis=0), counts)


@given(schedules(), st.integers(0, 2**64 - 1))
def test_an_epoch_has_each_row_once_even_across_stages(schedule, seed):
    source, row = schedule.rows(seed)
    for i, size in enumerate(schedule.sources.values()):
        drawn = row[source == i].tolist()
        for at in range(0, len(drawn), size):
            epoch = drawn[at : at + size]
            assert len(set(epoch) & set(range(size))) == len(epoch)


@settings(max_examples=40)
@given(schedules(), st.data())
def test_any_range_and_any_ranks_give_that_part_of_the_whole(schedule, data):
    start, stop = sorted(data.draw(st.integers(0, schedule.updates)) for _ in range(2))
    world = data.draw(st.sampled_from([n for n in (1, 2, 3, 7) if schedule.batch_size % n == 0]))
    parts = [schedule.rows(3, start=start, stop=stop, rank=rank, world_size=world) for rank in range(world)]
    np.testing.assert_array_equal(np.concatenate(parts, axis=2), np.array(schedule.rows(3))[:, start:stop])


@pytest.mark.parametrize("steps", [1000, 2310, 4096, 30_030])
def test_rare_sources_are_spread_over_the_stage(steps):
    shares = np.array([0.003, 0.31, 0.04, 0.647])
    source, _ = cl.Schedule(dict.fromkeys("abcd", 99), [shares], steps, 1).rows(0)
    ahead = np.cumsum(source == np.arange(4), axis=0) - np.arange(1, steps + 1)[:, None] * shares
    assert np.abs(ahead).max() < 6  # Independent draws would stray by 15 to 80 rows.


@pytest.mark.parametrize("size", [2, 3, 5, 16, 37])
def test_any_row_is_as_likely_as_another_at_each_place_and_after_each_row(size):
    _, epochs = cl.Schedule({"a": size}, [[1]], 4000, size).rows(0)
    assert stats.chisquare(np.bincount(epochs[:, -1], minlength=size)).pvalue > 1e-3
    pairs = np.bincount(epochs[:, 0] * size + epochs[:, 1], minlength=size**2).reshape(size, size)
    assert stats.chisquare(pairs[~np.eye(size, dtype=bool)]).pvalue > 1e-3


def test_seeds_and_sources_are_shuffled_apart_and_no_rank_favours_a_source():
    schedule = cl.Schedule({"a": 4000, "b": 4000}, [[0.5, 0.5]], 1000, 8)
    orders = [row[source == i] for source, row in map(schedule.rows, (0, 1)) for i in (0, 1)]
    assert np.abs(np.corrcoef([*orders, np.arange(4000)]) - np.eye(5)).max() < 0.06
    np.testing.assert_allclose(schedule.rows(0)[0].mean(axis=0), 0.5, atol=0.06)


def test_a_late_update_of_a_huge_run_takes_little_memory_and_carries_on_its_epoch():
    schedule = cl.Schedule({"web": 10**13, "maths": 4000}, [[0.9, 0.1], [0.6, 0.4]], [10**7, 10**11], 1024)
    tracemalloc.start()
    source, row = schedule.rows(0, start=10**7, stop=10**7 + 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    # The first stage drew 1,024,000,000 rows of maths, which is a whole number of epochs.
    np.testing.assert_array_equal(np.sort(row[source == 1][:4000]), np.arange(4000))
    assert stats.kstest(row[source == 0] / 10**13, "uniform").pvalue > 1e-3
    end = schedule.updates
    np.testing.assert_array_equal(
        schedule.rows(0, start=end - 3), np.array(schedule.rows(0, start=end - 9))[:, 6:]
    )
    with pytest.raises(ValueError, match="fewer updates with start and stop"):
        schedule.rows(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "seed must be a whole number"),
        ({"start": 6}, "start must be a whole number from 0 to 5"),
        ({"start": 3, "stop": 2}, "stop must be a whole number from 3 to 5"),
        ({"rank": 2, "world_size": 2}, "rank must be a whole number from 0 to 1"),
        ({"world_size": 3}, "multiple of world_size"),
    ],
)
def test_a_part_that_does_not_exist_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cl.Schedule({"a": 9}, [[1]], 5, 4).rows(**options)


def test_a_schedule_needs_no_framework():
    program = (
        "import sys, cl_theory as cl; s = cl.Schedule({'a': 9}, [[1]], 5, 4); s.rows(0); s.controls();"
        "assert not {'jax', 'torch', 'grain', 'datasets', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
