"""Mixtures, weights, and sources and trainers from outside."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import slow_except
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import cl_theory as cl
from cl_theory._curriculum import layout
from cl_theory._solvers.sources import _dealt
from cl_theory.tasks import Dataset, FromLoss, Mixture

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def tally(w, rows, key):
    """Under SGD at a rate of the batch size, each weight counts how often its row was drawn."""
    return -w[rows.reshape(len(rows), -1)[:, 0]]


def zeros(key):
    return jnp.zeros(60)


def counted(rows):
    return FromLoss(tally, zeros, rows, rows)


def counts(curriculum, steps, **options):
    result = cl.run(curriculum, KEY, cl.Descent(optax.sgd(4.0), steps, batch_size=4, **options))
    return np.asarray(result.params), result


PARTS = np.split(np.arange(60), [10, 30])


@given(
    st.lists(st.sampled_from([0, 1e-3, 0.2, 1, 3]), min_size=4, max_size=4).filter(any), st.integers(0, 99)
)
def test_batches_meet_the_shares_closely(shares, seed):
    shares = np.float32(shares) / sum(shares)
    dealt = np.asarray(_all_dealt(shares, jax.random.key(seed)), int)
    assert (dealt.sum(axis=1) == 7).all()
    assert (np.abs(dealt - 7 * shares) < 1 + 1e-4).all()
    assert (np.abs(dealt.sum(axis=0) - 7000 * shares) < 8).all()
    assert not dealt[:, shares == 0].any()


@jax.jit
def _all_dealt(shares, key):
    return jax.vmap(lambda step: _dealt(shares, 7, key, step))(jnp.arange(1000))


@pytest.mark.parametrize("kind", ["joined", "apart", "in turns"])
def test_a_mixture_draws_by_its_shares_and_goes_through_each_tasks_epochs(kind, monkeypatch):
    monkeypatch.setattr(layout, "_MAX_JOINED", 0 if kind == "apart" else 1000)
    tasks = [
        counted(rows[:, None] if kind == "in turns" and i == 1 else rows) for i, rows in enumerate(PARTS)
    ]
    stage = cl.Stage(Mixture(tasks, [5, 3, 2]))
    seen, result = counts(cl.Curriculum([stage]), 100, replace=False)
    np.testing.assert_allclose(result.drawn[0], [seen[rows].sum() / 400 for rows in PARTS], atol=1e-6)
    np.testing.assert_allclose(result.drawn[0], [0.5, 0.3, 0.2], atol=0.025)
    assert all(np.ptp(seen[rows]) <= 1 for rows in PARTS)


@pytest.mark.parametrize("control", slow_except(["mixed", "pooled", "target_only"], "mixed"))
def test_a_controls_epochs_run_on_through_the_stages_that_lend_to_it(control):
    curriculum = cl.Curriculum(cl.Stage(counted(rows)) for rows in PARTS)
    seen = counts(getattr(curriculum, control)(), 4, replace=False)[0]
    assert seen.sum() == 48
    assert all(np.ptp(seen[rows]) <= 1 for rows in PARTS)


def test_every_row_of_a_source_of_a_hundred_million_can_be_drawn():
    class Numbers:
        shape, dtype = (100_000_000,), np.dtype("int32")

        def __getitem__(self, numbers):
            return numbers

    def last_bits(w, rows, key):
        return tally(w, rows % 32 + 32 * (rows >= 99_000_000), key)

    def init(key):
        return jnp.zeros(64)

    small = np.zeros(3, np.int32)
    tasks = [FromLoss(last_bits, init, rows, small) for rows in (Numbers(), small)]
    solver = cl.Descent(optax.sgd(4096.0), 30, batch_size=4096)
    seen = np.asarray(cl.run(cl.Curriculum([cl.Stage(Mixture(tasks, [1, 0]))]), KEY, solver).params)
    # A float32 would reach only every eighth or twelfth of the last rows.
    assert seen[32:].min() > 0
    assert seen[32:].sum() == pytest.approx(0.01 * seen.sum(), rel=0.1)


def test_shares_and_weights_give_scikit_learns_weighted_ridge():
    xs = [RNG.normal(size=(n, 3)) for n in (12, 20)]
    ys = [x @ RNG.normal(size=3) for x in xs]
    tasks, weights = (
        [Dataset(x, y, x, y, loss="squared") for x, y in zip(xs, ys, strict=True)],
        RNG.random(32) * 3,
    )
    weights[5] = 0
    curriculum = cl.Curriculum([cl.Stage(Mixture(tasks, [0.7, 0.3]), mu=0.5, weights=weights)])
    each = weights * np.repeat([0.7 / 12, 0.3 / 20], [12, 20])
    peer = Ridge(0.5, fit_intercept=False).fit(np.vstack(xs), np.concatenate(ys), each).coef_
    noisy = cl.Descent(optax.sgd(optax.linear_schedule(0.05, 0, 3000)), 3000, batch_size=16)
    for solver, error in ((cl.Exact(), 2e-3), (cl.Descent(optax.sgd(0.2), 200), 1e-4), (noisy, 0.02)):
        result = cl.run(curriculum, KEY, solver)
        np.testing.assert_allclose(result.params, peer, atol=error)
        np.testing.assert_allclose(result.drawn, [[0.7, 0.3]], atol=1e-3)
        assert result.gap[0] < error


@pytest.mark.slow
def test_a_result_tells_what_a_mixer_drew():
    groups = np.repeat([0, 1, 2], [10, 20, 30])
    # Only the second group's loss is above its reference.
    mixer = cl.samplers.Mixer(groups, reference=np.where(groups == 1, -1e3, 1e3))
    stages = [cl.Stage(counted(np.arange(60)), 0), cl.Stage(Mixture(map(counted, PARTS)), sampler=mixer)]
    seen, result = counts(cl.Curriculum(stages), 100)
    np.testing.assert_allclose(
        result.drawn, [[0, 0, 0], [seen[rows].sum() / 400 for rows in PARTS]], atol=1e-6
    )
    assert result.drawn[1, 1] > 0.8


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Harder:
    """Fresh rows, from a range that widens as the stage goes on."""

    widest: float

    def init(self, steps):
        return jnp.float32(steps)

    def sample(self, state, key, step, batch_size):
        limit = 1 + self.widest * (step + 1) / state
        return cl.Sample(jax.random.randint(key, (batch_size,), 0, limit.astype(int)))

    def update(self, state, sample, losses):
        return sample.weights, state


def test_a_source_from_outside():
    seen = counts(cl.Curriculum([cl.Stage(counted(np.arange(60)), source=Harder(20.0))]), 200)[0]
    assert (seen.sum(), seen[21:].sum()) == (800, 0)
    assert seen[:5].sum() > 5 * seen[15:].sum() > 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Averaged:
    """SGD that gives the mean of its iterates."""

    rate: float
    steps, batch_size = 30, 4

    def init(self, problem):
        return problem.start, problem.start

    def advance(self, problem, state, update):
        grad, seen = jax.grad(update.objective, has_aux=True)(state[0])
        w = state[0] - self.rate * grad
        return (w, state[1] + (w - state[1]) / (update.number + 1)), seen

    def solution(self, problem, state):
        return state[1]


@pytest.mark.slow
def test_a_trainer_from_outside_gets_curves_checkpoints_controls_and_gradients(tmp_path):
    task = Dataset(np.ones((6, 1)), np.ones(6), np.ones((6, 1)), np.ones(6), loss="squared")
    curriculum, steps = cl.Curriculum([cl.Stage(task, mu=0.0)]), []

    def train(rate=0.1, **options):
        return cl.train(curriculum, KEY, Averaged(rate), every=10, store=tmp_path, **options)

    def error(rate, steps=30):
        return np.mean((1 - rate) ** np.arange(1, steps + 1))

    train(callback=lambda now: True)
    history = train(callback=lambda now: steps.append(now.step))
    assert steps == [20, 30]
    np.testing.assert_allclose(
        history.curves["error"][:, 0], [error(0.1, n) for n in (10, 20, 30)], rtol=1e-4
    )
    with pytest.raises(ValueError, match="differ in the solver"):
        train(0.2)
    slope = jax.grad(lambda rate: cl.run(curriculum, KEY, Averaged(rate)).error[0])(0.1)
    assert slope == pytest.approx((error(0.1001) - error(0.0999)) / 0.0002, rel=1e-3)
    control = cl.run(cl.Curriculum([*curriculum] * 2).target_only(), KEY, Averaged(0.1))
    assert control.error[1] == pytest.approx(error(0.1) ** 2, rel=1e-4)


def test_the_exact_solver_gives_the_same_through_the_trainers_protocol():
    @jax.tree_util.register_static
    class Plainly:
        steps = 1
        init, advance, solution = (
            staticmethod(getattr(cl.Exact(), name)) for name in ("init", "advance", "solution")
        )

    curriculum = cl.Curriculum([cl.Stage(cl.tasks.LinearRegression(np.ones(5)), 20, 0.5)])
    np.testing.assert_allclose(
        cl.run(curriculum, KEY, Plainly()).params, cl.run(curriculum, KEY).params, atol=1e-5
    )


LAW = cl.tasks.GaussianMixture(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mixture([]), "list of tasks"),
        (lambda: Mixture([LAW, LAW], [1.0]), "2 tasks"),
        (lambda: Mixture([LAW, LAW], [0, 0]), "All the shares are zero"),
        (lambda: Mixture([LAW, LAW], [2, -1]), "negative"),
        (lambda: Mixture([LAW, cl.tasks.GaussianMixture(4)]), "same dimension"),
        (lambda: cl.tasks.Adversarial(Mixture([LAW, LAW]), 0.1), "Wrap each"),
        (lambda: cl.Stage(Mixture([LAW, LAW])), "Pass n"),
        (lambda: cl.Stage(Mixture([LAW, LAW]), [1, 2, 3]), "3 entries"),
        (lambda: cl.Stage(Mixture([LAW, LAW], [1, 0]), [0, 5]), "has a share has n = 0"),
        (lambda: cl.Stage(counted(PARTS[0]), weights=np.ones(9)), "10 training rows"),
        (lambda: cl.Stage(Mixture([LAW, LAW], [1, 1]), 5, sampler=cl.samplers.SmallLoss()), "with shares"),
        (lambda: cl.Stage(LAW, source=LAW), "not a source"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
