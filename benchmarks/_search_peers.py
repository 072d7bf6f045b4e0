"""Other ways to choose a mixture, on the search's own validation runs."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from cmaes import CMA
from scipy import optimize, special
from sklearn.ensemble import GradientBoostingRegressor

from cl_theory._core.arms import REPLAY, replayed
from cl_theory._solvers import optimizers
from cl_theory._train.jobs import Jobs, Workers
from cl_theory.design._search.space import Point, Space
from cl_theory.design._search.trials import Trials
from cl_theory.tasks._objective import objective_of
from cl_theory.tasks._tables import rows_at, table_of

Answers = Iterator[tuple[str, float, Point]]  # A method's name, its cost in runs, and what it chose.
_GROUP = 12  # So many random mixtures share their seed and their validation rows.


class Tuner:
    """Validation runs, and their count."""

    def __init__(self, space: Space, seed: int) -> None:
        self.trials, self.space = Trials(space, Jobs(Workers()), np.inf, seed), space
        self.rng, self.count = np.random.default_rng(seed), len(space.tasks)

    def point(self, shares: np.ndarray, factor: float) -> Point:
        stages = self.space.stages
        return Point(np.broadcast_to(shares, (stages, self.count)), np.asarray(factor), np.zeros(stages))

    def risks(self, points: Sequence[Point], turns: int = 1) -> np.ndarray:
        return self.trials.risks(points, [self.trials.turn() for _ in range(turns)], "peer").mean(axis=1)

    def best(self, points: Sequence[Point], turns: int = 1) -> Point:
        return points[self.risks(points, turns).argmin()]

    def with_rate(
        self, shares: np.ndarray, factors: Sequence[float] = (0.5, 1, 2, 4, 8), turns: int = 2
    ) -> Point:
        return self.best([self.point(shares, factor) for factor in factors], turns)

    def retuned(self, shares: np.ndarray, factor: float) -> Point:
        return self.with_rate(shares, factor * np.array([0.5, 1, 2]), 1)


def recipes(tuner: Tuner) -> Answers:
    even, target = np.ones(tuner.count), np.arange(tuner.count) == tuner.count - 1
    sizes = np.array(tuner.space.stage.sizes, float)
    for name, shares in {
        "equal shares": even,
        "proportional shares": sizes,
        "the target alone": 1.0 * target,
    }.items():
        yield name, 10, tuner.with_rate(shares / shares.sum())
    before = [replayed(even, target, 1.0)] * (tuner.space.stages - 1)
    variants = [np.array([*before, replayed(even, target, share)]) for share in REPLAY]
    factor = tuner.with_rate(variants[0]).factor
    yield "tuned replay", 18, tuner.best([tuner.point(each, factor) for each in variants], 2)


def regressions(tuner: Tuner, budgets: Sequence[int]) -> Answers:
    """Both are fitted to the same runs on random fixed mixtures, which are drawn as RegMix draws them."""
    sizes = np.array(tuner.space.stage.sizes, float)
    prior = (sizes / sizes.sum() + 1 / tuner.count) / 2  # By size alone, the target would hardly be tried.
    factor, mixtures, risks = tuner.with_rate(prior, turns=1).factor, [], []

    def drawn(count: int) -> np.ndarray:
        amounts = tuner.rng.gamma(prior * tuner.rng.uniform(0.1, 5, (count, 1)) * tuner.count**0.5) + 1e-12
        return amounts / amounts.sum(axis=1, keepdims=True)

    for budget in budgets:
        while (room := budget - 11 - len(risks)) > 0:
            group = drawn(room if room < 2 * _GROUP else _GROUP)
            found = np.minimum(tuner.risks([tuner.point(each, factor) for each in group]), 20)
            mixtures += list(group)
            risks += list(found - np.median(found))
        x, y, candidates = np.array(mixtures), np.array(risks), drawn(100_000)
        trees = GradientBoostingRegressor(random_state=0, loss="huber").fit(x, y)
        yield (
            "RegMix",
            budget,
            tuner.retuned(candidates[np.argsort(trees.predict(candidates))[:128]].mean(axis=0), factor),
        )
        law = tuner.best([tuner.point(each, factor) for each in _by_the_law(x, y, prior)])
        yield "a mixing law", budget, tuner.retuned(law.shares, factor)


def _by_the_law(x: np.ndarray, y: np.ndarray, prior: np.ndarray) -> Iterator[np.ndarray]:
    """The least of c + exp(t · shares), for three weights of the KL term."""
    start = np.r_[y.min() - 0.1, np.zeros(x.shape[1])]
    fit = optimize.least_squares(
        lambda w: w[0] + np.exp(x @ w[1:]) - y, start, bounds=(-30, 30), loss="soft_l1", f_scale=0.1
    )

    def objective(logits: np.ndarray, weight: float) -> float:
        shares = special.softmax(logits)
        return np.exp(shares @ fit.x[1:]) + weight * special.rel_entr(shares, prior).sum()

    for weight in (0.01, 0.05, 0.25):
        yield special.softmax(optimize.minimize(objective, np.log(prior), (weight,)).x)


def evolution(tuner: Tuner, budgets: Sequence[int]) -> Answers:
    """CMA-ES over every stage's shares and the rate, from equal shares."""
    factor = tuner.with_rate(np.ones(tuner.count), turns=1).factor
    shape, spent = (tuner.space.stages, tuner.count), 5
    strategy = CMA(np.zeros(np.prod(shape) + 1), 1.2, seed=tuner.trials.seed, population_size=9)

    def point(moves: np.ndarray) -> Point:
        return tuner.point(special.softmax(moves[1:].reshape(shape), axis=1), factor * np.exp(moves[0] / 3))

    for budget in budgets:
        while spent + strategy.population_size <= budget:
            moves = [strategy.ask() for _ in range(strategy.population_size)]
            strategy.tell(list(zip(moves, tuner.risks(list(map(point, moves))), strict=True)))
            spent += len(moves)
        yield "CMA-ES", budget, point(strategy.mean)


