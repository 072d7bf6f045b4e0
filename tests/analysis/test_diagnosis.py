import numpy as np
import pytest
from matplotlib.figure import Figure

import cl_theory as cl
from cl_theory.tasks import Dataset, LinearRegression, SphereRegression


def test_each_column_matches_its_closed_form():
    optima, n = [np.full(4, 3.0), np.full(4, 3.5), np.full(4, 3.5)], 400
    tasks = [SphereRegression(w, noise=0.2) for w in optima]
    curriculum = cl.Curriculum(map(cl.Stage, tasks, [n] * 3, [0.01, 0.05, 1e-4]))
    table = cl.diagnose(curriculum, alpha=0.25, seeds=64)
    runs = cl.sweep(curriculum, seeds=64, keep_params=True)
    before, after = (np.linalg.norm(runs["params"].values[:, 0] - w, axis=1) for w in optima[:2])
    r, previous, mu, curvature = (
        np.sqrt(np.mean((after - before / 2) ** 2)),
        np.mean(before**2) / 8,
        0.05,
        0.25,
    )
    inflation = (1 + 1 / (mu * n)) ** 2
    expected = {
        "radius": r,
        "untrained": np.mean(after**2) / 8,
        "measured": runs["excess_risk"][:, 1].mean(),
        "bound": inflation * (0.02 + previous / 4 + mu * r * r / 2) - 0.02,
        "envelope": inflation * (0.02 + np.mean(after**2) / 2 / (1 / mu + 1 / curvature)) - 0.02,
        "theorem": (32 * 0.02 * r * r / n) ** 0.5 + 9 * r * r / (0.75 * n) + 0.625 * previous,
    }
    for name, value in expected.items():
        assert table[name].values[1] == pytest.approx(float(value), rel=3e-3), name
    assert ((table["high"] < table["envelope"]) & (table["envelope"] <= table["bound"])).all()
    assert table["vacuous"].values.tolist() == [False, False, True]
    ax = cl.plot.diagnosis(table, ax=Figure().subplots())
    assert np.isfinite(ax.lines[1].get_ydata()).tolist() == [False, False, True]


def test_stages_outside_the_assumptions_say_why():
    x = np.random.default_rng(0).normal(size=(200, 4))
    rows = Dataset(x, x.sum(1), loss="squared")
    stages = [
        cl.Stage(LinearRegression(np.ones(4)), 20),
        cl.Stage(rows, 0),
        cl.Stage(rows, 20, cl.LeaveOneOut([1, 2])),
        cl.Stage(rows, 20),
    ]
    table = cl.diagnose(cl.Curriculum(stages), seeds=8)
    assert "not Lipschitz" in table["note"].values[0]
    assert "unbounded inputs" in table["note"].values[0]
    assert "skipped" in table["note"].values[1]
    assert "own examples" in table["note"].values[2]
    assert table["bound"].isnull().values.tolist() == [True, True, True, False]
    assert table["vacuous"][:3].all()
    assert np.isfinite(table["radius"]).all()
    with pytest.raises(ValueError, match="plain anchored stages"):
        cl.diagnose(cl.Curriculum(stages).pooled())


def test_it_shows_each_stage_alone_and_the_n_from_which_the_bound_says_something():
    tasks = [cl.tasks.SphereRegression(np.full(5, level), noise=0.0, loss="absolute") for level in (4.0, 3.5)]
    curriculum = cl.Curriculum(cl.Stage(task, 200, mu=0.02) for task in tasks)
    table, alone = cl.diagnose(curriculum, seeds=8), cl.sweep(curriculum.target_only(), seeds=8)
    assert table["target_only"][1] == pytest.approx(alone["excess_risk"][:, 1].mean().item(), rel=0.01)
    last = {name: table[name][1].item() for name in ("radius", "n_needed", "untrained")}
    given = {
        "task": tasks[1],
        "radius": last["radius"],
        "alpha": 0.5,
        "previous": table["measured"][0].item(),
    }
    at, before = (cl.bounds.lipschitz(**given, n=last["n_needed"] * share) for share in (1.01, 0.9))
    assert at < last["untrained"] < before
