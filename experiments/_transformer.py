"""A small causal transformer, for characters.py."""

import jax
from flax import linen


class Transformer(linen.Module):
    alphabet: int
    longest: int
    width: int = 64
    layers: int = 2

    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        places = self.param("places", linen.initializers.normal(0.02), (self.longest, self.width))
        x = linen.Embed(self.alphabet, self.width)(tokens) + places[: tokens.shape[1]]
        for _ in range(self.layers):
            x += linen.MultiHeadAttention(4)(linen.LayerNorm()(x), mask=linen.make_causal_mask(tokens))
            x += linen.Dense(self.width)(linen.relu(linen.Dense(4 * self.width)(linen.LayerNorm()(x))))
        return linen.Dense(self.alphabet)(linen.LayerNorm()(x))
