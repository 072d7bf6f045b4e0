"""What ties a folder of checkpoints to one run: its digests, its programs, and a few updates' results."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath
from jax.typing import ArrayLike

from cl_theory._core.parameters import Params, is_float
from cl_theory._curriculum.digest import Digests
from cl_theory._curriculum.step import Memory, Step
from cl_theory._runtime import behaviour
from cl_theory._runtime.checkpoints import Checkpoints, open_checkpoints
from cl_theory._store.fingerprint import fingerprint
from cl_theory._train.stage_run import StageRun, untuned

_PROBES = 16


def programs(steps: Sequence[Step]) -> str | None:
    digests = Digests()
    return behaviour.joined([digests.of_start(steps[0].scored_task), *map(digests.of_stage, steps)])


def opened(
    folder: Path,
    parts: Mapping[str, object],
    programs: str | None,
    probe: Callable[[], dict[str, list[ArrayLike]]],
) -> AbstractContextManager[Checkpoints]:
    """The folder's checkpoints, if it is new or these are its settings, data and code."""
    digests = fingerprint({**parts, "the precision": jax.dtypes.canonicalize_dtype(float)})
    return open_checkpoints(folder, {"digests": digests}, programs, probe)


def probe(steps: Sequence[Step], first: Params, key: Array, code: Hashable) -> dict[str, list[ArrayLike]]:
    """Each stage's scores, and those after single updates from all over its schedule.

    One update cannot amplify rounding, as a whole run does.
    """
    found: list[ArrayLike] = []
    for position, step in enumerate(steps):
        run = StageRun(step, first, Memory(), key, code)
        found.append(np.array(run.evaluate(step.scored_task, first)[:2]))
        if not hasattr(step.trainer, "_along") and step.trainer is not None:
            before = sum(each.updates for each in steps[:position]) * (step.fresh is False)
            for number in np.unique(np.linspace(0, step.updates - 1, _PROBES).astype(int)).tolist():
                loss, moved, scores = _one_update(run, number, before + number, number == step.updates - 1)
                found += [loss, moved, *scores]
    return {"probe": found}


def _one_update(
    run: StageRun, number: int, count: int, scored: bool
) -> tuple[float, float, list[np.ndarray]]:
    def counted(path: KeyPath, leaf: Array) -> Array:
        is_count = leaf.shape == () and jnp.issubdtype(leaf.dtype, jnp.signedinteger)
        return leaf + count if is_count and GetAttrKey("optimizer_state") in path else leaf

    state = run(Step.begin, None, untuned(run.step, run.previous))
    state = state._replace(running=jax.tree.map_with_path(counted, state.running))
    state = run(Step.advance, state, number, number + 1)
    params = getattr(state.running.trainer, "params", None)
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, run.previous):
        params = run(Step.current, state)[0]
    scores = [np.array(run.evaluate(run.step.scored_task, params)[:2])] if scored else []
    return float(state.running.loss), float(_moved(params, run.previous)), scores


@jax.jit
def _moved(new: Params, old: Params) -> Array:
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    return sum(jnp.sum(jnp.square((a - b).astype(float))) for a, b in pairs if is_float(a))  # type: ignore[return-value]
