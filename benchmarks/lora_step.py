"""One step of LoRA under Adam, against transformers with peft. Each side has a process of its own."""

import json
import subprocess
import sys
from collections.abc import Callable

import numpy as np
from _report import HERE, QUICK, begin, in_turns, peaks, record, skip, timed

MODELS = ("distilbert/distilgpt2",) if QUICK else ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
BATCH, CONTEXT, RANK, RATE, ROUNDS = 4, 128, 8, 1e-4, 2 if QUICK else 7
TOKENS = np.random.default_rng(0).integers(1000, size=(BATCH, CONTEXT + 1))
Step = Callable[[], float]  # Gives the loss before the step.


def ours(name: str) -> Step:
    """The update of `cl.Descent`, with its anchor, on the loss that a `Text` has."""
    import jax
    import optax

    import cl_theory as cl

    model = cl.models.pretrained(name, RANK)
    rows = {"tokens": TOKENS, "flags": np.ones(TOKENS.shape, np.uint8)}
    task = cl.tasks.FromLoss(model._transformer.loss, model.init, rows, rows, frozen=model.base)
    solver = cl.Descent(optax.adam(RATE), batch_size=BATCH, replace=False)
    training = cl.Training(cl.Curriculum([cl.Stage(task, mu=1e-3)]), 0, jax.random.key(0), solver)
    state, update = jax.jit(cl.Training.init)(training), jax.jit(cl.Training.step)

    def step() -> float:
        nonlocal state
        state = update(training, state)
        return float(state.loss)

    return step


def peer(name: str, compiled: bool = False) -> Step:
    import peft
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = True  # As JAX does.
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, settings).to(device).eval()  # No dropout, as in ours.
    optimizer = torch.optim.Adam(
        [each for each in model.parameters() if each.requires_grad], RATE, fused=True
    )
    tokens = torch.from_numpy(TOKENS).to(device)

    def loss() -> torch.Tensor:
        logits = model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    forward = torch.compile(loss) if compiled else loss

    def step() -> float:
        optimizer.zero_grad()
        (value := forward()).backward()
        optimizer.step()
        return value.item()

    return step


SIDES = {
    "cl-theory": ours,
    "transformers with peft": peer,
    "the same, with torch.compile": lambda name: peer(name, compiled=True),
}


def measure(side: str, name: str) -> None:
    step = SIDES[side](name)
    (first, loss), (seconds,) = timed(step), in_turns([step], ROUNDS)
    print(json.dumps({"first": first, "seconds": seconds, "loss": loss, "memory": peaks()}))


def main() -> None:
    compiled = begin(__doc__, compile="also time the peer under torch.compile").compile
    for name in MODELS:
        for side in list(SIDES)[: 2 + compiled]:
            program = f"import lora_step; lora_step.measure({side!r}, {name!r})"
            done = subprocess.run([sys.executable, "-c", program], cwd=HERE, capture_output=True, text=True)
            if done.returncode:
                skip(f"{name}, {side}", done.stderr.strip().splitlines()[-1])
                continue
            found = json.loads(done.stdout.splitlines()[-1])
            record(
                name,
                side,
                BATCH * CONTEXT / found["seconds"],
                "tokens/s",
                peer=side != "cl-theory",
                compile_seconds=found["first"] - found["seconds"],
                accuracy=("first loss", found["loss"]),
                memory=found["memory"],
                seconds=found["seconds"],
            )


if __name__ == "__main__":
    main()