def doge(tuner: Tuner) -> Answers:
    """One run for each of four step sizes gives a mixture, and validation chooses among those."""
    space, even = tuner.space, np.ones(tuner.count)
    stage, (scoring,) = space.for_validation(tuner.trials.seed)
    solver, key = (
        space.solver._faster(float(factor := tuner.with_rate(even, turns=1).factor)),
        jax.random.key(tuner.trials.seed),
    )
    size = max(space.batch_size // 2, 8)
    found = [
        _doge(stage.task.tasks, scoring, solver, key, step, space.stages, size)
        for step in (0.004, 0.015, 0.06, 0.25)
    ]
    best = tuner.best(
        [tuner.point(np.nan_to_num(np.asarray(each, float), nan=1), factor) for each in found], 2
    )
    yield (
        "DoGE",
        16 + round(4 * (tuner.count + 1) * size / space.batch_size),
        tuner.retuned(best.shares, factor),
    )


@functools.partial(jax.jit, static_argnums=(5, 6))
def _doge(tasks, scoring, solver, key, step, stages, size):
    """Each log share rises by its gradient's inner product with the target's. The answer is their mean."""
    params, objective = tasks[-1].init(key), objective_of(tasks[-1])
    optimizer, held = (
        optimizers.made(solver, params),
        scoring.test if hasattr(scoring, "test") else scoring._held_out()[:2],
    )

    def update(carry, key):
        params, state, logits = carry
        keys = jax.random.split(key, len(tasks) + 1)
        batches = [
            rows_at(task, jax.random.randint(own, (size,), 0, table_of(task).rows))
            for task, own in zip(tasks, keys, strict=False)
        ]
        chosen = jax.random.randint(keys[-1], (size,), 0, len(jax.tree.leaves(held)[0]))
        batches = jax.tree.map(
            lambda *leaves: jnp.stack(leaves), *batches, jax.tree.map(lambda a: a[chosen], held)
        )
        slopes = jax.vmap(jax.grad(lambda w, rows: objective.losses(w, rows, None)[0].mean()), (None, 0))(
            params, batches
        )
        flat = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(slopes)], axis=1)
        logits += step * (flat[:-1] @ flat[-1]) / jnp.mean(jnp.linalg.norm(flat[:-1], axis=1))
        shares = jax.nn.softmax(logits)
        updates, state = optimizer.update(
            jax.tree.map(lambda leaf: jnp.tensordot(shares, leaf[:-1], 1), slopes), state, params
        )
        return (optax.apply_updates(params, updates), state, logits), shares

    start = params, optimizer.init(params), jnp.zeros(len(tasks))
    return jax.lax.scan(update, start, jax.random.split(key, stages * solver.steps))[1].mean(axis=0)
