"""What `cl-theory search` does, in an order that puts each finished result on disk as soon as it can."""

import functools
import hashlib
import json
import math
import os
import warnings
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import jax
import numpy as np
import optax
import typer

import cl_theory as cl
from cl_theory._cli import forecast
from cl_theory._cli.messages import remark, say
from cl_theory._cli.results import MODEL, Results
from cl_theory._cli.studies import print_study, write_report
from cl_theory._compare.curricula.api import run_arms
from cl_theory._compare.study import study_of
from cl_theory._core import checks
from cl_theory._curriculum.leaks import CopiedRowsWarning
from cl_theory._runtime import sharding
from cl_theory._runtime.pool import Workers
from cl_theory._runtime.progress import progress_bar
from cl_theory._solvers.one_piece import AnySolver
from cl_theory.design._search import plan
from cl_theory.tasks import Text
from cl_theory.tasks._text.documents import checked_path

_LARGE_BYTES = 64 << 20


class Settings(NamedTuple):
    """The command's options, as they were given."""

    files: list[Path]
    field: str | None
    prompt: str | None
    test: Path | None
    difficulty: str | None
    levels: int
    model: str | None
    lora: int | None
    dtype: str
    remat: bool
    micro_batch: int | None
    context: int | None
    batch_size: int | None
    steps: int | None
    learning_rate: float | None
    mu: str
    order: bool
    stages: int | None
    budget: int | None
    max_repeats: float | None
    seed: int
    judge: bool
    seeds: int
    out: Path
    as_json: bool
    force: bool
    encoding: str | None


class Sizes(NamedTuple):
    context: int
    batch_size: int
    steps: int
    budget: int
    learning_rate: float


class _Reading(TypedDict):
    field: str | None
    prompt: str | None
    encoding: str | None
    test_tokens: int


def fine_tune(given: Settings) -> None:
    sizes, mu = _sizes(given), _checked(given)
    out = Results(given.out, _digest(given, sizes), given.force)
    cl.enable_compile_cache()
    model = _model(given)
    stages = len(given.files) + given.levels * bool(given.difficulty) if given.order else given.stages or 3
    solver, tasks = _solver(sizes, stages), _tasks(given, model, sizes, stages)
    *sources, (name, target) = tasks.items()
    warnings.filterwarnings("ignore", category=CopiedRowsWarning)
    mixtures = [cl.tasks.Mixture(tasks.values(), row) for row in np.eye(len(tasks))]
    ordered = cl.Curriculum(cl.Stage(mixture, mu=0.0 if mu == "search" else mu) for mixture in mixtures)
    _tell_of_copies(tasks, ordered)
    budget = 0 if given.order else sizes.budget
    say(forecast.sentence(target, solver, stages, budget, given.seeds * given.judge))

    study, deliver = None, functools.partial(_deliver, model, target, out, given.seed)
    if given.order:
        rows = dict(zip(tasks, ordered.stages[0].sizes, strict=True))
        schedule = cl.Schedule(rows, np.eye(stages), sizes.steps, sizes.batch_size, mu=mu or None)

        def at(factor: float) -> dict[str, object]:
            return deliver(ordered, solver._faster(factor), schedule.replace(rate_factor=factor))

        more = at(factor := out.rate_factor())
        if given.judge:
            store = out.runs / "study"
            study = study_of(
                run_arms(ordered, solver, given.seeds, 0.95, None, store, None, True, list(tasks))
            )
            if (tuned := study.chosen["curriculum"]["factor"]) != factor:
                say(f"Judging chose {tuned:.2g} times the learning rate, so the model is trained again.")
                more = at(tuned)
    else:
        found = cl.design.search(
            dict(sources),
            {name: target},
            solver,
            stages,
            budget,
            given.seed,
            mu=mu,
            max_repeats=given.max_repeats,
            store=out.runs / "search",
            progress=True,
        )
        _release_programs(model)
        for line in str(found).splitlines():
            say(line)
        more = deliver(found.curriculum, found.solver, found.schedule) | {"search": found.to_dict()}
        if given.judge:
            study = cl.compare(found, seeds=given.seeds, store=out.runs / "study", progress=True)

    if study is not None:
        print_study(study, given.as_json, more)
        _release_programs(model)
        write_report(study, out.report)
    elif given.as_json:
        typer.echo(json.dumps(more, indent=2, allow_nan=False))


def _release_programs(model: cl.models.LanguageModel) -> None:
    """No later part runs them, and compiling them has left a large model's process a gigabyte larger."""
    if Workers.of(model.base).weight_bytes > _LARGE_BYTES:
        jax.clear_caches()
        sharding.return_freed_memory(model.base)


def _sizes(given: Settings) -> Sizes:
    """On a CPU they make a search take minutes."""
    rate = 1e-4 if given.lora is None else 2e-3
    if given.model is None:
        usual = Sizes(32, 8, 250, 60, 0.015)
    elif jax.default_backend() == "cpu":
        usual = Sizes(64, 4, 6, 40, rate)
    else:
        usual = Sizes(256, 8, 50, 100, rate)
    own = {name: value for name in Sizes._fields if (value := getattr(given, name)) is not None}
    for name, value in own.items():
        if not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} is {value}. Give a positive number.")
    checks.whole("--budget", own.get("budget", usual.budget), plan.MIN_BUDGET)
    return usual._replace(**own)


