"""The main programs, lowered for accelerators that need not be present."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cl_theory as cl
from cl_theory._core.losses import get_loss
from cl_theory._curriculum.step import Inputs, Memory, Step
from cl_theory._solvers import batched, tuning
from cl_theory._sweep import programs
from cl_theory._sweep.api import SHARING
from cl_theory._sweep.plan import make_plan

X, Y, KEY = np.ones((24, 4), np.float32), np.ones(24, np.float32), jax.random.key(0)
MIXTURE = cl.tasks.GaussianMixture(4)


def path(loss):
    return functools.partial(cl.solve_path, loss=loss, classes=3 if loss == "softmax" else None), X, Y


def sweep_chunk():
    curriculum = cl.Curriculum([cl.Stage(MIXTURE, 24), cl.Stage(MIXTURE, 24, anchor=cl.Curvature())])
    plan = make_plan([curriculum], None, SHARING)

    def chunk(seeds):
        keys, params = programs.start((MIXTURE, None), seeds)
        ((source, (job,)),) = plan.levels[1]
        sample = programs.draw(source, (keys, [programs.normals(24, 5)(1, keys)]))
        runs = (Inputs(sample, params, Memory(jnp.zeros((2, 4, 4))), keys),)
        fits = [programs.over_seeds(Step.train)((step,), runs)[0] for step in (job.step, job.step.quick())]
        return fits, programs.score((MIXTURE, 1), (fits[0].params, params, seeds))

    return chunk, np.arange(2, dtype=np.uint32)


def study(loss):
    rows, one = tuning.Rows(X, Y[:, None], Y, np.arange(24) % 5), np.ones(2, np.float32)
    plain = tuning.Plain(rows, np.zeros((4, 1), np.float32), one[0], one)
    curved = tuning.Curved(
        rows, np.zeros((2, 4, 1), np.float32), one[0], one, one, np.zeros((2, 4, 4), np.float32)
    )
    jobs = jax.tree.map(lambda leaf: leaf[None], [plain, curved])
    return lambda jobs: [batched.program(get_loss(loss))(None, job) for job in jobs], jobs


def radius():
    def between(x, y):
        source, target = (cl.tasks.Dataset(x + shift, y, x, y) for shift in (0, 1))
        return cl.transfer.radius(source, target, x[0])

    return between, X, Y


def adversarial_training():
    images = np.zeros((8, 16, 16, 1), np.float32)
    data = cl.tasks.Dataset(images, np.arange(8) % 3, images, np.arange(8) % 3, loss="softmax")
    network = cl.tasks.Network(
        data, lambda rngs: cl.models.CNN((2, 2), 4, shape=(16, 16, 1), classes=3, rngs=rngs)
    )
    stage = cl.Stage(cl.tasks.Adversarial(network, 0.1), 8)
    return lambda key: cl.run(cl.Curriculum([stage]), key, cl.Descent(optax.adam(0.1), 2, batch_size=4)), KEY


CERTIFIED = {
    **{loss: functools.partial(path, loss) for loss in ("softmax", "hinge")},
    "gradient in a ball": lambda: (jax.grad(lambda x, y: cl.solve(x, y, radius=1.0).params.sum()), X, Y),
    "robust": lambda: (
        functools.partial(cl.run, cl.Curriculum([cl.Stage(cl.tasks.Adversarial(MIXTURE, 0.1), 24)])),
        KEY,
    ),
    "sweep": sweep_chunk,
    **{f"compare, {loss}": functools.partial(study, loss) for loss in ("squared", "logistic")},
    "radius": radius,
}


def lowered(function, *arguments):
    """One module for both platforms. Export refuses a host callback, and any custom call it does not know."""
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    assert not re.search(r"@\w*(callback|lapack)|stablehlo\.(send|recv|infeed|outfeed)", text)
    assert not re.search(r"[<x](f64|complex<f64)>", text)
    return text


def coarse_products(text):
    products = re.findall(r"stablehlo\.dot_general .*", text)
    assert products
    return [line for line in products if "[HIGHEST, HIGHEST]" not in line]


@pytest.mark.parametrize("name", CERTIFIED)
def test_a_certified_program_lowers_with_every_product_at_full_precision(name):
    assert coarse_products(lowered(*CERTIFIED[name]())) == []


def test_adversarial_training_lowers_with_the_accelerators_own_convolution():
    assert "stablehlo.convolution" in lowered(*adversarial_training())


def test_the_checks_catch_what_they_look_for(float64):
    assert coarse_products(lowered(lambda x: x.T @ x, X))
    with pytest.raises(AssertionError):
        lowered(lambda x: x.astype(float), X)
    with pytest.raises((NotImplementedError, ValueError, AssertionError)):
        lowered(lambda x: jax.pure_callback(np.sin, x, x), X)
