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
from cl_theory._core.pytree import Stack, signature, stack
from cl_theory._curriculum.curriculum import Curriculum, check_curriculum
from cl_theory._curriculum.draws import first_anchor, threefry
from cl_theory._curriculum.prepare import FOR_SHORT_RUNS, check_first, prepare
from cl_theory._curriculum.result import Result
from cl_theory._curriculum.step import Inputs, Memory, Outcome, Step, blank_memory, outcome, score
from cl_theory._solvers.base import Solver
from cl_theory.tasks._objective import is_linear
from cl_theory.tasks._shapes import check_params

_TRACED = FOR_SHORT_RUNS._replace(across=None)
_Carry = tuple[Params, Memory]


def run(
    curriculum: Curriculum, key: Array, solver: Solver | None = None, *, init: Params | None = None
) -> Result:
    """Train the stages in turn, each anchored to the solution before it.

    This is a pure function, so it works under `jit` and `vmap`. Stages that differ only in numbers share
    one compiled program. Failures are reported in `converged`, never raised.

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
    kinds: dict[Hashable, tuple[int, list[Step]]] = {}
    places, eager = [], is_eager()
    steps = prepare([curriculum.stages], solver, FOR_SHORT_RUNS if eager else _TRACED)[0]
    for step in steps:
        kind, members = kinds.setdefault(signature(step), (len(kinds), []))
        places.append((kind, len(members)))
        members.append(step)
    arguments = [stack(members) for _, members in kinds.values()], np.array(places), init, key
    if eager and any(tried := [step.has_fallback for step in steps]):
        result = _scan(*arguments, first_order=True)
        if (np.asarray(result.converged) | np.isnan(np.asarray(result.gap)))[tried].all():
            return result
    return _scan(*arguments, first_order=False, tuned=is_linear(steps[0].task))


@functools.partial(program, on_cpu=DRAWING, static_argnames="first_order")
def _scan(
    kinds: list[Stack[Step]], places: Array, init: Params | None, key: Array, first_order: bool
) -> Result:
    """A loop over the stages with one branch for each kind, so its size does not grow with their number."""

    def train(kind: Stack[Step], slot: Array, position: Array, carry: _Carry) -> tuple[Outcome, Memory]:
        step = kind.at(slot)
        stacked = step.train(Inputs(step.draw(key, position), *carry, key, position), first_order)
        trained, memory = at_index(stacked, 0)
        return outcome(trained, score(step.task, trained.params, carry[0])), memory

    def next_stage(carry: _Carry, where: tuple[Array, Array]) -> tuple[_Carry, Outcome]:
        (kind, slot), position = where
        branches = [functools.partial(train, each) for each in kinds]
        done, memory = loops.switch(kind, branches, slot, position, carry)
        return (done.params, memory), done

    steps = [kind.at(0) for kind in kinds]
    anchor = first_anchor(steps[0].task, init, key)
    memory = jax.tree.map(jnp.zeros_like, blank_memory(steps, anchor))
    (params, _), outcomes = loops.scan(next_stage, (anchor, memory), (places, jnp.arange(len(places))))
    return Result(**outcomes._asdict() | {"params": params}, stage_params=outcomes.params, init=anchor)


def check_run(curriculum: Curriculum, key: Array, init: Params | None) -> tuple[Array, Params | None]:
    tasks = [check_curriculum(curriculum).stages[0].task]
    check_first(curriculum.stages, init)
    return threefry(checks.key(key)), None if init is None else check_params("init", init, tasks)
