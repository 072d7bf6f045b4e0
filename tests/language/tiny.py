"""Tiny random models of each family, as transformers itself makes and saves them."""

import json

import numpy as np

import cl_theory as cl

SMALL = {"vocab_size": 257, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 256, "eos_token_id": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 50.0}
SETTINGS = {
    "gpt2": {
        "vocab_size": 257,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "bos_token_id": 256,
        "eos_token_id": 256,
    },
    "llama": SMALL | {"attention_bias": True, "mlp_bias": True, "head_dim": 8, "rope_parameters": LLAMA3},
    "qwen2": SMALL | {"tie_word_embeddings": True},
    "qwen3": SMALL | {"head_dim": 8},
}
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% generation %}{{ m.content | trim }}{% endgeneration %}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOKENS = np.random.default_rng(0).integers(257, size=(2, 12))


def saved(family, folder, dtype="float32", **options):
    """No weight is left at zero or one, where a mistake with it would not show."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SETTINGS[family])
    )
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **options)
    for name, content in cl.models.byte_model()._files.items():
        (folder / name).write_bytes(content)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def opened(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def log_chances(model, tokens=TOKENS):
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens, int))).logits.log_softmax(-1).numpy()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def scored(rows):
    """The bytes that a model of bytes is scored on, with | for the end of a document."""
    tokens = np.asarray(rows["tokens"])[np.asarray(rows["flags"]) & 1 > 0]
    return bytes(np.where(tokens == 256, ord("|"), tokens).astype(np.uint8)).decode(errors="replace")
