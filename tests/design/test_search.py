"""`search` and `influence`. Most of the searches share one small problem, and so its two programs."""

import json

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cl_theory as cl
from cl_theory.design._search import api, trials
from cl_theory.design._search.limits import Limits
from cl_theory.design._search.space import Point

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
LAW = RNG.normal(size=16)
SOLVER = cl.Descent(optax.sgd, 12, batch_size=16, learning_rate=0.05)


def loss(w, rows, key):
    return (rows["x"] @ w - rows["y"]) ** 2


def init(key):
    return jnp.zeros(16)


def task(rows, law=LAW, loss=loss):
    x = RNG.normal(size=(rows + 200, 16))
    both = {"x": x, "y": x @ law + RNG.normal(size=len(x))}
    return cl.tasks.FromLoss(
        loss, init, *({k: v[part] for k, v in both.items()} for part in (slice(rows), slice(rows, None)))
    )


SOURCES, TARGET = {"<useful>": task(200), "opposed": task(200, -LAW)}, task(20)


def search(sources=SOURCES, target=TARGET, budget=60, **options):
    return cl.design.search(sources, target, SOLVER, 2, budget, **options)


def risk(found):
    """Exact, since the inputs are standard normal. It is 1 at the best."""
    return 1 + np.sum((np.asarray(cl.run(found.curriculum, KEY, found.solver).params) - LAW) ** 2)


@pytest.fixture(autouse=True)
def same_rows_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    return search(store=folder), folder


def test_it_takes_the_useful_source_and_drops_the_opposed_one_within_its_budget(stored):
    found = stored[0]
    shares = found.shares.mean("stage")
    assert (found.method, list(shares["source"].values)) == ("gradients", [*SOURCES, "target"])
    assert shares.sel(source="<useful>") > 0.5 > 0.03 > shares.sel(source="opposed")
    assert (found.worth.sel(source="<useful>") > found.worth.sel(source="opposed")).all()
    assert 50 < found.cost == found.history["cost"][-1] <= 60
    assert risk(found) < 1.5
    assert found.curriculum.stages[0].sizes == (200, 200, 20)
    np.testing.assert_allclose(found.schedule.shares, found.shares)
    assert found.solver.settings["learning_rate"] == pytest.approx(0.05 * found.schedule.rate_factor)


def test_no_test_row_has_a_say(stored):
    test = {"x": TARGET.test["x"], "y": jnp.full(200, jnp.nan)}
    other = search(target=cl.tasks.FromLoss(loss, init, TARGET.train, test))
    np.testing.assert_array_equal(other.history, stored[0].history)


def test_a_store_spares_every_run_and_refuses_another_problem(stored, monkeypatch):
    monkeypatch.setattr(trials.Trials, "_run", lambda *_: pytest.fail("It trained again."))
    assert search(store=stored[1]).to_dict() == stored[0].to_dict()
    with pytest.raises(ValueError, match="differ in the data"):
        search(target=task(20), store=stored[1])


def test_compare_judges_it_and_its_report_shows_the_search(stored):
    study = cl.compare(stored[0])
    saved = json.loads(json.dumps(study.to_dict()))
    assert saved["search"]["method"] == "gradients"
    assert saved["arms"]["curriculum"]["mean"] < 2 < 4 < saved["arms"]["target_only"]["mean"]
    page = study.to_html()
    assert all(f'id="{part}"' in page for part in ("progress", "worth", "rows"))
    assert "&lt;useful&gt;" in page
    assert "<useful>" not in page


def test_it_returns_the_target_alone_when_every_source_does_harm():
    found = search({"a": task(200, -3 * LAW), "b": task(200, -3 * LAW)}, budget=12)
    assert found.kind == "target_only"
    assert "is the target alone" in cl.compare(found, seeds=2).findings[0]


@pytest.mark.parametrize(
    "fault", [lambda slope: -slope, lambda slope: 1e6 * slope, lambda slope: np.nan * slope]
)
def test_it_notices_gradients_that_mislead_and_searches_over_whole_runs(monkeypatch, fault):
    true = trials.Trials.gradients
    monkeypatch.setattr(
        trials.Trials, "gradients", lambda *given: [Point(*map(fault, g)) for g in true(*given)]
    )
    found = search()
    assert (found.method, found.worth) == ("runs", None)
    assert "of no use" in found.findings[-1]
    assert found.risks[found.kind] <= min(
        found.risks.get(name, np.inf) for name in ("replay", "target_only", "equal")
    )
    assert found.cost <= 60


@pytest.mark.parametrize("budget", [12, 50])
def test_a_rate_that_diverges_is_lowered_whatever_the_budget(budget, monkeypatch):
    def run(self, point, turn, *_):
        risk = 1 + abs(np.log(100 * float(point.factor))) if point.factor < 0.1 else np.nan
        return {name: [risk] for name in ("guide", "risk", "error")}

    monkeypatch.setattr(trials.Trials, "_run", run)
    assert 0.003 < search(budget=budget, method="runs").schedule.rate_factor < 0.03


