import functools

import jax
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import cl_theory as cl
from cl_theory.tasks import Dataset, GaussianMixture, SelfLabelled

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def turning(loss="logistic", model=None, mu=1.0, **more):
    clouds = [GaussianMixture(2, margin=3.0, angle=angle, loss=loss) for angle in range(0, 181, 10)]
    first, *rest = clouds if model is None else (cl.tasks.Network(each, model) for each in clouds)
    return cl.Curriculum(
        [cl.Stage(first, 200, mu), *(cl.Stage(SelfLabelled(each), 200, mu, **more) for each in rest)]
    )


def test_the_defaults_follow_two_clouds_round_and_the_anchor_holds_the_logistic_loss_back():
    assert cl.run(turning(), KEY).error[-1] < 0.01
    assert cl.run(turning("squared"), KEY).error[-1] < 0.01
    assert cl.run(turning(anchor=cl.Rescaled(1.0)), KEY).error[-1] > 0.9


@pytest.mark.slow
def test_a_network_follows_them_and_both_drivers_agree():
    arguments = (
        turning(model=functools.partial(cl.models.MLP, [2, 8, 1]), mu=0.0),
        KEY,
        cl.Descent(optax.adamw(0.03, weight_decay=1.0), 60, batch_size=32),
    )
    result = cl.run(*arguments)
    assert result.error[-1] < 0.02
    np.testing.assert_allclose(cl.train(*arguments, every=None).result.risk, result.risk, atol=1e-3)


@pytest.mark.parametrize("balanced", [False, True])
def test_a_stage_fits_the_confident_share_of_its_own_labels_and_never_sees_true_ones(balanced):
    x, teacher = RNG.normal(size=(40, 2)), np.array([2.0, -1.0])
    x *= np.sign(x @ teacher)[:, None] * np.where(np.arange(40) < 10, -0.3, 1)[:, None]
    lead, said = np.abs(x @ teacher), x @ teacher > 0
    cut = np.where(said, np.median(lead[said]), np.median(lead[~said])) if balanced else np.median(lead)
    kept = lead > cut
    peer = LogisticRegression(C=1 / (20 * 0.1), fit_intercept=False).fit(
        np.r_[x[kept], -x[kept]], np.r_[said[kept], ~said[kept]], 0.5
    )
    task = SelfLabelled(Dataset(x, RNG.integers(2, size=40), x, said), keep=0.5, balanced=balanced)
    result = cl.run(cl.Curriculum([cl.Stage(task, 40, 0.1)]), KEY, init=teacher)
    np.testing.assert_allclose(result.params, peer.coef_[0], atol=0.02)


def test_bad_input():
    with pytest.raises(ValueError, match="regression cannot label itself"):
        SelfLabelled(cl.tasks.LinearRegression(np.ones(2)))
    with pytest.raises(ValueError, match="no model to label it"):
        cl.sweep(turning().target_only(), seeds=1)
    with pytest.raises(ValueError, match=r"keep is 1\.5"):
        SelfLabelled(GaussianMixture(2), keep=1.5)
