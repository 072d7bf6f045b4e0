"""One step of PGD-10 training at batch 128, against PyTorch; and the memory that training peaks at."""

import functools
import os
from collections.abc import Callable

import jax
import numpy as np
import optax
from _report import QUICK, begin, needs, race_steps, record, skip, timed
from flax import nnx

import cl_theory as cl

BATCH, BUDGET, ATTACK_STEPS, MU, ROWS = 128, 0.3, 10, 1e-3, 60_000
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device.
ON_CPU = jax.default_backend() == "cpu"
STEPS, ROUNDS = (2 if ON_CPU else 50, 2) if QUICK else (4, 7) if ON_CPU else (500, 5)
Timed = Callable[[], object]


def ours(data: cl.tasks.Dataset, channels: tuple[int, int]) -> Timed:
    """The steps of `cl.Descent` alone, without what a stage does once: its draw and its closing check."""
    network = cl.tasks.Network(data, functools.partial(cl.models.CNN, channels))
    task = cl.tasks.Adversarial(network, BUDGET, bounds=(0, 1), steps=ATTACK_STEPS)
    solver, key = cl.Descent(optax.adam, batch_size=BATCH, learning_rate=1e-3), jax.random.key(0)
    training = cl.Training(cl.Curriculum([cl.Stage(task, ROWS, MU)]), 0, key, solver)
    first = jax.jit(cl.Training.init)(training)

    @jax.jit
    def train(training: cl.Training, state: object) -> object:
        return jax.lax.fori_loop(0, STEPS, lambda _, state: training.step(state), state)

    return lambda: jax.block_until_ready(train(training, first))


def input_gradient(x: np.ndarray, convolution: str) -> Timed:
    """One of an attack's passes."""
    model, batch = cl.models.CNN(convolution=convolution, rngs=nnx.Rngs(0)), jax.device_put(x[:BATCH])
    gradient = jax.jit(jax.grad(lambda x, model: model(x)[:, 0].sum()))
    return lambda: jax.block_until_ready([gradient(batch, model) for _ in range(STEPS)])


def several_seeds(data: cl.tasks.Dataset, seeds: int, steps: int) -> dict[str, tuple[Timed, int]]:
    """A sweep, which loops over networks on a CPU, against `cl.run` under vmap."""
    network = cl.tasks.Network(data, functools.partial(cl.models.CNN, (16, 32)))
    task = cl.tasks.Adversarial(network, BUDGET, bounds=(0, 1), steps=ATTACK_STEPS)
    curriculum = cl.Curriculum([cl.Stage(task, 2000, MU)])
    solver = cl.Descent(optax.adam, steps, batch_size=BATCH, learning_rate=1e-3)
    keys, mapped = jax.random.split(jax.random.key(0), seeds), jax.vmap(cl.run, (None, 0, None))
    return {
        "cl.sweep": (lambda: cl.sweep(curriculum, seeds=seeds, solver=solver, progress=False), seeds * steps),
        "vmap of cl.run": (lambda: jax.block_until_ready(mapped(curriculum, keys, solver)), seeds * steps),
    }


def peer(
    x: np.ndarray, y: np.ndarray, channels: tuple[int, int], channels_last: bool, compiled: bool
) -> Timed:
    import torch
    from _torch_peer import as_torch, torch_cnn
    from torch.nn.functional import cross_entropy

    # Both sides may use TF32 on a GPU.
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    device, layout = (
        "cpu" if ON_CPU else "cuda",
        torch.channels_last if channels_last else torch.contiguous_format,
    )
    model = torch_cnn(nnx.to_pure_dict(nnx.state(cl.models.CNN(channels, rngs=nnx.Rngs(0)))))
    model = model.to(device, memory_format=layout)
    images, labels = as_torch(x).to(device), torch.from_numpy(y).long().to(device)
    anchor = [weight.detach().clone() for weight in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True, capturable=not ON_CPU)
    forward = torch.compile(model) if compiled and ON_CPU else model

    def step() -> None:
        rows = torch.randint(len(images), (BATCH,), device=device)
        clean, targets = images[rows].contiguous(memory_format=layout), labels[rows]
        low, high = (clean - BUDGET).clamp_(min=0), (clean + BUDGET).clamp_(max=1)
        moved = (clean + torch.empty_like(clean).uniform_(-BUDGET, BUDGET)).clamp_(low, high)
        model.requires_grad_(False)
        for _ in range(ATTACK_STEPS):
            (gradient,) = torch.autograd.grad(cross_entropy(forward(moved.requires_grad_()), targets), moved)
            moved = moved.detach().add(gradient.sign_(), alpha=2.5 * BUDGET / ATTACK_STEPS).clamp_(low, high)
        model.requires_grad_(True)
        optimizer.zero_grad()
        cross_entropy(forward(moved), targets).backward()
        for weight, centre in zip(model.parameters(), anchor, strict=True):
            weight.grad.add_(weight.detach() - centre, alpha=MU)
        optimizer.step()

    if compiled and not ON_CPU:
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()

    def train() -> float:
        for _ in range(STEPS):
            graph.replay() if compiled and not ON_CPU else step()
        return next(model.parameters()).sum().item()  # Waits for the device.

    return train


def has_peer() -> bool:
    with needs("PyTorch"):
        import torch

        if ON_CPU or (jax.default_backend() == "gpu" and torch.cuda.is_available()):
            return True
        skip("PyTorch", f"torch {torch.__version__} cannot use this device.")
    return False


race = functools.partial(race_steps, rounds=ROUNDS, is_peer=lambda name: name.startswith("PyTorch"))


if __name__ == "__main__":
    options = begin(__doc__, seeds="also set a sweep over four seeds against vmap")
    rng = np.random.default_rng(0)
    x, y = rng.random((ROWS, 28, 28, 1), np.float32), rng.integers(10, size=ROWS)
    data = cl.tasks.Dataset(x, y, x[:8], y[:8], loss="softmax")
    calls = {channels: ours(data, channels) for channels in [(32, 64), (16, 32)]}
    cold = {(32, 64): {"cl-theory": timed(calls[32, 64])[0]}}
    record(f"Training on {ROWS:,} images", "cl-theory, before PyTorch is loaded")

    styles = {
        "PyTorch": (False, False),
        "PyTorch, channels last": (True, False),
        f"PyTorch, channels last, {'torch.compile' if ON_CPU else 'a CUDA graph'}": (True, True),
    }
    styles = styles if has_peer() else {}
    for channels, call in calls.items():
        peers = {name: (peer(x, y, channels, *style), STEPS) for name, style in styles.items()}
        race(f"Channels {channels}", {"cl-theory": (call, STEPS)} | peers, cold=cold.get(channels))
    ways = {way: (input_gradient(x, way), STEPS) for way in ("patches", "stock")}
    race("A gradient with respect to the images", ways, unit="gradients/s")
    if options.seeds:
        race("Four seeds, with channels (16, 32)", several_seeds(data, 4, STEPS), rounds=1)
