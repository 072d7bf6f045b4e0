"""Running one curriculum, as one pure function."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks, loops
from cl_theory._core.numerics import at_index
from cl_theory._core.parameters import Params
from cl_theory._core.programs import DRAWING, is_eager, program
from cl_theory._core.pytree import Stack, identity, signature, stack, unchecked
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.draws import first_anchor, threefry
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, check_first, prepare
from cl_theory._curriculum.result import Result
from cl_theory._curriculum.scores import score
from cl_theory._curriculum.step import Inputs, Memory, Outcome, Step, blank_memory
from cl_theory._runtime.sharding import is_spread
from cl_theory._solvers.one_piece import AnySolver
from cl_theory.tasks._base import frozen_in, params_like
from cl_theory.tasks._objective import is_linear
from cl_theory.tasks._shapes import check_params

_TRACED = FOR_SHORT_RUNS._replace(across=None)
_Carry = tuple[Params, Memory]


def run(
    curriculum: Curriculum, key: Array, solver: AnySolver | None = None, *, init: Params | None = None
) -> Result:
    """Train the stages in turn, each anchored to the solution before it.

    This is a pure function, so it works under `jit`, `vmap` and `grad`. Stages that differ only in numbers
    share one compiled program. Failures are reported in `converged`, never raised.

    Stage t finds wₜ = argmin (1/n) Σ ℓ(zᵢ; w) + μ/2 · ‖w − wₜ₋₁‖², as in
    [Arora, Wang and Zhang (2025)](https://openreview.net/forum?id=VIP5mV8x0b).

    Args:
        curriculum: The stages.
        key: Decides all draws. `jax.random.key(s)` gives seed s of a sweep.
        solver: Trains the stages that name no solver of their own. None is `cl.Exact()`.
        init: The first stage's anchor. None takes the first task's, which is zero for a linear model.

    Returns:
        A `Result`: the last parameters, and each stage's scores on its own task.

    Example:
        >>> curriculum = cl.Curriculum([cl.Stage(cl.tasks.GaussianMixture(dim=5), n=40)] * 2)
        >>> result = cl.run(curriculum, jax.random.key(0))
        >>> print(result.params.shape, result.error[-1] < 0.25)
        (5,) True
    """
    key, init = check_run(curriculum, key, init)
    eager = is_eager()
    steps = prepare([curriculum.stages], solver, FOR_SHORT_RUNS if eager else _TRACED)[0]
    width = max(step.width for step in steps)
    if eager and any(tried := [step.has_fallback for step in steps]):
        result = _scan(*_stacked([step.quick() for step in steps]), init, key, width=width)
        if (np.asarray(result.converged) | np.isnan(np.asarray(result.gap)))[tried].all():
            return result
    # Sharded weights must stay so, and `program` would replicate its results.
    weights = init, params_like(steps[0].task), frozen_in(steps)
    if is_spread(jax.tree.map(lambda leaf: jax.typeof(leaf) if checks.is_traced(leaf) else leaf, weights)):
        return _scan.jitted(*_stacked(steps), init, key, width=width)
    return _scan(*_stacked(steps), init, key, width=width, tuned=is_linear(steps[0].task))


def trained_params(
    curriculum: Curriculum, key: Array, solver: AnySolver | None, init: Params | None
) -> Params:
    """`run`'s parameters, within a trace. A share of zero gets no derivative, which spares compiling one."""
    steps = prepare([curriculum.stages], solver, _TRACED)[0]
    steps = [unchecked(step, feed=step.feed and unchecked(step.feed, traced_shares=False)) for step in steps]
    return _scan.jitted(*_stacked(steps), init, key, width=max(step.width for step in steps)).params


def _stacked(steps: list[Step]) -> tuple[list[Stack[Step]], np.ndarray]:
    """The steps of each kind, and for each stage its kind and its place among those."""
    kinds: dict[Hashable, tuple[int, list[Step]]] = {}
    places = []
    for step in steps:
        # Stacking would copy frozen weights, unless they are the very same arrays.
        kind, members = kinds.setdefault((signature(step), identity(frozen_in(step))), (len(kinds), []))
        places.append((kind, len(members)))
        members.append(step)
    # Under a derivative, rows that every stage draws alike are then kept once.
    return [stack(members, not is_eager()) for _, members in kinds.values()], np.array(places)


@functools.partial(program, on_cpu=DRAWING, static_argnames="width")
def _scan(kinds: list[Stack[Step]], places: Array, init: Params | None, key: Array, width: int) -> Result:
    """A loop over the stages with one branch for each kind, so its size does not grow with their number."""

    def train(kind: Stack[Step], slot: Array, carry: _Carry) -> tuple[Outcome, Memory]:
        step = kind.at(slot)
        trained, memory = at_index(step.train(Inputs(step.draw(key), *carry, key)), 0)
        return step.outcome(trained, score(step.scored_task, trained.params, carry[0]), width), memory

    def next_stage(carry: _Carry, place: Array) -> tuple[_Carry, Outcome]:
        branches = [functools.partial(train, each) for each in kinds]
        done, memory = loops.switch(place[0], branches, place[1], carry)
        return (done.params, memory), done

    steps = [kind.at(0) for kind in kinds]
    anchor = first_anchor(steps[0].scored_task, init, key)
    memory = jax.tree.map(jnp.zeros_like, blank_memory(steps, anchor))
    (params, _), outcomes = loops.scan(next_stage, (anchor, memory), places)
    return Result(**outcomes._asdict() | {"params": params}, stage_params=outcomes.params, init=anchor)


def check_run(curriculum: Curriculum, key: Array, init: Params | None) -> tuple[Array, Params | None]:
    tasks = [check_curriculum(curriculum).stages[0].task]
    check_first(curriculum.stages, init)
    return threefry(checks.key(key)), None if init is None else check_params("init", init, tasks)
