"""Networks as a study's model, and trees as its yardstick."""

import collections
import functools
import json

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from commands import invoke
from flax import linen
from studies import read

import cl_theory as cl
from cl_theory._compare.saved.model import fit_model
from cl_theory._compare.tables import neural
from cl_theory._train import tuning

STUDY = {"label": "y", "stage": "week", "n_target": 30, "seeds": 3}


def curved(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(sum(rows), 2)), columns=["a", "b"])
    frame["town"], frame["week"] = rng.choice(["Lima", "Oslo"], len(frame)), np.repeat(range(len(rows)), rows)
    return frame.assign(
        y=3 * np.abs(frame.a) * np.sign(frame.b) ** 2 + (frame.town == "Oslo") + 0.2 * frame.b
    )


@pytest.fixture(scope="module")
def study():
    return cl.compare_table(curved([100, 100, 100]), hidden=[16], steps=200, trees=True, **STUDY)


def rmse(model, frame):
    return np.sqrt(np.mean((model.predict(frame) - frame.y) ** 2))


def test_a_network_and_trees_learn_what_a_linear_model_cannot(study):
    linear = cl.compare_table(curved([100, 100, 100]), **STUDY)
    assert study.arms["curriculum"].high < linear.arms[linear.best].low / 2
    assert study.arms["trees_pooled"].high < linear.arms[linear.best].low
    assert "trees" in study.findings[-1]
    with pytest.raises(ValueError, match="no model for an arm"):
        study.model("trees_pooled")


def test_trees_are_never_the_best_arm():
    study = cl.compare_table(curved([100, 100, 100]), trees=True, **STUDY)
    assert study.arms["trees_pooled"].high < study.arms[study.best].low
    assert "trees do better" in " ".join(study.findings)


def test_every_arm_makes_as_many_updates(monkeypatch):
    """The optimiser itself counts them, for every run of every stage."""
    made, offered, adam = collections.Counter(), {}, optax.adam

    def counting(learning_rate):
        def count(updates, params):
            # The updates are an argument so that each lane of a batch of runs calls back.
            jax.debug.callback(lambda _: made.update([arm]), jax.tree.leaves(updates)[0])
            return updates

        return optax.chain(adam(learning_rate), optax.stateless(count))

    monkeypatch.setattr(optax, "adam", counting)

    def tune(variants, seeds, scouts, run, tunable):
        (curve,) = run([tuning.Trial("", variants[""] - 1, 0, 0)])
        offered[arm] = variants[""], curve.shape[1]
        return {"": tuning.Tuned([tuning.Choice(0, 0, curve.shape[1] - 1)], {}, False)}

    monkeypatch.setattr(tuning, "tune", tune)
    data = read(curved([100, 100, 100]), stage="week").data
    arms = ("curriculum", "target_only", "pooled", "recency_pooled", "reversed", "shuffled")
    for arm in arms:
        fit_model(data, arm, neural=neural.Neural((16,), None, 5, 0.01))
        jax.effects_barrier()
    assert made == dict.fromkeys(arms, 2 * 3 * 5)  # One run to validate, and the last one.
    assert len(set(offered.values())) == 1


def test_a_rate_that_is_far_too_low_is_tuned_for_every_arm(study):
    options = STUDY | {"seeds": 2, "hidden": [16], "steps": 200}
    slow = cl.compare_table(curved([100, 100, 100]), learning_rate=5e-5, **options)
    assert min(slow.chosen[arm]["factor"] for arm in ("curriculum", "target_only", "pooled")) >= 27
    assert slow.arms["pooled"].mean < 2 * study.arms["pooled"].mean < slow.arms["constant"].mean / 2


def test_a_saved_network_predicts_and_learns_a_new_category(study, tmp_path):
    (model := study.model("curriculum")).save(path := tmp_path / "model.json")
    loaded, fresh = cl.Model.load(path), curved([300], seed=1)
    np.testing.assert_array_equal(loaded.predict(fresh), model.predict(fresh))
    assert rmse(loaded, fresh) < 0.4
    # By hand, from the file.
    stored = json.loads(path.read_text())
    w = {
        name.removeprefix("variables/trainable/layers/"): np.array(v) for name, v in stored["params"].items()
    }
    scaled = (fresh[["a", "b"]] - stored["scaling"]["centre"]) / stored["scaling"]["scale"]
    hidden = np.maximum(
        np.c_[scaled, pd.get_dummies(fresh.town)].astype(float) @ w["0/kernel"] + w["0/bias"], 0
    )
    outputs = (hidden @ w["1/kernel"] + w["1/bias"] + w["offset"]) * stored["labels"]["scale"]
    np.testing.assert_allclose(loaded.predict(fresh), outputs[:, 0] + stored["labels"]["centre"], atol=1e-4)

    moved = fresh.assign(town=fresh.town.replace("Oslo", "Bonn"), y=fresh.y + 2 * (fresh.town == "Oslo"))
    assert rmse(loaded.update(moved), moved) < 0.5
    with pytest.raises(ValueError, match="no coefficients"):
        _ = loaded.coefficients


class Dropping(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, momentum=0.9)(linen.Dense(16)(x))
        return linen.Dense(3)(linen.Dropout(0.1, deterministic=not train)(linen.relu(x)))


def test_a_users_model_classifies_and_needs_its_definition_to_load(tmp_path):
    frame = curved([120, 120])
    stages = [(each[["a", "b"]], np.digitize(each.a.abs(), [0.4, 1.0])) for _, each in frame.groupby("week")]
    study = cl.compare(
        stages, seeds=2, model=Dropping(), steps=100, learning_rate=0.02, metric="balanced_error"
    )
    assert study.arms["curriculum"].high < 0.35
    (model := study.model("pooled")).save(path := tmp_path / "model.json")
    np.testing.assert_array_equal(
        cl.Model.load(path, Dropping()).predict_proba(frame), model.predict_proba(frame)
    )
    frame.to_csv(tmp_path / "rows.csv")
    assert "cl.Model.load(path, model=)" in invoke("predict", path, tmp_path / "rows.csv").stderr
    with pytest.raises(ValueError, match="another model"):
        cl.Model.load(path, functools.partial(cl.models.MLP, [2, 4, 3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": [0]}, "from 1 to 4,096"),
        ({"hidden": [8], "model": Dropping()}, "not both"),
        ({"steps": 10}, "Add --hidden"),
        ({"model": functools.partial(cl.models.MLP, [9, 1])}, r"shape \(2, 4\)"),
        ({"model": "mlp"}, "not a Flax model"),
    ],
)
def test_a_bad_network_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cl.compare_table(curved([100, 100]), **STUDY, **options)
