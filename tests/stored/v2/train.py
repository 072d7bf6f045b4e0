"""The run whose checkpoints lie beside this file. It was stopped after 30 of its 40 updates."""

import jax
import optax

import cl_theory as cl


def train(**options):
    stage = cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40, sampler=cl.samplers.SuperLoss())
    solver = cl.Descent(optax.adam, 20, batch_size=8, learning_rate=0.1, carry_state=True)
    return cl.train(cl.Curriculum([stage, stage]), jax.random.key(0), solver, every=10, **options)
