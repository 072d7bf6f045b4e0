"""A small MLP: our steps against loops written by hand, and a sweep of eight seeds against PyTorch."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
from _report import CORES, QUICK, begin, needs, race_steps
from flax import nnx

import cl_theory as cl

SIZES, BATCH, RATE, MU, SEEDS = (784, 100, 10), 128, 1e-3, 1e-3, 8
STEPS, ROUNDS = (300, 2) if QUICK else (1500, 5)
KEY, SOLVER = jax.random.key(0), cl.Descent(optax.adam, STEPS, batch_size=BATCH, learning_rate=RATE)


def one_stage(x: np.ndarray, y: np.ndarray, sizes: tuple[int, ...], **more: object) -> cl.Curriculum:
    data = cl.tasks.Dataset(x, y, x[:128], y[:128], loss="softmax")
    return cl.Curriculum([cl.Stage(cl.tasks.Network(data, _model(sizes)), len(x), MU, **more)])


@functools.cache
def _model(sizes: tuple[int, ...]) -> Callable[..., nnx.Module]:
    return functools.partial(cl.models.MLP, sizes)


def by_hand(x: np.ndarray, y: np.ndarray) -> dict[str, Callable[[], object]]:
    """Plain optax on the same network. It has no anchor, which spares it a pass over the weights."""
    (graph, first), optimizer = nnx.split(cl.models.MLP(SIZES, rngs=nnx.Rngs(0))), optax.adam(RATE)
    data, (leaves, structure) = jax.device_put((x, y)), jax.tree.flatten(first)

    def step(number: int, carry: tuple, data: tuple) -> tuple:
        rows = jax.random.randint(jax.random.fold_in(KEY, number), (BATCH,), 0, len(x))

        def loss(params: list) -> jax.Array:
            logits = nnx.merge(graph, structure.unflatten(params))(data[0][rows])
            return optax.softmax_cross_entropy_with_integer_labels(logits, data[1][rows]).mean()

        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    one, start = jax.jit(step), (leaves, optimizer.init(leaves))
    whole = jax.jit(lambda carry, data: jax.lax.fori_loop(0, STEPS, lambda i, c: step(i, c, data), carry))
    return {
        "optax, a jitted step": lambda: functools.reduce(lambda c, i: one(i, c, data), range(STEPS), start),
        "optax, all in one fori_loop": lambda: whole(start, data),
    }


def in_torch(x: np.ndarray, y: np.ndarray, sizes: tuple[int, ...], threads: int) -> Callable[[], None]:
    import torch

    inputs, labels = torch.from_numpy(x), torch.from_numpy(y).long()

    def runs() -> None:
        torch.set_num_threads(threads)
        for _ in range(SEEDS):
            model = torch.nn.Sequential(
                torch.nn.Linear(*sizes[:2]), torch.nn.ReLU(), torch.nn.Linear(*sizes[1:])
            )
            optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
            for rows in torch.randint(len(x), (STEPS, BATCH)):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
                optimizer.step()

    return runs


def race(case: str, calls: dict[str, Callable[[], object]], steps: int, rounds: int = ROUNDS) -> None:
    entries = {name: (lambda call=call: jax.block_until_ready(call()), steps) for name, call in calls.items()}
    race_steps(case, entries, rounds, lambda name: not name.startswith("cl."))


def rows(count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).random((count, width), np.float32)
    return x, x[:, :10].argmax(axis=1).astype(np.int32)


if __name__ == "__main__":
    begin(__doc__)
    x, y = rows(10_000, SIZES[0])
    curriculum = one_stage(x, y, SIZES)
    ours = {
        "cl.run": lambda: cl.run(curriculum, KEY, SOLVER),
        "cl.train": lambda: cl.train(curriculum, KEY, SOLVER, progress=False).result,
    }
    race("784-100-10", ours | by_hand(x, y), STEPS)

    sizes = (50, 128, 10)
    x, y = rows(10_000, sizes[0])
    calls = {
        "cl.sweep": functools.partial(
            cl.sweep, one_stage(x, y, sizes), seeds=SEEDS, solver=SOLVER, progress=False
        )
    }
    with needs("PyTorch"):
        calls |= {
            f"PyTorch on {threads} of the cores": in_torch(x, y, sizes, threads) for threads in {1, CORES}
        }
    race(f"{SEEDS} seeds of 50-128-10", calls, SEEDS * STEPS, rounds=1 if QUICK else 2)
