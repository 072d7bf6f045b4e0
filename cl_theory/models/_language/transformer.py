"""The transformer's arithmetic, as pure functions of its weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cl_theory._core.loops import recomputed
from cl_theory.models._language.architecture import ACTIVATIONS, Architecture
from cl_theory.models._language.logits import logits_of, token_losses

Weights = dict[str, Array]  # By the names of `Architecture.shapes`. LoRA adds "layers.q.a" and "layers.q.b".
# The bits of a row's flags. A window is the part of a document in one row, and sees nothing outside itself.
SCORED, WINDOW, NEW, FIRST = 1, 2, 4, 8


@dataclasses.dataclass(frozen=True)
class Transformer:
    """It holds no weights. `base` is the pretrained ones, or None for a model that starts at random."""

    architecture: Architecture
    lora: int | None = None
    lora_scale: float = 2.0
    dtype: str = "float32"
    remat: bool = False
    micro_batch: int | None = None

    def init(self, key: Array, base: Weights | None) -> Weights:
        """What is trained, always in float32. The second of LoRA's matrices starts at zero."""
        shape = self.architecture
        if self.lora is None:
            return (
                _random(shape, key) if base is None else {n: w.astype(jnp.float32) for n, w in base.items()}
            )
        found = {}
        for own, (name, (inputs, outputs)) in zip(
            jax.random.split(key, 7), shape.dense.items(), strict=False
        ):
            first = jax.random.uniform(own, (shape.layers, inputs, self.lora), jnp.float32, -1, 1)
            found[f"layers.{name}.a"] = first / inputs**0.5
            found[f"layers.{name}.b"] = jnp.zeros((shape.layers, self.lora, outputs), jnp.float32)
        return found

    def logits(self, params: Weights, tokens: Array, base: Weights | None = None) -> Array:
        weights = self._joined(params, base)
        return logits_of(self._states(weights, tokens, jnp.zeros(tokens.shape, bool)), _head(weights))

    def loss(
        self, params: Weights, rows: dict[str, Array], key: Array | None, base: Weights | None = None
    ) -> tuple[Array, Array]:
        """As a `FromLoss` takes it: each row's summed loss, and its number of scored tokens."""
        return self.token_losses(params, rows, base).sum(axis=1), _scored(rows).sum(axis=1)

    def token_losses(self, params: Weights, rows: dict[str, Array], base: Weights | None = None) -> Array:
        weights = self._joined(params, base)

        def losses(rows: dict[str, Array]) -> Array:
            tokens, scored = rows["tokens"].astype(jnp.int32), _scored(rows)
            states = self._states(weights, tokens[:, :-1], rows["flags"][:, :-1] & WINDOW > 0)
            flat = states.reshape(scored.size, -1), _head(weights), tokens[:, 1:].ravel(), scored.ravel()
            return token_losses(*flat, self.lora is not None).reshape(scored.shape)

        if (size := self.micro_batch) is None or (count := len(rows["tokens"])) <= size:
            return losses(rows)
        # The way back takes one micro-batch at a time, and adds up their gradients.
        cut = {
            n: jnp.pad(a, [(0, -count % size), (0, 0)]).reshape(-1, size, a.shape[1]) for n, a in rows.items()
        }
        return jnp.concatenate(lax.map(recomputed(losses), cut))[:count]

    def _joined(self, params: Weights, base: Weights | None) -> Weights:
        weights = params if self.lora is None or base is None else base | params
        return weights if self.dtype == "float32" else {n: w.astype(self.dtype) for n, w in weights.items()}

    def _states(self, weights: Weights, tokens: Array, begins: Array) -> Array:
        """The last layer's output. `begins` marks the first token of each window."""
        places = jnp.arange(tokens.shape[1])
        starts = lax.cummax(jnp.where(begins, places, 0), axis=1)
        visible = (places <= places[:, None]) & (places >= starts[:, :, None])
        x = weights["embedding.weight"][tokens]
        if "positions.weight" in weights:
            x += weights["positions.weight"][places - starts]
        # One layer is compiled, however many there are.
        layer = functools.partial(self._layer, visible)
        layers = {
            name.removeprefix("layers."): w for name, w in weights.items() if name.startswith("layers.")
        }
        x = lax.scan(recomputed(layer) if self.remat else layer, x, layers)[0]
        return self._norm(weights, "norm", x)

    def _layer(self, visible: Array, x: Array, w: Weights) -> tuple[Array, None]:
        x += self._attention(w, self._norm(w, "norm1", x), visible)
        inner, activation = self._norm(w, "norm2", x), ACTIVATIONS[self.architecture.activation]
        up = self._dense(w, "up", inner)
        hidden = activation(self._dense(w, "gate", inner)) * up if "gate.weight" in w else activation(up)
        return x + self._dense(w, "down", hidden), None

    def _attention(self, w: Weights, x: Array, visible: Array) -> Array:
        shape, (rows, length, _) = self.architecture, x.shape
        fused = "qkv.weight" in w
        parts = (
            jnp.split(self._dense(w, "qkv", x), 3, axis=-1)
            if fused
            else [self._dense(w, n, x) for n in "qkv"]
        )
        q, k, v = (part.reshape(rows, length, -1, shape.head_size).swapaxes(1, 2) for part in parts)
        if "q_norm.weight" in w:
            q, k = self._norm(w, "q_norm", q), self._norm(w, "k_norm", k)
        if shape.frequencies:
            q, k = _turned(q, shape.frequencies), _turned(k, shape.frequencies)
        # The heads that share their keys lie end to end, as one longer list of queries.
        q = (q * shape.head_size**-0.5).reshape(rows, shape.key_heads, -1, shape.head_size)
        scores = jnp.einsum(
            "rhqd,rhkd->rhqk", q, k, preferred_element_type=jnp.promote_types(x.dtype, "float32")
        )
        seen = jnp.tile(visible, (1, shape.heads // shape.key_heads, 1))[:, None]
        mixed = jax.nn.softmax(jnp.where(seen, scores, -1e30)).astype(v.dtype) @ v
        return self._dense(
            w, "out", mixed.reshape(rows, shape.heads, length, -1).swapaxes(1, 2).reshape(rows, length, -1)
        )

    def _dense(self, w: Weights, name: str, x: Array) -> Array:
        flat = x.reshape(-1, x.shape[-1])
        y = flat @ w[f"{name}.weight"]
        if f"{name}.a" in w:
            y += self.lora_scale * (flat @ w[f"{name}.a"]) @ w[f"{name}.b"]
        return (y + w.get(f"{name}.bias", 0)).reshape(*x.shape[:-1], -1)

    def _norm(self, w: Weights, name: str, x: Array) -> Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.architecture.family == "gpt2":
            wide -= wide.mean(axis=-1, keepdims=True)
        wide *= lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.architecture.epsilon)
        return wide.astype(x.dtype) * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)


