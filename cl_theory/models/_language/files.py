"""A model's files, as transformers and peft keep them. Only JSON and safetensors are read, never code."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy

from cl_theory._core.padding import padded
from cl_theory._runtime.files import writable_folder
from cl_theory.models._language.architecture import Architecture, Config
from cl_theory.models._language.transformer import Transformer, Weights

EXTRA = "Install cl-theory with its language extra."
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_WEIGHTS, _INDEX, _ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter"
_COMPARED = 1024  # Rows of a tied head. One that was trained apart differs in all of them.
_GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    "layers": "h",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}
_LLAMA = {
    "embedding": "embed_tokens",
    "norm": "norm",
    "layers": "layers",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_UNUSED = re.compile(r"attn\.(masked_)?bias$|inv_freq$|^lm_head\.weight$")  # Buffers, and a tied head's copy.


def fetched(name: str, revision: str | None, patterns: list[str]) -> Path:
    """A folder that has those of these files that the model has."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        from huggingface_hub import errors, snapshot_download
    except ImportError:
        raise ValueError(f"There is no such folder, and the hub needs huggingface_hub. {EXTRA}") from None
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        raise ValueError(
            f"It is no folder, and the Hugging Face hub did not give it ({str(error).splitlines()[0]}). "
            "Check its name, your connection and your free space, and for a gated model run `hf auth login`."
        ) from None


def read_json(path: Path) -> Config:
    try:
        found = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(
            f"It has no {path.name}. Give a folder that transformers' save_pretrained wrote."
        ) from None
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise ValueError(f"Its {path.name} is damaged. Download or save the model again.")
    return found


def read_weights(
    folder: Path, architecture: Architecture, dtype: str, place: Callable[[np.ndarray], jax.Array]
) -> Weights:
    """One weight at a time, so that the host never holds a second copy of the model."""
    shards = (
        set(read_json(folder / _INDEX)["weight_map"].values()) if (folder / _INDEX).exists() else {_WEIGHTS}
    )
    if not all((folder / name).is_file() for name in shards):
        raise ValueError(
            f"It has no whole {_WEIGHTS}. Pickled weights could run code, so they are not read: open the "
            "model in transformers, and save it again."
        )
    homes: dict[str, tuple[Path, str]] = {}
    for name in shards:
        with _opened(folder / name) as file:
            homes |= {_bare(key): (folder / name, key) for key in file.keys()}  # noqa: SIM118

    def read(name: str, shape: tuple[int, ...]) -> jax.Array:
        whole = padded(np.zeros((0, *shape[1:])), shape[:1], dtype)
        for stored, part in _parts(architecture, name, whole).items():
            if _bare(stored) not in homes:
                raise ValueError(f"Its weights lack {stored}. Download or save the model again.")
            path, key = homes.pop(_bare(stored))
            with _opened(path) as file:
                tensor = file.get_tensor(key)
            if tensor.shape != part.shape or tensor.dtype.kind in "iub":
                raise ValueError(
                    f"Its weight {key} is {tensor.dtype}{tensor.shape}, which config.json does not describe."
                )
            part[...] = tensor
        return place(whole)

    weights = {name: read(name, shape) for name, shape in architecture.shapes.items()}
    if "lm_head.weight" in homes:
        with _opened(homes["lm_head.weight"][0]) as file:
            head, tied = file.get_tensor("lm_head.weight"), weights["embedding.weight"]
        if not np.array_equal(head[:_COMPARED].astype(tied.dtype), tied[:_COMPARED]):
            raise ValueError(
                "Its head is not its embedding. Set tie_word_embeddings to false in config.json."
            )
    if unknown := sorted(name for name in homes if not _UNUSED.search(name)):
        raise ValueError(f"Its weight {unknown[0]} belongs to a part that is not implemented.")
    return weights


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[safetensors.safe_open]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"Its {path.name} is damaged ({error}). Download or save the model again.") from None


