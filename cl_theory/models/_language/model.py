"""A language model as a user holds it, and the two ways to get one."""

import dataclasses
import functools
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike

from cl_theory._core import checks
from cl_theory._runtime import sharding
from cl_theory.models._language import files, tokenizer
from cl_theory.models._language.architecture import Config, read_config
from cl_theory.models._language.transformer import Transformer, Weights

MAX_RANK = 1024


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """A causal transformer with its tokenizer. Get one from `pretrained` or `byte_model`.

    Its parameters are a dictionary of what is trained: LoRA's matrices, or else all the weights.
    `cl.tasks.Text` makes a task for it.

    Attributes:
        name: Its name on the hub, or its folder. None for a model of bytes.
        base: The pretrained weights, which are held once and never changed.

    Example:
        >>> model = cl.models.byte_model(width=16)
        >>> jax.eval_shape(lambda: model.logits(model.init(jax.random.key(0)), [[104, 105]])).shape
        (1, 2, 257)
    """

    name: str | None
    base: Weights | None
    _transformer: Transformer
    _config: Config
    _files: dict[str, bytes]

    def __repr__(self) -> str:
        size = self._transformer.architecture.weight_count
        return f"LanguageModel({self.name or 'bytes'!r}, {size:,} weights, lora={self._transformer.lora})"

    def init(self, key: Array) -> Weights:
        """The first parameters. For a pretrained model they give its own outputs."""
        return self._transformer.init(checks.key(key), self.base)

    def logits(self, params: Weights, tokens: ArrayLike) -> Array:
        """For tokens of shape (rows, length), the next ones' scores, (rows, length, vocabulary)."""
        shape, ids = self._transformer.architecture, jnp.asarray(tokens)
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer) or ids.shape[1] > shape.positions:
            raise ValueError(
                f"tokens is {ids.dtype}{ids.shape}. Pass whole numbers of shape (rows, length), with a "
                f"length of at most {shape.positions:,}."
            )
        if (
            not checks.is_traced(ids)
            and ((np.asarray(ids) < 0) | (np.asarray(ids) >= shape.vocabulary)).any()
        ):
            raise ValueError(
                f"Some tokens are not from 0 to {shape.vocabulary - 1:,}. Use this model's tokenizer."
            )
        with jax.default_matmul_precision("highest"):
            return _logits(self._transformer, params, ids, self.base)

    def encode(self, text: str) -> np.ndarray:
        """The text's tokens, with no special token added."""
        return self._tokenizer.encode([text])[0].tokens.astype(np.int32)

    def save(self, params: Weights, folder: str | os.PathLike[str]) -> None:
        """Write the whole model in float32, for transformers' `from_pretrained` and for `pretrained`.

        LoRA is merged into the weights. Its matrices also go in the subfolder `adapter`, which peft opens.
        """
        like = jax.eval_shape(self._transformer.init, jax.random.key(0), self.base)
        if not isinstance(params, dict) or jax.tree.map(np.shape, params) != jax.tree.map(np.shape, like):
            raise ValueError(
                "These are not this model's parameters. Pass result.params of a run on its tasks."
            )
        if not all(np.isfinite(np.asarray(leaf)).all() for leaf in params.values()):
            raise ValueError(
                "The parameters are not finite, so training has diverged. Lower the learning rate."
            )
        config = dict(self._config) | {"dtype": "float32", "torch_dtype": "float32"}
        contents = self._files | {"config.json": json.dumps(config, indent=2).encode()}
        files.write_model(folder, self._transformer, params, self.base, contents, self.name)

    @functools.cached_property
    def _tokenizer(self) -> tokenizer.Tokenizer:
        return tokenizer.Bytes() if self.name is None else tokenizer.Pretrained(self._files, self._config)


_logits = jax.jit(Transformer.logits, static_argnums=0)


