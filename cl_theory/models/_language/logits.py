"""The loss of each next token, a few tokens at a time, since a batch's logits can outweigh the model."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from cl_theory._core import loops

T = TypeVar("T")
_CHUNK_ENTRIES, _ON_ACCELERATORS = 1 << 23, 8


def token_losses(states: Array, head: Array, labels: Array, scored: Array, frozen_head: bool) -> Array:
    """For states (tokens, width) and a head (vocabulary, width). A token that is not scored has zero."""
    if len(states) <= _chunk(head):
        return _losses(states, head, labels) * scored
    # The scored tokens go first, so that chunks of prompts and padding can be skipped.
    order = jnp.argsort(~scored, stable=True)
    states, labels, in_order = states[order], labels[order], scored[order]
    if frozen_head:
        losses = _with_frozen_head(states, lax.stop_gradient(head), labels, in_order)
    else:
        losses = _in_chunks(_losses, states, head, labels, in_order)
    return losses[jnp.argsort(order)] * scored


def logits_of(states: Array, head: Array) -> Array:
    return jnp.einsum("...w,vw->...v", states, head, preferred_element_type=_wide(states))


def _wide(array: Array) -> jnp.dtype:
    return jnp.promote_types(array.dtype, jnp.float32)


def _chunk(head: Array) -> int:
    entries = _CHUNK_ENTRIES * (1 if jax.default_backend() == "cpu" else _ON_ACCELERATORS)
    return 1 << max((entries // len(head)).bit_length() - 1, 0)


def _losses(states: Array, head: Array, labels: Array) -> Array:
    own = jnp.einsum("tw,tw->t", states, head[labels], preferred_element_type=_wide(states))
    return jax.nn.logsumexp(logits_of(states, head), axis=1) - own


def _losses_and_slopes(states: Array, head: Array, labels: Array) -> tuple[Array, Array]:
    log_totals, expected = _softmax_summary(logits_of(states, head), head)
    own = jnp.einsum("tw,tw->t", states, head[labels], preferred_element_type=log_totals.dtype)
    return log_totals - own, expected - head[labels]


@jax.custom_jvp
def _softmax_summary(logits: Array, head: Array) -> tuple[Array, Array]:
    """Each token's logsumexp, and the mean of a frozen head's rows under its softmax."""
    peak = logits.max(axis=1, keepdims=True)
    totals = (odds := jnp.exp(logits - peak)).sum(axis=1, keepdims=True)
    expected = jnp.matmul(odds.astype(head.dtype), head, preferred_element_type=logits.dtype) / totals
    return (jnp.log(totals) + peak)[:, 0], expected


@_softmax_summary.defjvp
def _summary_change(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """JAX's own rule needs that mean again, which is one more product with the head."""
    (logits, head), chances = primals, jax.nn.softmax(primals[0])
    mean = jnp.sum(chances * tangents[0], axis=1)
    moved = (chances * (tangents[0] - mean[:, None])).astype(head.dtype)
    return _softmax_summary(*primals), (mean, jnp.matmul(moved, head, preferred_element_type=logits.dtype))


def _in_chunks(
    function: Callable[[Array, Array, Array], T], states: Array, head: Array, labels: Array, scored: Array
) -> T:
    """A derivative computes each chunk's logits again."""
    count, size = len(states), _chunk(head)

    @loops.recomputed
    def chunk(parts: tuple[Array, Array, Array]) -> T:
        def blank() -> T:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, parts[0], head, parts[1]))

        return loops.cond(parts[2].any(), lambda: function(parts[0], head, parts[1]), blank)

    def cut(array: Array) -> Array:
        array = jnp.pad(array, [(0, -count % size)] + [(0, 0)] * (array.ndim - 1))
        return array.reshape(-1, size, *array.shape[1:])

    found = lax.map(chunk, (cut(states), cut(labels), cut(scored)))
    return jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:])[:count], found)


@jax.custom_jvp
def _with_frozen_head(states: Array, head: Array, labels: Array, scored: Array) -> Array:
    """Each token's slope is found while its logits are at hand, which spares computing them twice."""
    return _in_chunks(_losses, states, head, labels, scored)


@_with_frozen_head.defjvp
def _slope(primals: tuple[Array, Array, Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    losses, slopes = _in_chunks(_losses_and_slopes, *primals)
    return losses, jnp.einsum("tw,tw->t", slopes, tangents[0].astype(slopes.dtype))
