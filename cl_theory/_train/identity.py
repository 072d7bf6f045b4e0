"""What ties a folder of checkpoints to one run: its settings and data exactly, and its code by behaviour."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_theory._core.parameters import Params
from cl_theory._curriculum.digest import Digests
from cl_theory._curriculum.step import Inputs, Step, score
from cl_theory._runtime import behaviour
from cl_theory._solvers.descent import is_stepwise
from cl_theory._train.driver import compiled, first, untuned

_PROBES = 16


def programs(steps: Sequence[Step]) -> str | None:
    digests = Digests()
    return behaviour.joined([digests.of_start(steps[0].task), *(digests.of_stage(s.draws, s) for s in steps)])


def probe(steps: Sequence[Step], blank: Inputs, code: Hashable) -> dict[str, list[Any]]:
    """Each stage's scores, and those after single updates from all over its schedule. None is chaotic."""
    found: list[Any] = []
    for position, step in enumerate(steps):
        inputs = blank._replace(
            sample=compiled(Step.draw, code)(step, blank.key, position), position=position
        )

        def scores(params: Params, step: Step = step) -> Any:
            return compiled(score, code)(step.task, params, blank.previous)

        found.append(scores(blank.previous)[:2])
        if not is_stepwise(step.solver):
            continue
        start = compiled(Step.begin, code)(step, inputs, untuned(step, blank.previous))
        before = sum(each.updates for each in steps[:position]) * (step.fresh is False)
        for number in np.unique(np.linspace(0, step.updates - 1, _PROBES).astype(int)).tolist():
            counted = jax.tree.map(
                lambda leaf, at=before + number: np.full(1, at, leaf.dtype) if _is_count(leaf) else leaf,
                start.state.optimizer_state,
            )
            then = start._replace(state=start.state._replace(optimizer_state=counted))
            after = first(
                jax.device_get(compiled(Step.advance, code)(step, inputs, then, number, number + 1))
            ).state
            moves = jax.tree.map(_moved, after.params, jax.device_get(blank.previous))
            found += [after.loss, sum(jax.tree.leaves(moves))]
        found.append(scores(after.params)[:2])
    return {"probe": found}


def _is_count(leaf: Any) -> bool:
    return bool(leaf.shape == (1,) and jnp.issubdtype(leaf.dtype, jnp.signedinteger))


def _moved(new: Any, old: Any) -> float:
    return (
        float(np.sum(np.square(new - old, dtype=float))) if jnp.issubdtype(new.dtype, jnp.floating) else 0.0
    )
