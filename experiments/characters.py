"""A character-level transformer on Shakespeare, with contexts from short to long, at equal tokens."""

import os
from pathlib import Path

import numpy as np
import optax
from _options import options
from _transformer import Transformer
from numpy.lib.stride_tricks import sliding_window_view

import cl_theory as cl

CONTEXTS, TOKENS, STEPS = (8, 16, 32, 64), 1024, 300  # Tokens an update, and updates a stage.
given = options(__doc__, "characters", seeds=4)
text = np.fromfile(Path(os.environ.get("CL_THEORY_DATA", "."), "shakespeare", "input.txt"), np.uint8)
alphabet, codes = np.unique(text, return_inverse=True)
train, test = np.split(codes.astype(np.uint8), [len(codes) * 9 // 10])
model, total = Transformer(len(alphabet), max(CONTEXTS)), STEPS * len(CONTEXTS)
optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 5e-3, total // 20, total))


def loss(params, rows, key):
    logits = model.apply(params, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:].astype(int)).mean(axis=1)


def init(key):
    return model.init(key, train[None, :1])


def stage(context):
    windows, held_out = (sliding_window_view(part, context + 1)[::context] for part in (train, test))
    solver = cl.Descent(optimizer, STEPS, batch_size=TOKENS // context, carry_state=True, replace=False)
    return cl.Stage(cl.tasks.FromLoss(loss, init, windows, held_out), len(windows), mu=0.0, solver=solver)


curriculum = cl.Curriculum(map(stage, CONTEXTS))
arms = {
    "short to long": curriculum,
    "long only": curriculum.target_only(),
    "mixed": curriculum.mixed(),
}
results = cl.sweep(lambda arm: arms[arm], {"arm": list(arms)}, given.seeds, every=STEPS // 2)
nats = results["error"].isel(stage=-1, drop=True)
print(cl.summarize(nats).to_dataframe().round(3))
print("Less long only:", cl.paired_difference(nats, {"arm": "long only"}).to_dataframe().round(3), sep="\n")

counts = np.ones((len(alphabet),) * 2)
np.add.at(counts, (train[:-1], train[1:]), 1)
print(f"A bigram model: {-np.log(counts / counts.sum(1, keepdims=True))[test[:-1], test[1:]].mean():.3f}")
ax = cl.plot.curves(results["curve"].rename("nats a character, at a context of 64"), x="step", hue="arm")
ax.figure.set_size_inches(7.5, 3.6)
ax.figure.savefig(given.out / "characters.png", dpi=130)
