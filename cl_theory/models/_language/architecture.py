"""A transformer's shape, read from the `config.json` that transformers writes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

Config = Mapping[str, Any]  # As JSON gives it.
FAMILIES = ("gpt2", "llama", "qwen2", "qwen3")
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}
# Settings that would change the arithmetic, each with the only values that are implemented.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "auto_map": (None,),
    "quantization_config": (None,),
    "add_cross_attention": (None, False),
    "scale_attn_by_inverse_layer_idx": (None, False),
    "scale_attn_weights": (None, True),
    "use_sliding_window": (None, False),
    "partial_rotary_factor": (None, 1.0),
    "is_causal": (None, True),
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`frequencies` are those of the rotary positions. GPT-2 has none, and learns its positions."""

    family: str
    vocabulary: int
    positions: int
    width: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    hidden: int
    activation: str
    epsilon: float
    tied: bool
    biased: tuple[str, ...]
    frequencies: tuple[float, ...] = ()

    @property
    def dense(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each of a layer's matrices."""
        width, queries, keys = self.width, self.heads * self.head_size, self.key_heads * self.head_size
        rest = {"out": (queries, width), "up": (width, self.hidden), "down": (self.hidden, width)}
        if self.family == "gpt2":
            return {"qkv": (width, 3 * width), **rest}
        attention = {"q": (width, queries), "k": (width, keys), "v": (width, keys)}
        return {**attention, "gate": (width, self.hidden), **rest}

    @property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight. Those whose names begin with "layers." are stacked over the layers."""
        norms = dict.fromkeys(("norm1", "norm2"), self.width)
        norms |= dict.fromkeys(("q_norm", "k_norm"), self.head_size) if self.family == "qwen3" else {}
        layer: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in self.dense.items()}
        layer |= {f"{name}.weight": (size,) for name, size in norms.items()}
        layer |= {f"{name}.bias": layer[f"{name}.weight"][-1:] for name in self.biased}
        outer = {"embedding.weight": (self.vocabulary, self.width), "norm.weight": (self.width,)}
        if self.family == "gpt2":
            outer |= {"positions.weight": (self.positions, self.width), "norm.bias": (self.width,)}
        if not self.tied:
            outer["head.weight"] = outer["embedding.weight"]
        return outer | {f"layers.{name}": (self.layers, *shape) for name, shape in layer.items()}


def read_config(config: Config) -> Architecture:
    if (family := config.get("model_type")) not in FAMILIES:
        raise ValueError(
            f"Its architecture is {family!r}, which is not implemented. Choose a model of one of these: "
            f"{', '.join(FAMILIES)}."
        )
    for name, known in _IMPLEMENTED.items():
        if config.get(name) not in known:
            raise _refused(name, config[name])
    for kind in config.get("architectures") or ():
        if not kind.endswith(("ForCausalLM", "LMHeadModel", "GPT2Model")):
            raise _refused("architectures", kind)
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise _refused("layer_types", sorted(set(config["layer_types"])))
    try:
        found = _gpt2(config) if family == "gpt2" else _llama(family, config)
    except KeyError as error:
        raise ValueError(f"Its config.json has no {error}. Save the model again with transformers.") from None
    except TypeError:
        raise ValueError(
            "A size in its config.json is no number. Save the model again with transformers."
        ) from None
    if found.activation not in ACTIVATIONS:
        raise _refused("activation", found.activation)
    return found


def _refused(name: str, value: object) -> ValueError:
    return ValueError(f"Its setting {name} = {value!r} is not implemented. Choose a model without it.")


def _gpt2(config: Config) -> Architecture:
    width, heads = config["n_embd"], config["n_head"]
    return Architecture(
        "gpt2",
        config["vocab_size"],
        config["n_positions"],
        width,
        config["n_layer"],
        heads,
        heads,
        width // heads,
        config.get("n_inner") or 4 * width,
        config.get("activation_function", "gelu_new"),
        config.get("layer_norm_epsilon", 1e-5),
        config.get("tie_word_embeddings", True),
        ("norm1", "norm2", "qkv", "out", "up", "down"),
    )


def _llama(family: str, config: Config) -> Architecture:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim") or (128 if family == "qwen3" else width // heads)
    biased = ("q", "k", "v", "out") * bool(config.get("attention_bias"))
    biased += ("gate", "up", "down") * bool(family == "llama" and config.get("mlp_bias"))
    return Architecture(
        family,
        config["vocab_size"],
        config["max_position_embeddings"],
        width,
        config["num_hidden_layers"],
        heads,
        config.get("num_key_value_heads") or heads,
        size,
        config["intermediate_size"],
        config.get("hidden_act", "silu"),
        config.get("rms_norm_eps", 1e-6),
        config.get("tie_word_embeddings", False),
        ("q", "k", "v") if family == "qwen2" else biased,
        tuple(_frequencies(config, size).tolist()),
    )


def _frequencies(config: Config, size: int) -> np.ndarray:
    """transformers 4 wrote `rope_theta` and `rope_scaling`, and 5 writes `rope_parameters`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base, kind = (
        rope.get("rope_theta") or config.get("rope_theta") or 1e4,
        rope.get("rope_type", rope.get("type")),
    )
    if rope.get("partial_rotary_factor", 1.0) != 1:
        raise _refused("partial_rotary_factor", rope["partial_rotary_factor"])
    plain = 1 / base ** (np.arange(0, size, 2) / size)
    if kind in (None, "default"):
        return plain
    if kind == "linear":
        return plain / rope["factor"]
    if kind != "llama3":
        raise _refused("rope_type", kind)
    # Slow waves are stretched, fast ones are kept, and those between are blended.
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return plain * (kept + (1 - kept) / rope["factor"])
