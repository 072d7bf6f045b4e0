"""Checks of `cl.design.search` and `influence`, and what its schedules say about the theory."""

import collections
import itertools
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from _options import options
from scipy import stats

import cl_theory as cl
from cl_theory.design._search import api, space

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import _search_peers as peers
import _search_problems as problems

given = options(__doc__, "searching", seeds=3, parts=True)
SEEDS, FACTORS = range(given.seeds), (0.1, 0.2, 0.5, 1, 2, 4)


def scores(curriculum, solver):
    """The test error and the test loss, as means over three fresh seeds."""
    results = [cl.run(curriculum, jax.random.key(seed), solver) for seed in range(3)]
    return np.mean([(result.error[-1], result.risk[-1]) for result in results], axis=0)


def searched(problem, seed, **more):
    return cl.design.search(*problem, seed=1000 * seed, progress=False, **more)


def tuner(problem, seed):
    return peers.Tuner(
        api._space(problem.sources, problem.target, None, problems.STAGES, problem.solver)[1], 1000 * seed
    )


def scores_at(problem, point):
    return scores(space.at(tuner(problem, 0).space.stage, point), problem.solver._faster(float(point.factor)))


def recipe_losses(problem):
    table = [
        {name: scores_at(problem, point)[1] for name, _, point in peers.recipes(tuner(problem, seed))}
        for seed in SEEDS
    ]
    return {name: round(float(np.mean([row[name] for row in table])), 3) for name in table[0]}


def noise():
    """60 problems whose two sources have coin tosses for labels."""
    verdicts, effects, against_recipe = collections.Counter(), [], []
    for number in range(60):
        rng = np.random.default_rng(number)
        law = rng.normal(size=(4, 2))

        def task(rows, real, rng=rng, law=law):
            x = rng.normal(size=(rows + 500, 4))
            y = (real * (x @ law).prod(axis=1) + 0.3 * rng.normal(size=len(x)) > 0).astype(int)
            return cl.tasks.Network(
                cl.tasks.Dataset(x[:rows], y[:rows], x[rows:], y[rows:], loss="softmax"),
                problems.mlp(4, 16, 2),
            )

        problem = problems.Problem(
            [task(500, False), task(500, False)], task(100, True), problems.adam(200, 32, 0.03)
        )
        found, alone = searched(problem, number), tuner(problem, number).with_rate(np.eye(3)[-1], FACTORS)
        against_recipe.append(scores(found.curriculum, found.solver) - scores_at(problem, alone))
        study = cl.compare(found, progress=False)
        verdicts.update([study.verdict, found.kind])
        effects.append(100 * study.effect.mean)
    print(
        dict(verdicts),
        f"The error less the target alone's: {np.mean(effects):+.2f} ± {2 * stats.sem(effects):.2f} points",
    )
    print(
        "Trained to the end, the error and the loss less the target alone's:",
        np.mean(against_recipe, axis=0).round(4),
        "±",
        (2 * stats.sem(against_recipe)).round(4),
    )


def chaos():
    """The digits with three ReLU layers, batches of 8 and 2,000 updates of Adam at a constant rate."""
    model, (sources, target, _) = (
        (lambda rngs: cl.models.MLP([196, 32, 32, 32, 10], rngs=rngs)),
        problems.digits(),
    )
    sources = {name: cl.tasks.Network(task.task, model) for name, task in sources.items()}
    solver = cl.Descent(optax.adam(3e-3), 500, batch_size=8, carry_state=True)
    problem = problems.Problem(sources, cl.tasks.Network(target.task, model), solver)
    for found in (searched(problem, seed) for seed in SEEDS):
        print(found, f"Test loss {scores(found.curriculum, found.solver)[1]:.3f}", sep="\n")
    print(recipe_losses(problem))


def signs():
    """The digits under Lion, whose updates are signs, so that no gradient by the shares gets through."""
    problem = problems.digits()._replace(
        solver=cl.Descent(optax.lion(1e-3), 100, batch_size=32, carry_state=True)
    )
    found = [searched(problem, seed) for seed in SEEDS]
    print(found[0], [each.method for each in found], sep="\n")
    print(f"Test loss {np.mean([scores(each.curriculum, each.solver)[1] for each in found]):.3f}")
    print(recipe_losses(problem))


