"""A gradient through training in PyTorch, on our own batches and from our own first weights.

It keeps every update's graph and replays nothing, which is the quickest way while the memory lasts.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
import torch
from _search_problems import STAGES
from torch.nn import functional

import cl_theory as cl
from cl_theory._core.parameters import Params
from cl_theory._curriculum.draws import first_anchor
from cl_theory._curriculum.run import trained_params
from cl_theory._solvers.problem import Pass
from cl_theory.design._search.space import Point, Space, at
from cl_theory.models._language.transformer import SCORED, WINDOW
from cl_theory.tasks._tables import table_of

Tensors = list[torch.Tensor]
Step = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]  # From the gradient and the weights.
_IN_PEFT = {"attn.c_attn": "qkv", "attn.c_proj": "out", "mlp.c_fc": "up", "mlp.c_proj": "down"}


class Model(NamedTuple):
    """`loss` is a mean over the rows, each with a weight."""

    first: Tensors
    loss: Callable[[Tensors, Tensors, torch.Tensor], torch.Tensor]
    rate: Callable[[int], float]


def tensors(tree: object) -> Tensors:
    leaves = map(np.array, jax.tree.leaves(tree))
    return [torch.from_numpy(each if each.dtype.kind == "f" else each.astype(int)) for each in leaves]


def model_of(name: str, space: Space, key: jax.Array) -> Model:
    def digits(w: Tensors, rows: Tensors, weights: torch.Tensor) -> torch.Tensor:
        hidden = functional.gelu(torch.addmm(w[0], rows[0], w[1]), approximate="tanh")
        each = functional.cross_entropy(torch.addmm(w[2], hidden, w[3]), rows[1].long(), reduction="none")
        return torch.dot(weights, each) / len(each)

    def next_byte(w: Tensors, rows: Tensors, weights: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(rows[0][:, :-1], w[0]).flatten(1)
        hidden = functional.gelu(torch.addmm(w[2], x, w[1]), approximate="tanh")
        each = functional.cross_entropy(torch.addmm(w[4], hidden, w[3]), rows[0][:, -1], reduction="none")
        return torch.dot(weights, each) / len(each)

    first, updates = first_anchor(space.tasks[-1], None, key), STAGES * space.steps
    if name == "distilgpt2":
        return _language(first)
    rates = optax.warmup_cosine_decay_schedule(0, 3e-3, updates // 20, updates, 3e-4)(np.arange(updates))
    return Model(tensors(first), digits if name == "digits" else next_byte, rates.tolist().__getitem__)


def _language(first: dict[str, jax.Array]) -> Model:
    import peft
    import transformers

    # The fused attention has no second derivative.
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).eval()
    trained = [name for name, each in model.named_parameters() if each.requires_grad]

    def ours(name: str) -> jax.Array:
        *_, layer, block, matrix, side, _, _ = name.split(".")
        return first[f"layers.{_IN_PEFT[f'{block}.{matrix}']}.{side[-1].lower()}"][int(layer)].T

    def loss(w: Tensors, rows: Tensors, weights: torch.Tensor) -> torch.Tensor:
        (flags, tokens), own = rows, dict(zip(trained, w, strict=True))
        # A row may hold several documents, and each is read from its own start.
        places = torch.arange(tokens.shape[1] - 1)
        starts = (places * (flags[:, :-1] & WINDOW > 0)).cummax(1).values
        visible = (places <= places[:, None]) & (places >= starts[:, :, None])
        mask = torch.where(visible[:, None], 0, torch.finfo().min)
        given = {"attention_mask": mask, "position_ids": places - starts, "use_cache": False}
        logits = torch.func.functional_call(model, own, tokens[:, :-1], given).logits
        each = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        scored = weights[:, None] * (flags[:, 1:] & SCORED)
        return weights.mean() * torch.dot(each, scored.flatten()) / scored.sum()

    return Model(tensors(list(map(ours, trained))), loss, lambda step: 2e-3)


def batches(space: Space, point: Point, key: jax.Array) -> list[tuple[Tensors, torch.Tensor]]:
    """The rows of each of our updates, and the source that each row is from."""
    seen = []

    @jax.tree_util.register_static
    @dataclasses.dataclass(frozen=True)
    class Watcher:
        steps: int
        batch_size: int

        def init(self, problem: cl.Problem) -> None:
            return None

        def advance(self, problem: cl.Problem, state: None, update: cl.Update) -> tuple[None, Pass]:
            found = update.objective(problem.start)[1]
            counts = found.source_state.drawn - update._turn.state.drawn
            jax.debug.callback(lambda *each: seen.append(each), found.rows, counts, ordered=True)
            return None, found

        def solution(self, problem: cl.Problem, state: None) -> Params:
            return problem.start

    watcher = Watcher(space.steps, space.batch_size)
    jax.block_until_ready(jax.jit(lambda: trained_params(at(space.stage, point), key, watcher, None))())
    jax.effects_barrier()
    return [(tensors(rows), torch.repeat_interleave(*tensors(counts))) for rows, counts in seen]


def by_hand(model: Model, first: torch.Tensor, factor: torch.Tensor) -> Step:
    mean, square = torch.zeros_like(first), torch.zeros_like(first)

    def step(number: int, slope: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        nonlocal mean, square
        mean, square = torch.lerp(mean, slope, 0.1), torch.lerp(square, slope * slope, 0.001)
        scale = (square / (1 - 0.999 ** (number + 1)) + 1e-8).rsqrt()
        return torch.addcmul(w, factor * mean, scale, value=-model.rate(number) / (1 - 0.9 ** (number + 1)))

    return step


def by_torchopt(model: Model, first: torch.Tensor, factor: torch.Tensor) -> Step:
    import torchopt

    adam = torchopt.adam(1.0, eps_root=1e-8, use_accelerated_op=torchopt.accelerated_op_available("cpu"))
    state = adam.init(first)

    def step(number: int, slope: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        nonlocal state
        change, state = adam.update(slope, state, inplace=False)
        return torch.addcmul(w, factor, change, value=model.rate(number))

    return step


def unrolled(
    name: str, space: Space, point: Point, key: jax.Array
) -> Callable[[Callable[[Model, torch.Tensor, torch.Tensor], Step]], dict[str, np.ndarray]]:
    """A function that takes `by_hand` or `by_torchopt`. Its batches are ready, where ours are drawn."""
    model, drawn, target = model_of(name, space, key), batches(space, point, key), table_of(space.tasks[-1])
    test = tensors((target.x_test, target.y_test) if name == "digits" else target.test)
    shapes = [each.shape for each in model.first]

    def split(flat: torch.Tensor) -> Tensors:
        parts = flat.split([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def gradient(adam: Callable[[Model, torch.Tensor, torch.Tensor], Step]) -> dict[str, np.ndarray]:
        shares, factor = (torch.tensor(each, requires_grad=True) for each in point[:2])
        ratios = (shares / shares.sum(1, keepdim=True) / shares.detach()).unbind()
        # One vector of all the weights lets Adam take a few large operations.
        w = torch.cat([each.flatten() for each in model.first]).requires_grad_()
        step = adam(model, w, factor)
        for number, (rows, sources) in enumerate(drawn):
            loss = model.loss(split(w), rows, ratios[number // space.steps][sources])
            w = step(number, *torch.autograd.grad(loss, w, create_graph=True), w)
        (risk := model.loss(split(w), test, torch.ones(len(test[0])))).backward()
        return {"risk": risk.detach().numpy(), "shares": shares.grad.numpy()}

    return gradient
