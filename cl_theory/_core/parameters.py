"""A task's parameters: one array, any pytree of arrays, or `Variables` if only a part is trained."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cl_theory._core.numerics import norm

Params = Any


class Variables(NamedTuple):
    """A network's variables.

    Attributes:
        trainable: What the optimiser updates and the anchor holds.
        state: All else, such as batch statistics. It passes from stage to stage, and is never anchored.

    Example:
        >>> variables = cl.tasks.Variables({"kernel": jnp.ones(2)}, state={"mean": jnp.zeros(2)})
        >>> list(variables.trainable), list(variables.state)
        (['kernel'], ['mean'])
    """

    trainable: Params
    state: Params


def trainable(params: Params) -> Params:
    """In a plain pytree, None takes the place of each array that is not floating-point."""
    if isinstance(params, Variables):
        return params.trainable
    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, params)


def with_trainable(params: Params, new: Params) -> Params:
    if isinstance(params, Variables):
        return params._replace(trainable=new)
    news = iter(jax.tree.leaves(new))
    return jax.tree.map(lambda leaf: next(news) if is_float(leaf) else leaf, params)


def is_float(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def scaled(params: Params, factor: Array) -> Params:
    return with_trainable(params, jax.tree.map(lambda w: (factor * w).astype(w.dtype), trainable(params)))


def is_array(params: Params) -> bool:
    return jax.tree_util.treedef_is_leaf(jax.tree.structure(params))


def float_type(params: Params) -> jnp.dtype:
    """The precision of losses and scores."""
    return jnp.result_type(jnp.float32, *(leaf.dtype for leaf in jax.tree.leaves(trainable(params))))


def count(params: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def squared_distance(a: Params, b: Params, strengths: Params = None) -> Array:
    """Over the trainable parameters, each leaf's squares times its strength."""
    a, b = trainable(a), trainable(b)
    squares = jax.tree.map(lambda u, v: _difference(u, v) ** 2, a, b)
    squares = squares if strengths is None else jax.tree.map(jnp.multiply, squares, strengths)
    return functools.reduce(
        jnp.add, (jnp.sum(leaf, dtype=float_type(leaf)) for leaf in jax.tree.leaves(squares))
    )


def distance(a: Params, b: Params) -> Array:
    lengths = jax.tree.map(lambda u, v: norm(_difference(u, v)), trainable(a), trainable(b))
    return norm(jnp.stack(jax.tree.leaves(lengths)))


def _difference(u: Array, v: Array) -> Array:
    """In at least float32, since the square of a float16 overflows past 256."""
    return u.astype(float_type(u)) - v.astype(float_type(u))


def is_finite(params: Params) -> Array:
    return jnp.all(
        jnp.stack([jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(params) if is_float(leaf)])
    )
