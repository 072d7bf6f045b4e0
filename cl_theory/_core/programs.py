"""Compiling the programs that the host calls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from cl_theory._core.loops import varying_alike

_LEVEL, _SPLITTING = "xla_backend_optimization_level", "cpu-parallel-task-assigner"
# XLA's older emitters compile many small kernels in half the time. Later versions of XLA lack them.
# One module for each core costs less than the usual 32.
QUICK_COMPILING: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 2}
    if jax.__version_info__ < (0, 11)
    else {}
)
# For a program that every core runs a copy of, so that its loops stay on their own core.
PER_CORE = {"xla_disable_hlo_passes": _SPLITTING}
# Random bits are drawn as fast so, and compile in a quarter of the time. A solver's loops slow by a tenth.
DRAWING = {_LEVEL: 1}
# A small network's many steps repay the newer emitters. XLA would hand their kernels from thread to thread.
SMALL_STEPS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} | (
    QUICK_COMPILING and {"xla_cpu_use_fusion_emitters": True}
)
# For a user who has turned JAX's optimisations off. JAX itself would leave these slow passes on, and a level
# of ours would override its own. So little is left to do that splitting a module costs more than it saves.
_HASTY = QUICK_COMPILING | {
    _LEVEL: 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_disable_hlo_passes": f"{_SPLITTING},while-loop-invariant-code-motion,simplify-while-loops",
}


def is_eager() -> bool:
    """Whether no JAX transformation is under way, so that a result can be looked at before going on."""
    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(now == get_opaque_trace_state())


class program:
    """`jax.jit`, with our options for a CPU's compiler unless it is part of a caller's own program.

    Networks pass `tuned=False`: their large kernels compile no faster with those options, and run slower.
    It may be called inside `shard_map`, and under a mesh of explicit axes.
    """

    def __init__(
        self, function: Callable[..., Any], on_cpu: dict[str, Any] | None = None, **options: Any
    ) -> None:
        self.jitted = jax.jit(function, **options)
        ours = QUICK_COMPILING | (on_cpu or {})
        self._tuned = jax.jit(function, compiler_options=ours, **options)
        self._hasty = jax.jit(function, compiler_options=ours | _HASTY, **options)
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any, tuned: bool = True, **keywords: Any) -> Any:
        if (mesh := _explicit_mesh(arguments)) is not None:
            return self._on_mesh(mesh, arguments, keywords)
        if jax.sharding.get_abstract_mesh().manual_axes:
            arrays, rebuild = _split(arguments)
            arguments = rebuild(varying_alike(arrays))
        hasty = jax.config.read("jax_disable_most_optimizations")
        if not ((tuned or hasty) and is_eager() and jax.default_backend() == "cpu"):
            return self.jitted(*arguments, **keywords)
        return (self._hasty if hasty else self._tuned)(*arguments, **keywords)

    def _on_mesh(self, mesh: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """XLA places all that lies between the arguments and the results, which are replicated."""
        arrays, rebuild = _split(arguments)
        automatic = jax.sharding.auto_axes(
            lambda *arrays: self.jitted(*rebuild(arrays), **keywords),
            out_sharding=jax.P(),
            axes=mesh.explicit_axes,
        )
        with jax.sharding.use_abstract_mesh(mesh):
            return automatic(*arrays)


def _explicit_mesh(arguments: Any) -> Any:
    """The mesh whose axes are part of the arrays' types, if there is one."""
    if (mesh := jax.sharding.get_abstract_mesh()).empty and jax.device_count() > 1:
        typed = (
            jax.typeof(leaf).sharding.mesh
            for leaf in jax.tree.leaves(arguments)
            if isinstance(leaf, jax.Array)
        )
        mesh = next((each for each in typed if each.explicit_axes), mesh)
    return mesh if mesh.explicit_axes else None


def _split(arguments: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The arrays among some arguments, of which others may be static, and a way to put new ones back."""
    leaves, structure = jax.tree.flatten(arguments)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]

    def rebuild(arrays: Any) -> Any:
        return jax.tree.unflatten(
            structure, (dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))).values()
        )

    return [leaves[index] for index in places], rebuild
