"""One stage of one run, as compiled programs that give their state's memory back and keep its sharding."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.tree_util import KeyPath

from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params, distance, float_type, trainable
from cl_theory._core.programs import DRAWING, SMALL_STEPS, program
from cl_theory._curriculum.choose import Choice
from cl_theory._curriculum.draws import Draws, first_anchor
from cl_theory._curriculum.scores import Guided, Scores, evaluate, guided
from cl_theory._curriculum.step import Inputs, Memory, StageState, Step, Trained, blank_memory
from cl_theory._runtime.behaviour import has_large_constants, retraced
from cl_theory._runtime.sharding import is_spread
from cl_theory.tasks import Score, Task
from cl_theory.tasks._base import frozen_in

# The path, shape and sharding of each weight that lies on a mesh whose axes XLA assigns.
Placement = tuple[tuple[KeyPath, tuple[int, ...], NamedSharding], ...]
T = TypeVar("T")
_WORTH_DONATING = 16 << 20  # Bytes of weights, from which a carried state is moved and not copied.


class StageRun:
    """The `Call` that `drive` needs. No state or result is stacked over μ here."""

    def __init__(self, step: Step, previous: Params, memory: Memory, key: Array, code: Hashable = "") -> None:
        self.step, self.previous, self._code = step, previous, code
        self._training = step.for_training()
        self._spread = is_spread((previous, frozen_in(step)))
        self._is_large = sum(leaf.nbytes for leaf in jax.tree.leaves(previous)) > _WORTH_DONATING
        self._placement = _placement(previous) if self._spread else ()
        self._blank = blank_memory([step], previous)
        if memory.curvature is None:
            memory = memory._replace(curvature=_zeros(self._blank.curvature))
        if step.trainer is not None:  # It takes only what is meant for it.
            memory = memory._replace(carry=None if step.fresh is not False else memory.carry)
        sample = () if step.draws is None else self._compiled(Draws.sample, brief=True)(step.draws, key)
        self._inputs = Inputs(sample, previous, memory, key)

    def __call__(self, method: Callable[..., Any], state: StageState | None = None, *more: object) -> Any:
        # What a program replaces is its first argument, and is given up to it.
        spent, inputs = state and state.running, self._inputs
        if method is Step.begin:
            spent = inputs.memory.carry
            self._inputs = inputs = inputs._replace(memory=inputs.memory._replace(carry=None))
        carries = self._is_large and self.step.fresh is not None and method in (Step.begin, Step.finish)
        function = self._compiled(
            _unstacked(method, self._placement),
            carries or method is Step.advance,
            method in (Step.begin, Step.current, Step.finish) and not self._is_large,
        )
        arguments = spent, state and state._replace(running=None), self._training, inputs, *more  # type: ignore[arg-type]
        if carries:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Some donated buffers were not usable")
                return function(*arguments)
        found = function(*arguments)
        return state._replace(running=found) if state and method is Step.advance else found

    def through(self, stops: np.ndarray) -> tuple[Trained, Memory, Params]:
        """`Step.through`, for a small model."""
        compiled = _program(_unstacked(Step.through, self._placement), self._code, False, True)
        inputs = self._inputs
        if self.step.fresh is True:  # With a state to ignore, it shares the program of the later stages.
            inputs = inputs._replace(memory=inputs.memory._replace(carry=_zeros(self._blank.carry)))
        return compiled(None, None, self._training, inputs, stops)

    def evaluate(self, task: Task, params: Params) -> Score:
        return self._compiled(evaluate)(task, params)

    def guided(self, task: Task, params: Params) -> Guided:
        return self._compiled(guided)(task, params)

    def score(self, task: Task, params: Params) -> Scores:
        return Scores(*self.evaluate(task, params), self._compiled(distance)(params, self.previous))

    def _compiled(
        self, function: Callable[..., T], donates: bool = False, brief: bool = False
    ) -> Callable[..., T]:
        """A `brief` program runs once a stage, and takes longer to compile well than to run."""
        compiled = _program(function, self._code, donates)
        # `program` would replicate its results on a mesh of explicit axes.
        return compiled.jitted if self._spread else functools.partial(compiled, tuned=brief)


def started(task: Task, key: Array, code: Hashable) -> Params:
    """Weights that `init` closes over are returned as they are. A program would copy and gather them."""
    if (given := getattr(task, "start", None)) is not None and is_spread(given):
        return first_anchor(task, None, key)
    compiled = _program(first_anchor, code, False)
    traced = compiled.jitted.trace(task, None, key).jaxpr
    if has_large_constants(traced) or is_spread(traced.consts):
        return first_anchor(task, None, key)
    is_small = sum(each.size for each in traced.out_avals) < _WORTH_DONATING // 4
    return compiled(task, None, key, tuned=is_small and not is_spread(task))


def untuned(step: Step, previous: Params) -> Choice | None:
    """What stands in for a choice by folds, which takes long. None if the stage makes none."""
    return None if isinstance(step.mu, float) else Choice(*np.ones((3, 1, 1), float_type(previous)))


@functools.lru_cache(maxsize=256)
def _program(function: Callable[..., object], code: Hashable, donates: bool, steps: bool = False) -> program:
    options = SMALL_STEPS if steps else DRAWING
    return program(retraced(function, code), options, donate_argnums=(0,) if donates else ())


@functools.lru_cache(maxsize=256)
def _unstacked(method: Callable[..., Any], placement: Placement) -> Callable[..., Any]:
    def stage(spent: Any, rest: StageState | None, step: Step, inputs: Inputs, *more: object) -> Any:
        own = []
        if rest is not None:
            own.append(StageState(*at_index((spent, rest.mu, rest.scale), None), rest.settled))
        elif method is Step.begin:
            inputs = inputs._replace(memory=inputs.memory._replace(carry=spent))
        found = method(step, inputs, *own, *more)
        if not isinstance(found, StageState):
            return _placed(at_index(found, 0), placement)
        running, mu, scale = at_index(found[:3], 0)
        running = _placed(running, placement)
        return running if method is Step.advance else StageState(running, mu, scale, found.settled)

    stage.__name__ = method.__name__  # As profiles and logs of compiling show it.
    return stage


def _zeros(like: T) -> T:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)


def _placement(params: Params) -> Placement:
    leaves = (*jax.tree.leaves_with_path(params), *jax.tree.leaves_with_path(trainable(params)))
    return tuple(
        (path, leaf.shape, leaf.sharding)
        for path, leaf in leaves
        if isinstance(getattr(leaf, "sharding", None), NamedSharding) and not leaf.sharding.mesh.explicit_axes
    )


def _placed(tree: T, placement: Placement) -> T:
    """An optimiser's moments begin as zeros, which XLA would put whole on every device."""

    def place(path: KeyPath, leaf: Array) -> Array:
        alike = [(own, sharding) for own, shape, sharding in placement if shape == leaf.shape]
        named = [sharding for own, sharding in alike if path[len(path) - len(own) :] == own]
        return lax.with_sharding_constraint(leaf, (named or [alike[0][1]])[0]) if alike else leaf

    return jax.tree.map_with_path(place, tree)
