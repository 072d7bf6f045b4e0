import json
import pickle

import numpy as np
import pytest
from commands import invoke
from scipy import stats

import cl_theory as cl

SCHEDULE = cl.Schedule({"web": 40, "code": 20, "maths": 6}, [[0.7, 0.3, 0], [0.2, 0.2, 0.6], [0, 0, 1]], 2, 8)
# Each row holds a number that tells its source and its place there.
IDS = {name: list(range(100 * i, 100 * i + size)) for i, (name, size) in enumerate(SCHEDULE.sources.items())}
PARTS = [{}, {"start": 3, "rank": 1, "world_size": 2}, {"start": 1, "stop": 4}, {"start": 6}]


def expected(schedule=SCHEDULE, seed=1, **part):
    source, row = schedule.rows(seed, **part)
    return 100 * source + row


@pytest.mark.parametrize("part", PARTS)
def test_a_pytorch_loader_gives_the_schedules_batches(needs, part):
    needs("torch")
    from torch.utils.data import ConcatDataset, DataLoader

    data = ConcatDataset(IDS.values())
    loader = DataLoader(data, batch_sampler=SCHEDULE.batch_sampler(data, 1, **part))
    assert len(loader) == len(expected(**part))
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == expected(**part).tolist()
    with pytest.raises(ValueError, match="40 rows of 'web', but that source has 6"):
        SCHEDULE.batch_sampler(ConcatDataset(reversed(IDS.values())))
    with pytest.raises(ValueError, match="must be a ConcatDataset"):
        SCHEDULE.batch_sampler(IDS)


@pytest.mark.parametrize("part", PARTS)
def test_a_grain_data_set_gives_the_schedules_rows(needs, part):
    needs("grain")
    import grain

    sources = dict(reversed(IDS.items())) | {"code": grain.MapDataset.range(100, 120)}
    data = pickle.loads(pickle.dumps(SCHEDULE.to_grain(sources, 1, **part)))
    batches = expected(**part)
    assert [batch.tolist() for batch in data.batch(batches.shape[1])] == batches.tolist()


def test_grain_reads_anywhere_in_a_long_run(needs):
    needs("grain")
    long = SCHEDULE.replace(steps=10**7)
    data = long.to_grain(IDS, 1, start=5).batch(8)
    for update in (2 * 10**7 - 1, 5, 2053):
        np.testing.assert_array_equal(data[update - 5], expected(long, start=update, stop=update + 1)[0])


@pytest.fixture
def tables(needs):
    needs("datasets")
    import datasets

    return {name: datasets.Dataset.from_dict({"id": ids}) for name, ids in IDS.items()}


@pytest.mark.parametrize("part", PARTS)
def test_a_table_has_the_schedules_rows(tables, part):
    backwards = range(39, -1, -1)
    tables["web"] = tables["web"].select(backwards).select(backwards)  # It now has indices of its own.
    assert list(SCHEDULE.to_datasets(tables, 1, **part)["id"]) == expected(**part).ravel().tolist()


