"""A character-level transformer on Shakespeare, with contexts from short to long, at equal tokens."""

import os
from pathlib import Path

import numpy as np
import optax
from _options import options
from _transformer import Transformer
from numpy.lib.stride_tricks import sliding_window_view

import cl_theory as cl

CONTEXTS, TOKENS, STEPS, TEST_TOKENS = (8, 16, 32), 256, 300, 20_000  # Tokens an update; updates a stage.
given = options(__doc__, "characters", seeds=6)
text = np.fromfile(Path(os.environ.get("CL_THEORY_DATA", "."), "shakespeare", "input.txt"), np.uint8)
alphabet, codes = np.unique(text, return_inverse=True)
train, test = codes[:-TEST_TOKENS].astype(np.uint8), codes[-TEST_TOKENS:].astype(np.uint8)
model, total = Transformer(len(alphabet), max(CONTEXTS), width=32, layers=1), STEPS * len(CONTEXTS)
optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, total // 20, total))


def loss(params, rows, key):
    logits = model.apply(params, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:].astype(int)).mean(axis=1)


def init(key):
    return model.init(key, train[None, :1])


def stage(context, part):
    """Each stage has its own part of the text, so that none trains on the windows that tune the target."""
    windows, held_out = (sliding_window_view(each, context + 1)[::context].copy() for each in (part, test))
    solver = cl.Descent(optimizer, STEPS, batch_size=TOKENS // context, carry_state=True, replace=False)
    return cl.Stage(cl.tasks.FromLoss(loss, init, windows, held_out), solver=solver)


blocks = train[: len(train) // 3000 * 3000].reshape(-1, len(CONTEXTS), 1000)
parts = (blocks[:, index].ravel() for index in range(len(CONTEXTS)))
study = cl.compare(cl.Curriculum(map(stage, CONTEXTS, parts)), seeds=given.seeds, store=given.out / "runs")
print(study)
study.save_report(given.out / "report.html")

counts = np.ones((len(alphabet),) * 2)
np.add.at(counts, (train[:-1], train[1:]), 1)
print(f"A bigram model: {-np.log(counts / counts.sum(1, keepdims=True))[test[:-1], test[1:]].mean():.3f}")
