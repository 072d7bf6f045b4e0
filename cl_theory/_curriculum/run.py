"""Running one curriculum, as one pure function."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cl_theory._core import checks, loops
from cl_theory._core.parameters import Params
from cl_theory._core.programs import DRAWING, is_eager, program
from cl_theory._core.pytree import Stack, signature, stack
from cl_theory._curriculum.anchors import curvature_size
from cl_theory._curriculum.prepare import Sharing, prepare
from cl_theory._curriculum.stage import Curriculum, check_curriculum
from cl_theory._curriculum.step import Outcome, Step, first_anchor, outcome, score, threefry
from cl_theory._solvers.base import Solver
from cl_theory.tasks._base import is_linear
from cl_theory.tasks._shapes import check_params

# A single run is short, so compiling fewer programs is worth a good deal of padding.
_EAGER, _TRACED = Sharing(8.0, 1.0), Sharing(8.0, None)
_Carry = tuple[Params, Array | None]  # A solution, and its curvature if an anchor needs that.


class Result(NamedTuple):
    """The outcome of a curriculum. All but `params` and `init` have one entry a stage, on its own task.

    Attributes:
        params: The parameters after the last stage.
        error: The fraction misclassified, or the root mean squared error.
        risk: The expected loss.
        excess_risk: The risk above the best possible, or NaN if the task does not know that.
        gap: The solver's bound on its error, or NaN if it has none. Zero for a skipped stage.
        converged: Whether the solver succeeded. A network that has collapsed to one class has not.
        stage_mu: The μ used: the one chosen if there was a choice, and infinity for a skipped stage.
        anchor_distance: How far the stage moved its trainable parameters, in the ℓ2 norm.
        anchor_scale: The c of a `Rescaled` anchor, the decay of a `Curvature`, and otherwise 1.
        stage_params: The parameters after each stage.
        init: The first stage's anchor.
    """

    params: Params
    error: Array
    risk: Array
    excess_risk: Array
    gap: Array
    converged: Array
    stage_mu: Array
    anchor_distance: Array
    anchor_scale: Array
    stage_params: Params
    init: Params


def run(
    curriculum: Curriculum, key: Array, solver: Solver | None = None, *, init: Params | None = None
) -> Result:
    """Train the stages in turn, each anchored to the solution before it.

    This is a pure function, so it works under `jit` and `vmap`. Stages that differ only in numbers share
    one compiled program. Failures are reported in `converged`, never raised.

    Args:
        curriculum: The stages.
        key: Decides all draws. `jax.random.key(s)` gives seed s of a sweep.
        solver: Trains the stages that name no solver of their own. None is `cl.Exact()`.
        init: The first stage's anchor. None takes the first task's, which is zero for a linear model.

    Example:
        >>> task = cl.tasks.GaussianMixture(dim=10, margin=2.0)
        >>> result = cl.run(cl.Curriculum([cl.Stage(task, n=0), cl.Stage(task, n=100)]), jax.random.key(0))
        >>> print(result.error[0], result.error[1] < 0.05)
        0.5 True
    """
    check_curriculum(curriculum)
    key = threefry(checks.key(key))
    if init is not None:
        init = check_params("init", init, [curriculum.stages[0].task])

    kinds: dict[Hashable, tuple[int, list[Step]]] = {}
    places, eager = [], is_eager()
    steps = prepare(curriculum.stages, solver, _EAGER if eager else _TRACED)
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

    def train(kind: Stack[Step], slot: Array, position: Array, carry: _Carry) -> tuple[Outcome, Array | None]:
        step = kind.at(slot)
        stacked = step.train(step.draw(key, position), *carry, key, position, first_order)
        trained, curvature = jax.tree.map(lambda leaf: leaf[0], stacked)
        return outcome(trained, score(step.task, trained.params, carry[0])), curvature

    def next_stage(carry: _Carry, where: tuple[Array, Array]) -> tuple[_Carry, Outcome]:
        (kind, slot), position = where
        branches = [functools.partial(train, each) for each in kinds]
        done, curvature = loops.switch(kind, branches, slot, position, carry)
        return (done.params, curvature), done

    task = kinds[0].at(0).task
    anchor, curvature = first_anchor(task, init, key), None
    if any(kind.at(0).remembers for kind in kinds):
        curvature = jnp.zeros((curvature_size(task),) * 2, anchor.dtype)
    (params, _), outcomes = loops.scan(next_stage, (anchor, curvature), (places, jnp.arange(len(places))))
    return Result(**outcomes._asdict() | {"params": params}, stage_params=outcomes.params, init=anchor)
