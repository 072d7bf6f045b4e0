import asyncio
import json

import numpy as np
import pytest

import cl_theory as cl

SCHEDULE = cl.Schedule({"web": 900, "maths": 50}, [[1, 0], [0.75, 0.25], [0.125, 0.875]], [20, 30, 10], 8)


def test_levanters_weights_start_at_each_stage_and_its_blocks_end_there():
    assert json.loads(json.dumps(SCHEDULE.to_levanter())) == {
        "train_weights": [
            [0, {"web": 1, "maths": 0}],
            [20, {"web": 0.75, "maths": 0.25}],
            [50, {"web": 0.125, "maths": 0.875}],
        ],
        "mixture_block_size": 80,
    }
    assert SCHEDULE.replace(steps=1024, batch_size=1024).to_levanter()["mixture_block_size"] == 2**15


def test_a_share_that_levanter_would_round_away_is_named():
    with pytest.warns(UserWarning, match=r"blocks of 8 rows, which leaves \['maths'\]"):
        SCHEDULE.replace(shares=[[0.9, 0.1]] * 3, steps=[101, 100, 100]).to_levanter()


def test_levanter_itself_draws_each_stages_rows():
    # Levanter is in no extra, because it pins older versions of optax and datasets.
    mixture = pytest.importorskip("levanter.data.mixture")
    from levanter.data.dataset import ListAsyncDataset
    from levanter.schedule import BatchSchedule

    settings = SCHEDULE.to_levanter()
    data = mixture.MixtureDataset(
        {name: ListAsyncDataset([i] * size) for i, (name, size) in enumerate(SCHEDULE.sources.items())},
        mixture.rescale_mixture_schedule_for_batch_schedule(settings["train_weights"], BatchSchedule(8)),
        settings["mixture_block_size"],
        key=0,
    )
    stages = np.split(np.array(asyncio.run(data.get_batch(range(480)))), [160, 400])
    assert [np.bincount(stage, minlength=2).tolist() for stage in stages] == [[160, 0], [180, 60], [10, 70]]
