"""Tuning a curriculum by gradient descent through its stages."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from cl_theory._core import checks
from cl_theory._core.numerics import select
from cl_theory._core.parameters import Params
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.run import run
from cl_theory._solvers.one_piece import AnySolver
from cl_theory._sweep.api import ConvergenceWarning
from cl_theory.design._pilot import for_validation, validation_task, with_mus


class Tuned(NamedTuple):
    """What `tune` gives.

    Attributes:
        curriculum: The tuned curriculum.
        settings: What builds it. If a `Curriculum` was given, the logarithm of each μ.
        risks: The validation risk before each step.

    Example:
        >>> stage = cl.Stage(cl.tasks.LinearRegression(jnp.array([1.0, 0.0])), n=30, mu=10.0)
        >>> options = {"steps": 5, "batch_size": 1, "solver": cl.SGD()}
        >>> curriculum, log_mus, risks = cl.design.tune(cl.Curriculum([stage]), jax.random.key(0), **options)
        >>> print(jnp.isclose(curriculum.stages[0].mu, jnp.exp(log_mus[0])))
        True
    """

    curriculum: Curriculum
    settings: Params
    risks: Array


def tune(
    build: Callable[[Params], Curriculum] | Curriculum,
    key: Array,
    start: Params = None,
    *,
    steps: int = 200,
    batch_size: int = 16,
    optimizer: optax.GradientTransformation | None = None,
    solver: AnySolver | None = None,
) -> Tuned:
    """Minimise the last stage's validation risk over a curriculum's numbers, on fresh draws at each step.

    A target that has a table is scored on 30% of its training rows, never on its test rows. The score is
    always that of the target as `start` builds it, and without any weights of its stage, so the descent
    cannot gain by making the target easier.

    Args:
        build: Makes a Curriculum from a pytree of settings. Keep a positive number positive by making its
            logarithm the setting. A Curriculum in place of a function has every μ tuned in that way.
        key: Decides the draws.
        start: The first settings, if `build` is a function.
        steps: The number of updates.
        batch_size: Runs averaged in each update.
        optimizer: None is Adam with a step that falls from 0.1, which suits settings of about unit scale.
        solver: As in `cl.run`.

    Returns:
        A `Tuned`: the curriculum, its settings, and the risks along the way.

    Example:
        >>> task = cl.tasks.LinearRegression(jnp.array([1.0, 0.0]))
        >>> curriculum, key = cl.Curriculum([cl.Stage(task, n=30, mu=10.0)]), jax.random.key(0)
        >>> tuned = cl.design.tune(curriculum, key, steps=5, batch_size=1, solver=cl.SGD())
        >>> print(tuned.curriculum.stages[0].mu < 10, tuned.risks.shape)
        True (5,)
    """
    if isinstance(build, Curriculum):
        make, start = _by_log_mu(build, start)
    elif start is None:
        raise ValueError("A build function needs its first settings. Pass start=, a pytree of numbers.")
    else:
        make = build
    steps, batch_size = checks.whole("steps", steps, 1), checks.whole("batch_size", batch_size, 1)
    start = jax.tree.map(lambda leaf: jnp.asarray(checks.finite("start", leaf), float), start)
    target = validation_task(for_validation(check_curriculum(make(start))))
    descent = optimizer or optax.adam(optax.cosine_decay_schedule(0.1, steps))

    def risk(settings: Params, keys: Array) -> Array:
        curriculum = for_validation(make(settings))
        return jnp.mean(jax.vmap(lambda key: target.evaluate(run(curriculum, key, solver).params).risk)(keys))

    def step(carry: tuple[Params, Params], keys: Array) -> tuple[tuple[Params, Params], tuple[Array, Array]]:
        settings, state = carry
        value, gradient = jax.value_and_grad(risk)(settings, keys)
        updates, state = descent.update(gradient, state, settings)
        usable = jnp.isfinite(value + optax.tree.norm(gradient))
        return select(usable, (optax.apply_updates(settings, updates), state), carry), (value, usable)

    keys = jax.random.split(checks.key(key), (steps, batch_size))
    (settings, _), (risks, usable) = lax.scan(step, (start, descent.init(start)), keys)
    if not checks.is_traced(usable) and not usable.all():
        warnings.warn(
            f"{np.sum(~usable)} of {steps} steps met NaN and were skipped. Make every setting valid at any "
            "value, for example by tuning the logarithm of mu.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Tuned(make(settings), settings, risks)


def _by_log_mu(curriculum: Curriculum, start: Params) -> tuple[Callable[[Array], Curriculum], Array]:
    if start is not None:
        raise ValueError(
            "A Curriculum starts from its own values of mu. Leave start out, or pass a function."
        )
    mus = [stage.mu for stage in curriculum]
    if not all(checks.is_traced(mu) or (isinstance(mu, float) and 0 < mu < np.inf) for mu in mus):
        raise ValueError("Tuning starts from each stage's mu. Make every one a finite, positive number.")
    return lambda log_mus: with_mus(curriculum, jnp.exp(log_mus)), jnp.log(jnp.array(mus))