@pytest.mark.parametrize(("cost", "alone"), [(0.1, True), (-0.1, False)])
def test_sources_that_lower_the_risk_but_raise_the_error_are_left_out(cost, alone, monkeypatch):
    def run(self, point, turn, *_):
        others = 1 - float(point.shares[:, -1].mean())
        error = 0.2 + cost * others
        return {"risk": [1 + (others - 0.2) ** 2], "guide": [error], "error": [error]}

    monkeypatch.setattr(trials.Trials, "_run", run)
    found = search(budget=100, method="runs")
    assert (found.kind == "target_only", "but not the error" in found.findings[0]) == (alone, alone)


def test_a_better_rate_is_not_put_down_to_the_sources(monkeypatch):
    def run(self, point, turn, *_):
        risk = 1 + np.log(float(point.factor) / 1.7) ** 2 + 0.01 * float(1 - point.shares[:, -1].mean())
        return {name: [risk] for name in ("guide", "risk", "error")}

    monkeypatch.setattr(trials.Trials, "_run", run)
    found = search(budget=100, method="runs")
    assert (found.kind, found.schedule.rate_factor) == ("target_only", pytest.approx(1.7, rel=0.3))


def test_a_source_with_nan_is_named_before_the_budget_is_spent():
    rows = SOURCES["opposed"].train | {"y": jnp.full(200, jnp.nan)}
    with pytest.raises(ValueError, match="'holes' has NaN"):
        search({"good": SOURCES["<useful>"], "holes": cl.tasks.FromLoss(loss, init, rows, TARGET.test)})


def test_a_proxy_is_matched_by_name_and_n_takes_the_first_rows_for_all_the_stages():
    names, real = api._space(SOURCES, TARGET, [50, None, 12], 2, SOLVER)
    small = api._proxy(names, real, (dict(reversed(SOURCES.items())), TARGET), None, [50, None, 12])
    np.testing.assert_array_equal(small.tasks[0].train["y"], SOURCES["<useful>"].train["y"][:50])
    assert [task.rows for task in real.tasks] == [50, 200, 12]


def test_two_targets_on_one_table_hold_their_rows_out_once():
    data = cl.tasks.Dataset(x := RNG.normal(size=(100, 2)), x[:, 0] > 0, x + 9, x[:, 0] > 0)
    targets = [data, cl.tasks.Adversarial(data, 0.1)]
    stage, scoring = api._space(cl.tasks.GaussianMixture(2), targets, [9, None, None], 1, SOLVER)[
        1
    ].for_validation(0)
    assert (stage.sizes, scoring[1].task.test_rows) == ((9, 70, 70), 30)


def test_limits_hold_in_every_run_and_in_the_answer(monkeypatch):
    seen, run = [], trials.Trials._run
    monkeypatch.setattr(
        trials.Trials, "_run", lambda self, point, *more: seen.append(point.shares) or run(self, point, *more)
    )
    found = search(min_share={"opposed": 0.1}, max_share=[0.8, 1, 1], max_repeats={"target": 3})
    shares = np.array([*seen, found.shares])
    assert shares[..., 1].min() > 0.1 - 1e-6
    assert shares[..., 0].max() < 0.8 + 1e-6
    assert 2 < shares[..., 2].mean(axis=1).max() * 2 * 12 * 16 / 20 < 3 + 1e-4


@given(st.integers(0, 1000))
def test_the_nearest_allowed_schedule_is_the_one_that_cvxpy_finds(seed):
    rng = np.random.default_rng(seed)
    wanted, limits = (
        rng.dirichlet(np.ones(4), 3),
        Limits(rng.uniform(0, 0.1, 4), rng.uniform(0.4, 1, 4), rng.uniform(0.26, 0.5, 4)),
    )
    x = cp.Variable((3, 4))
    rules = [
        x >= limits.low[None],
        x <= limits.high[None],
        cp.sum(x, axis=1) == 1,
        cp.sum(x, axis=0) <= 3 * limits.overall,
    ]
    cp.Problem(cp.Minimize(cp.sum(cp.kl_div(x, wanted))), rules).solve()
    np.testing.assert_allclose(limits.nearest(wanted), x.value, atol=5e-3)


