"""A gradient through training, by the shares and the rate: in plain runs, and against PyTorch."""

from collections.abc import Callable

import jax
import numpy as np
import optax
from _report import QUICK, begin, in_turns, needs, record, skip, timed
from _search_problems import DATA, DOMAINS, PROBLEMS, STAGES, Problem

import cl_theory as cl
from cl_theory._core.pytree import distinct
from cl_theory.design._search import api, trials
from cl_theory.design._search.space import Point, Space

KEY, ROUNDS = jax.random.key(0), 1 if QUICK else 5


def language() -> Problem:
    """Eight updates of LoRA on distilgpt2, with the batches that the command has on a CPU."""
    model = cl.models.pretrained("distilbert/distilgpt2", lora=8)
    *sources, target = (
        cl.tasks.Text(DATA / "domains" / f"{name}.txt", model, 64, test_tokens=256) for name in DOMAINS[2:]
    )
    solver = cl.Descent(optax.adam(2e-3, eps_root=1e-8), 2, batch_size=4, carry_state=True)
    return Problem(dict(zip(DOMAINS[2:], sources, strict=False)), target, solver)


def ours(space: Space, with_gradient: bool) -> Callable[[], dict[str, np.ndarray]]:
    """The programs that the search runs, at equal shares."""
    shares = np.full((STAGES, len(space.tasks)), 1 / len(space.tasks), np.float32)
    solver = trials.with_checkpoints(space.solver, space.tasks[-1], STAGES)
    given = Point(shares, np.float32(1), np.zeros(STAGES, np.float32))
    fixed = distinct((space.stage, [space.tasks[-1]], solver, None))
    return lambda: jax.device_get(trials._program(with_gradient, False, "")(given, fixed, KEY))


def race(name: str, problem: Problem) -> None:
    space = api._space(problem.sources, problem.target, None, STAGES, problem.solver)[1]
    calls = {"a plain run": ours(space, False), "cl-theory": ours(space, True)}
    with needs("PyTorch"):
        from _torch_gradients import unrolled

        calls["PyTorch on the CPU, unrolled"] = unrolled(name, space)
    firsts = {each: timed(call) for each, call in calls.items()}
    seconds = dict(zip(calls, in_turns(calls.values(), 1 if name == "distilgpt2" else ROUNDS), strict=True))
    run, own = seconds.pop("a plain run"), firsts["cl-theory"][1]["shares"].ravel()
    for each, took in seconds.items():
        first, found = firsts[each]
        record(
            name,
            each,
            1 / took,
            "gradients/s",
            peer=each != "cl-theory",
            compile_seconds=max(first - took, 0),
            accuracy=("test loss", found["risk"]),
            in_our_plain_runs=took / run,
            # Each side draws its own batches, so the two differ as two seeds do.
            correlation_with_ours=np.corrcoef(own, found["shares"].ravel())[0, 1],
        )


def main() -> None:
    begin(__doc__)
    if not (DATA / "domains").is_dir():
        return skip("everything", "set CL_THEORY_DATA to the folder with mnist/, shakespeare/ and domains/.")
    for name in ("digits",) if QUICK else ("digits", "bytes"):
        race(name, PROBLEMS[name]())
    return None if QUICK else race("distilgpt2", language())


if __name__ == "__main__":
    main()