def influence():
    """2,000 digits, of which 30% have a wrong label, and the loss on 500 clean ones."""
    rng, (x, y), key = np.random.default_rng(0), problems.turned(0, 2500, 0), jax.random.key(0)
    labels = np.where(rng.random(2000) < 0.3, (y[:2000] + rng.integers(1, 10, 2000)) % 10, y[:2000])
    data = cl.tasks.Dataset(x[:2000], labels, x[2000:], y[2000:], loss="softmax")
    solver = cl.Descent(problems.adam(600, 64).optimizer, 600, batch_size=64)
    for name, model in {
        "GELU": problems.mlp(196, 64, 10),
        "ReLU": lambda rngs: cl.models.MLP([196, 64, 10], rngs=rngs),
    }.items():
        task = cl.tasks.Network(data, model)
        (effect,) = cl.design.influence(cl.Curriculum([cl.Stage(task)]), (x[2000:], y[2000:]), key, solver)
        for share in (0.01, 0.1):
            kept = [rng.permutation(2000) >= share * 2000 for _ in range(30)]
            real = [
                cl.run(cl.Curriculum([cl.Stage(task, weights=each)]), key, solver).risk[0] for each in kept
            ]
            print(
                f"{name}, {share:.0%} dropped: "
                f"{stats.spearmanr(np.array(kept) @ np.asarray(effect), real)[0]:.3f}"
            )


def proxy():
    """The digits' network of 64 hidden units, with its schedule searched on one of 16."""
    full, small = problems.digits(), problems.digits(hidden=16)
    for name, more in {"itself": {}, "a quarter of it": {"proxy": small[:2]}}.items():
        found = [searched(full, seed, **more) for seed in SEEDS]
        print(
            f"Searched on {name}: {np.mean([scores(each.curriculum, each.solver)[1] for each in found]):.3f}"
        )
    tuned = [tuner(full, seed).with_rate(each.shares.values) for seed, each in enumerate(found)]
    print(f"With the rate tuned on the full one: {np.mean([scores_at(full, each)[1] for each in tuned]):.3f}")
    print(recipe_losses(full))


def radii():
    """r at α = ½ from each stage's mixture to the next one's, at the weights that the stage reached."""
    problem, table = problems.digits(), collections.defaultdict(list)
    for seed in SEEDS:
        found, key = searched(problem, seed), jax.random.key(seed)
        *_, (_, _, replay) = peers.recipes(tuner(problem, seed))
        tuned = space.at(found.curriculum.stages[0], replay), problem.solver._faster(float(replay.factor))
        for name, (curriculum, solver) in {
            "searched": (found.curriculum, found.solver),
            "fine-tuning": tuned,
        }.items():
            result, samples = (
                cl.run(curriculum, key, solver),
                [each.task.sample(key, 2000) for each in curriculum],
            )
            tasks = [
                cl.tasks.Network(
                    cl.tasks.Dataset(*rows, *rows, loss="softmax", classes=10), problems.mlp(196, 64, 10)
                )
                for rows in samples
            ]
            anchors = [jax.tree.map(lambda leaf, at=at: leaf[at], result.stage_params) for at in range(3)]
            steps = zip(itertools.pairwise(tasks), anchors, strict=True)
            radius = [
                cl.transfer.estimate_radius(*pair, anchor, key).upper_estimate for pair, anchor in steps
            ]
            moved = (
                np.abs(np.diff([np.asarray(each.task.shares) for each in curriculum], axis=0)).sum(axis=1) / 2
            )
            table[name].append([radius, result.anchor_distance[1:], moved])
    for name, rows in table.items():
        print(
            name,
            "r, the distance moved, and the share of rows that changed:",
            *np.mean(rows, axis=0).round(2),
        )


def ramp():
    """Upright digits under an ℓ∞ attack of 0.2. The sources are the same rows under weaker attacks."""
    x, y = problems.turned(0, 4000, 0)
    network = cl.tasks.Network(
        cl.tasks.Dataset(x[:3000], y[:3000], x[3000:], y[3000:], loss="softmax"), problems.mlp(196, 64, 10)
    )
    *sources, target = (
        cl.tasks.Adversarial(network, budget, bounds=(0, 1), steps=4) for budget in (0.05, 0.1, 0.15, 0.2)
    )
    problem, table = problems.Problem(sources, target, problems.adam(400, 32)), collections.defaultdict(list)
    for seed in SEEDS:
        print(found := searched(problem, seed))
        table["searched"].append(scores(found.curriculum, found.solver))
        for name, shares in {"the even ramp": np.eye(4), "no ramp": np.eye(4)[-1]}.items():
            table[name].append(scores_at(problem, tuner(problem, seed).with_rate(shares)))
    for name, rows in table.items():
        # Searches that tune to the same rate tie, since all are scored on the same three seeds.
        print(f"{name}: the error and the loss under attack, by search", *np.round(rows, 3))


cl.enable_compile_cache()
for part in (noise, chaos, signs, influence, proxy, radii, ramp):
    if given.only in part.__name__:
        print(f"\n{part.__name__}: {part.__doc__}", flush=True)
        part()
