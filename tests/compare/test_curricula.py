"""`compare` on a curriculum: its arms, their fairness, and their tuning."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from commands import finish, free_address, start

import cl_theory as cl
from cl_theory._compare.curricula import running
from cl_theory._compare.curricula.arms import Arms
from cl_theory._compare.judging.runs.evidence import RunEvidence
from cl_theory._compare.runs import Arm, Runs
from cl_theory._core.holdout import split_rows
from cl_theory._curriculum.curves import ends_of
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, prepare
from cl_theory._train import tuning

RNG = np.random.default_rng(0)
LAW = RNG.normal(size=10)


def task(rows, law=LAW):
    x = RNG.normal(size=(rows + 200, 10))
    y = x @ law + RNG.normal(size=len(x))
    return cl.tasks.Dataset(x[:rows], y[:rows], x[rows:], y[rows:], loss="squared")


def sgd(rate):
    return cl.Descent(optax.sgd, 20, batch_size=8, learning_rate=rate)


SOURCE, TARGET = task(60), task(14)
USEFUL = cl.Curriculum(cl.Stage(each, mu=0.0) for each in (SOURCE, TARGET))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("study"), []
    return cl.compare(USEFUL, seeds=4, solver=sgd(0.002), store=folder, callback=seen.append), folder, seen


def test_a_real_source_helps_by_its_data_once_a_rate_that_is_far_too_low_is_tuned(stored):
    study = stored[0]
    assert (study.verdict, min(study.why, key=study.why.get)) == ("helps", "data")
    assert sum(part.mean for part in study.why.values()) == pytest.approx(study.effect.mean)
    assert study.chosen["curriculum"]["factor"] >= 9
    assert study.arms["curriculum"].mean < 1.5  # The noise is 1, and at the given rate the RMSE is over 2.
    assert list(study.arms) == ["curriculum", "target_only", "mixed", "replay"]
    assert json.loads(json.dumps(study.to_dict()))["metric"] == "rmse"


def test_a_runs_curve_is_the_one_that_train_gives(stored):
    curve = next(each for each in stored[2] if each["rows"] == "test" and each["arm"] == "curriculum")
    key, solver = jax.random.key(int(curve["seed"])), sgd(0.002 * float(curve["factor"]))
    np.testing.assert_allclose(
        curve, cl.train(USEFUL, key, solver, every=2).curves["error"][:, -1], rtol=1e-4
    )


def test_a_store_spares_every_run_and_refuses_another_study(stored, monkeypatch):
    monkeypatch.setattr(running.Runner, "run", lambda *_: pytest.fail("It trained again."))
    again = cl.compare(USEFUL, seeds=4, solver=sgd(0.002), store=stored[1])
    assert again.to_dict() == stored[0].to_dict()
    with pytest.raises(ValueError, match="differ in the solver"):
        cl.compare(USEFUL, seeds=4, solver=sgd(0.003), store=stored[1])


def test_tuning_never_sees_a_test_row(stored):
    other = cl.tasks.Dataset(TARGET.x, TARGET.y, TARGET.x_test, -TARGET.y_test, loss="squared")
    study = cl.compare(cl.Curriculum([USEFUL.stages[0], cl.Stage(other, mu=0.0)]), seeds=4, solver=sgd(0.002))
    assert study.chosen == stored[0].chosen
    assert study.verdict != "helps"


def test_identical_stages_do_not_help_though_each_draws_other_rows():
    assert (
        cl.compare(cl.Curriculum([cl.Stage(SOURCE, 8, 0.0)] * 2), seeds=4, solver=sgd(0.02)).verdict
        != "helps"
    )


def test_every_arm_has_the_same_updates_and_the_target_alone_as_many_of_its_rows():
    law, other = cl.tasks.GaussianMixture(3), [cl.tasks.GaussianMixture(3, angle=angle) for angle in (20, 40)]
    stages = [cl.Stage(each, 10, 0.1) for each in (*other, cl.tasks.GaussianMixture(3))]
    curriculum = cl.Curriculum([*stages, cl.Stage(law, 5, 0.1, sampler=cl.samplers.SmallLoss())])
    arms = Arms(curriculum, sgd(0.1), has_init=False)
    built = {name: [each.curriculum for each in arms.build(name, curriculum)] for name in arms.names}
    assert len(built) == 8
    steps = prepare([each.stages for own in built.values() for each in own], sgd(0.1), FOR_SHORT_RUNS)
    assert {ends_of(each)[-1] for each in steps} == {80}
    assert [(each.stages[-1].n, each.stages[-1].mu) for each in built["target_only"]] == [(15, 0), (15, 0.1)]
    shares = [np.asarray(stage.task.shares) * 20 for stage in built["replay"][2]]
    np.testing.assert_allclose(shares[::3], [[0.5, 0.5, 0, 0], [0.15, 0.15, 0.35, 0.35]], atol=1e-6)
    assert len({tuple(stage.position for stage in built[name][0]) for name in ("reversed", "shuffled")}) == 2


def test_a_curriculum_and_its_schedule_have_the_same_controls():
    shares, tasks = np.random.default_rng(0).dirichlet([1, 1, 1], 4), [SOURCE, task(30), TARGET]
    curriculum = cl.Curriculum(cl.Stage(cl.tasks.Mixture(tasks, row), mu=0.0) for row in shares)
    arms, plain = Arms(curriculum, sgd(0.1), False), cl.Schedule({"a": 60, "b": 30, "c": 14}, shares, 20, 800)
    built = {
        name + "".join(f"_{value:g}" for value in each.settings.values()): each.curriculum
        for name in arms.names[1:]
        for each in arms.build(name, curriculum)
    }
    assert built.keys() == plain.controls().keys()
    for name, control in plain.controls().items():
        by_update = np.repeat([stage.task.shares for stage in built[name]], 20, axis=0)
        np.testing.assert_allclose(by_update, np.repeat(control.shares, control.steps, axis=0), atol=1e-4)


def test_the_targets_rows_under_another_loss_are_a_source():
    rows = np.arange(20.0)
    tasks = [
        cl.tasks.FromLoss(lambda w, x, key, p=p: (w - x) ** p, jax.random.normal, rows, -rows - 1)
        for p in (4, 2)
    ]
    curriculum = cl.Curriculum(cl.Stage(cl.tasks.Mixture(tasks, row)) for row in ([0.9, 0.1], [0.5, 0.5]))
    (alone,) = Arms(curriculum, sgd(0.1), False).build("target_only", curriculum)
    assert [stage.task.shares.tolist() for stage in alone.curriculum] == [[0, 1], [0, 1]]


def test_turns_of_validation_see_every_row_before_any_twice():
    held = [split_rows(30, 0.3, 0, turn)[1] for turn in range(4)]
    assert len(set(np.concatenate(held[:3]))) == 27
    assert set(np.concatenate(held)) == set(range(30))


def test_a_lone_stages_gain_is_all_its_samplers_and_no_control_runs_twice():
    arms = Arms(cl.Curriculum([cl.Stage(TARGET, mu=0.0, sampler=cl.samplers.SmallLoss())]), sgd(0.1), False)
    assert arms.names == ["curriculum", "target_only"]
    assert [name for name, (_, arm, control) in arms.parts().items() if arm != control] == ["sampler"]


@pytest.mark.parametrize("best", [-4, 0, 5, 20])
def test_a_range_widens_until_its_best_rate_is_inside(best):
    def run(trials):
        """The second variant is better, and every run is best half-way. Too high a rate diverges."""
        curves = [abs(t.power - best) + np.array([2.0, 1, 3]) - t.variant / 2 for t in trials]
        return [
            np.where(t.power > best + 1, np.nan, [each] * 3) for t, each in zip(trials, curves, strict=True)
        ]

    tuned = tuning.tune({"arm": 2}, range(4), [0, 1], run, tunable=True)["arm"]
    assert tuned.choices == [(1, min(best, tuning.MAX_POWER), 1)] * 4
    assert tuned.at_the_limit == (best == 20)


def test_a_rate_whose_risk_is_wild_is_not_chosen_for_a_lucky_error():
    def run(trials):
        """The error falls as the rate rises, but from nine times the rate the risk is 40 nats."""
        return [np.array([[0.3 - 0.01 * t.power], [0.6 if t.power < 2 else 40], [0.3]]) for t in trials]

    assert tuning.tune({"arm": 1}, range(4), [0, 1], run, tunable=True)["arm"].choices == [(0, 1, 0)] * 4


@pytest.mark.parametrize("seeds", [4, 8])
def test_the_variance_holds_the_luck_that_seeds_share_through_their_tuning(seeds):
    """Each seed takes one of two settings, by its splits' luck. The spread alone shows a quarter of that."""
    luck, splits, stated = np.random.default_rng(0).normal(size=(1000, seeds)), tuning.split_count(seeds), []
    scores = np.sign(sum(np.roll(luck, shift, axis=1) for shift in range(splits)))
    for own in scores:
        arms = {
            name: Arm("", list(range(seeds)), each, expected=each)
            for name, each in {"curriculum": own, "target_only": 0 * own}.items()
        }
        doubt = RunEvidence(Runs(arms, "loss", splits=splits)).doubt(*arms)[1]
        stated.append(sum(variance for variance, _ in doubt.seeds))
    assert np.mean(stated) == pytest.approx(scores.mean(axis=1).var(), rel=0.15)


