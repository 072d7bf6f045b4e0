"""The runs that lie beside this file: two seeds of the sweep, and half of the training."""

import jax
import numpy as np
import optax

import cl_theory as cl

X = np.sin(np.arange(60.0)).reshape(20, 3)
TASKS = [cl.tasks.Dataset(X, X[:, 0] + shift, X, X[:, 0], loss="squared") for shift in (1, 0)]
CURRICULUM = cl.Curriculum([cl.Stage(cl.tasks.Mixture(TASKS, [0.25, 0.75]))])
SOLVER = cl.Descent(optax.adam, 20, batch_size=8, learning_rate=0.1, replace=False)


def sweep(seeds, **options):
    return cl.sweep(CURRICULUM, seeds=seeds, solver=SOLVER, every=10, **options)


def train(**options):
    return cl.train(CURRICULUM, jax.random.key(0), SOLVER, every=10, **options)
