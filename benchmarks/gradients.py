"""A gradient through training, by the shares and the rate: in plain runs, and against PyTorch."""

import functools
import importlib
from collections.abc import Callable

import jax
import numpy as np
import optax
from _report import QUICK, begin, in_turns, needs, record, skip, timed
from _search_problems import DATA, DOMAINS, PROBLEMS, STAGES, Problem

import cl_theory as cl
from cl_theory._core.pytree import distinct
from cl_theory._runtime.pool import Workers
from cl_theory.design._search import api, trials
from cl_theory.design._search.space import Point, Space
from cl_theory.tasks._base import frozen_in, params_like

KEY, ROUNDS = jax.random.key(0), 1 if QUICK else 5


def language() -> Problem:
    """Eight updates of LoRA on distilgpt2, with the batches that the command has on a CPU."""
    model = cl.models.pretrained("distilbert/distilgpt2", lora=8)
    *sources, target = (
        cl.tasks.Text(DATA / "domains" / f"{name}.txt", model, 64, test_tokens=256) for name in DOMAINS[2:]
    )
    solver = cl.Descent(optax.adam(2e-3, eps_root=1e-8), 2, batch_size=4, carry_state=True)
    return Problem(dict(zip(DOMAINS[2:], sources, strict=False)), target, solver)


def ours(space: Space, given: Point, with_gradient: bool) -> Callable[[], dict[str, np.ndarray]]:
    """The programs that the search runs."""
    solver = trials.with_checkpoints(space.solver, space.tasks[-1], STAGES)
    fixed = distinct((space.stage, [space.tasks[-1]], solver, None))
    program, workers = (
        trials._program(with_gradient, False, ""),
        Workers.of((params_like(space.tasks[-1]), frozen_in(space.tasks[-1]))),
    )
    return lambda: jax.device_get(program(given, fixed, KEY, tuned=workers.is_small))


def race(name: str, problem: Problem) -> None:
    space = api._space(problem.sources, problem.target, None, STAGES, problem.solver)[1]
    shares = np.full((STAGES, len(space.tasks)), 1 / len(space.tasks), np.float32)
    point = Point(shares, np.float32(1), np.zeros(STAGES, np.float32))
    calls = {"a plain run": ours(space, point, False), "cl-theory": ours(space, point, True)}
    with needs("a peer"):
        from _torch_gradients import by_hand, by_torchopt, unrolled

        gradient = unrolled(name, space, point, KEY)
        calls["PyTorch on the CPU, Adam by hand"] = functools.partial(gradient, by_hand)
        importlib.import_module("torchopt")
        calls["TorchOpt on the CPU"] = functools.partial(gradient, by_torchopt)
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
            relative_difference=np.linalg.norm(found["shares"].ravel() - own) / np.linalg.norm(own),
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