def test_a_factor_tunes_an_optimiser_that_is_already_made():
    curriculum = cl.Curriculum([cl.Stage(TARGET, mu=0.0)])
    made, key = cl.Descent(optax.sgd(0.01), 20, batch_size=8), jax.random.key(0)
    np.testing.assert_allclose(
        *(cl.run(curriculum, key, each).params for each in (made._faster(3.0), sgd(0.03))), atol=1e-5
    )


def test_an_exact_solver_has_mu_tuned_for_every_arm():
    study = cl.compare(cl.Curriculum([cl.Stage(SOURCE, mu=30.0)] * 2), seeds=4)
    assert study.verdict != "helps"
    assert study.arms["target_only"].mean < 1.3


IN_A_PROCESS = """
import sys, numpy as np, optax, cl_theory as cl
if sys.argv[2:]:
    cl.connect(sys.argv[2], 2, int(sys.argv[3]))
curriculum = cl.Curriculum([cl.Stage(cl.tasks.LinearRegression(np.ones(3)), 8, 0.0)])
solver, runs = cl.Descent(optax.sgd, 4, batch_size=4, learning_rate=0.1), []
study = cl.compare(curriculum, seeds=3, solver=solver, store=sys.argv[1], callback=runs.append)
print(study.arms["curriculum"].mean, len(runs))
"""


@pytest.mark.slow
def test_two_devices_and_two_processes_share_the_runs_and_give_what_one_does(tmp_path):
    def study(folder, *hosts, devices=1):
        return start(
            IN_A_PROCESS, tmp_path / folder, *hosts, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=devices
        )

    address = free_address()
    started = study("one"), study("two", devices=2), study("both", address, 0), study("both", address, 1)
    means, runs = np.array([finish(process)[0].split()[-2:] for process in started], float).T
    assert len(set(means)) == 1
    assert runs[0] == runs[1] == runs[2] + runs[3] > max(runs[2:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cl.compare(USEFUL, n_target=5), "n_target is for arrays"),
        (
            lambda: cl.compare([(jnp.ones((9, 2)), jnp.ones(9))] * 2, solver=sgd(0.1)),
            "solver is for a cl.Curriculum",
        ),
        (lambda: cl.compare(USEFUL, seeds=1, solver=sgd(0.1)), "from 2"),
        (lambda: cl.compare(USEFUL.target_only(), solver=sgd(0.1)), "the curriculum itself"),
        (lambda: cl.compare(USEFUL), "mu = 0"),
        (lambda: cl.compare(cl.Curriculum([cl.Stage(task(3))])), "at least 10"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
