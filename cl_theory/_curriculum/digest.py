"""Digests of the programs that stages run, which tell whether a user's code has changed."""

import dataclasses
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._core.parameters import Params
from cl_theory._core.pytree import signature
from cl_theory._curriculum.draws import first_anchor
from cl_theory._curriculum.scores import score
from cl_theory._curriculum.step import Inputs, Step, blank_memory
from cl_theory._runtime.behaviour import program_digest
from cl_theory._solvers.exact import Exact
from cl_theory._solvers.sgd import SGD
from cl_theory.tasks import Task
from cl_theory.tasks._base import params_like
from cl_theory.tasks._from_loss import as_if_on_device
from cl_theory.tasks._objective import objective_of


class Digests:
    """Traces each program once. A digest is None if its program calls back into Python."""

    def __init__(self) -> None:
        self._known: dict[Hashable, str | None] = {}

    def of_start(self, task: Task) -> str | None:
        return self._of(_start, task)

    def of_stage(self, step: Step) -> str | None:
        return self._of(_stage, dataclasses.replace(step, sharding=None), params_like(step.task))

    def _of(self, function: Callable[..., object], *arguments: object) -> str | None:
        if (key := signature(arguments)) not in self._known:
            self._known[key] = program_digest(function, *as_if_on_device(arguments))
        return self._known[key]


def _start(task: Task) -> Params:
    return first_anchor(task, None, jax.random.key(0))


def _stage(step: Step, params: Params) -> object:
    key, scores = jax.random.key(0), score(step.scored_task, params, params)
    inputs = Inputs(step.draw(key), params, jax.tree.map(jnp.zeros_like, blank_memory([step], params)), key)
    if type(step.trainer) not in (Exact, SGD):
        return scores, step.train(inputs)

    def loss(params: Params) -> Array:  # These solvers see no more of a task, and take long to trace.
        return objective_of(step.task).losses(params, inputs.sample[-1].pieces[0].examples, key)[0].mean()

    return scores, jax.value_and_grad(loss)(params)
