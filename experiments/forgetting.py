"""What the anchor does to forgetting, when distilgpt2 is tuned with LoRA on GSM8K's answers."""

import os
from pathlib import Path

import jax
import numpy as np
import optax
from _options import options

import cl_theory as cl

given, data = options(__doc__, "forgetting", seeds=2), Path(os.environ.get("CL_THEORY_DATA", "."))
model = cl.models.pretrained("distilbert/distilgpt2", lora=8)
target = cl.tasks.Text(data / "gsm8k/test.jsonl", model, 64, field="answer", test_tokens=2304)
english = cl.tasks.Text(data / "domains/speeches.txt", model, 64, test_tokens=2304)
solver, evaluate = (
    cl.Descent(optax.adam, 18, batch_size=4, learning_rate=2e-3),
    jax.jit(cl.tasks.Text.evaluate),
)


def losses(params):
    return [float(evaluate(task, params).risk) for task in (target, english)]


print(
    "The loss on the answers and on the speeches\npretrained",
    np.round(losses(model.init(jax.random.key(0))), 3),
)
for mu in (0.0, 0.01, 0.1, 1.0):
    curriculum = cl.Curriculum([cl.Stage(target, mu=mu)])
    runs = [cl.run(curriculum, jax.random.key(seed), solver) for seed in range(given.seeds)]
    print(f"μ = {mu:g}", np.mean([losses(run.params) for run in runs], axis=0).round(3), flush=True)
