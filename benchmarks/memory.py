"""The memory that training takes, against a plain optax loop. Each case has a process of its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable

from _report import QUICK, begin, peaks, record

LAYERS, WIDTH, BATCH, STEPS, RANK = (4, 1024, 8, 3, 8) if QUICK else (12, 2048, 8, 4, 8)
COPY = 4 * LAYERS * WIDTH**2  # Bytes: 50 million parameters.
CASES = {
    "all weights trained": ["plain optax", "2 stages", "2 stages, one optimiser", "8 stages, with a store"],
    "frozen base": ["plain optax", "2 stages", "8 stages, with a store"],
}


def training(case: str, name: str) -> Callable[[], object]:
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    import xarray  # noqa: F401  Loading it is no part of training.

    import cl_theory as cl

    rows, optimizer = np.random.default_rng(0).normal(size=(64, WIDTH)).astype("f"), optax.adam(1e-4)

    def dense(key: jax.Array) -> list[jax.Array]:
        return [
            jax.random.normal(each, (WIDTH, WIDTH)) / WIDTH**0.5 for each in jax.random.split(key, LAYERS)
        ]

    def adapters(key: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        return [(jax.random.normal(key, (WIDTH, RANK)), jnp.zeros((RANK, WIDTH)))] * LAYERS

    def loss(params: list, x: jax.Array, key: jax.Array | None, base: list | None = None) -> jax.Array:
        for index, own in enumerate(params):
            x = jnp.tanh(x @ own if base is None else x @ base[index] + x @ own[0] @ own[1])
        return jnp.mean(x**2, axis=1)

    init = adapters if case == "frozen base" else dense

    def plain(base: list | None) -> object:
        def step(params: list, state: optax.OptState, base: list | None) -> tuple[list, optax.OptState]:
            grad = jax.grad(lambda params: loss(params, rows[:BATCH], None, base).mean())(params)
            updates, state = optimizer.update(grad, state)
            return optax.apply_updates(params, updates), state

        state = optimizer.init(params := jax.jit(init)(jax.random.key(0)))
        for _ in range(2 * STEPS):
            params, state = jax.block_until_ready(jax.jit(step, donate_argnums=(0, 1))(params, state, base))
        return params

    def ours(base: list | None) -> object:
        tasks = (
            cl.tasks.FromLoss(loss, init, rows + i, rows[:16] - 1, frozen=base) for i in range(int(name[0]))
        )
        solver = cl.Descent(optimizer, STEPS, batch_size=BATCH, carry_state="optimiser" in name)
        with tempfile.TemporaryDirectory() as folder:
            curriculum, store = cl.Curriculum(cl.Stage(task, mu=0.01) for task in tasks), "store" in name
            return cl.train(
                curriculum, jax.random.key(0), solver, every=2, store=folder if store else None
            ).result

    cl.train, jax.jit(jnp.tanh)(rows)
    return lambda: (plain if name == "plain optax" else ours)(
        dense(jax.random.key(1)) if init is adapters else None
    )


def used() -> int:
    found = peaks()
    return found["process_peak_device_bytes"] or found["process_peak_host_bytes"]


def gradients() -> None:
    """As compiled, for a model of 16 kB."""
    import jax
    import jax.numpy as jnp
    import optax

    import cl_theory as cl

    rows = jnp.ones((256, 64))
    task = cl.tasks.FromLoss(
        lambda w, x, key: jnp.tanh(x @ w).mean(axis=1), lambda key: jnp.eye(64), rows, rows
    )
    for steps, levels in ((100, 2), (1000, 2), (10_000, 2), (10_000, 3)):

        def risk(rate: float, steps: int = steps, levels: int = levels) -> jax.Array:
            solver = cl.Descent(
                optax.adam, steps, batch_size=32, learning_rate=rate, checkpoint_levels=levels
            )
            return cl.run(cl.Curriculum([cl.Stage(task)]), jax.random.key(0), solver).risk[0]

        size = jax.jit(jax.grad(risk)).lower(0.01).compile().memory_analysis().temp_size_in_bytes
        record("a gradient through training", f"{steps:,} updates, {levels} levels", megabytes=size / 1e6)


if __name__ == "__main__":
    if "--case" in sys.argv:
        train, before = training(*sys.argv[2:4]), used()
        train()
        print(json.dumps([used() - before, peaks()]))
        sys.exit()
    begin(__doc__)
    for case, names in CASES.items():
        for name in names:
            command = [sys.executable, __file__, "--case", case, name, *["--quick"] * QUICK]
            size, memory = json.loads(subprocess.check_output(command).splitlines()[-1])
            plain = size if name == "plain optax" else plain  # noqa: F821
            details = {"copies_of_the_weights": size / COPY, "times_the_plain_loop": size / plain}
            record(case, name, peer=name == "plain optax", memory=memory, **details)
    gradients()