def pretrained(
    name: str | os.PathLike[str],
    lora: int | None = None,
    *,
    lora_alpha: float | None = None,
    dtype: DTypeLike = "float32",
    remat: bool = False,
    micro_batch: int | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
) -> LanguageModel:
    """Load GPT-2 or a model of the Llama family, such as SmolLM2, Qwen2 or Qwen3, to be fine-tuned.

    It needs the `language` extra, and no PyTorch. Another architecture, or a setting that is not implemented,
    is refused by name. No code from a repository is run. Training uses no dropout.

    LoRA is the method of [Hu et al. (2021)](https://arxiv.org/abs/2106.09685).

    Args:
        name: A model of the Hugging Face hub, or a folder.
        lora: The rank of LoRA on every matrix of every layer. None trains all the weights.
        lora_alpha: LoRA's update is multiplied by this over the rank. None is twice the rank.
        dtype: "float32", or "bfloat16" for the frozen weights and the arithmetic. What is trained stays
            in float32.
        remat: Whether a gradient computes each layer again, which saves memory and costs a third more time.
        micro_batch: Accumulate the gradient over so many rows at a time. The result is the same.
        mesh: Cut every weight across these devices.
        revision: A branch or a commit on the hub.

    Returns:
        A `LanguageModel`.

    Example:
        >>> import tempfile
        >>> small, folder = cl.models.byte_model(width=16), tempfile.TemporaryDirectory()
        >>> small.save(small.init(jax.random.key(0)), folder.name)
        >>> sorted(jax.eval_shape(cl.models.pretrained(folder.name, lora=2).init, jax.random.key(0)))[:2]
        ['layers.down.a', 'layers.down.b']
        >>> folder.cleanup()
    """
    name, rank = os.fspath(name), None if lora is None else checks.whole("lora", lora, 1, MAX_RANK)
    if (kind := jnp.dtype(dtype).name) not in ("float32", "bfloat16"):
        raise ValueError(f'dtype is {kind}. Choose "float32" or "bfloat16".')
    if lora_alpha is not None and rank is None:
        raise ValueError("lora_alpha scales LoRA's update. Pass lora too, or leave it out.")
    scale = 2.0 if lora_alpha is None or rank is None else float(checks.size("lora_alpha", lora_alpha)) / rank
    size = None if micro_batch is None else checks.whole("micro_batch", micro_batch, 1)
    try:
        # The settings come first, so that a model which would be refused is not downloaded.
        config = files.read_json(files.fetched(name, revision, list(files.SETTINGS)) / "config.json")
        architecture, stored = read_config(config), kind if rank else "float32"
        _check_fits(architecture.weight_count * jnp.dtype(stored).itemsize, mesh)
        folder = files.fetched(name, revision, ["model*.safetensors", "model.safetensors.index.json"])
        base = files.read_weights(folder, architecture, stored, functools.partial(_placed, mesh))
    except ValueError as error:
        raise ValueError(f"Cannot load the model {name}. {error}") from None
    contents = {each: (folder / each).read_bytes() for each in files.SETTINGS if (folder / each).is_file()}
    origin = str(folder.resolve()) if Path(name).expanduser().is_dir() else name
    return LanguageModel(
        origin, base, Transformer(architecture, rank, scale, kind, bool(remat), size), config, contents
    )


def byte_model(width: int = 48, layers: int = 1) -> LanguageModel:
    """A small transformer of the Llama family that reads UTF-8 bytes, and starts at random.

    It needs no download and no extra.

    Args:
        width: A multiple of 16, which is the size of a head.
        layers: Their number.

    Returns:
        A `LanguageModel`.

    Example:
        >>> cl.models.byte_model()
        LanguageModel('bytes', 47,856 weights, lora=None)
    """
    if checks.whole("width", width, 16, 8192) % 16:
        raise ValueError(f"width is {width}. Choose a multiple of 16.")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": tokenizer.Bytes.end + 1,
        "bos_token_id": tokenizer.Bytes.start,
        "eos_token_id": tokenizer.Bytes.end,
        "max_position_embeddings": 8192,
        "rope_theta": 100.0,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": width // 16,
        "num_hidden_layers": checks.whole("layers", layers, 1, 256),
    }
    return LanguageModel(None, None, Transformer(read_config(config)), config, tokenizer.Bytes().files)


def _check_fits(size: int, mesh: Mesh | None) -> None:
    devices = sharding.local_devices()[:1] if mesh is None else tuple(mesh.local_devices)
    room = sharding.capacity(devices) * (1 if mesh is None or sharding.on_cpu(devices) else mesh.size)
    if size > room:
        raise ValueError(
            f"Its weights take {size / 1e9:,.1f} GB, and there are {room / 1e9:,.1f} GB of memory. Use LoRA "
            "with bfloat16, more devices, or a smaller model."
        )


def _placed(mesh: Mesh | None, weight: np.ndarray) -> Array:
    """Along its last axis that the devices divide. XLA then places all that is computed from it."""
    if mesh is None:
        return jax.device_put(weight)
    axes = [axis for axis in range(weight.ndim)[-2:] if weight.shape[axis] % mesh.size == 0]
    automatic = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    spec = [mesh.axis_names if [axis] == axes[-1:] else None for axis in range(weight.ndim)]
    return jax.device_put(weight, NamedSharding(automatic, jax.P(*spec)))
