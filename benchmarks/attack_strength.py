"""Our attacks beside those of torchattacks, on the same robust MNIST network. Less accuracy is stronger."""

import functools
import time
import warnings
from collections.abc import Callable

import jax
import numpy as np
import optax
import torch
import torchattacks
from _common import describe_machine
from _torch_peer import as_torch, torch_cnn
from jax.tree_util import Partial

import cl_theory as cl

IMAGES, QUERIES, KEY = 256, 1000, jax.random.key(0)
BUDGETS = {"linf": 0.3, "l2": 2.0}


def trained(images: cl.data.Images) -> tuple[cl.tasks.Network, cl.tasks.Weights]:
    data = cl.tasks.Dataset(*images[:2], images.x_test[:8], images.y_test[:8], loss="softmax")
    network = cl.tasks.Network(data, functools.partial(cl.models.CNN, (16, 32)))
    curriculum = cl.design.ramp(
        cl.tasks.Adversarial(network, 0.3, bounds=(0, 1)), "budget", 3, data.rows, mu=0.0
    )
    solver = cl.Descent(optax.adam(optax.cosine_decay_schedule(6e-3, 300)), 300, batch_size=64)
    return network, cl.run(curriculum, KEY, solver).params


def pairs(model: torch.nn.Module, norm: str, budget: float) -> dict[str, tuple[Callable, Callable]]:
    """Each of our attacks, and the peer's with the same settings."""
    ours, theirs = {"key": KEY, "budget": budget, "norm": norm}, {"norm": norm.capitalize(), "eps": budget}
    pgd, length = (torchattacks.PGD, 2.5) if norm == "linf" else (torchattacks.PGDL2, 5.0)
    attacks = {
        "PGD-40": (functools.partial(cl.attacks.pgd, **ours), pgd(model, budget, length * budget / 40, 40)),
        "APGD-CE": (
            functools.partial(cl.attacks.apgd, **ours),
            torchattacks.APGD(model, steps=100, **theirs),
        ),
        "APGD-DLR": (
            functools.partial(cl.attacks.apgd, loss="dlr", **ours),
            torchattacks.APGD(model, steps=100, loss="dlr", **theirs),
        ),
        f"Square, {QUERIES:,} queries": (
            functools.partial(cl.attacks.square, queries=QUERIES, **ours),
            torchattacks.Square(model, n_queries=QUERIES, **theirs),
        ),
    }
    if norm == "l2":
        return attacks
    first = {"FGSM": (functools.partial(cl.attacks.fgsm, budget=budget), torchattacks.FGSM(model, budget))}
    whole = lambda *given: cl.attacks.robust_accuracy(*given, **ours).examples  # noqa: E731
    return (
        first
        | attacks
        | {"robust_accuracy, AutoAttack": (whole, torchattacks.AutoAttack(model, seed=0, **theirs))}
    )


if __name__ == "__main__":
    describe_machine()
    warnings.simplefilter("ignore", cl.attacks.MaskedGradientWarning)
    torch.manual_seed(0)
    images = cl.data.load("mnist")
    network, weights = trained(images)
    logits = Partial(cl.tasks.Network.predict, network, weights)
    model = torch_cnn(weights.trainable).to(memory_format=torch.channels_last).eval().requires_grad_(False)
    x, y = images.x_test[:IMAGES], images.y_test[:IMAGES]
    inputs, labels = as_torch(x).contiguous(), torch.from_numpy(np.array(y)).long()
    print(f"The two models' scores differ by at most {np.abs(model(inputs).numpy() - logits(x)).max():.1e}")

    def accuracy(found: np.ndarray) -> float:
        return 100 * np.mean(np.argmax(logits(found), axis=1) == y)

    print(f"Natural accuracy on {IMAGES} images: {accuracy(x):.1f}%. Our times include compiling.")
    for norm, budget in BUDGETS.items():
        print(f"\n{f'{norm} {budget}':30} {'ours':>16} {'torchattacks ' + torchattacks.__version__:>20}")
        for name, (ours, theirs) in pairs(model, norm, budget).items():
            start = time.perf_counter()
            left = accuracy(ours(logits, x, y))
            middle = time.perf_counter()
            peer = accuracy(theirs(inputs, labels).detach().permute(0, 2, 3, 1).numpy())
            times = middle - start, time.perf_counter() - middle
            print(f"{name:30} {left:7.1f}% {times[0]:5.0f} s {peer:11.1f}% {times[1]:5.0f} s", flush=True)
