"""Our attacks beside those of torchattacks, on the same robust MNIST network. Less accuracy is stronger."""

import functools
import os
import sys
import warnings
from collections.abc import Callable

import jax
import numpy as np
import optax
from _report import QUICK, begin, compile_clock, in_turns, needs, record, skip, timed
from jax.tree_util import Partial

import cl_theory as cl

with needs():
    import torch
    import torchattacks
    from _torch_peer import as_torch, torch_cnn

IMAGES, QUERIES = (32, 200) if QUICK else (256, 1000)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the device.
KEY = jax.random.key(0)
BUDGETS = {"linf": 0.3, "l2": 2.0}


def trained(images: cl.data.Images) -> tuple[cl.tasks.Network, cl.tasks.Variables]:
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
    begin(__doc__)
    warnings.simplefilter("ignore", cl.attacks.MaskedGradientWarning)
    torch.manual_seed(0)
    try:
        images = cl.data.load("mnist", download=False)
    except cl.data.DataError as error:
        skip("everything", f"{error} `cl.data.load()` downloads MNIST.")
        sys.exit()
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    network, weights = trained(images)
    logits = Partial(cl.tasks.Network.predict, network, weights)
    model = (
        torch_cnn(weights.trainable)
        .to(device, memory_format=torch.channels_last)
        .eval()
        .requires_grad_(False)
    )
    x, y = images.x_test[:IMAGES], images.y_test[:IMAGES]
    inputs, labels = as_torch(x).contiguous().to(device), torch.from_numpy(np.array(y)).long().to(device)

    def accuracy(found: np.ndarray) -> tuple[str, float]:
        return "accuracy left (%)", 100 * np.mean(np.argmax(logits(found), axis=1) == y)

    def from_torch(attack: Callable) -> np.ndarray:
        return attack(inputs, labels).detach().permute(0, 2, 3, 1).cpu().numpy()

    def on_host(attack: Callable) -> np.ndarray:
        return np.asarray(attack(logits, x, y))

    def report(case: str, name: str, attack: Callable[[], np.ndarray], peer: bool) -> None:
        before, (seconds, found) = compiling(), timed(attack)
        compiled = compiling() - before
        if not peer or seconds < 1:  # A first call also compiles, or warms up.
            (seconds,) = in_turns([attack], 9 if seconds - compiled < 0.5 else 1)
        record(
            case,
            name,
            IMAGES / seconds,
            "images/s",
            peer=peer,
            compile_seconds=None if peer else compiled,
            accuracy=accuracy(found),
            seconds=seconds,
        )

    difference = np.abs(model(inputs).cpu().numpy() - logits(x)).max()
    record("No attack", f"{IMAGES} images", accuracy=accuracy(x), scores_differ_by=difference)
    compiling = compile_clock()
    for norm, budget in BUDGETS.items():
        for name, (ours, theirs) in pairs(model, norm, budget).items():
            case = f"{norm} {budget}, {name}"
            report(case, "ours", functools.partial(on_host, ours), peer=False)
            report(case, f"torchattacks on {device}", functools.partial(from_torch, theirs), peer=True)
