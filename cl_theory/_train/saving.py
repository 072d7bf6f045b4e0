"""What a run keeps on the disk: each stage's checkpoints, and large results."""

import dataclasses
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from cl_theory._core.parameters import Params
from cl_theory._curriculum.host import Call
from cl_theory._curriculum.step import StageState, Step
from cl_theory._runtime.behaviour import bytes_of
from cl_theory._runtime.sharding import is_spread
from cl_theory._train.stage_run import untuned

if TYPE_CHECKING:
    from cl_theory._runtime.checkpoints import Checkpoints

_TRAINING_A_SAVE = 20  # A checkpoint waits until training has taken this many times as long as the last did.
_MAX_IN_MEMORY = 64 << 20  # Bytes of all the stages' parameters.
_SMALL = 1 << 20  # Entries of a leaf that is not worth freeing while a checkpoint is read.


@dataclasses.dataclass
class Saving:
    """A stage's checkpoints under `name`, `every` so many updates or by the clock. They hold `log` too."""

    store: "Checkpoints"
    name: str
    step: Step
    every: int | None = None
    log: np.ndarray | None = None
    _due: float = 0.0

    def restored(self, call: Call) -> tuple[int, StageState]:
        if not self.store.last_step(self.name):
            return 0, call(Step.begin)
        state = call(Step.begin, None, untuned(self.step, call.previous))  # type: ignore[attr-defined]
        like = self._kept(state._replace(running=jax.tree.map(_without_contents, state.running)))
        state = state._replace(running=None)
        done, found = self.store.latest(self.name, like, old_name=_first_format_name)
        if self.log is not None and found["log"] is not None:
            self.log[...] = found["log"]
        if found["chosen"] is not None:
            state = state._replace(mu=found["chosen"][0], scale=found["chosen"][1])
        return done, state._replace(running=found["running"])

    def next_due(self, done: int) -> int:
        return (done // self.every + 1) * self.every if self.every else self.step.updates

    def offer(self, done: int, state: StageState, must: bool) -> None:
        if must or (done % self.every == 0 if self.every else time.monotonic() > self._due):
            began = time.monotonic()
            self.store.save(self.name, done, self._kept(state))
            self._due = began + _TRAINING_A_SAVE * (time.monotonic() - began)

    def _kept(self, state: StageState) -> dict[str, Params]:
        """What cannot be made again. Its names are part of the stored format."""
        chosen = (
            None if isinstance(self.step.mu, float) else np.array([state.mu, state.scale, 1], state.mu.dtype)
        )
        return {
            "running": state.running,
            "chosen": chosen,
            "log": self.log if self.log is not None and self.log.size else None,
        }


def _without_contents(leaf: jax.Array) -> jax.Array | jax.ShapeDtypeStruct:
    return (
        leaf if leaf.size < _SMALL else jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    )


def _first_format_name(path: str) -> str | None:
    if path in ("running.loss", "running.trainer.best.failures", "running.source.drawn"):
        return None
    return path.removeprefix("running.trainer.").removeprefix("running.source.")


class StageParams:
    """Each stage's parameters. With a folder, large ones go to unnamed files there, and come back mapped."""

    def __init__(self, like: Params, stages: int, folder: Path | None) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        large = stages * sum(leaf.nbytes for leaf in leaves) > _MAX_IN_MEMORY and not is_spread(like)
        plain = all(isinstance(leaf.dtype, np.dtype) and leaf.size for leaf in leaves)
        self._file = tempfile.TemporaryFile(dir=folder) if folder and large and plain else None  # noqa: SIM115
        self._shapes = [((stages, *leaf.shape), leaf.dtype) for leaf in leaves]
        self._starts = np.cumsum([0, *(-(-stages * leaf.nbytes // 64) * 64 for leaf in leaves)]).tolist()
        self._columns: list[list[jax.Array]] = [[] for _ in leaves]
        self._added = 0

    def add(self, params: Params) -> None:
        for leaf, column, start in zip(jax.tree.leaves(params), self._columns, self._starts, strict=False):
            if self._file is None:
                column.append(leaf)
            else:
                self._file.seek(start + self._added * leaf.nbytes)
                self._file.write(bytes_of(leaf))
        self._added += 1

    def stacked(self) -> Params:
        if self._file is None:  # A leaf at a time, so that each stage's own is freed as it goes.
            return jax.tree.unflatten(self._structure, [_stack(self._columns.pop(0)) for _ in self._shapes])
        with self._file as file:
            file.flush()
            whole = np.memmap(file, np.uint8, "r")
        pairs = zip(self._shapes, self._starts, strict=False)
        return jax.tree.unflatten(
            self._structure, [np.ndarray(shape, dtype, whole, start) for (shape, dtype), start in pairs]
        )


def _stack(column: list[jax.Array]) -> jax.Array:
    """Small leaves are stacked on the host, which compiles nothing."""
    small = column[0].size < _SMALL and isinstance(column[0].dtype, np.dtype) and not is_spread(column)
    return jax.device_put(np.stack(column)) if small else jax.jit(jnp.stack)(column)