def _scored(rows: dict[str, Array]) -> Array:
    return rows["flags"][:, 1:] & SCORED > 0


def _head(weights: Weights) -> Array:
    return weights.get("head.weight", weights["embedding.weight"])


def _turned(x: Array, frequencies: tuple[float, ...]) -> Array:
    """Rotary positions show only the distance between two tokens, so a window needs none of its own."""
    angles = np.arange(x.shape[-2])[:, None] * np.array(frequencies)
    (first, second), cos, sin = (
        jnp.split(x, 2, axis=-1),
        np.cos(angles).astype(x.dtype),
        np.sin(angles).astype(x.dtype),
    )
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _random(architecture: Architecture, key: Array) -> Weights:
    """From one draw, which compiles sooner than one for each weight."""
    shapes = architecture.shapes
    ends = np.cumsum([np.prod(shape) for shape in shapes.values()])
    draws = jnp.split(jax.random.normal(key, (int(ends[-1]),), jnp.float32), ends[:-1].tolist())

    def weight(name: str, shape: tuple[int, ...], draw: Array) -> Array:
        if "norm" in name or name.endswith("bias"):
            return jnp.full(shape, name.endswith("weight"), jnp.float32)
        inputs = shape[1] if name.startswith("layers.") else architecture.width
        return draw.reshape(shape) * (1.0 if name == "embedding.weight" else 0.5 * inputs**-0.5)

    return {
        name: weight(name, shape, draw) for (name, shape), draw in zip(shapes.items(), draws, strict=True)
    }
