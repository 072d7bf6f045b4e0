"""`cl.compare` of a small network, with its tuning and compiling, against as many runs in PyTorch."""

import functools

import jax
import numpy as np
import optax
from _report import CORES, QUICK, begin, compile_clock, in_turns, needs, record, timed

import cl_theory as cl

SIZES, BATCH, RATE, STAGES, ROWS, TEST_ROWS = (50, 128, 10), 128, 1e-3, 3, (5000, 5000, 1000), 1000
STEPS, SEEDS = (100, 2) if QUICK else (500, 8)


def tables() -> list[tuple[np.ndarray, np.ndarray]]:
    """A law that drifts from stage to stage. The last table has the test rows at its end."""
    rng = np.random.default_rng(0)
    laws = np.cumsum(rng.normal(size=(STAGES, SIZES[0], SIZES[-1])) * [[[1]], [[0.3]], [[0.3]]], axis=0)
    inputs = [rng.standard_normal((rows + TEST_ROWS, SIZES[0]), np.float32) for rows in ROWS]
    return [(x, (x @ law).argmax(axis=1)) for x, law in zip(inputs, laws, strict=True)]


TABLES = tables()


def in_torch(marks: int, scored: int) -> float:
    """One run on one core, scored as often as ours are. It gives the last error."""
    import torch

    torch.set_num_threads(1)
    data = [(torch.from_numpy(x), torch.from_numpy(y)) for x, y in TABLES]
    model = torch.nn.Sequential(torch.nn.Linear(*SIZES[:2]), torch.nn.ReLU(), torch.nn.Linear(*SIZES[1:]))
    x_test, y_test = (each[-TEST_ROWS:][:scored] for each in data[-1])
    for (x, y), count in zip(data, ROWS, strict=True):
        optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
        for step, rows in enumerate(torch.randint(count, (STEPS, BATCH)), 1):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            if step % (STAGES * STEPS // marks) == 0 or step == STEPS:
                with torch.no_grad():
                    error = (model(x_test).argmax(1) != y_test).float().mean().item()
    return error


def main() -> None:
    begin(__doc__)
    curves, compiling, model = [], compile_clock(), functools.partial(cl.models.MLP, SIZES)
    data = [
        cl.tasks.Dataset(x[:n], y[:n], x[n:], y[n:], loss="softmax")
        for (x, y), n in zip(TABLES, ROWS, strict=True)
    ]
    curriculum = cl.Curriculum(cl.Stage(cl.tasks.Network(each, model)) for each in data)
    solver = cl.Descent(optax.adam, STEPS, batch_size=BATCH, learning_rate=RATE)
    study = functools.partial(
        cl.compare, curriculum, seeds=SEEDS, solver=solver, progress=False, callback=curves.append
    )

    first, case, measure = (
        timed(study)[0],
        f"{SEEDS} seeds of 50-128-10",
        "the untuned curriculum's test error",
    )
    compiled, count, second = compiling(), len(curves), timed(study)[0]
    error = np.mean([cl.run(curriculum, jax.random.key(seed), solver).error[-1] for seed in range(3)])
    record(
        case,
        "cl.compare",
        count / first,
        "runs/s",
        compile_seconds=compiled,
        accuracy=(measure, error),
        runs=count,
    )
    record(case, "cl.compare, a second time", count / second, "runs/s")
    with needs("PyTorch"):
        error = np.mean([in_torch(len(curves[0]), TEST_ROWS) for _ in range(3)])
        (seconds,) = in_turns([functools.partial(in_torch, len(curves[0]), round(0.3 * ROWS[-1]))], 7)
        record(case, "PyTorch on the CPU", CORES / seconds, "runs/s", peer=True, accuracy=(measure, error))


if __name__ == "__main__":
    main()