def test_the_worst_of_two_targets_is_balanced_where_their_mean_is_not():
    """The two laws are opposed, and one target's loss counts four times."""
    plain, opposed = task(1000), task(1000, -LAW)
    steep = cl.tasks.FromLoss(loss, init, *jax.tree.map(lambda leaf: 2 * leaf, (opposed.train, opposed.test)))
    found = search([task(200, 0 * LAW)], {"steep": steep, "plain": plain}, budget=100, aim="worst")
    w = np.asarray(cl.run(found.curriculum, KEY, found.solver).params)
    # The risks are equal at −LAW / 3, and their mean is least at −0.6 LAW.
    assert w @ LAW / (LAW @ LAW) == pytest.approx(-1 / 3, abs=0.12)


def test_a_proxy_with_fewer_updates_repeats_its_rows_as_often(monkeypatch):
    sizes = []

    def run(self, point, turn, *_):
        sizes.append(self._split(self._part(turn))[0].sizes)
        return {name: [1.0] for name in ("guide", "risk", "error")}

    monkeypatch.setattr(trials.Trials, "_run", run)
    found = search(budget=3, proxy_solver=cl.Descent(optax.sgd, 6, batch_size=16, learning_rate=0.05))
    assert set(sizes) == {(100, 100, 7)}
    assert (found.schedule.steps, found.curriculum.stages[0].sizes) == ((12, 12), (200, 200, 20))


@pytest.mark.slow
def test_an_exact_solver_has_its_mu_searched_on_simulated_tasks():
    far, near, target = (cl.tasks.LinearRegression(np.full(8, slope)) for slope in (-1.0, 1.0, 1.0))
    found = cl.design.search([far, near], target, cl.Exact(), 2, 60, mu="search", n=[100, 100, 6])
    assert found.shares.sel(source="source 1").max() < 0.05
    assert cl.run(found.curriculum, KEY).excess_risk[-1] < 0.15
    assert found.schedule.mu == pytest.approx([stage.mu for stage in found.curriculum])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": []}, "no source"),
        ({"budget": 2}, "from 3"),
        ({"target": task(5)}, "at least 10"),
        ({"target": cl.tasks.LinearRegression(LAW)}, "Pass n"),
        ({"sources": [cl.tasks.Mixture([TARGET] * 2)]}, "is a Mixture"),
        ({"min_share": 0.4}, "add up to 1.2"),
        ({"max_repeats": 0.5}, "can fill only"),
        ({"max_share": {"oposed": 0.5}}, "Did you mean 'opposed'"),
        ({"aim": "best"}, "Unknown aim"),
        ({"mu": "tune"}, '"search"'),
        ({"proxy": ({"a": TARGET, "b": TARGET}, TARGET)}, "the same names"),
        ({"proxy_solver": cl.Exact()}, "two of a kind"),
        ({"proxy": ([TARGET], TARGET)}, "one task for each"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        search(**options)


def test_the_sources_limit_is_refused_before_any_work():
    with pytest.raises(ValueError, match="from 2 to 200"):
        search([TARGET] * api.MAX_SOURCES)


def test_influence_is_the_slope_of_real_retraining_and_finds_the_corrupted_rows():
    source, rows = task(30), task(50).train
    corrupted = source.train | {"y": source.train["y"].at[:3].multiply(-3)}
    tasks = cl.tasks.FromLoss(loss, init, corrupted, source.test), TARGET

    def curriculum(weights=(None, None)):
        return cl.Curriculum(cl.Stage(each, weights=own) for each, own in zip(tasks, weights, strict=True))

    def retrained(size):
        return float(
            loss(cl.run(curriculum([1 + size * way for way in ways]), KEY, SOLVER).params, rows, None).mean()
        )

    effects, ways = (
        cl.design.influence(curriculum(), rows, KEY, SOLVER),
        [RNG.normal(size=n) for n in (30, 20)],
    )
    slope = sum(effect @ way for effect, way in zip(effects, ways, strict=True))
    assert slope == pytest.approx((retrained(0.01) - retrained(-0.01)) / 0.02, rel=0.01)
    assert np.argmax(effects[0]) < 3
    kept = cl.run(curriculum([effects[0] < effects[0].max(), None]), KEY, SOLVER).params
    assert loss(kept, rows, None).mean() < retrained(0)
    # Copies of test rows are left out of the curriculum, but keep their places in the result.
    padded = jax.tree.map(lambda test, own: jnp.concatenate([test[:5], own]), TARGET.test, corrupted)
    with pytest.warns(UserWarning, match="5 copies"):
        leaky = cl.Curriculum(map(cl.Stage, [cl.tasks.FromLoss(loss, init, padded, source.test), TARGET]))
    np.testing.assert_array_equal(
        cl.design.influence(leaky, rows, KEY, SOLVER)[0], np.r_[np.zeros(5), effects[0]]
    )
    assert cl.samplers.Paced(effects[0]).difficulty.shape == (30,)
    with pytest.raises(ValueError, match="Pass its own"):
        cl.design.influence(curriculum(), {"x": rows["x"]}, KEY, SOLVER)
