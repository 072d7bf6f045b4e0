"""Convolutions as patches times a matrix, which XLA runs faster on a CPU than its own."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Layers = Sequence[tuple[Array, Array]]  # Kernels of shape (height, width, in, out), with their biases.
_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
_CHANNELS_LAST = lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    **options: Any,
) -> Array:
    """A stand-in for `jax.lax.conv_general_dilated`, to give to `nnx.Conv` or `linen.Conv` under that name.

    On a CPU, a plain two-dimensional convolution with channels last becomes patches times a matrix. That
    holds one copy of the input for each position in the kernel. All else goes to JAX's own.

    Args:
        lhs: The inputs.
        rhs: The kernel.
        window_strides: The stride along each spatial axis.
        padding: "SAME", "VALID", or a pair (low, high) for each spatial axis.
        lhs_dilation: The dilation of the inputs.
        rhs_dilation: The dilation of the kernel.
        dimension_numbers: The layouts of the inputs, the kernel and the output.
        feature_group_count: The number of groups of channels.
        **options: Further arguments of JAX's own, such as `precision`.

    Returns:
        What JAX's own gives, up to rounding.

    Example:
        >>> x, kernel = jnp.ones((1, 3, 3, 1)), jnp.ones((3, 3, 1, 1))
        >>> layout = ("NHWC", "HWIO", "NHWC")
        >>> print(cl.models.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout))
        [[[[9.]]]]
    """
    dilations = lhs_dilation, rhs_dilation

    def stock(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            x, kernel, window_strides, padding, *dilations, dimension_numbers, feature_group_count, **options
        )

    def patches(x: Array, kernel: Array) -> Array:
        pads = padding
        if isinstance(padding, str):
            pads = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], window_strides, padding)
        x = lax.pad(
            x, jnp.zeros((), x.dtype), [(0, 0, 0), *((low, high, 0) for low, high in pads), (0, 0, 0)]
        )
        for axis in (2, 1):
            size, stride = kernel.shape[axis - 1], window_strides[axis - 1]
            span = x.shape[axis] - size + 1
            x = jnp.concatenate([lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(size)], -1)
        rows = x.reshape(-1, x.shape[-1])
        product = jnp.matmul(rows, kernel.reshape(x.shape[-1], -1), precision=options.get("precision"))
        return product.reshape(*x.shape[:-1], -1)

    plain = (
        lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers) == _CHANNELS_LAST
        and feature_group_count == options.get("batch_group_count", 1) == 1
        and all(factor == 1 for dilation in dilations for factor in dilation or ())
        and options.get("preferred_element_type") is None
        and jax.eval_shape(stock, lhs, rhs).size > 0
    )
    return lax.platform_dependent(lhs, rhs, cpu=patches, default=stock) if plain else stock(lhs, rhs)


def pooled_by_stock(x: Array, layers: Layers) -> Array:
    """For each layer, convolve without padding, max-pool 2×2 and rectify. Then flatten."""
    for kernel, bias in layers:
        z = lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=_CHANNELS_LAST)
        batch, height, width, channels = z.shape
        z = z[:, : height // 2 * 2, : width // 2 * 2].reshape(batch, height // 2, 2, width // 2, 2, channels)
        corners = z.transpose(0, 1, 3, 2, 4, 5).reshape(batch, height // 2, width // 2, 4, channels)
        x = jax.nn.relu(_largest(corners, 3) + bias)
    return x.reshape(len(x), -1)


def pooled_by_patches(x: Array, layers: Layers) -> Array:
    """The same, with the batch as the last axis, so that every copy and comparison is one long vector.

    The four outputs that a pool compares come from one patch, a pixel wider than the kernel. That takes
    44% more arithmetic for a 5×5 kernel, but a third of the copying, which is what costs more.
    """
    x = x.transpose(3, 1, 2, 0)
    for number, (kernel, bias) in enumerate(layers):
        if number:
            # XLA would pool the layer below anew for each copy of a pixel. It cannot fuse across a branch.
            x = lax.cond(jnp.isnan(bias[0]), lambda x: x * jnp.nan, lambda x: x, x)
        (channels, height, width, batch), (tall, wide, _, out) = x.shape, kernel.shape
        rows, columns = (height - tall + 1) // 2, (width - wide + 1) // 2
        places = np.arange(channels * height * width).reshape(channels, height, width)
        index = [places[:, i::2, j::2][:, :rows, :columns] for i, j in np.ndindex(tall + 1, wide + 1)]
        patches = x.reshape(-1, batch).at[np.ravel(index)].get(mode="promise_in_bounds")
        z = _largest(_product(kernel, patches.reshape(len(index) * channels, -1)).reshape(4, -1), 0)
        x = jax.nn.relu(z.reshape(out, rows, columns, batch) + bias[:, None, None, None])
    return x.transpose(1, 2, 0, 3).reshape(-1, x.shape[-1]).T


def _shifted(kernel: Array, first: int) -> list[Array]:
    """The kernel in each corner of a patch. `first` is its axis for the height."""
    before, after = [(0, 0)] * first, [(0, 0)] * (2 - first)
    return [jnp.pad(kernel, [*before, (i, 1 - i), (j, 1 - j), *after]) for i, j in _CORNERS]


@jax.custom_jvp
def _product(kernel: Array, patches: Array) -> Array:
    return jnp.stack(_shifted(kernel, 0), axis=-2).reshape(len(patches), -1).T @ patches


@_product.defjvp
def _product_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """XLA's product is faster when its left side is stored transposed, so the backward pass gets its own."""
    (kernel, patches), (d_kernel, d_patches) = primals, tangents
    matrix = jnp.stack(_shifted(kernel.transpose(3, 0, 1, 2), 1)).reshape(-1, len(patches))
    return _product(kernel, patches), matrix @ d_patches + _product.fun(d_kernel, patches)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _largest(z: Array, axis: int) -> Array:
    """The maximum of four. In a tie the first gets the whole derivative, as it does in `max_pool`."""
    return functools.reduce(jnp.maximum, jnp.unstack(z, axis=axis))


@_largest.defjvp
def _largest_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    z, largest = primals[0], _largest(primals[0], axis)
    a, b, c, _ = (corner == largest for corner in jnp.unstack(z, axis=axis))
    winner = jnp.expand_dims(jnp.where(a, 0, jnp.where(b, 1, jnp.where(c, 2, 3))).astype(z.dtype), axis)
    chosen = winner == lax.broadcasted_iota(z.dtype, z.shape, axis)
    return largest, jnp.sum(jnp.where(chosen, tangents[0], 0), axis)
