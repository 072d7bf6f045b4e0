"""A gradient through training in PyTorch: Adam as pure functions, and one backward pass through all of it.

It keeps every update's graph and replays nothing, which is the quickest way while the memory lasts.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
import torch
from _search_problems import STAGES
from torch.nn import functional

from cl_theory._curriculum.draws import first_anchor
from cl_theory.design._search.space import Space
from cl_theory.tasks._tables import table_of, training_rows

Tensors = list[torch.Tensor]


class Model(NamedTuple):
    """`losses` gives one for each row."""

    first: Tensors
    losses: Callable[[Tensors, Tensors], torch.Tensor]
    rate: Callable[[int], float]


def tensors(tree: object) -> Tensors:
    leaves = map(np.array, jax.tree.leaves(tree))
    return [torch.from_numpy(each if each.dtype.kind == "f" else each.astype(int)) for each in leaves]


def model_of(name: str, space: Space) -> Model:
    def digits(w: Tensors, rows: Tensors) -> torch.Tensor:
        hidden = functional.gelu(torch.addmm(w[0], rows[0], w[1]), approximate="tanh")
        return functional.cross_entropy(torch.addmm(w[2], hidden, w[3]), rows[1].long(), reduction="none")

    def next_byte(w: Tensors, rows: Tensors) -> torch.Tensor:
        x = functional.embedding(rows[0][:, :-1], w[0]).flatten(1)
        hidden = functional.gelu(torch.addmm(w[2], x, w[1]), approximate="tanh")
        return functional.cross_entropy(torch.addmm(w[4], hidden, w[3]), rows[0][:, -1], reduction="none")

    if name == "distilgpt2":
        return _language()
    first, updates = tensors(first_anchor(space.tasks[-1], None, jax.random.key(0))), STAGES * space.steps
    rates = optax.warmup_cosine_decay_schedule(0, 3e-3, updates // 20, updates, 3e-4)(np.arange(updates))
    return Model(first, digits if name == "digits" else next_byte, rates.tolist().__getitem__)


def _language() -> Model:
    import peft
    import transformers

    # The fused attention has no second derivative.
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).eval()
    trained = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}

    def losses(w: Tensors, rows: Tensors) -> torch.Tensor:
        (flags, tokens), own = rows, dict(zip(trained, w, strict=True))
        logits = torch.func.functional_call(model, own, tokens[:, :-1], {"use_cache": False}).logits
        each = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        scored = (flags[:, 1:] & 1).float()
        return (each.view_as(scored) * scored).sum(1) / scored.sum(1).mean()

    return Model(list(trained.values()), losses, lambda step: 2e-3)


def unrolled(name: str, space: Space) -> Callable[[], dict[str, np.ndarray]]:
    model, tables = model_of(name, space), [tensors(training_rows(table_of(task))) for task in space.tasks]
    target, sizes = table_of(space.tasks[-1]), torch.tensor(space.stage.sizes)
    test = tensors((target.x_test, target.y_test) if name == "digits" else target.test)
    rows, starts, count = (
        [torch.cat(each) for each in zip(*tables, strict=True)],
        sizes.cumsum(0) - sizes,
        len(sizes),
    )
    updates, batch, shapes = STAGES * space.steps, space.batch_size, [each.shape for each in model.first]

    def split(flat: torch.Tensor) -> Tensors:
        parts = flat.split([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def gradient() -> dict[str, np.ndarray]:
        torch.manual_seed(0)
        shares, factor = (
            torch.full((STAGES, count), 1 / count, requires_grad=True),
            torch.ones((), requires_grad=True),
        )
        sources = torch.arange(updates * batch).view(updates, batch) % count
        places = starts[sources] + (torch.rand(updates, batch) * sizes[sources]).long()
        ratios = (count * shares / shares.sum(1, keepdim=True)).unbind()
        # One vector of all the weights lets Adam take a few large operations.
        w = torch.cat([each.flatten() for each in model.first]).requires_grad_()
        mean, square = torch.zeros_like(w), torch.zeros_like(w)
        for step in range(updates):
            losses = model.losses(split(w), [each[places[step]] for each in rows])
            loss = torch.dot(ratios[step // space.steps][sources[step]], losses) / batch
            (slope,) = torch.autograd.grad(loss, w, create_graph=True)
            mean, square = torch.lerp(mean, slope, 0.1), torch.lerp(square, slope * slope, 0.001)
            scale = (square / (1 - 0.999 ** (step + 1)) + 1e-8).rsqrt()
            w = torch.addcmul(w, factor * mean, scale, value=-model.rate(step) / (1 - 0.9 ** (step + 1)))
        (risk := model.losses(split(w), test).mean()).backward()
        return {"risk": risk.detach().numpy(), "shares": shares.grad.numpy()}

    return gradient