def _checked(given: Settings) -> float | Literal["search"]:
    """All that can be refused before a model is loaded. It gives μ."""
    if len(given.files) < 2 and given.difficulty is None:
        raise ValueError("Give at least one source and then the target, or cut one file with --difficulty.")
    paths = [*given.files, *filter(None, [given.test])]
    if len({checked_path(path).resolve() for path in paths}) < len(paths):
        raise ValueError("A file is given twice. Give each once, with the target last.")
    if given.model is None and (given.lora or given.remat or given.micro_batch or given.dtype != "float32"):
        raise ValueError(
            "--lora, --dtype, --remat and --micro-batch are for a pretrained model. Add --model."
        )
    checks.whole("--stages", 3 if given.stages is None else given.stages, 1)
    checks.whole("--seeds", given.seeds, 2, checks.MAX_STUDY_SEEDS)
    checks.whole("--seed", given.seed, 0)
    if given.order and (given.mu == "search" or given.stages or given.budget or given.max_repeats):
        raise ValueError(
            "--order makes no search, so it takes no --stages, --budget, --max-repeats or --mu search."
        )
    try:
        return "search" if given.mu == "search" else float(checks.size("--mu", float(given.mu)))
    except ValueError:
        raise ValueError(f"--mu is {given.mu!r}. Give a number from 0 up, or search.") from None


def _model(given: Settings) -> cl.models.LanguageModel:
    if given.model is None:
        return cl.models.byte_model()
    if Path(given.model).expanduser().resolve() == (given.out.expanduser() / MODEL).resolve():
        raise ValueError("The tuned model would replace the one that it starts from. Choose another --out.")
    return cl.models.pretrained(
        given.model, given.lora, dtype=given.dtype, remat=given.remat, micro_batch=given.micro_batch
    )


def _solver(sizes: Sizes, stages: int) -> cl.Descent:
    """One run of Adam: it warms up over a tenth of the updates, and falls by a cosine to a tenth."""
    rate, updates = sizes.learning_rate, max(stages * sizes.steps, 2)
    warm = max(updates // 10, 1)
    schedule = optax.warmup_cosine_decay_schedule(rate / (warm + 1), rate, warm, updates, rate / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99, eps_root=1e-8))
    return cl.Descent(optimizer, sizes.steps, batch_size=sizes.batch_size, carry_state=True)


def _tasks(given: Settings, model: cl.models.LanguageModel, sizes: Sizes, stages: int) -> dict[str, Text]:
    names = [path.name for path in given.files]
    names = names if len(set(names)) == len(names) else list(map(str, given.files))
    # Every arm scores the test several times in every run, so it grows with the run.
    tokens = int(np.clip(stages * sizes.steps * sizes.batch_size * sizes.context // 2, 2048, 32_768))
    options = _Reading(field=given.field, prompt=given.prompt, encoding=given.encoding, test_tokens=tokens)
    tasks = {}
    with progress_bar("Reading", len(names), None) as advance:
        for name, path in zip(names, given.files, strict=True):
            test, share = (given.test, 0.2) if name == names[-1] else (None, 0.0)
            tasks[name] = Text(path, model, sizes.context, test=test, held_out=share, **options)
            advance(1)
    remark([f"{name}: {note}" for name, task in tasks.items() for note in task.notes], [])
    if given.difficulty is None:
        return tasks
    target, by = tasks.pop(names[-1]), given.difficulty
    parts = Text.by_difficulty(
        given.files[-1], model, sizes.context, by=by, levels=given.levels, test=given.test, **options
    )
    return (
        tasks
        | {f"{names[-1]}, level {level}": part for level, part in enumerate(parts, 1)}
        | {names[-1]: target}
    )


def _tell_of_copies(tasks: dict[str, Text], curriculum: cl.Curriculum) -> None:
    for (name, task), left in zip(tasks.items(), curriculum.stages[0].sizes, strict=True):
        if left < task.rows:
            remark(
                [f"{name}: {task.rows - left:,} of its rows hold copies of the test, and are left out."], []
            )


def _digest(given: Settings, sizes: Sizes) -> str:
    """Of all that decides the schedule and the model."""
    deciding = given._replace(
        files=[], test=None, judge=True, seeds=0, out=Path(), as_json=False, force=False
    )
    digest = hashlib.sha256(repr((deciding._replace(**sizes._asdict()), given.test is None)).encode())
    for path in filter(None, [*given.files, given.test]):
        with path.expanduser().open("rb") as file:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


def _deliver(
    model: cl.models.LanguageModel,
    target: Text,
    out: Results,
    seed: int,
    curriculum: cl.Curriculum,
    solver: AnySolver,
    schedule: cl.Schedule,
) -> dict[str, object]:
    """Train on all the rows, and write the schedule and the model."""
    store = out.runs / f"training-{schedule.rate_factor:g}"
    result = cl.train(curriculum, jax.random.key(seed), solver, every=None, store=store).result
    out.save(model, result.params, schedule)
    before, after = float(jax.jit(Text.evaluate)(target, result.init).risk), float(result.risk[-1])
    bits = [target.bits_per_byte(loss) for loss in (before, after)]
    say(
        f"Training took the target's test loss from {before:.3f} to {after:.3f} nats a token, or from "
        f"{bits[0]:.3f} to {bits[1]:.3f} bits a byte.\n"
    )
    say(f"The schedule is in {out.schedule}, and the model in {out.model}")
    losses = {"loss_before": before, "loss": after, "bits_per_byte_before": bits[0], "bits_per_byte": bits[1]}
    return {
        "shares": [list(row) for row in schedule.shares],
        "files": list(schedule.sources),
        "model": losses,
    }
