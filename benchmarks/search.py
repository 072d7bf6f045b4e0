"""`cl.design.search` against other ways to choose a mixture: the test loss that each reaches, by its cost.

Every finished part is kept in results/search, so the same command resumes.
"""

import functools
import json
import os
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from _report import QUICK, begin, needs, record, skip
from _search_problems import DATA, PROBLEMS, STAGES
from scipy import stats

import cl_theory as cl
from cl_theory._core.pytree import distinct
from cl_theory._runtime.files import write_file
from cl_theory.design._search import api, trials
from cl_theory.design._search.space import Point

with needs():
    import _search_peers as peers

FORMAT_VERSION, OURS, BUDGET, SEEDS = 1, "cl.design.search", 100, 3
OUT = Path(os.environ.get("CL_THEORY_SEARCH_RESULTS", "results/search"), "quick" * QUICK)
# How often the search is made, and how often its peers are. A run on the bytes costs eight of the others.
REPEATS = (
    {"digits": (1, 1)}
    if QUICK
    else dict.fromkeys(PROBLEMS, (3, 3)) | {"digits": (5, 5), "bytes": (5, 2), "parity": (5, 5)}
)
BUDGETS = (33, BUDGET) if QUICK else (33, BUDGET, 300)


@functools.cache
def problem_of(name):
    problem = PROBLEMS[name]()
    return problem, api._space(problem.sources, problem.target, None, STAGES, problem.solver)[1]


def searched(name, repeat):
    for budget in (BUDGET,) if name == "bytes" and repeat >= REPEATS[name][1] else BUDGETS[:2]:
        found = cl.design.search(*problem_of(name)[0], STAGES, budget, 1000 * repeat, progress=False)
        factor = np.asarray(found.schedule.rate_factor)
        yield OURS, budget, Point(found.shares.values, factor, np.zeros(STAGES))


def test_loss(space, point, repeat):
    """After training on all the rows, over seeds that no method has used."""
    point, fixed = (
        Point(*(np.asarray(each, np.float32) for each in point)),
        distinct((space.stage, [space.tasks[-1]], space.solver, None)),
    )
    keys = (jax.random.key(SEEDS * repeat + seed) for seed in range(SEEDS))
    return float(np.mean([trials._program(False, False, "")(point, fixed, key)["risk"] for key in keys]))


def part(name, repeat, kind):
    if not (path := OUT / f"{name}-{kind}-{repeat}.json").exists():
        space, start = problem_of(name)[1], time.perf_counter()
        tuner = peers.Tuner(space, 1000 * repeat)
        answers = {
            "search": searched(name, repeat),
            "recipes": peers.recipes(tuner),
            "regressions": peers.regressions(tuner, BUDGETS),
            "evolution": peers.evolution(tuner, BUDGETS),
            "doge": peers.doge(tuner),
        }[kind]
        rows = [
            {
                "method": method,
                "cost": cost,
                "loss": test_loss(space, point, repeat),
                "factor": float(point.factor),
                "shares": point.shares.round(4).tolist(),
            }
            for method, cost, point in answers
        ]
        write_file(path, json.dumps({"format_version": FORMAT_VERSION, "rows": rows}).encode())
        print(f"{path.stem}: {time.perf_counter() - start:.0f} s", flush=True)
    return [row | {"problem": name} for row in json.loads(path.read_bytes())["rows"]]


def standing(own):
    """The search's place at its own budget, and what it costs whole runs to match it."""
    losses = {key: group["loss"] for key, group in own.groupby(["method", "cost"])}
    ours, means = losses[OURS, BUDGET], own[own["method"] != OURS].groupby(["method", "cost"])["loss"].mean()
    rival = means[means.index.get_level_values("cost") <= BUDGET].idxmin()
    beaten = (
        len(ours) > 1 and stats.ttest_ind(ours, losses[rival], equal_var=False).confidence_interval().low > 0
    )
    place = "best" if ours.mean() <= means[rival] else "beaten" if beaten else "within the interval"
    matched = min(
        (
            cost
            for (method, cost), loss in means.items()
            if method in ("CMA-ES", "RegMix", "a mixing law") and loss <= ours.mean()
        ),
        default=None,
    )
    return f"{place} (rival: {rival[0]}); whole runs " + (
        f"match it at {matched}" if matched else f"do not match it at {BUDGETS[-1]}"
    )


def draw(table):
    import matplotlib.pyplot as plt

    names, methods = table["problem"].unique(), list(table["method"].unique())
    figure, axes = plt.subplots(3, 3, figsize=(10, 8.5), layout="constrained")
    for ax, name in zip(axes.flat, names, strict=False):
        means = table[table["problem"] == name].groupby(["method", "cost"])["loss"].agg(["mean", "sem"])
        low, top = means["mean"].min(), means["mean"].quantile(0.75)
        top += 0.5 * (top - low)
        for index, method in enumerate(methods):
            own, ours = means.loc[method], method == OURS
            style = {
                "color": "k" if ours else f"C{index - 1}",
                "marker": "oDsPv^<>X"[index],
                "lw": 1 + 1.5 * ours,
                "ms": 5,
            }
            ax.errorbar(
                own.index,
                own["mean"].clip(upper=top),
                own["sem"].where(own["mean"] < top, 0),
                label=method,
                elinewidth=0.7,
                **style,
            )
        ax.set(
            title=name,
            xscale="log",
            xlabel="cost in runs",
            ylabel="test loss",
            ylim=(low - 0.2 * (top - low), top + 0.04 * (top - low)),
        )
    for ax in axes.flat[len(names) :]:
        ax.axis("off")
    axes.flat[-1].legend(
        *axes.flat[0].get_legend_handles_labels(),
        loc="center",
        frameon=False,
        title="A point at the top is off the chart.",
    )
    figure.savefig(OUT / "search.png", dpi=110)


def main():
    begin(__doc__)
    if not (DATA / "domains").is_dir():
        return skip("everything", "set CL_THEORY_DATA to the folder with mnist/, shakespeare/ and domains/.")
    cl.enable_compile_cache()
    parts = [
        (name, repeat, kind)
        for name, counts in REPEATS.items()
        for kind in ("search", "recipes", "regressions", "evolution", "doge")
        for repeat in range(counts[kind not in ("search", "recipes")])
    ]
    parts.sort(key=lambda each: (each[2] != "search", each[1]))
    table = pd.DataFrame([row for each in parts for row in part(*each)])
    for (name, method, cost), group in table.groupby(["problem", "method", "cost"], sort=False):
        accuracy = "test loss", group["loss"].mean()
        record(
            f"Searching: {name}",
            method,
            peer=method != OURS,
            accuracy=accuracy,
            runs=cost,
            repeats=len(group),
        )
    for name, own in table.groupby("problem", sort=False):
        print(f"{name}: {standing(own)}")
    return draw(table)


if __name__ == "__main__":
    main()