def _bare(name: str) -> str:
    return name.removeprefix("transformer.").removeprefix("model.")


def _modules(architecture: Architecture, name: str) -> list[str]:
    """transformers' names for the module that has this weight: one, or one in each layer."""
    root, names = ("transformer", _GPT2) if architecture.family == "gpt2" else ("model", _LLAMA)
    if (role := name.split(".")[-2]) == "head":
        return ["lm_head"]
    if not name.startswith("layers."):
        return [f"{root}.{names[role]}"]
    return [f"{root}.{names['layers']}.{layer}.{names[role]}" for layer in range(architecture.layers)]


def _parts(architecture: Architecture, name: str, whole: np.ndarray) -> dict[str, np.ndarray]:
    """Views of a weight, as transformers names and lays them out. All but GPT-2 put the outputs first."""
    parts = list(whole) if name.startswith("layers.") else [whole]
    turned = name.startswith("layers.") and architecture.family != "gpt2"
    pairs = zip(_modules(architecture, name), parts, strict=True)
    return {f"{module}.{name.split('.')[-1]}": part.T if turned else part for module, part in pairs}


def write_model(
    folder: str | os.PathLike[str],
    transformer: Transformer,
    params: Weights,
    base: Weights | None,
    files: Mapping[str, bytes],
    origin: str | None,
) -> None:
    """All is written beside the folder's own files first, so a full disk leaves those as they were."""
    folder, shape = writable_folder(folder), transformer.architecture
    if origin is not None and Path(origin).is_dir() and folder.samefile(origin):
        raise ValueError(f"{folder} holds the pretrained model itself. Choose another folder.")
    for remains in folder.glob(".saving-*"):  # Of a job that was killed.
        shutil.rmtree(remains, ignore_errors=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
            tensors, partial = dict[str, np.ndarray](), Path(name)
            for each in shape.shapes:
                tensors |= _parts(shape, each, _merged(transformer, params, base, each))
            _write_tensors(tensors, partial / _WEIGHTS)
            for file, content in files.items():
                (partial / file).write_bytes(content)
            if transformer.lora is not None:
                _write_adapter(partial / _ADAPTER, transformer, params, origin)
            # What an earlier model left would be taken for a part of this one.
            for file in {_INDEX, *SETTINGS} - set(files):
                (folder / file).unlink(missing_ok=True)
            if (folder / _ADAPTER / "adapter_config.json").exists():
                shutil.rmtree(folder / _ADAPTER)
            for path in partial.iterdir():
                path.replace(folder / path.name)
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(
            f"Cannot write the model to {folder}: {cause}. Free some space, or choose another place."
        ) from None


def _merged(transformer: Transformer, params: Weights, base: Weights | None, name: str) -> np.ndarray:
    if transformer.lora is None or base is None:
        return np.asarray(params[name], np.float32)
    weight, stem = np.asarray(base[name], np.float32), name.removesuffix("weight")
    if f"{stem}a" not in params:
        return weight
    return weight + transformer.lora_scale * np.asarray(params[f"{stem}a"]) @ np.asarray(params[f"{stem}b"])


def _write_tensors(tensors: Mapping[str, np.ndarray], path: Path) -> None:
    dense = {name: np.ascontiguousarray(each, np.float32) for name, each in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(dense, path, {"format": "pt"})
    path.chmod(mode)  # safetensors lets only the owner read it.


def _write_adapter(folder: Path, transformer: Transformer, params: Weights, origin: str | None) -> None:
    shape, tensors = transformer.architecture, {}
    for name, stacked in params.items():
        for module, matrix in zip(_modules(shape, name), np.asarray(stacked), strict=True):
            tensors[f"base_model.model.{module}.lora_{name[-1].upper()}.weight"] = matrix.T
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin,
        "r": transformer.lora,
        "lora_alpha": transformer.lora_scale * (transformer.lora or 0),
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
        "fan_in_fan_out": shape.family == "gpt2",
    }
    folder.mkdir()
    _write_tensors(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
