"""Checks that tasks, and the parameters given for them, agree in shape."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cl_theory._core import checks
from cl_theory._core.constants import with_constants_hidden
from cl_theory._core.parameters import Params, is_array
from cl_theory.tasks._base import Task, check_task, params_like


def common_params(tasks: Sequence[Task]) -> Params:
    """The shapes and dtypes of the parameters, on which all the tasks must agree."""
    if not tasks:
        raise ValueError("There are no tasks. Pass at least one.")
    for index, task in enumerate(tasks):
        check_task(task)
        first, like = params_like(tasks[0]), params_like(task)
        if _shapes(like) != _shapes(first):
            raise ValueError(
                f"Task 0 has parameters of shape {_describe(first)}, but task {index} has {_describe(like)}. "
                "Give every task the same dimension, number of classes and model."
            )
    return first


def check_params(name: str, params: Any, tasks: Sequence[Task], stacked: bool = False) -> Params:
    """Finite parameters, or a stack of them, in the tasks' shapes and dtypes."""
    like = common_params(tasks)
    if not is_array(like) and jax.tree.flatten(params)[1:] != jax.tree.flatten(like)[1:]:
        found, wanted = (jax.tree.leaves_with_path(tree) for tree in (with_constants_hidden(params), like))
        if type(params) is type(like) and [path for path, _ in found] == [path for path, _ in wanted]:
            params = jax.tree.unflatten(jax.tree.structure(like), [leaf for _, leaf in found])
    if not is_array(like) and jax.tree.flatten(params)[1:] != jax.tree.flatten(like)[1:]:
        raise ValueError(
            f"{name} is not laid out like the model's parameters. Pass a result's, or task.init's."
        )

    def check(like: Any, leaf: Any) -> jax.Array:
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return leaf
        leaf = checks.finite(name, leaf)
        if leaf.shape[stacked:] != like.shape or leaf.size == 0:
            wanted = (
                f"a stack of parameters, each of shape {like.shape}" if stacked else f"shape {like.shape}"
            )
            raise ValueError(f"{name} has shape {leaf.shape}, which does not fit the tasks. Pass {wanted}.")
        return jnp.asarray(leaf, like.dtype)

    return jax.tree.map(check, like, params)


def _shapes(like: Params) -> tuple[Any, list[tuple[int, ...]]]:
    return jax.tree.structure(like), [leaf.shape for leaf in jax.tree.leaves(like)]


def _describe(like: Params) -> str:
    return ", ".join(map(str, _shapes(like)[1]))