def test_tables_that_do_not_fit_are_refused(tables):
    for changes, message in [
        ({"law": tables["web"]}, r"keys \['web', 'code', 'maths'\]"),
        ({"web": tables["web"].take(9)}, "40 rows of 'web', but that source has 9"),
        ({"web": tables["web"].to_iterable_dataset()}, "without streaming"),
        ({"web": tables["web"].rename_column("id", "text")}, "same columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            SCHEDULE.to_datasets(tables | changes)


def test_accelerate_gives_each_rank_the_schedules_part_of_a_table(needs):
    needs("accelerate")
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader

    for rank in range(2):
        loader = DataLoader(expected().ravel(), batch_size=4)
        loader = prepare_data_loader(loader, num_processes=2, process_index=rank)
        assert [batch.tolist() for batch in loader] == expected(rank=rank, world_size=2).tolist()


@pytest.fixture
def train(needs, tables):
    """Train a tiny GPT-2 with transformers' Trainer, and return the rows of each update."""
    needs("accelerate")
    needs("transformers")
    import torch
    import transformers

    def collate(rows):
        ids = torch.tensor([row["id"] for row in rows])
        tokens = torch.stack([ids // 100, ids % 10, ids % 10], dim=1)
        return {"input_ids": tokens, "labels": tokens, "id": ids}

    def run(schedule, seed, folder, resume=None, **settings):
        seen = []

        class Watched(transformers.Trainer):
            def compute_loss(self, model, inputs, *args, **kwargs):
                ids = inputs.pop("id").tolist()
                seen.extend(ids if model.training else [])
                return super().compute_loss(model, inputs, *args, **kwargs)

        transformers.set_seed(seed)
        config = transformers.GPT2Config(
            vocab_size=10, n_positions=3, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
        )
        arguments = {
            "train_sampling_strategy": "sequential",
            "max_steps": schedule.updates,
            "per_device_train_batch_size": schedule.batch_size,
            "learning_rate": 0.03,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "save_strategy": "no",
            "remove_unused_columns": False,
            "use_cpu": True,
            "disable_tqdm": True,
            "seed": seed,
        }
        trainer = Watched(
            transformers.GPT2LMHeadModel(config),
            transformers.TrainingArguments(folder, **arguments | settings),
            data_collator=collate,
            train_dataset=schedule.to_datasets(tables, seed),
            eval_dataset=[{"id": number} for number in range(206, 210)],
        )
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_state()
        return np.reshape(seen, (-1, schedule.batch_size))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # With so small a model, threads only wait for each other.
    yield run
    torch.set_num_threads(threads)


ARMS = {"curriculum": SCHEDULE, **SCHEDULE.controls(replay=[0.25])}


@pytest.fixture
def trainer_runs(train, tmp_path):
    """The folder runs/, with ARM/seed-N/trainer_state.json for each run, and the rows that each run saw."""
    folder = tmp_path / "runs"
    runs = [(arm, seed) for arm in ARMS for seed in range(2)]
    return folder, {(arm, seed): train(ARMS[arm], seed, folder / arm / f"seed-{seed}") for arm, seed in runs}


def test_transformers_trainer_follows_a_schedule_and_its_controls_and_is_judged(trainer_runs):
    (folder, seen), finals = trainer_runs, {arm: [] for arm in ARMS}
    for (arm, seed), rows in seen.items():
        np.testing.assert_array_equal(rows, expected(ARMS[arm], seed))
        state = json.loads((folder / arm / f"seed-{seed}" / "trainer_state.json").read_bytes())
        losses = {entry["step"]: entry["eval_loss"] for entry in state["log_history"] if "eval_loss" in entry}
        assert list(losses) == [3, 6]
        finals[arm].append(losses[6])

    study = json.loads(invoke("judge", folder, "--metric", "eval_loss", "--json").stdout)
    assert {name: arm["mean"] for name, arm in study["arms"].items()} == pytest.approx(
        {arm: np.mean(each) for arm, each in finals.items()}
    )
    paired = stats.ttest_rel(finals["curriculum"], finals["target_only"]).confidence_interval()
    assert (study["effect"]["low"], study["effect"]["high"]) == pytest.approx(paired, abs=1e-4)
    assert (list(study["why"]), study["warnings"]) == (["data", "order", "anchor"], [])


def test_transformers_trainer_keeps_the_order_when_it_accumulates_and_resumes(train, tmp_path):
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    whole = train(SCHEDULE, 1, tmp_path, save_strategy="steps", save_steps=4, **settings)
    np.testing.assert_array_equal(whole, expected())
    rest = train(SCHEDULE, 1, tmp_path, str(tmp_path / "checkpoint-4"), **settings)
    np.testing.assert_array_equal(rest, expected(start=4))
