"""The slides' adversarial table with a network of your own. `cl-theory adversarial-mnist` uses our CNN."""

import jax
from _options import options
from flax import nnx

import cl_theory as cl


class Strided(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        fast = cl.models.conv_general_dilated
        self.first = nnx.Conv(1, 16, (4, 4), strides=2, conv_general_dilated=fast, rngs=rngs)
        self.second = nnx.Conv(16, 32, (4, 4), strides=2, conv_general_dilated=fast, rngs=rngs)
        self.head = cl.models.MLP([7 * 7 * 32, 100, 10], rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(nnx.relu(self.second(nnx.relu(self.first(images)))))


args = options(__doc__, "adversarial-strided", seeds=2)
cl.experiments.adversarial_mnist("smoke", model=Strided, seeds=args.seeds, out=args.out).show()
