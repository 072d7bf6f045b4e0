"""How long a search will take and how much memory it needs, from one update that is really made."""

import time

import jax
import numpy as np

from cl_theory._core.parameters import Params
from cl_theory._runtime.pool import Workers
from cl_theory._solvers.descent import Descent
from cl_theory._train import tuning
from cl_theory.design._search.trials import kept_bytes, with_checkpoints
from cl_theory.tasks import Text
from cl_theory.tasks._objective import Rows, objective_of
from cl_theory.tasks._rows import take

# Measured on a CPU, with the model of bytes and with distilgpt2.
_SCORING, _ARMS, _RUNS_A_SEED, _COMPILING = 0.45, 5, 4.5, 25
_PROCESS_BYTES, _COMPILER_BYTES, _SECOND_ORDER = 1.3e9, 0.7e9, 2.5


def sentence(target: Text, solver: Descent, stages: int, budget: int, seeds: int) -> str:
    """A `budget` or `seeds` of zero skips that part."""
    size, updates = solver.batch_size or 1, stages * solver.steps
    rows, params = (
        take(target.train, np.arange(size) % target.rows),
        jax.jit(Text.init)(target, jax.random.key(0)),
    )
    began = time.perf_counter()
    update = jax.jit(jax.grad(_loss)).lower(params, target, rows).compile()
    compiling, times = _COMPILING * (time.perf_counter() - began), list[float]()
    while sum(times) < 0.2 or len(times) < 2:
        began = time.perf_counter()
        jax.block_until_ready(update(params, target, rows))
        times.append(time.perf_counter() - began)
    row = float(np.median(times[1:])) / size
    run, scoring = row * updates * size, _SCORING * row * min(tuning.most_held(updates * size), target.rows)
    first = compiling + (budget + 2) * (run + scoring)
    places = len(Workers.of((params, target.frozen)).places)
    judging = compiling + _ARMS * _RUNS_A_SEED * seeds * (run + max(run, 4 * scoring)) / places

    trained, frozen = (Workers.of(each).weight_bytes for each in (params, target.frozen))
    states = kept_bytes(with_checkpoints(solver, target, stages), target, stages)
    analysis = update.memory_analysis()
    work = 0 if analysis is None else analysis.temp_size_in_bytes
    needed = (
        _PROCESS_BYTES
        + 2 * frozen
        + 12 * trained
        + (_COMPILER_BYTES + states + _SECOND_ORDER * work if budget else work)
    )
    return (
        f"{'The schedule and the model' if budget else 'The model'} will take {_about(first)}"
        + f", and judging {_about(judging)} more" * bool(seeds)
        + f". That needs about {needed / 1e9:.1f} GB of memory. If it is stopped, the same command resumes."
    )


def _loss(params: Params, task: Text, rows: Rows) -> jax.Array:
    return objective_of(task).losses(params, rows, None)[0].mean()


def _about(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    if minutes >= 120:
        return f"about {minutes / 60:.0f} hours"
    return "about a minute" if minutes == 1 else f"about {minutes} minutes"
