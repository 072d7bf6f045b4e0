"""The networks that the experiments use."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from cl_theory._core import checks
from cl_theory.models._convolution import pooled_by_patches, pooled_by_stock

_KERNEL = 5
_WAYS = {"patches": pooled_by_patches, "stock": pooled_by_stock}


class MLP(nnx.Module):
    """Dense layers with an activation between them, on flattened inputs.

    Args:
        sizes: The widths, from the input's to the output's.
        dropout: The share of hidden units dropped in training.
        batch_norm: Whether to normalise each hidden layer by batch statistics.
        activation: A smooth one, such as `jax.nn.gelu`, gives better gradients through training.
        rngs: The random streams for the first weights and for dropout.

    Example:
        >>> from flax import nnx
        >>> jax.eval_shape(lambda: cl.models.MLP([5, 8, 3], rngs=nnx.Rngs(0))(jnp.ones((2, 5)))).shape
        (2, 3)
    """

    def __init__(
        self,
        sizes: Sequence[int] = (784, 100, 10),
        *,
        dropout: float = 0.0,
        batch_norm: bool = False,
        activation: Callable[[Array], Array] = jax.nn.relu,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = [checks.whole("Each of sizes", size, 1) for size in sizes]
        if len(sizes) < 2:
            raise ValueError(f"sizes is {sizes}. Give at least the input's width and the output's.")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}. Pass a share from 0 up to, but not including, 1.")
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(sizes)])
        # Flax's momentum of 0.99 would leave the statistics stale after a stage of a few hundred steps.
        self.norms = nnx.List(
            [nnx.BatchNorm(size, momentum=0.9, rngs=rngs) for size in sizes[1:-1] if batch_norm]
        )
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        *hidden, last = self.layers
        for layer, norm in itertools.zip_longest(hidden, self.norms):
            x = self.dropout(self.activation(layer(x) if norm is None else norm(layer(x))))
        return last(x)


class CNN(nnx.Module):
    """5×5 convolutions without padding, each with 2×2 max-pooling and ReLU, then one hidden dense layer.

    Args:
        channels: The width of each convolution.
        hidden: The width of the dense layer.
        classes: The number of scores.
        shape: An image's height, width and channels.
        convolution: "patches", "stock", or "auto" for patches on a CPU and JAX's own elsewhere.
        rngs: The random streams for the first weights.

    Example:
        >>> from flax import nnx
        >>> jax.eval_shape(lambda: cl.models.CNN(rngs=nnx.Rngs(0))(jnp.ones((2, 28, 28, 1)))).shape
        (2, 10)
    """

    def __init__(
        self,
        channels: Sequence[int] = (32, 64),
        hidden: int = 100,
        classes: int = 10,
        shape: tuple[int, int, int] = (28, 28, 1),
        *,
        convolution: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        if convolution not in ("auto", *_WAYS):
            raise ValueError(f"Unknown convolution {convolution!r}. Use 'auto', 'patches' or 'stock'.")
        self.shape, self.convolution = tuple(shape), convolution
        height, width, depth = shape
        for _ in channels:
            height, width = (height - _KERNEL + 1) // 2, (width - _KERNEL + 1) // 2
        if min(height, width) < 1:
            raise ValueError(
                f"Images of shape {shape} are too small for {len(channels)} convolutions. Use fewer."
            )
        widths = [depth, *(checks.whole("Each of channels", count, 1) for count in channels)]
        self.convolutions = nnx.List(
            [
                nnx.Conv(a, b, (_KERNEL, _KERNEL), padding="VALID", rngs=rngs)
                for a, b in itertools.pairwise(widths)
            ]
        )
        self.head = MLP((height * width * widths[-1], hidden, classes), rngs=rngs)

    def __call__(self, x: Array) -> Array:
        if x.shape[1:] != self.shape:
            raise ValueError(
                f"This CNN takes batches of images of shape {self.shape}, but its input has shape {x.shape}. "
                "Reshape the images, or set shape=."
            )
        layers = [(conv.kernel[...], conv.bias[...]) for conv in self.convolutions]  # type: ignore[index]
        x, layers = jax.tree.map(
            lambda a: jnp.asarray(a, jnp.result_type(x, *jax.tree.leaves(layers))), (x, layers)
        )
        if self.convolution == "auto":
            return self.head(
                lax.platform_dependent(x, layers, cpu=pooled_by_patches, default=pooled_by_stock)
            )
        return self.head(_WAYS[self.convolution](x, layers))
