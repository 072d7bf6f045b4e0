"""The problems that the search is benchmarked on. Draw 0 is reported; its defaults were settled on others."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

import cl_theory as cl

DATA = Path(os.environ.get("CL_THEORY_DATA", "."))
DOMAINS, STAGES = ("bible_es", "law_de", "maths", "metamath", "speeches"), 4
# Each source's rows, its angle in degrees, and the share of its labels that are drawn at random.
DIGIT_SOURCES = {
    "0°": (1000, 0, 0),
    "20°": (1000, 20, 0),
    "40°": (1000, 40, 0),
    "60°": (500, 60, 0),
    "75°": (200, 75, 0),
    "180°": (1000, 180, 0),
    "90°, random labels": (1000, 90, 1),
    "90°, noisy labels": (1000, 90, 0.6),
}


class Problem(NamedTuple):
    sources: dict[str, cl.tasks.Task]
    target: cl.tasks.Task
    solver: cl.Descent


@functools.cache
def adam(updates: int, batch_size: int, rate: float = 3e-3) -> cl.Descent:
    """One run of Adam through all the stages: it warms up over 5%, and falls by a cosine to a tenth."""
    schedule = optax.warmup_cosine_decay_schedule(0, rate, updates // 20, updates, rate / 10)
    optimizer = optax.adam(schedule, eps_root=1e-8)
    return cl.Descent(optimizer, updates // STAGES, batch_size=batch_size, carry_state=True)


@functools.cache
def mlp(*sizes: int) -> functools.partial:
    return functools.partial(cl.models.MLP, sizes, activation=jax.nn.gelu)


@functools.cache
def _mnist() -> cl.data.Images:
    return cl.data.load("mnist")


def turned(start: int, rows: int, degrees: float) -> tuple[np.ndarray, np.ndarray]:
    """MNIST's training images in their order, turned and then pooled to 14 × 14."""
    x, y = (part[start : start + rows] for part in _mnist()[:2])
    x = ndimage.rotate(x[..., 0], degrees, axes=(1, 2), reshape=False, order=1)
    return x.reshape(rows, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(rows, -1), y


def digits(draw: int = 0, hidden: int = 64) -> Problem:
    rng, start, parts = np.random.default_rng(draw), 10_000 * draw, []
    for rows, degrees, noise in (*DIGIT_SOURCES.values(), (250, 90, 0), (3000, 90, 0)):
        x, y = turned(start, rows, degrees)
        parts.append((x, np.where(rng.random(rows) < noise, rng.integers(10, size=rows), y)))
        start += rows
    *training, test = parts
    *sources, target = (
        cl.tasks.Network(cl.tasks.Dataset(*part, *test, loss="softmax", classes=10), mlp(196, hidden, 10))
        for part in training
    )
    return Problem(dict(zip(DIGIT_SOURCES, sources, strict=True)), target, adam(600, 64))


def _byte_init(key: jax.Array) -> dict[str, jax.Array]:
    shapes = {"embedding": (128, 16), "hidden": (8 * 16, 128), "output": (128, 128)}
    keys, scales = jax.random.split(key, 3), (1, 128**-0.5, 128**-0.5)
    weights = {
        n: s * jax.random.normal(k, shape)
        for (n, shape), k, s in zip(shapes.items(), keys, scales, strict=True)
    }
    return weights | {"hidden_bias": jnp.zeros(128), "output_bias": jnp.zeros(128)}


def _byte_loss(w: dict[str, jax.Array], rows: jax.Array, key: jax.Array | None) -> jax.Array:
    x = w["embedding"][rows[:, :-1]].reshape(len(rows), -1)
    logits = jax.nn.gelu(x @ w["hidden"] + w["hidden_bias"]) @ w["output"] + w["output_bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, -1].astype(int))


def _codes(name: str) -> np.ndarray:
    path = DATA / "shakespeare/input.txt" if name == "shakespeare" else DATA / "domains" / f"{name}.txt"
    return np.minimum(np.fromfile(path, np.uint8), 127)


def next_byte(draw: int = 0) -> Problem:
    """The next byte from the last eight. The target has 24 blocks of 500 bytes, and 60 to test on."""
    speeches = _codes("speeches")
    blocks = np.random.default_rng(draw).permutation(speeches[: len(speeches) // 500 * 500].reshape(-1, 500))
    train, test = (
        sliding_window_view(part, 9, axis=1).reshape(-1, 9) for part in (blocks[:24], blocks[24:84])
    )
    task = functools.partial(cl.tasks.FromLoss, _byte_loss, _byte_init, test=test)
    names = "shakespeare", *DOMAINS[:4]
    sources = {name: task(sliding_window_view(_codes(name)[:300_000], 9).copy()) for name in names}
    return Problem(sources, task(train), adam(1000, 128))


def parity(draw: int = 0) -> Problem:
    """The product of 4 bits of 30. In the sources a bit is seldom −1, which makes that easy to find."""
    rng = np.random.default_rng(draw)

    def task(chance: float, rows: int) -> cl.tasks.Network:
        x = np.where(rng.random((rows + 2000, 30)) < chance, -1.0, 1.0)
        y = x[:, :4].prod(axis=1)
        return cl.tasks.Network(cl.tasks.Dataset(x[:rows], y[:rows], x[rows:], y[rows:]), mlp(30, 64, 1))

    sources = {f"chance {chance}": task(chance, 4000) for chance in (0.05, 0.15, 0.3)}
    return Problem(sources, task(0.5, 1000), adam(400, 64, 1e-2))


_TRANSFORMER = cl.models.byte_model(32)


def _text_loss(params: dict[str, jax.Array], rows: jax.Array, key: jax.Array | None) -> jax.Array:
    logits, labels = _TRANSFORMER.logits(params, rows[:, :-1]), rows[:, 1:].astype(int)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(axis=1)


def transformer(domain: str, draw: int = 0) -> Problem:
    """The target has 8 blocks of 512 bytes from one domain, and 24 to test on. The others are sources."""

    def windows(codes: np.ndarray) -> np.ndarray:
        return sliding_window_view(codes, 17, axis=-1)[..., ::16, :].reshape(-1, 17)

    blocks = np.random.default_rng(draw).permutation(_codes(domain)[: 900 * 513].reshape(-1, 513))
    task = functools.partial(cl.tasks.FromLoss, _text_loss, _TRANSFORMER.init, test=windows(blocks[8:32]))
    names = [name for name in ("shakespeare", *DOMAINS) if name != domain]
    sources = {name: task(windows(_codes(name)[:100_000]).copy()) for name in names}
    return Problem(sources, task(windows(blocks[:8])), adam(240, 8, 1e-2))


PROBLEMS = {"digits": digits, "bytes": next_byte, "parity": parity} | {
    domain: functools.partial(transformer, domain) for domain in DOMAINS
}
